"""Programs for NVIDIA's Python frontend. Each takes a `Case`, and says what PyTorch would give."""

import itertools

import torch
import torch.nn.functional as F

HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32
IMAGE, CHANNELS = (4, 32, 8, 8), (1, 32, 1, 1)
EPSILON = 1e-3
PROGRAMS = {}


class Case:
    """A graph under construction, with its buffers. Arrays of 4 or 5 axes are channels-last."""

    def __init__(self, cudnn, device, **options):
        self.cudnn, self.device, types = cudnn, device, cudnn.data_type
        self.graph = cudnn.pygraph(
            io_data_type=types.HALF,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            **options,
        )
        self.pack, self.expected, self.numbers = {}, {}, itertools.count()
        self.random = torch.Generator().manual_seed(0)

    def placed(self, values, dtype):
        values = values.to(self.device, dtype)
        if values.ndim < 4:
            return values
        order = [0, *range(2, values.ndim), 1]
        return torch.empty_permuted(values.shape, order, dtype=dtype, device=self.device).copy_(
            values
        )

    def given(self, values, dtype=HALF):
        """A tensor that holds these values, and the values as it has rounded them."""
        array = self.placed(values, dtype)
        tensor = self.graph.tensor(
            array.shape, array.stride(), dtype, name=f"x{next(self.numbers)}"
        )
        self.pack[tensor] = array
        return tensor, array.cpu().double().requires_grad_(dtype.is_floating_point)

    def normal(self, shape, dtype=HALF, scale=1.0):
        return self.given(torch.randn(shape, generator=self.random) * scale, dtype)

    def positive(self, shape, dtype=HALF):
        return self.given(torch.rand(shape, generator=self.random) + 0.25, dtype)

    def number(self, value, rank=4):
        ones = [1] * rank
        tensor = self.graph.tensor(
            ones, ones, FLOAT, is_pass_by_value=True, name=f"x{next(self.numbers)}"
        )
        self.pack[tensor] = torch.full(ones, value, dtype=FLOAT)
        return tensor

    def output(self, tensor, expected, dtype=HALF):
        array = self.placed(torch.full(expected.shape, 77.0), dtype)
        tensor.set_output(True).set_data_type(dtype)
        tensor.set_dim(list(array.shape)).set_stride(list(array.stride()))
        self.pack[tensor], self.expected[tensor] = array, expected.detach().double()

    def run(self, modes=None):
        """Pairs of a result and what it should be."""
        self.graph.build(modes or [self.cudnn.heur_mode.A, self.cudnn.heur_mode.FALLBACK])
        size = self.graph.get_workspace_size()
        workspace = torch.full((size + 1,), 255, dtype=torch.uint8, device=self.device)
        self.graph.execute(self.pack, workspace)
        return [(self.pack[tensor].cpu(), values) for tensor, values in self.expected.items()]


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def each(table):
    """One program for each entry."""

    def register(function):
        for name, entry in table.items():
            PROGRAMS[f"{function.__name__} {name}"] = lambda c, n=name, e=entry: function(c, n, e)

    return register


def gradients(y, dy, *of):
    return torch.autograd.grad(y, of, dy)


# Pointwise

ACTIVATIONS = {
    "relu": F.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": F.elu,
    "softplus": F.softplus,
    "swish": F.silu,
    "gelu": F.gelu,
    "gelu_approx_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
ANY_SIGN = {
    name: getattr(torch, name)
    for name in ["abs", "neg", "ceil", "floor", "exp", "erf", "sin", "cos"]
}
POSITIVE = {name: getattr(torch, name) for name in ["sqrt", "rsqrt", "reciprocal", "log", "tan"]}


@each(ACTIVATIONS | ANY_SIGN | POSITIVE | {"identity": torch.clone})
def unary(case, name, function):
    x, values = (case.positive if name in POSITIVE else case.normal)(IMAGE)
    case.output(getattr(case.graph, name)(input=x), function(values))


@each(ACTIVATIONS)
def backward(case, name, function):
    (dy, seeds), (x, values) = case.normal(IMAGE), case.normal(IMAGE)
    dx = getattr(case.graph, f"{name}_backward")(loss=dy, input=x)
    case.output(dx, *gradients(function(values), seeds, values))


@each(
    {
        **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "pow")},
        "add_square": lambda a, b: a + b * b,
        "max": torch.maximum,
        "min": torch.minimum,
        "mod": torch.fmod,
        "bias": torch.add,
        "scale": torch.mul,
    }
)
def binary(case, name, function):
    a, left = (case.positive if name == "pow" else case.normal)(IMAGE)
    b, right = case.positive(CHANNELS)
    case.output(getattr(case.graph, name)(a, b), function(left, right))


@each({"eq": "eq", "neq": "ne", "gt": "gt", "ge": "ge", "lt": "lt", "le": "le"})
def comparison(case, name, theirs):
    (a, left), (b, right) = (
        case.given(torch.randint(3, IMAGE, generator=case.random)) for _ in "ab"
    )
    mask = getattr(case.graph, f"cmp_{name}")(input=a, comparison=b)
    mask.set_data_type(case.cudnn.data_type.BOOLEAN)
    case.output(
        case.graph.binary_select(a, case.graph.neg(b), mask),
        left.where(getattr(torch, theirs)(left, right), -right),
    )


@program
def logic(case):
    g, boolean = case.graph, case.cudnn.data_type.BOOLEAN
    (a, left), (b, right), (c, third) = (case.normal(IMAGE) for _ in range(3))
    first, second, last = (
        g.cmp_gt(*pair).set_data_type(boolean) for pair in ((a, b), (b, c), (c, a))
    )
    both = g.logical_and(first, second, compute_data_type=boolean).set_data_type(boolean)
    other = g.logical_not(last, compute_data_type=boolean).set_data_type(boolean)
    mask = g.logical_or(other, both, compute_data_type=boolean).set_data_type(boolean)
    chosen = ((left > right) & (right > third)) | ~(third > left)
    case.output(g.binary_select(a, b, mask), left.where(chosen, right))


@program
def clipped_and_leaky_relu(case):
    x, values = case.normal(IMAGE, scale=3)
    clipped = case.graph.relu(input=x, lower_clip=0.5, upper_clip=2.0)
    leaky = case.graph.leaky_relu(input=x, negative_slope=0.25)
    case.output(case.graph.add(clipped, leaky), values.clamp(0.5, 2) + F.leaky_relu(values, 0.25))


@program
def clipped_and_leaky_relu_backward(case):
    (dy, seeds), (x, values) = case.normal(IMAGE), case.normal(IMAGE, scale=3)
    clipped = case.graph.relu_backward(loss=dy, input=x, lower_clip=0.5, upper_clip=2.0)
    leaky = case.graph.leaky_relu_backward(loss=dy, input=x, negative_slope=0.25)
    slope = ((values > 0.5) & (values < 2)) + torch.where(values > 0, 1, 0.25)
    case.output(case.graph.add(clipped, leaky), seeds * slope)


@program
def swish_with_beta(case):
    x, values = case.normal(IMAGE)
    case.output(case.graph.swish(input=x, swish_beta=1.5), values * torch.sigmoid(1.5 * values))


@program
def virtual_tensors_are_rounded(case):
    x, values = case.given(1 + torch.arange(8192).reshape(IMAGE) * 2.0**-14, FLOAT)
    rounded = case.graph.identity(x).set_data_type(case.cudnn.data_type.BFLOAT16)
    scaled = case.graph.mul(case.graph.sub(x, rounded), case.number(4096))
    case.output(scaled, (values - values.bfloat16().double()) * 4096, FLOAT)


@program
def a_scalar_in_the_graph(case):
    x, values = case.normal(IMAGE)
    half = case.graph.tensor_scalar(0.5, case.cudnn.scalar_type.RUNTIME_PARAM)
    case.output(case.graph.mul(x, half), values / 2)


@program
def indices(case):
    x, values = case.normal(IMAGE)
    index = case.graph.gen_index(input=x, axis=2)
    case.output(case.graph.add(x, index), values + torch.arange(8)[:, None])


# Matmul


def product(case, a=(2, 64, 96), b=(2, 96, 48), dtype=HALF):
    (a, left), (b, right) = case.normal(a, dtype), case.normal(b, dtype, scale=0.1)
    return case.graph.matmul(A=a, B=b), left @ right


@each({"float16": HALF, "bfloat16": BRAIN})
def matmul(case, name, dtype):
    case.output(*product(case, dtype=dtype), dtype)


@program
def matmul_of_float32(case):
    """Its values fit TF32, in which a GPU may compute."""
    (a, left), (b, right) = (
        case.given(torch.randn(shape, generator=case.random).half(), FLOAT)
        for shape in ((2, 64, 96), (2, 96, 48))
    )
    case.output(case.graph.matmul(a, b), left @ right, FLOAT)


@program
def matmul_broadcast_bias_gelu(case):
    (c, expected), (b, bias) = product(case, b=(1, 96, 48)), case.normal((1, 1, 48))
    case.output(case.graph.gelu(case.graph.bias(input=c, bias=b)), F.gelu(expected + bias))


@program
def matmul_transposed_and_scaled_by_value(case):
    (a, left), (b, right) = case.normal((1, 40, 64)), case.normal((1, 72, 64))
    b.set_dim([1, 64, 72]).set_stride([64 * 72, 1, 64])
    scaled = case.graph.mul(case.graph.matmul(a, b), case.number(0.125, rank=3))
    case.output(scaled, left @ right.mT / 8)


@program
def matmul_of_int8_and_bfloat16(case):
    a, left = case.given(torch.randint(-9, 9, (2, 32, 64), generator=case.random), torch.int8)
    b, right = case.normal((2, 64, 32), BRAIN, scale=0.03)
    widened = case.graph.identity(input=a).set_data_type(case.cudnn.data_type.BFLOAT16)
    case.output(case.graph.matmul(widened, b), left @ right, BRAIN)


@each({"mask": (1, "FLOAT"), "mask over a batch, in BOOLEAN": (2, "BOOLEAN")})
def matmul_with_a_causal(case, name, form):
    """After a matmul, cuDNN's own row indices are right in the first of a batch only."""
    g, types, (batch, compute) = case.graph, case.cudnn.data_type, form
    c, expected = product(case, (batch, 64, 96), (batch, 96, 48))
    row, column = (g.gen_index(input=c, axis=axis).set_data_type(types.INT32) for axis in (1, 2))
    mask = g.cmp_ge(input=row, comparison=column, compute_data_type=getattr(types, compute))
    mask.set_data_type(types.BOOLEAN)
    case.output(g.binary_select(c, case.number(0.0, rank=3), mask), expected.tril())


@program
def matmul_with_two_outputs(case):
    c, expected = product(case)
    case.output(c, expected, FLOAT)
    case.output(case.graph.relu(c), expected.relu())


@program
def matmul_and_row_sums(case):
    c, expected = product(case)
    sums = case.graph.reduction(input=c, mode=case.cudnn.reduction_mode.ADD)
    case.output(sums, expected.sum(2, keepdim=True), FLOAT)


@program
def matmul_and_products_over_the_batch(case):
    c, expected = product(case, (4, 16, 32), (4, 32, 16))
    products = case.graph.reduction(input=c, mode=case.cudnn.reduction_mode.MUL)
    case.output(products, expected.prod(0, keepdim=True), FLOAT)


# Convolution

SAME = {"padding": [1, 1], "stride": [1, 1], "dilation": [1, 1]}


def convolution(case):
    (x, image), (w, weight) = case.normal(IMAGE), case.normal((32, 32, 3, 3), scale=0.06)
    return case.graph.conv_fprop(image=x, weight=w, **SAME), F.conv2d(image, weight, padding=1)


@program
def conv_bias_relu(case):
    (y, expected), (b, bias) = convolution(case), case.normal(CHANNELS)
    case.output(case.graph.relu(case.graph.bias(y, b)), F.relu(expected + bias))


@program
def conv_uneven_strided_dilated(case):
    (x, image), (w, weight) = case.normal((2, 16, 17, 15)), case.normal((24, 16, 3, 2), scale=0.1)
    geometry = {"stride": [2, 1], "dilation": [1, 2]}
    y = case.graph.conv_fprop(x, w, pre_padding=[1, 0], post_padding=[2, 1], **geometry)
    case.output(y, F.conv2d(F.pad(image, (0, 1, 1, 2)), weight, **geometry))


@each({"grouped": 8, "depthwise": 1})
def conv(case, name, width):
    (x, image), (w, weight) = case.normal(IMAGE), case.normal((32, width, 3, 3), scale=0.2)
    case.output(
        case.graph.conv_fprop(x, w, **SAME), F.conv2d(image, weight, padding=1, groups=32 // width)
    )


@program
def conv_3d_that_flips_its_window(case):
    (x, image), (w, weight) = case.normal((2, 8, 5, 6, 7)), case.normal((16, 8, 3, 3, 3), scale=0.1)
    flipping = case.cudnn._compiled_module.convolution_mode.CONVOLUTION
    ones = [1, 1, 1]
    y = case.graph.conv_fprop(
        x, w, padding=ones, stride=ones, dilation=ones, convolution_mode=flipping
    )
    case.output(y, F.conv3d(image, weight.flip(2, 3, 4), padding=1))


@program
def conv_of_int8(case):
    (x, image), (w, weight) = (
        case.given(torch.randint(-3, 4, shape, generator=case.random), torch.int8)
        for shape in (IMAGE, (32, 32, 3, 3))
    )
    whole = case.cudnn.data_type.INT32
    y = case.graph.conv_fprop(x, w, compute_data_type=whole, **SAME).set_data_type(whole)
    case.output(case.graph.identity(y), F.conv2d(image, weight, padding=1), torch.int32)


@each({"dgrad": 0, "wgrad": 1})
def conv_gradient(case, name, port):
    (x, image), (w, weight) = case.normal((4, 16, 10, 10)), case.normal((32, 16, 3, 3), scale=0.1)
    dy, seeds = case.normal((4, 32, 5, 5), scale=0.3)
    geometry = SAME | {"stride": [2, 2]}
    operands = {"filter": w} if name == "dgrad" else {"image": x}
    del case.pack[x if name == "dgrad" else w]
    result = getattr(case.graph, f"conv_{name}")(loss=dy, **operands, **geometry)
    case.output(result, gradients(F.conv2d(image, weight, **geometry), seeds, image, weight)[port])


@program
def scale_bias_relu_conv_genstats(case):
    g, (x, image), (w, weight) = (
        case.graph,
        case.normal(IMAGE),
        case.normal((32, 32, 3, 3), scale=0.06),
    )
    (s, scale), (b, bias) = case.positive(CHANNELS), case.normal(CHANNELS)
    active = g.relu(input=g.bias(input=g.scale(input=x, scale=s), bias=b))
    y = g.conv_fprop(image=active.set_data_type(case.cudnn.data_type.HALF), weight=w, **SAME)
    expected = F.conv2d(F.relu(image * scale + bias), weight, padding=1)
    case.output(y, expected)
    for tensor, terms in zip(g.genstats(input=y), (expected, expected**2), strict=True):
        case.output(tensor, terms.sum((0, 2, 3), keepdim=True), FLOAT)


@each(
    {
        "ADD": lambda x: x.sum(1, True),
        "MUL": lambda x: x.prod(1, True),
        "MIN": lambda x: x.amin(1, True),
        "MAX": lambda x: x.amax(1, True),
        "AMAX": lambda x: x.abs().amax(1, True),
        "AVG": lambda x: x.mean(1, True),
        "NORM1": lambda x: x.norm(1, 1, True),
        "NORM2": lambda x: x.norm(2, 1, True),
        "MUL_NO_ZEROS": lambda x: x.where(x != 0, 1).prod(1, True),
    }
)
def reduction(case, name, function):
    signs = torch.randint(-1, 2, IMAGE, generator=case.random) if name != "MUL" else 1
    x, values = case.given(signs * (0.9 + torch.rand(IMAGE, generator=case.random) / 5))
    y = case.graph.reduction(input=x, mode=getattr(case.cudnn.reduction_mode, name))
    case.output(y, function(values), FLOAT)


# Views


@program
def slice_and_matmul(case):
    (a, left), (b, right) = case.normal((4, 48, 80)), case.normal((2, 64, 32), scale=0.1)
    part = case.graph.slice(a, [slice(1, 3), slice(8, 40), slice(16, None)])
    part.set_data_type(case.cudnn.data_type.HALF)
    case.output(case.graph.matmul(part, b), left[1:3, 8:40, 16:] @ right)


@program
def slice_with_steps(case):
    x, values = case.normal((4, 48, 80))
    part = case.graph.slice(x, [slice(0, 4, 2), slice(8, 40, 2), slice(16, 80)])
    case.output(part, values[::2, 8:40:2, 16:])


@program
def reshape_as_a_view(case):
    c, expected = product(case)
    c.set_dim([2, 64, 48]).set_stride([3072, 48, 1]).set_data_type(case.cudnn.data_type.HALF)
    case.output(case.graph.reshape(input=c), expected.reshape(2, 8, 8, 48).permute(0, 3, 1, 2))


@program
def reshape_of_an_input(case):
    (a, left), (b, right) = case.normal((1, 32, 64)), case.normal((1, 32, 48), scale=0.1)
    turned = case.graph.reshape(input=a).set_dim([1, 64, 32]).set_stride([2048, 1, 64])
    turned.set_data_type(case.cudnn.data_type.HALF)
    case.output(case.graph.matmul(turned, b), left.mT @ right)


@program
def reshape_in_logical_order(case):
    x, values = case.normal(IMAGE)
    y = case.graph.reshape(input=x, reshape_mode=case.cudnn.reshape_mode.LOGICAL)
    case.output(y, values.reshape(4, 8, 32, 8))


@program
def transpose(case):
    x, values = case.normal((4, 32, 64))
    case.output(
        case.graph.transpose(input=x, permutation=[2, 0, 1]), values.permute(2, 0, 1).contiguous()
    )


@program
def concatenate(case):
    (a, left), (b, right) = case.normal((4, 32, 64)), case.normal((4, 16, 64))
    case.output(case.graph.concatenate(inputs=[a, b], axis=1), torch.cat([left, right], 1))


@program
def conv_and_concatenate(case):
    """cuDNN expects the in-place part to be in the output already."""
    (x, image), (b, right) = case.normal((4, 64, 8, 8)), case.normal((4, 64, 8, 8))
    w, weight = case.normal((64, 64, 1, 1), scale=0.125)
    left = case.graph.conv_fprop(x, w, **SAME | {"padding": [0, 0]})
    left.set_data_type(case.cudnn.data_type.HALF)
    joined = case.graph.concatenate(inputs=[left, b], axis=1, in_place_index=1)
    case.output(joined, torch.cat([F.conv2d(image, weight), right], 1))
    case.pack[joined][:, 64:] = case.pack[b]


# Norms: the input's shape, the scale's, and the axes of the statistics

NORMS = {
    "layernorm": ((48, 256, 1, 1), (1, 256, 1, 1), (1,)),
    "rmsnorm": ((48, 256, 1, 1), (1, 256, 1, 1), (1,)),
    "adalayernorm": ((4, 12, 256), (4, 1, 256), (2,)),
    "instancenorm": (IMAGE, CHANNELS, (2, 3)),
    "batchnorm": (IMAGE, CHANNELS, (0, 2, 3)),
}


def normed(name, x, scale, bias):
    """y, the mean (None for RMS norm), and the inverse deviation."""
    axes = NORMS[name][2]
    mean = None if name == "rmsnorm" else x.mean(axes, keepdim=True)
    centered = x if mean is None else x - mean
    rstd = torch.rsqrt(centered.square().mean(axes, keepdim=True) + EPSILON)
    return centered * rstd * scale + bias, mean, rstd


def norm_operands(case, name):
    shape, along, _ = NORMS[name]
    dtype = FLOAT if name in ("instancenorm", "batchnorm") else HALF
    return case.normal(shape), case.positive(along, dtype), case.normal(along, dtype), dtype


@each({f"{name} {phase}": name for name in list(NORMS)[:4] for phase in ("TRAINING", "INFERENCE")})
def forward(case, label, name):
    (x, values), (s, scale), (b, bias), _ = norm_operands(case, name)
    phase = getattr(case.cudnn.norm_forward_phase, label.split()[1])
    y, *statistics = getattr(case.graph, name)(
        norm_forward_phase=phase,
        input=x,
        scale=s,
        bias=b,
        epsilon=case.number(EPSILON, values.ndim),
    )
    expected, *wanted = (each for each in normed(name, values, scale, bias) if each is not None)
    case.output(y, expected)
    if "INFERENCE" in label:
        assert statistics == [None] * len(wanted)
    for tensor, each_value in zip(filter(None, statistics), wanted, strict=False):
        case.output(tensor, each_value, FLOAT)


@program
def batchnorm_with_running_statistics(case):
    (x, values), (s, scale), (b, bias), _ = norm_operands(case, "batchnorm")
    (m, old_mean), (v, old_var) = case.normal(CHANNELS, FLOAT), case.positive(CHANNELS, FLOAT)
    y, *others = case.graph.batchnorm(
        input=x,
        scale=s,
        bias=b,
        in_running_mean=m,
        in_running_var=v,
        epsilon=case.number(EPSILON),
        momentum=case.number(0.25),
    )
    expected, mean, rstd = normed("batchnorm", values, scale, bias)
    running = old_mean.lerp(mean, 0.25), old_var.lerp(values.var((0, 2, 3), keepdim=True), 0.25)
    case.output(y, expected)
    for tensor, wanted in zip(others, (mean, rstd, *running), strict=True):
        case.output(tensor, wanted, FLOAT)
    case.pack[others[2]], case.pack[others[3]] = case.pack[m], case.pack[v]  # updated in place


@program
def batchnorm_inference(case):
    (x, values), (s, scale), (b, bias), _ = norm_operands(case, "batchnorm")
    (m, mean), (r, rstd) = case.normal(CHANNELS, FLOAT), case.positive(CHANNELS, FLOAT)
    y = case.graph.batchnorm_inference(input=x, mean=m, inv_variance=r, scale=s, bias=b)
    case.output(y, (values - mean) * rstd * scale + bias)


@program
def batchnorm_inference_then_relu_and_batchnorm_backward(case):
    g, ((x, values), (s, scale), (b, bias), _) = case.graph, norm_operands(case, "batchnorm")
    y, mean, rstd = normed("batchnorm", values, scale, bias)
    saved = {"mean": mean, "inv_variance": rstd}
    saved = {name: case.given(each_value.detach(), FLOAT)[0] for name, each_value in saved.items()}
    dy, seeds = case.normal(IMAGE, scale=0.3)
    again = g.batchnorm_inference(input=x, scale=s, bias=b, **saved)
    masked = g.relu_backward(loss=dy, input=again).set_data_type(case.cudnn.data_type.HALF)
    found = g.batchnorm_backward(grad=masked, input=x, scale=s, **saved)
    wanted = gradients(y.relu(), seeds, values, scale, bias)
    for tensor, each_value, dtype in zip(found, wanted, (HALF, FLOAT, FLOAT), strict=True):
        case.output(tensor, each_value, dtype)


@each(NORMS)
def gradient(case, name, _):
    (x, values), (s, scale), (b, bias), dtype = norm_operands(case, name)
    del case.pack[b]
    y, mean, rstd = normed(name, values, scale, bias)
    dy, seeds = case.normal(values.shape, scale=0.3)
    saved = {"has_dbias": True} if mean is None else {"mean": case.given(mean.detach(), FLOAT)[0]}
    saved["inv_variance"] = case.given(rstd.detach(), FLOAT)[0]
    dx, *others = getattr(case.graph, f"{name}_backward")(grad=dy, input=x, scale=s, **saved)
    wanted, *rest = gradients(y, seeds, values, scale, bias)
    case.output(dx, wanted)
    for tensor, each_value in zip(others, rest, strict=True):
        case.output(tensor, each_value, dtype)


@program
def residual_and_layernorm(case):
    (x, values), (s, scale), (b, bias), _ = norm_operands(case, "layernorm")
    r, residual = case.normal(values.shape)
    total = case.graph.add(x, r)
    phase = case.cudnn.norm_forward_phase.INFERENCE
    y, _, _ = case.graph.layernorm(
        norm_forward_phase=phase, input=total, scale=s, bias=b, epsilon=case.number(EPSILON)
    )
    case.output(total, values + residual)
    case.output(y, normed("layernorm", values + residual, scale, bias)[0])
