"""A model as a graph of ours, through `torch.export`.

The lowerings run once, on symbols for the sizes that vary. `storing` then makes their calls again
on a graph with Dims.
"""

import inspect
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node, map_arg

import fuseplan as fp
from fuseplan import symbolic
from fuseplan.frontends import trees
from fuseplan.frontends.pytorch import internals, layouts, nodes
from fuseplan.frontends.pytorch.examples import examples, hint, order_of
from fuseplan.frontends.pytorch.nodes import Translated
from fuseplan.frontends.pytorch.storable import STORABLE, decompositions
from fuseplan.frontends.storing import Lowered
from fuseplan.frontends.trees import Tree
from fuseplan.graph.sizes import Size

DEFAULT_MAX = 1024  # of a size that is given no bound, unless its example is larger

ON_SIZES: dict[object, Callable[..., object]] = {
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
    torch.sym_max: symbolic.maximum,
    torch.sym_min: symbolic.minimum,
    torch.sym_float: lambda size: size * 1.0,
    internals.SYM_SQRT: fp.sqrt,
    torch.sym_not: operator.not_,
}
# The Dims' ranges, and the guards that comparisons leave, do what these do.
CHECKS = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range")


def export(
    model: torch.nn.Module,
    args: Sequence[object],
    dynamic_shapes: Tree = None,
    kwargs: Mapping[str, object] | None = None,
) -> fp.Graph:
    """The model's forward pass, with its weights as constants. The arguments are those of
    `torch.export.export`, and a size in `dynamic_shapes` may be an `fp.Dim` too."""
    args = (args,) if torch.is_tensor(args) else tuple(args)
    shapes = trees.mapped(dynamic_shapes, _in_pytorchs_terms({}))
    with torch.no_grad():
        program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
        program = program.run_decompositions(decompositions())
    layouts.loosen_views(program.graph)
    _check(program)
    lowered, values = Lowered(), dict[Node, Translated]()
    names = [*_dim_names(model, args, kwargs or {}, shapes)]
    specs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    weights: dict[object, Translated] = {}
    for node, spec in specs:
        if spec.kind is InputKind.USER_INPUT and examples(node):
            values[node] = _input(lowered, program, node, names.pop(0))
        elif spec.kind is InputKind.USER_INPUT:
            values[node] = _fixed(node)
        elif node.users:
            x = (program.state_dict | program.constants)[spec.target].detach()
            key = x.data_ptr(), x.shape, x.stride(), x.dtype  # tied weights are stored once
            if key not in weights:
                weights[key] = lowered.constant(spec.target, x.clone())
            values[node] = weights[key]
    for node in program.graph.nodes:
        if node.op == "call_function" and not _name(node).startswith(CHECKS):
            with lowered.at(_place(node)):
                values[node] = lowered.checked(_lower(node, values.__getitem__))
    results = zip(_output_names(program), program.graph.output_node().args[0], strict=True)
    tensors = {name: node for name, node in results if isinstance(node, Node) and examples(node)}
    return lowered.graph({name: (values[x], order_of(*examples(x))) for name, x in tensors.items()})


def _in_pytorchs_terms(known: dict[str, object]) -> Callable[[object], object]:
    def convert(size: object) -> object:
        if not isinstance(size, fp.Dim):
            return size
        return known.setdefault(size.name, torch.export.Dim(size.name, max=size.max))

    return convert


def _name(node: Node) -> str:
    return str(nodes.op_of(node).__name__)


def _place(node: Node) -> str:
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return _name(node) + (f" in {modules[-1]}" if modules else "")


def _is_on_sizes(node: Node) -> bool:
    is_operator = getattr(node.target, "__module__", "") == "_operator"
    return node.target in ON_SIZES or (is_operator and node.target is not operator.getitem)


def _check(program: ExportedProgram) -> None:
    outputs = program.graph_signature.output_specs
    if changed := [spec.target for spec in outputs if spec.kind is not OutputKind.USER_OUTPUT]:
        raise fp.GraphError(
            f"the model changes {', '.join(map(repr, changed[:3]))}, and a graph has no state."
            " Call model.eval(), or return the new values."
        )
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    missing = Counter(
        _name(node)
        for node in calls
        if not (nodes.lowering_of(node, STORABLE) or node.target is operator.getitem)
        and not (_is_on_sizes(node) or _name(node).startswith(CHECKS))
    )
    if missing:
        listed = ", ".join(f"{count} {name}" for name, count in missing.items())
        raise fp.GraphError(
            f"the model has ops that cannot be exported: {listed}. Write them with others, or call"
            " model.eval() if they are dropout's. torch.compile would leave them to PyTorch."
        )


def _dim_names(
    model: torch.nn.Module, args: Sequence[object], kwargs: Mapping[str, object], shapes: Tree
) -> Iterator[dict[int, str]]:
    """For each tensor among the arguments, what the user has called its axes."""

    def within(value: Tree, spec: Tree) -> Iterator[dict[int, str]]:
        if torch.is_tensor(value):
            axes = spec.items() if isinstance(spec, dict) else enumerate(spec or ())
            yield {axis: dim.__name__ for axis, dim in axes if hasattr(dim, "__name__")}
        elif isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from within(item, spec and spec[key])
        else:
            yield from ({} for leaf in internals.tree_leaves(value) if torch.is_tensor(leaf))

    by_name = inspect.signature(model.forward).bind_partial(*args).arguments | dict(kwargs)
    if isinstance(shapes, list | tuple):
        shapes = dict(zip(by_name, shapes, strict=False))
    for name, value in by_name.items():
        yield from within(value, shapes.get(name) if isinstance(shapes, dict) else None)


def _input(
    lowered: Lowered, program: ExportedProgram, node: Node, names: Mapping[int, str]
) -> Translated:
    (example,) = examples(node)

    def size(axis: int, given: int | torch.SymInt) -> int:
        if isinstance(given, int) or not given.node.expr.free_symbols:
            return hint(given)
        bounds = program.range_constraints[given.node.expr]
        most = int(bounds.upper) if bounds.upper.is_Integer else max(DEFAULT_MAX, hint(given))
        name = names.get(axis, names.get(axis - example.ndim, f"{node.name}.shape[{axis}]"))
        return lowered.size(given.node.expr, name, hint(given), int(bounds.lower), most)

    shape = [size(*pair) for pair in enumerate(example.shape)]
    return lowered.input(node.name, shape, example.dtype, order_of(example))


def _fixed(node: Node) -> object:
    if isinstance(value := node.meta["val"], torch.SymInt):
        raise fp.GraphError(f"the number {node.name!r} cannot vary. Pass a tensor of that size.")
    return value


def _lower(node: Node, find: Callable[[Node], Translated]) -> Translated:
    if not _is_on_sizes(node):
        return nodes.lower(node, find, STORABLE)
    operands = map_arg(node.args, find)
    if isinstance(node.meta.get("val"), torch.SymFloat):  # then it is computed with each call
        operands = [x if isinstance(x, fp.Tensor | float) else Size(x) for x in operands]
    return ON_SIZES.get(node.target, node.target)(*operands)


def _output_names(program: ExportedProgram) -> Iterator[str]:
    """The keys or fields that lead to each, or else "output" and its place."""
    taken = set(program.graph_signature.user_inputs)
    for keys in internals.leaf_paths(program.call_spec.out_spec):
        is_named = bool(keys) and isinstance(keys[0], str) and keys[0] not in taken
        yield "_".join(map(str, keys if is_named else ("output", *keys)))
