"""The entry point that `torch.compile(model, backend="fuseplan")` finds."""

import functools
from collections import Counter, deque
from collections.abc import Callable, Sequence

from functorch.compile import make_boxed_func
from torch.fx import GraphModule

from fuseplan import settings
from fuseplan.frontends.pytorch import (
    attention,
    complex_pairs,
    decompositions,
    host_numbers,
    internals,
    layouts,
    nodes,
    randomness,
    saving,
    slices,
    symbols,
    upsampling,
)
from fuseplan.frontends.pytorch.autograd import once_differentiable
from fuseplan.frontends.pytorch.examples import is_static
from fuseplan.frontends.pytorch.partition import Partition
from fuseplan.frontends.pytorch.region import Options
from fuseplan.planning.filters import check_build_options
from fuseplan.runtime.arrays.meta import Array

SPELLINGS = upsampling.SPELLINGS | attention.SPELLINGS

_compiled: deque[tuple[str, Partition]] = deque(maxlen=64)


def backend(
    module: GraphModule,
    inputs: Sequence[object],
    options: Options | None = None,
    mode: str | None = None,
) -> Callable[..., Sequence[Array]]:
    """`options` are those of `Graph.build`, and "freeze", which makes weights constants."""
    options = dict(options or {})
    if mode is not None:
        options.setdefault("tune", mode.startswith("max-autotune"))
    # A write to a subclass, such as a DTensor, leaves no trace on the tensors inside it.
    has_subclass = any(map(internals.is_traceable_wrapper_subclass, inputs))
    freeze = options.pop("freeze", False) and not has_subclass
    check_build_options(options)
    handed_back = set() if has_subclass else layouts.handed_back(inputs)
    compile_as = functools.partial(_compile, options, freeze, handed_back, len(inputs))
    compiler = internals.aot_autograd(
        inference_compiler=functools.partial(compile_as, "inference"),
        fw_compiler=functools.partial(compile_as, "forward"),
        bw_compiler=functools.partial(compile_as, "backward"),
        decompositions=decompositions.table(),
        partition_fn=saving.partition,
        keep_inference_input_mutations=True,
    )
    _respell(module)
    compiled: Callable[..., Sequence[Array]] = compiler(module, inputs)
    return compiled


def _respell(module: GraphModule) -> None:
    """In the graph that Dynamo gives, before PyTorch takes those calls apart."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function":
                    node.target = SPELLINGS.get(node.target, node.target)
            part.recompile()


def _compile(
    options: Options,
    freeze: bool,
    handed_back: set[int],
    count: int,  # of the inputs that Dynamo gave
    role: str,
    module: GraphModule,
    inputs: Sequence[object],
) -> object:
    facts = None if role == "backward" else internals.forward_metadata()
    if facts:
        facts.bw_donated_idxs = []  # we overwrite no saved tensor, so retain_graph can stay legal
        layouts.accept_aligned_gradients(facts)
    placeholders, frozen = module.graph.find_nodes(op="placeholder"), set()
    if facts and freeze and role == "inference":
        changing = set(facts.mutated_inp_runtime_indices)
        frozen = {placeholders[i] for i in facts.static_input_indices if i not in changing}
        frozen -= {node.args[0] for node in module.graph.nodes if internals.is_mutating(node)}
        frozen = set(filter(is_static, frozen))
    results = len(module.graph.output_node().args[0])
    if facts:
        unpinned = set(range(facts.num_forward, results))
    else:  # if inputs that alias were merged, the gradients have other places
        unpinned = handed_back if results == count else set()
    host_numbers.fold(module)
    upsampling.restore(module)
    complex_pairs.rewrite(module.graph)
    slices.concatenate_gradients(module.graph)
    symbols.compute_sizes(module.graph)
    randomness.draw_at_once(module.graph)
    partition = Partition(module, frozen, unpinned, role == "backward", options)
    _compiled.append((role, partition))
    settings.log.info("%s", "\n".join(_describe(role, partition)))
    run = partition.module.forward
    return make_boxed_func(once_differentiable(run) if role == "backward" else run)


def report() -> str:
    """What runs where, and why, in the graphs that were compiled last."""
    graphs = list(_compiled)
    lines = [line for role, partition in graphs for line in _describe(role, partition)]
    return "\n".join([_totals([partition for _, partition in graphs]), *lines])


def _totals(partitions: Sequence[Partition]) -> str:
    """A region that has declined every call counts as PyTorch's."""
    regions = [region for partition in partitions for region in partition.regions]
    kernels = sum(len(region.latest.kernels) for region in regions if region.latest)
    left = Counter(nodes.op_of(node).__name__ for each in partitions for node in each.left)
    for region in regions:
        left.update(region.ops if region.has_only_declined else ())
    count = sum(not region.has_only_declined for region in regions)
    listed = ", ".join(f"{n} {op}" for op, n in left.most_common())
    line = f"In all: {count} region(s), {kernels} kernel(s), {left.total()} op(s) left to PyTorch"
    return f"{line} ({listed})" if listed else line


def _describe(role: str, partition: Partition) -> list[str]:
    lines = [f"{role} graph:", *(line for each in partition.regions for line in each.describe())]
    left = Counter((nodes.op_of(node).__name__, why) for node, why in partition.left.items())
    return lines + [f"  PyTorch: {n} {op} ({why})" for (op, why), n in left.items()]
