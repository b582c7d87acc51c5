"""cpu.window: pooling, padding and depthwise convolution."""

import math

from fuseplan.engines import programs, windows
from fuseplan.engines.cpu import machine, tiles, window_kernel
from fuseplan.engines.cpu.kernel import Launch
from fuseplan.engines.cpu.reduce import reduction_step
from fuseplan.engines.cpu.window_kernel import LONGEST_UNROLLED, Knobs, Slide
from fuseplan.fusion.problems import Reduction, Windowed
from fuseplan.runtime.steps import Step, Target

MOST_RUN_TAPS = 16


class Window(windows.WindowEngine):
    name, device, notes = "cpu.window", "cpu", machine.NOTES

    def seconds(self, problem: Windowed, target: Target) -> float:
        vectors = math.prod(problem.shape) / min(
            problem.shape[-1], machine.machine_of(target).lanes()
        )
        return machine.CALL + 3 * vectors * math.prod(windows.turns(problem)) / machine.CLOCK

    def reduction_step(self, problem: Reduction, target: Target) -> Step:
        return reduction_step(problem, target)

    def window_step(self, problem: Windowed, target: Target) -> Step:
        launch = Launch(problem.body)
        turns = windows.turns(problem)
        launch.numbers(
            sources=problem.source_sizes,
            before=[window.before for window in problem.windows],
            taps=[window.taps for window in problem.windows],
            turns=turns,
        )
        run = _run(problem)
        tasks = tiles.plan_tiles(launch, problem.shape, target, cost=math.prod(turns), run=run)
        unrolled = list(windows.unrolled_turns(problem))
        if run > 1:
            along = problem.axes.index(len(problem.shape) - 2)
            unrolled[along] = turns[along]
        each = zip(problem.axes, problem.windows, unrolled, windows.leaps(problem), strict=True)
        slides = tuple(Slide(axis, w.stride, w.dilation, n, leap) for axis, w, n, leap in each)
        sweeps = programs.window_sweeps(problem)
        knobs = Knobs(len(problem.shape), slides, problem.transposed, sweeps, run)
        return launch.step(self.name, window_kernel.write, knobs, tasks, target)


def _run(problem: Windowed) -> int:
    """Neighbouring windows share their loads, and their folds hide one another's latency."""
    (sweep,), axis = programs.window_sweeps(problem).sweeps, len(problem.shape) - 2
    if problem.transposed or axis not in problem.axes or len(sweep.inner) > LONGEST_UNROLLED:
        return 1
    steps, window = problem.body.program.instructions, problem.axes.index(axis)
    loads = (steps[index] for index in sweep.inner if steps[index].op == "load")
    is_shared = not any(problem.body.inputs[load.value].strides[axis] for load in loads)
    has_one_state = [len(steps[index].args) for index in sweep.folds] == [1]
    # An outer value that feeds the taps must be the same at every point.
    fed = {arg for index in (*sweep.inner, *sweep.folds) for arg in steps[index].args}
    is_uniform = all(steps[i].op in ("number", "scalar") for i in fed.intersection(sweep.before))
    is_short = 2 <= windows.turns(problem)[window] <= MOST_RUN_TAPS
    if not (is_short and is_shared and has_one_state and is_uniform):
        return 1
    return 7 if problem.windows[window].stride == 1 else 4
