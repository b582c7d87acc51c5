"""cpu.reduce: reductions, norms and softmax. Vectors lie along a row, or across a panel of rows."""

import math

from fuseplan.engines import programs
from fuseplan.engines.contract import SPLITS, Config, Engine
from fuseplan.engines.cpu import machine, reduce_kernel, tiles
from fuseplan.engines.cpu.kernel import Launch
from fuseplan.engines.cpu.reduce_kernel import KEPT_BYTES, LONGEST_KEPT, Knobs
from fuseplan.fusion.problems import Access, Contraction, Problem, Reduction
from fuseplan.fusion.rewrite import as_reduction, in_two_stages, split_reduction
from fuseplan.layout import ceil_div, round_up
from fuseplan.runtime.steps import CPU_SCRATCH, Step, Target

SHORTEST_RUN = 8  # below this, vectors along it are mostly empty
# Below these, a row takes longer to fold across a vector's lanes than to gather into one lane.
SHORTEST_ROW, SHORTEST_SEARCHED = 16, 65
LONGEST_RUN = 64  # of a row that is folded in strands; no panel is narrower
WIDEST_PANEL = 4096
# In elements. Never a function of the thread count, so that results are not either.
SPLIT_LENGTH = 1 << 17


class Reduce(Engine):
    name, device, general, notes = "cpu.reduce", "cpu", True, machine.NOTES
    features = programs.FEATURES | {"accumulators", "prologues"}
    is_symbolic = True

    def configs(self, given: Problem, target: Target) -> list[Config] | str:
        problem = as_reduction(given)
        if problem is None:
            return "it takes reductions and products with a vector only"
        moving = problem.body.traffic(problem.kept + problem.reduced) / machine.BYTES_PER_SECOND
        if isinstance(given, Contraction) and given.prologues:  # these may be bound by arithmetic
            moving += 0.1 * given.products * len(problem.body.program.instructions) / machine.CLOCK
        width = 1 if _along_rows(problem) else min(problem.kept[-1], WIDEST_PANEL)
        splits = min(64, problem.length * width // SPLIT_LENGTH, problem.length // 32)
        if (
            problem.rows // width >= 16
            or splits < 2
            or not programs.can_split(programs.row_sweeps(problem))
        ):
            return [Config({SPLITS: 1}, machine.CALL + moving)]
        size = split_reduction(problem, splits, 0).workspace
        return [
            Config({SPLITS: splits}, 2 * machine.CALL + moving, workspace=size),
            Config({SPLITS: 1}, machine.CALL + 2 * moving),
        ]

    def steps(self, given: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        problem = as_reduction(given)
        assert problem is not None
        splits = config.knobs[SPLITS]
        if splits == 1:
            return [reduction_step(problem, target)]
        first, second = in_two_stages(problem, splits, workspace)
        return [reduction_step(first, target, splits), reduction_step(second, target)]


def _along_rows(problem: Reduction) -> bool:
    if not problem.along_rows or problem.reduced[-1] < SHORTEST_RUN <= problem.kept[-1]:
        return False
    steps = problem.body.program.instructions
    finds_position = any(step.op == "reduce" and len(step.args) > 1 for step in steps)
    is_short = problem.length < (SHORTEST_SEARCHED if finds_position else SHORTEST_ROW)
    return not (is_short and problem.kept[-1] >= SHORTEST_ROW)


def _in_strands(problem: Reduction) -> Reduction | None:
    """Where rows interleave in short runs, as groups of channels do in channels-last memory, each
    place in a run is a row by itself: a strand. The kernel joins the strands of each run."""
    *outer, run = problem.reduced
    if not outer or not problem.along_rows or run > LONGEST_RUN or problem.kept[-1] == 1:
        return None
    axis = len(problem.kept) - 1
    if any(x.strides[axis] != run * x.strides[-1] for x in problem.body.accesses):
        return None

    def moved(x: Access) -> Access:
        return x.moved([*x.strides[:axis], x.strides[-1], *x.strides[axis + 1 : -1]])

    kept = (*problem.kept[:-1], problem.kept[-1] * run)
    return Reduction(kept, tuple(outer), problem.body.remap(moved), along_rows=False)


def reduction_step(given: Reduction, target: Target, splits: int = 1) -> Step:
    stranded = _in_strands(given) if splits == 1 else None
    problem, strands = (stranded, given.reduced[-1]) if stranded else (given, 1)
    launch = Launch(problem.body)
    span = ceil_div(problem.length, splits)
    sweeps = programs.row_sweeps(problem)
    rows = max(1, tiles.task_size(problem.rows * span, target) // span)
    grid, panel, width = problem.kept, 0, 1
    if not _along_rows(problem):
        # Each instruction may need two cells of 8 bytes for each row of a panel.
        room = CPU_SCRATCH // (16 * len(problem.body.program.instructions))
        panel = min(WIDEST_PANEL, room // 64 * 64)
        # Later sweeps should find the panel in the cache, and every thread should get one.
        cached = panel if len(sweeps.sweeps) == 1 else (1 << 17) // span
        width = min(panel, round_up(max(1, min(cached, problem.rows // target.cores)), 64))
        width = width // strands * strands
        grid = (*grid[:-1], ceil_div(grid[-1], width))
    share = max(1, rows // min(width, problem.kept[-1]))
    launch.numbers(
        grid=grid, count=math.prod(grid), share=share, width=width, edge=problem.kept[-1]
    )
    launch.numbers(reduced=problem.reduced, length=problem.length, span=span, strands=strands)
    reused, kept = programs.reusing(problem.body.program, sweeps)
    if panel or span > LONGEST_KEPT or len(kept) * KEPT_BYTES > CPU_SCRATCH:
        reused, kept = sweeps, frozenset()
    knobs = Knobs(reused, splits > 1, panel, kept, stranded is not None)
    return launch.step(
        Reduce.name, reduce_kernel.write, knobs, ceil_div(math.prod(grid), share), target
    )
