"""One node of a captured graph: whether we can run it, and what it is in our ops."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node, map_arg

import fuseplan as fp
from fuseplan.dtypes import as_dtype
from fuseplan.frontends.pytorch.attention import ATTENTION
from fuseplan.frontends.pytorch.complex_pairs import COMPLEX
from fuseplan.frontends.pytorch.contractions import CONVOLUTIONS, MATMULS
from fuseplan.frontends.pytorch.examples import examples, hint, is_filler, is_plain
from fuseplan.frontends.pytorch.flex import FLEX
from fuseplan.frontends.pytorch.indexing import INDEXED_VIEWS, INDEXING
from fuseplan.frontends.pytorch.internals import is_mutating
from fuseplan.frontends.pytorch.losses import LOSSES
from fuseplan.frontends.pytorch.lowering import Lowering, Lowerings, aten
from fuseplan.frontends.pytorch.narrow import GROUPED, NARROW
from fuseplan.frontends.pytorch.norms import NORMS
from fuseplan.frontends.pytorch.pointwise import CASTS, POINTWISE
from fuseplan.frontends.pytorch.pooling import POOLING
from fuseplan.frontends.pytorch.promotion import converted, truncated
from fuseplan.frontends.pytorch.randomness import RANDOMNESS
from fuseplan.frontends.pytorch.reductions import REDUCTIONS
from fuseplan.frontends.pytorch.registered import FUSED
from fuseplan.frontends.pytorch.resampling import RESAMPLING
from fuseplan.frontends.pytorch.sources import SOURCES
from fuseplan.frontends.pytorch.views import JOINS, VIEWS
from fuseplan.graph.calls import Tensor
from fuseplan.graph.sizes import Size
from fuseplan.symbolic import SymInt

# What a node is in our terms: a tensor, a size or a list of tensors, as its op has it.
Translated: TypeAlias = Any

LOWERINGS: Lowerings = SOURCES | RANDOMNESS | VIEWS | JOINS | INDEXED_VIEWS | INDEXING | POINTWISE
LOWERINGS |= COMPLEX | REDUCTIONS | NORMS | LOSSES | POOLING | RESAMPLING
LOWERINGS |= CONVOLUTIONS | MATMULS | NARROW | GROUPED | ATTENTION | FLEX | FUSED
# The place of an operand that is first converted to the result's type.
CONVERTING = dict.fromkeys((*CASTS, aten.sum, aten.prod, aten.cumsum, aten.cumprod), 0)
CONVERTING |= dict.fromkeys((aten.copy, aten.copy_), 1)


def op_of(node: Node) -> torch.fx.node.Target:
    return getattr(node.target, "overloadpacket", node.target)


def lowering_of(node: Node, lowerings: Lowerings = LOWERINGS) -> Lowering | None:
    return lowerings.get(op_of(node)) or lowerings.get(str(op_of(node)))


def _subgraph(node: Node) -> GraphModule | None:
    """That an op takes as a function."""
    found = node.op == "get_attr" and operator.attrgetter(node.target)(node.graph.owning_module)
    return found if isinstance(found, GraphModule) else None


def is_view(node: Node) -> bool:
    """Or something else that costs nothing."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return op_of(node) in VIEWS or op_of(node) in INDEXED_VIEWS or _subgraph(node) is not None


def overwrites(node: Node) -> bool:
    """Whether it gives an input its new value. A captured graph ends with those."""
    return node.target is aten.copy_.default and node.args[0].op == "placeholder"


def is_source(node: Node) -> bool:
    return op_of(node) in SOURCES


def lower(
    node: Node, find: Callable[[Node], Translated], lowerings: Lowerings = LOWERINGS
) -> Translated:
    """A node's results as our tensors, given those of its inputs. A GraphError if it has none."""
    if node.target is operator.getitem:
        return find(node.args[0])[node.args[1]]
    if module := _subgraph(node):
        return functools.partial(_applied, module)
    if not (lowering := lowering_of(node, lowerings)):
        raise fp.GraphError(f"fuseplan has no op {op_of(node)}.")
    try:
        return _lowered(node, find, lowering)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        # An overload with other parameters, or values that its lowering has no form for.
        raise fp.GraphError(f"fuseplan has no such form of it: {error}") from error


def _applied(module: GraphModule, *args: Translated) -> Translated:
    values = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
    *steps, output = (node for node in module.graph.nodes if node not in values)
    for node in steps:
        values[node] = lower(node, values.__getitem__)
    return map_arg(output.args[0], values.__getitem__)


def _lowered(node: Node, find: Callable[[Node], Translated], lowering: Lowering) -> Translated:
    def operand(other: Node) -> Translated:
        value = find(other)  # a size that is computed with must not end up in the binary
        computes = op_of(node) in POINTWISE or (is_source(node) and other in node.args)
        return Size(value) if type(value) in (int, SymInt) and computes else value

    args, kwargs = map_arg(node.args, operand), map_arg(node.kwargs, operand)
    expected = node.meta["val"]
    if kwargs.get("pin_memory"):
        raise fp.GraphError("its result is in pinned memory.")
    kwargs = {"dtype": expected.dtype} if is_source(node) else kwargs
    if (place := CONVERTING.get(op_of(node))) is not None:
        args = (*args[:place], truncated(args[place], expected), *args[place + 1 :])
    results: Translated = lowering(*args, **kwargs)
    if not isinstance(expected, list | tuple):
        return _like(results, expected)
    return [_like(result, example) for result, example in zip(results, expected, strict=False)]


def _like(result: Tensor | None, example: torch.Tensor | None) -> Tensor | None:
    """PyTorch keeps some results in a narrower type, or flat. One that it leaves empty is None."""
    if example is None or result is None:
        return None
    if is_filler(example) and 0 not in result.shape:
        return None
    dtype = as_dtype(example.dtype, "a result")
    result = converted(result, dtype)
    if result.node.is_defaulted:  # PyTorch's float32 stays so beside float64
        result = result.astype(dtype)
    return result.reshape(-1) if example.ndim == 1 != result.ndim else result


def _is_fresh(node: Node) -> bool:
    """Whether it is a vector that fills its own memory."""
    is_scattered = op_of(node) is aten.as_strided_scatter
    return _is_fresh(node.args[0]) if is_scattered else op_of(node) is aten.new_zeros


def objection(node: Node) -> str | None:
    """Why PyTorch must run a node, if so. To find out, it is lowered at the traced sizes.

    At other sizes, its region finds out for itself.
    """
    if _subgraph(node):
        return None
    if not lowering_of(node):
        return "fuseplan has no such op"
    if is_mutating(node) and not overwrites(node):
        return "it changes an operand"
    tensors = [each for source in (node, *node.all_input_nodes) for each in examples(source)]
    if len({each.device for each in tensors}) != 1 or tensors[0].device.type not in ("cpu", "cuda"):
        return "its tensors are not all on one CPU or CUDA device"
    if not all(map(is_plain, tensors)):
        return "a tensor is sparse, or its shape depends on data"
    if op_of(node) in (aten.as_strided, aten.as_strided_scatter) and not _is_fresh(node.args[0]):
        return "it depends on how its operand lies in memory"
    if not examples(node):
        return "it gives no tensor"
    graph = fp.Graph()

    def stand_in(source: Node) -> Translated:
        value = source.meta.get("val")
        if _subgraph(source):
            return lower(source, stand_in)
        if isinstance(value, torch.Tensor):
            return graph.input(f"x{len(graph.inputs)}", [*map(hint, value.shape)], value.dtype)
        if not isinstance(hint(value), int):
            raise fp.GraphError(f"{source.name} is neither a tensor nor a size.")
        return hint(value)

    try:
        results = lower(node, stand_in)
    except fp.GraphError as error:
        return str(error).rstrip(".")
    is_single = not isinstance(results, list)
    for user in [node] if is_single else node.users:
        result = results if is_single else results[user.args[1]]
        shape = tuple(hint(size) for each in examples(user) for size in each.shape)
        if result is None and 0 not in shape and examples(user):
            return "we lack one of its results"
        if result is not None and result.shape != shape:
            return f"PyTorch's result has shape {shape}, and ours would not"
    return None
