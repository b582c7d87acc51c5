"""The graphs that the command line offers, written with the public API."""

import math
from argparse import Namespace
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

import fuseplan as fp
from fuseplan.dtypes import DTypeLike, NumPyArray
from fuseplan.frontends.cli.flags import UsageError
from fuseplan.graph.calls import Tensor
from fuseplan.graph.graph import Graph
from fuseplan.graph.node import INPUT, ancestors
from fuseplan.graph.ops.indexing import CHECK_INDEX
from fuseplan.layout import Shape, Strides, dense_strides
from fuseplan.planning.trials import laid_out, random_values
from fuseplan.runtime.arrays.meta import Array

EPSILON = 0.001
LEAKY_SLOPE = 0.3
Maker: TypeAlias = Callable[[NumPyArray], NumPyArray]  # of data, from normal noise
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "ConvAddBiasRelu": fp.relu,
    "ConvBiasElu": fp.elu,
    "ConvBiasRelu6": fp.relu6,
    "ConvBiasLeakyRelu": lambda x: fp.leaky_relu(x, LEAKY_SLOPE),
    "MatMulBiasTanh": fp.tanh,
    "MatMulBiasSigmoid": fp.sigmoid,
    "MatMulBiasGeluExact": fp.gelu,
}


class Problem:
    """A graph, and how to make data for it. The data is made only if the graph runs."""

    def __init__(self, name: str, graph: Graph, operations: int = 0) -> None:
        self.name, self.graph, self.operations = name, graph, operations
        self.makers: dict[str, Maker] = {}
        self.given: dict[str, Array] = {}

    def values(self) -> dict[str, Array]:
        found = {name: self.given.get(name, 1) for name in self.graph.scalars}
        indices = _index_inputs(self.graph)
        for seed, (name, port) in enumerate(self.graph.inputs.items()):
            if name in self.graph.constants:
                continue
            data = self.given.get(name)
            if data is None:
                data = random_values(port.shape, port.dtype, seed, scale=name not in indices)
                is_adjusted = name in self.makers and (port.dtype.is_float or name == "indices")
                data = self.makers[name](data.astype(np.float64)) if is_adjusted else data
            found[name] = laid_out(data, port.shape, port.strides, port.dtype)
        return found


def _index_inputs(graph: Graph) -> set[str]:
    """The integer inputs that indices are made from. Zeros are likely to be in range."""
    nodes = ancestors(port.node for port in graph.outputs.values())
    sources = ancestors(node for node in nodes if node.op is CHECK_INDEX)
    return {node.attrs["name"] for node in sources if node.op is INPUT and node.dtype.is_integer}


class Drafter:
    """Declares tensors in the type and layout that the flags ask for."""

    def __init__(self, options: Namespace, name: str) -> None:
        self.options, self.layout = options, options.data_format
        self.problem = Problem(f"{name}Graph", fp.Graph())

    def input(
        self,
        name: str,
        shape: Shape,
        maker: Maker | None = None,
        dtype: DTypeLike = None,
        strides: Strides | None = None,
    ) -> Tensor:
        if maker:
            self.problem.makers[name] = maker
        dtype, layout = dtype or self.options.data_type, self.layout if strides is None else None
        return self.problem.graph.input(name, shape, dtype, layout=layout, strides=strides)

    def weights(
        self, name: str, shape: Shape, terms: int, strides: Strides | None = None
    ) -> Tensor:
        """Scaled so that a sum of this many products stays near 1."""
        return self.input(
            name, shape, lambda noise: noise / math.sqrt(max(terms, 1)), strides=strides
        )

    def bias(self, name: str, y: Tensor, axis: int, maker: Maker | None = None) -> Tensor:
        shape = self.options.bias or tuple(n if a == axis else 1 for a, n in enumerate(y.shape))
        pairs = zip(shape[::-1], y.shape[::-1], strict=False)
        if len(shape) > y.ndim or any(size not in (1, full) for size, full in pairs):
            raise UsageError(
                f"-bias {shape} does not broadcast to the output {y.shape}."
                " Each size must match or be 1."
            )
        return self.input(name, shape, maker)

    def finish(self, name: str, result: Tensor, *also_accepted: Shape) -> Problem:
        if self.options.output not in (None, result.shape, *also_accepted):
            raise UsageError(
                f"-output is {self.options.output}, but the other flags give {result.shape}."
            )
        self.problem.graph.output(name, result, layout=self.layout)
        return self.problem


def conv(options: Namespace) -> Problem:
    name = options.graph_index
    draft = Drafter(options, name)
    geometry = {key: getattr(options, key) for key in ("stride", "padding", "dilation", "groups")}
    trial = fp.Graph()
    shape = fp.conv(
        trial.input("-input", options.input), trial.input("-filter", options.filter), **geometry
    ).shape
    terms = math.prod(options.filter[1:])
    draft.problem.operations = 2 * math.prod(shape) * terms

    if name == "ConvBwdFilter":
        x = draft.input("x", options.input)
        dy = draft.weights("dy", shape, shape[0] * math.prod(shape[2:]))
        return draft.finish("dw", fp.conv_wgrad(x, dy, options.filter, **geometry), shape)
    if name == "ConvBwdData":
        dy, w = draft.input("dy", shape), draft.weights("w", options.filter, terms)
        return draft.finish("dx", fp.conv_dgrad(dy, w, options.input, **geometry), shape)

    x, w = draft.input("x", options.input), draft.weights("w", options.filter, terms)
    y = fp.conv(x, w, **geometry)
    if name == "ConvAddBiasRelu":
        y = y + draft.input("z", shape)
    if name == "ConvBn":
        mean = draft.bias("mean", y, 1)
        variance = draft.bias("variance", y, 1, lambda noise: 0.5 + np.abs(noise))
        draft.problem.given["eps"] = EPSILON
        normed = (y - mean) * fp.rsqrt(variance + draft.problem.graph.scalar("eps"))
        y = normed * draft.bias("gamma", y, 1) + draft.bias("beta", y, 1)
    elif name != "ConvFwd":
        y = ACTIVATIONS[name](y + draft.bias("bias", y, 1))
    return draft.finish("y", y)


def matmul(options: Namespace) -> Problem:
    draft = Drafter(options, options.graph_index)
    draft.layout = "row_major"
    if min(len(options.a), len(options.b)) < 2:
        raise UsageError(f"-a {options.a} and -b {options.b} each need at least two dims.")

    def strides(shape: Shape, transposed: int) -> tuple[int, ...]:
        *batch, rows, columns = range(len(shape))
        return dense_strides(shape, [*batch, columns, rows] if transposed else None)

    a = draft.input("a", options.a, strides=strides(options.a, options.transpose_a))
    b_strides = strides(options.b, options.transpose_b)
    y = a @ draft.weights("b", options.b, options.b[-2], strides=b_strides)
    draft.problem.operations = 2 * math.prod(y.shape) * options.a[-1]
    if options.graph_index in ACTIVATIONS:
        y = ACTIVATIONS[options.graph_index](y + draft.bias("bias", y, y.ndim - 1))
    return draft.finish("y", y)


def pool(options: Namespace) -> Problem:
    name = options.graph_index
    draft = Drafter(options, name)
    geometry = {key: getattr(options, key) for key in ("window", "stride", "padding")}
    if name == "AvgPoolFwd":
        return draft.finish(
            "y", fp.avg_pool(draft.input("x", options.input), count_padding=False, **geometry)
        )
    if name == "MaxPoolFwd":
        return draft.finish("y", fp.max_pool(draft.input("x", options.input), **geometry))

    forward = fp.Graph()
    x = forward.input("x", options.input)
    forward.output("indices", fp.max_pool(x, return_indices=True, **geometry)[1])
    shape = forward.outputs["indices"].shape
    dy = draft.input("dy", shape)
    if name == "AvgPoolBwd":
        return draft.finish(
            "dx", fp.avg_pool_backward(dy, options.input, count_padding=False, **geometry), shape
        )

    def real_indices(_: NumPyArray) -> NumPyArray:
        return fp.reference(forward, {"x": random_values(x.shape, x.dtype, seed=9)})["indices"]

    indices = draft.input("indices", shape, real_indices, dtype="int64")
    return draft.finish("dx", fp.max_pool_backward(dy, indices, options.input, **geometry), shape)


def reduce(options: Namespace) -> Problem:
    draft = Drafter(options, f"Reduce{options.op.capitalize()}")
    # Data that neither cancels nor overflows, so that the check means something.
    center, spread = (1, 2.0**-10) if options.op == "prod" else (0.001, 0.001)
    x = draft.input("x", options.input, lambda noise: center + spread * noise)
    draft.layout = "row_major"
    return draft.finish("y", getattr(fp, options.op)(x, axis=options.axis))
