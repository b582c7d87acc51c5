"""cuda.reduce: reductions, norms and softmax, along rows or across them as the memory lies."""

from fuseplan.engines import programs
from fuseplan.engines.contract import SPLITS, Config, Engine
from fuseplan.engines.cuda import costs, evaluate, gathers
from fuseplan.engines.cuda.reduce_shapes import (
    BUSY_THREADS,
    IN_FLIGHT,
    MOST_KEPT,
    SUMMING_THREADS,
    THREADS,
    Shape,
    clustered,
    lies_like,
    plain_shape,
    shape_of,
    span_of,
    state_bytes,
    stored_body,
    summing_shape,
    vector_axis,
)
from fuseplan.engines.cuda.source import NOTES, Launch, cluster_dims, mode_of
from fuseplan.engines.programs import Mode
from fuseplan.fusion.problems import Contraction, Problem, Reduction
from fuseplan.fusion.rewrite import as_reduction, in_two_stages, split_reduction
from fuseplan.layout import ceil_div, next_power_of_two
from fuseplan.runtime.steps import Address, Step, Target

LONG_SHARE = 2048  # positions of a row for one thread; more are summed in three levels
MOST_PREFETCHED = 16 << 20  # bytes, which the L2 cache keeps
CLUSTERS = ((2, 256), (4, 256), (8, 256), (4, 512), (8, 512))  # blocks, and the lanes of each
CACHED_SHARE = 8  # vectors of a row that the L1 cache keeps for each lane
CLUSTER_TIME = 1e-6  # seconds that its barriers cost


class Reduce(Engine):
    name, device, general, notes = "cuda.reduce", "cuda", True, NOTES
    features = programs.FEATURES | {"accumulators", "prologues", "column sums"}
    is_symbolic = True

    def configs(self, given: Problem, target: Target) -> list[Config] | str:
        problem = as_reduction(given)
        if problem is None:
            return "it takes reductions and products with a vector only"
        floor = costs.memory_time(problem.body.traffic(problem.kept + problem.reduced), target)
        if problem.sums:
            return _summing_configs(problem, floor, target)
        if problem is not given:  # it competes with the other contraction engines
            rates = costs.RATES[self.name]
            floor *= rates.along if problem.along_rows else rates.across
            floor = max(floor, _unpacking_time(given, target))
        shape, plain = shape_of(problem, 1, target), plain_shape(problem)
        if problem is given:
            in_warp = min(shape.lanes, 32) if problem.along_rows else 32
            floor += costs.crossing_time(problem, in_warp, 1, target)

        def unsplit(shape: Shape, slowdown: float) -> float:
            busy = shape.rows * shape.lanes * shape.cluster / (BUSY_THREADS * target.cores)
            return costs.LAUNCH + slowdown * floor / min(1, 2 * busy)

        sweeps = len(programs.row_sweeps(problem).sweeps)
        rereads = problem.along_rows and sweeps > 1 and not shape.chunks
        seconds = unsplit(shape, 1.7 if rereads else 1)
        found = [
            Config({SPLITS: 1}, seconds, is_steady=False),
            Config({"lanes": plain.lanes}, max(unsplit(plain, 1.3 * sweeps), 1.05 * seconds)),
        ]
        if not programs.can_split(programs.row_sweeps(problem)):
            for each in _clustered_shapes(problem, target):
                knobs = {"cluster": each.cluster, "lanes": each.lanes}
                seconds = unsplit(each, _cluster_slowdown(each, sweeps)) + CLUSTER_TIME
                found.append(Config(knobs, seconds, is_steady=False))
            return found
        lanes = min(shape.lanes, THREADS)
        filling = BUSY_THREADS * target.cores // (shape.rows * lanes)
        counts = (min(n * filling, shape.length // (lanes * IN_FLIGHT)) for n in (4, 2, 1))
        whole = (_whole_splits(shape.length, count) for count in counts if count > 1)
        for splits in dict.fromkeys(count for count in whole if count > 1):
            seconds = 1.8 * costs.LAUNCH + floor / min(1, 2 * splits / filling)
            size = split_reduction(problem, splits, 0).workspace
            found.append(Config({SPLITS: splits}, seconds, workspace=size, is_steady=False))
        return found

    def steps(self, given: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        problem = as_reduction(given)
        assert problem is not None
        if problem.sums:
            return _summing_steps(problem, target, workspace)
        if "cluster" in config.knobs:
            shape = clustered(problem, config.knobs["cluster"], config.knobs["lanes"])
            return [_step(problem, shape, 1, shape.length > LONG_SHARE * shape.lanes)]
        if "lanes" in config.knobs:
            return [_step(problem, plain_shape(problem), splits=1, is_long=True)]
        splits = config.knobs[SPLITS]
        if splits == 1:
            return [reduction_step(problem, target, prefetches=problem is not given)]
        first, second = in_two_stages(problem, splits, workspace)
        return [reduction_step(first, target, splits), reduction_step(second, target)]


def _unpacking_time(product: Problem, target: Target) -> float:
    """With narrow weights, arithmetic takes longer than their way from memory."""
    assert isinstance(product, Contraction)
    each = sum(5 + len(x.body.program.instructions) for x in product.prologues)
    return each * float(product.products) / (128 * target.cores * costs.CLOCK)


def _whole_splits(length: int, wanted: int) -> int:
    """None of them empty."""
    return ceil_div(length, span_of(length, wanted))


def _clustered_shapes(problem: Reduction, target: Target) -> list[Shape]:
    """For rows that one block cannot keep."""
    if target.capability != 90 or not problem.along_rows or problem.length <= 512 * MOST_KEPT:
        return []
    return [clustered(problem, *each) for each in CLUSTERS]


def _cluster_slowdown(shape: Shape, sweeps: int) -> float:
    """A small share leaves a block mostly at barriers. A large one leaves the L1 cache, and sooner
    if many small blocks also write their rows."""
    share = float(shape.length) / (shape.cluster * shape.lanes)
    cached = CACHED_SHARE * (0.8 if sweeps > 2 and shape.lanes == THREADS else 1)
    return 1 + shape.cluster / 4 / share + 0.6 * (share > cached)


def _summing_blocks(shape: Shape, target: Target) -> int:
    """As many as fit, unless their sums would be a large part of the traffic."""
    wanted = ceil_div(shape.rows, max(8, shape.threads // shape.lanes))
    return max(2, min(wanted, target.cores * SUMMING_THREADS // shape.threads))


def _summing_configs(problem: Reduction, floor: float, target: Target) -> list[Config] | str:
    assert problem.sums is not None
    shape = summing_shape(problem)
    if shape is None:
        return "its rows are too long for a block to keep their columns' sums"
    blocks = _summing_blocks(shape, target)
    if shape.rows * shape.lanes > LONG_SHARE * blocks * shape.threads:
        return "it has too many rows for a thread to sum its share accurately"
    size = problem.sums.size(blocks)
    busy = blocks * shape.threads / (SUMMING_THREADS * target.cores)
    seconds = 2 * costs.LAUNCH + 1.1 * floor / busy + costs.memory_time(size, target)
    return [Config({}, seconds, workspace=size, is_steady=False)]


def _summing_steps(problem: Reduction, target: Target, workspace: int) -> list[Step]:
    shape = summing_shape(problem)
    assert shape is not None and problem.sums is not None
    blocks = _summing_blocks(shape, target)
    first = _step(problem, shape, splits=1, is_long=False, workspace=workspace)
    return [first._replace(blocks=blocks), short_step(problem.sums.join(blocks, workspace))]


def reduction_step(
    problem: Reduction, target: Target, splits: int = 1, prefetches: bool = False
) -> Step:
    """With several splits, the first kept axis numbers them."""
    shape = shape_of(problem, splits, target)
    is_long = span_of(shape.length, splits) > LONG_SHARE * shape.lanes
    return _step(problem, shape, splits, is_long, prefetches=prefetches)


def short_step(problem: Reduction) -> Step:
    """For a few hundred positions across few rows, where latency is all: each lane loads its
    share at once."""
    chunks = next_power_of_two(ceil_div(problem.length, 32))
    shape = Shape(1, problem.rows, problem.length, lanes=32, threads=THREADS, chunks=chunks)
    return _step(problem, shape, splits=1, is_long=False)


def _matrices(problem: Reduction) -> list[int]:
    """The inputs that have an aligned run of whole vectors for each row."""
    if not problem.along_rows or len(problem.reduced) > 1 or problem.length % 16:
        return []
    inputs = enumerate(problem.body.inputs)
    return [n for n, x in inputs if any(x.strides[:-1]) and x.run_alignment(-1) == 16]


def _step(
    problem: Reduction,
    shape: Shape,
    splits: int,
    is_long: bool,
    workspace: int = 0,
    prefetches: bool = False,
) -> Step:
    sums, body = problem.sums.parts if problem.sums else 0, stored_body(problem)
    axis, space = vector_axis(problem), problem.kept + problem.reduced
    vectors = [size // shape.width if a == axis else size for a, size in enumerate(space)]
    launch = Launch(
        THREADS=shape.threads,
        LANES=shape.lanes,
        WIDTH=shape.width,
        CHUNKS=shape.chunks,
        IN_FLIGHT=shape.in_flight or IN_FLIGHT * (1 if shape.width > 1 else 2),
        KEPT=len(problem.kept),
        ALONG_ROWS=problem.along_rows,
        SPLIT=splits > 1,
        LONG=is_long,
        CLUSTER=shape.cluster,
        SUMS=sums,
        RAGGED=shape.lead is not None,
    )
    if sums:
        launch.field("float*", "summaries", Address(workspace))
    launch.numbers(rows=shape.rows, length=shape.length, span=span_of(shape.length, splits))
    launch.divisors(kept=vectors[: len(problem.kept)], reduced=vectors[len(problem.kept) :])
    modes = [mode_of(access, axis, shape.width) for access in body.accesses]
    if shape.lead is not None:
        lead = body.inputs[shape.lead]
        modes = [
            Mode.CONTIGUOUS if lies_like(lead, x) else Mode.STRIDED if x.strides[-1] else mode
            for x, mode in zip(body.accesses, modes, strict=True)
        ]
    elif not sums:
        body, modes = gathers.in_vectors(body, modes, axis, shape.width)
    launch.body(body, space, modes)
    matrices = _matrices(problem) if prefetches else []
    size = sum(body.inputs[n].dtype.size for n in matrices) * problem.length
    early = MOST_PREFETCHED // (size * (shape.threads // shape.lanes)) if matrices else 0
    launch.numbers(elements=problem.length, early_blocks=early)

    entries = shape.threads // 32 if problem.along_rows else shape.threads * shape.width
    shared = entries * state_bytes(problem) if shape.lanes > 1 else 0
    shared = max(shared, 4 * shape.threads * shape.chunks * shape.width if sums else 0)
    program = evaluate.folding(body.program, programs.row_sweeps(problem), sums)
    blocks = ceil_div(shape.rows, shape.threads // shape.lanes) * shape.cluster
    bounds = f", {SUMMING_THREADS // shape.threads}" if sums else ""
    macros = (
        f"{cluster_dims(shape.cluster)}#define LAUNCH_BOUNDS __launch_bounds__(THREADS{bounds})\n"
        f"#define LEAD {'out0' if shape.lead is None else f'in{shape.lead}'}\n"
        f"#define PREFETCHED {''.join(f', p.in{number}' for number in matrices)}"
    )
    parts = (macros, "cluster.cuh", "states.cuh", "Params", program, "reduce.cuh")
    return launch.step(Reduce.name, parts, blocks, shape.threads, shared)
