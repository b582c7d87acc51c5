"""cpu.attention: attention and its gradients, with an online softmax. It needs no workspace.

This file chooses the sizes; attention_tiles.py shares out the scores, and attention_kernel.py
writes the main loop.
"""

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cpu import attention_kernel, machine
from fuseplan.engines.cpu.attention_tiles import HEADS, KEYS, QUERIES, SCORING, Knobs
from fuseplan.engines.cpu.kernel import Launch
from fuseplan.fusion.problems import Attention, Problem
from fuseplan.layout import ceil_div, round_up
from fuseplan.runtime.steps import Step, Target
from fuseplan.symbolic import maximum, minimum

LARGEST_HEAD = 1024  # its blocks still fit in a task's scratch memory
OWN_BYTES, STEP_BYTES = 128 << 10, 32 << 10  # of one operand
MOST_OWN, LONGEST_STEP, SHORTEST_STEP = 288, 128, 16
FEW_ROWS = 4  # would leave most of a vector's lanes idle


class CpuAttention(Engine):
    name, device, notes = "cpu.attention", "cpu", machine.NOTES
    features, is_symbolic = programs.FEATURES | {"attention"}, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Attention):
            return "it takes attention only"
        if max(problem.size, problem.value_size) > LARGEST_HEAD:
            return f"it takes heads of up to {LARGEST_HEAD} channels"
        knobs = _knobs(problem, target)
        sequences, heads, queries, keys = map(float, problem.space)
        scores = sequences * heads * queries * keys * problem.density
        cycles = scores * (float(problem.depth) / 2 + 10) / knobs.lanes
        moving = float(problem.traffic()) / machine.BYTES_PER_SECOND
        seconds = machine.CALL + cycles / machine.CLOCK + moving
        return [Config({"rows": knobs.own, "columns": knobs.step}, seconds)]

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Attention)
        knobs, (sequences, heads, queries, keys) = _knobs(problem, target), problem.space
        length = (problem.group, queries, keys)[knobs.axis - 1]
        own_heads = heads if knobs.axis == QUERIES else problem.key_shape[1]
        batch = 1 if knobs.is_packed else sequences
        # Even tiles of whole panels, and several for each thread.
        panels = ceil_div(length, knobs.panel)
        wanted = ceil_div(4 * target.cores, batch * own_heads)
        count = maximum(ceil_div(panels, knobs.own // knobs.panel), minimum(wanted, panels))
        height = ceil_div(panels, count) * knobs.panel
        grid = (batch, own_heads, ceil_div(length, height))

        launch = Launch(problem.body)
        launch.body(problem.scoring, SCORING)
        for name, access in problem.arrays:
            launch.operand(name, access)
        launch.numbers(
            grid=grid,
            height=height,
            space=problem.space,
            group=problem.group,
            band=[0 if x is None else minimum(x, queries + keys) for x in problem.band[:2]],
            pages=problem.key_shape[::2],
        )
        tasks = batch * own_heads * grid[2]
        return [launch.step(self.name, attention_kernel.write, knobs, tasks, target)]


def _knobs(problem: Attention, target: Target) -> Knobs:
    dtype, (_, _, queries, keys) = problem.dtype.compute, problem.space
    lanes = machine.machine_of(target).lanes(dtype.size)
    folds = queries == 1 and not problem.has("q_offsets")
    axis = KEYS if problem.is_by_keys else HEADS if folds else QUERIES
    length = (problem.group, queries, keys)[axis - 1]
    few = next((n for n in (1, 2, FEW_ROWS) if n <= lanes and length <= n), 0)
    size, value_size = int(problem.size), int(problem.value_size)
    row, panel = round_up(max(size, value_size), lanes) * dtype.size, 3 * lanes
    return Knobs(
        results=problem.results,
        arrays=tuple(name for name, _ in problem.arrays),
        formulas=problem.formulas,
        scoring=problem.scoring.program,
        sides=(problem.band.left is not None, problem.band.right is not None),
        is_bottom_right=problem.band.is_bottom_right,
        is_strict=problem.is_strict,
        sizes=(size, value_size),
        axis=axis,
        lanes=lanes,
        panel=panel,
        own=max(1, min(MOST_OWN, OWN_BYTES // row) // panel) * panel,
        step=max(SHORTEST_STEP, min(LONGEST_STEP, STEP_BYTES // row) // 8 * 8),
        few=few,
    )
