"""Draws random programs over Dims. One can be described with the Dims, or with numbers for them."""

import math
import random

import fuseplan as fp

MAXIMA = (3, 9, 20, 40, 70, 300)
FIXED = (1, 2, 3, 8, 16, 24, 64)
MOST_ELEMENTS = 200_000


class Program:
    """Each step draws from a seed of its own, and never looks at the value of a size."""

    def __init__(self, seed):
        self.random = numbers = random.Random(seed)
        self.dtype = numbers.choice(["float64", "float32", "float16", "bfloat16"])
        self.dims = [fp.Dim(name, numbers.choice(MAXIMA)) for name in "mn"[: numbers.randint(1, 2)]]
        self.maxima = {dim.name: dim.max for dim in self.dims}
        self.axes = [*self.maxima, *numbers.choices(FIXED, k=numbers.randint(0, 2))]
        self.axes += numbers.choices(self.axes, k=numbers.random() < 0.15)
        while math.prod(self.maxima.get(n, n) for n in self.axes) > MOST_ELEMENTS:
            self.axes.pop()
        numbers.shuffle(self.axes)
        self.steps = []
        wanted = numbers.randint(1, 6)
        for _ in range(30):
            self.steps += [numbers.random()] * (len(self.steps) < wanted)
            try:
                self.graph()
            except (fp.GraphError, IndexError):
                self.steps.pop()

    def sizes(self):
        """Small, round or any."""
        picks = {
            name: self.random.choice(
                [1, 2, 8, 16, 64, largest, *[self.random.randint(0, largest)] * 5]
            )
            for name, largest in self.maxima.items()
        }
        return {name: min(size, self.maxima[name]) for name, size in picks.items()}

    def graph(self, sizes=None):
        """With the Dims, if there are no sizes."""
        template = Description(self, {dim.name: dim for dim in self.dims}, None)
        return (template if sizes is None else Description(self, sizes, template.notes)).graph


class Description:
    def __init__(self, program, sizes, notes):
        """`notes` are what the steps found out from the shapes with Dims."""
        self.graph, self.dtype, self.notes = fp.Graph(), program.dtype, []
        self.sizes, self.given, self.random = sizes, notes, random.Random(len(program.axes))
        self.values = [self.fresh([sizes.get(n, n) for n in program.axes])]
        kinds = [self.pointwise, self.slice, self.reshape, self.transpose, self.assemble]
        kinds += [self.reduce, self.normalize, self.matmul, self.matmul, self.conv, self.pool]
        for seed in program.steps:
            self.random = random.Random(seed)
            x = self.values[-1] if self.random.random() < 0.8 else self.random.choice(self.values)
            self.values.append(self.random.choice(kinds)(x, self.random.choice(range(x.ndim))))
            if math.prod(map(int, self.values[-1].shape)) > MOST_ELEMENTS:
                raise IndexError
        self.graph.output("y", self.values[-1])
        self.graph.output("z", self.values[len(self.values) // 2] + 1)

    def noted(self, fact):
        self.notes.append(fact if self.given is None else self.given[len(self.notes)])
        return self.notes[-1]

    def fresh(self, shape):
        layout = self.random.sample(range(len(shape)), len(shape))
        layout = layout if self.random.random() < 0.4 else None
        return self.graph.input(f"x{len(self.graph.inputs)}", shape, self.dtype, layout=layout)

    def pointwise(self, x, axis):
        shapes = [repr(y.shape) for y in self.values]
        alike = self.noted([i for i, shape in enumerate(shapes) if shape == repr(x.shape)])
        ramp = fp.arange(x.shape[-1]) / (x.shape[-1] + 1)
        other = self.random.choice([self.values[self.random.choice(alike)], ramp, 0.5])
        return fp.cast(fp.tanh(x * other + 1 / (x.shape[axis] + 1)), self.dtype)

    def slice(self, x, axis):
        bounds = [None, None, 1, 3, 8, -1, -5, x.shape[axis] // 2]
        part = slice(*self.random.choices(bounds, k=2), self.random.choice([1, 1, 2, 3, -1]))
        return x[(*[slice(None)] * axis, part)]

    def reshape(self, x, axis):
        head, tail = x.shape[:axis], x.shape[axis + 2 :]
        if self.random.random() < 0.6:
            return x.reshape(*head, x.shape[axis] * x.shape[axis + 1], *tail)
        return x.reshape(*head, x.shape[axis] // 2, 2, *x.shape[axis + 1 :])

    def transpose(self, x, axis):
        return fp.transpose(x, self.random.sample(range(x.ndim), x.ndim))

    def assemble(self, x, axis):
        if self.random.random() < 0.5:
            return fp.concatenate([x, x * 0.5], axis)
        return fp.pad(x, [(1, 2) if a == axis else (0, 0) for a in range(x.ndim)], 1)

    def reduce(self, x, axis):
        total = fp.sum(x, axis, keepdims=x.ndim == 1) / (x.shape[axis] + 1)
        return self.random.choice([total, fp.max(x, axis, keepdims=True) - x])

    def normalize(self, x, axis):
        return self.random.choice([fp.softmax(x, axis), fp.layer_norm(x, eps=0.5, axis=axis)])

    def matmul(self, x, axis):
        columns = self.random.choice([*FIXED, *self.sizes.values()])
        if self.random.random() < 0.3:
            other = fp.transpose(x, [*range(x.ndim - 2), -1, -2])
        else:
            other = self.fresh([x.shape[-1], columns])
        return fp.tanh(x @ other / (x.shape[-1] + 1))

    def conv(self, x, axis):
        window = self.random.choices([1, 3], k=x.ndim - 2)
        geometry = self.random.choice([1, 1, 2]), self.random.choice([0, 1])
        w = self.fresh([self.random.choice(FIXED), x.shape[1], *window])
        y = fp.conv(x, w, *geometry)
        gradients = [
            fp.conv_dgrad(y, w, x.shape, *geometry),
            fp.conv_wgrad(x, y, w.shape, *geometry),
        ]
        return self.random.choice([y, y, *gradients]) / 64

    def pool(self, x, axis):
        pool = self.random.choice([fp.max_pool, fp.avg_pool])
        return pool(x, self.random.choice([2, 3]), self.random.choice([1, 2]), 1)
