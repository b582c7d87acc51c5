"""cuda.window: pooling, padding and depthwise convolution."""

import math

from fuseplan.engines import programs, windows
from fuseplan.engines.cuda import costs, evaluate
from fuseplan.engines.cuda.reduce import reduction_step
from fuseplan.engines.cuda.source import NOTES, Launch, mode_of, widest_vector
from fuseplan.fusion.problems import Reduction, Windowed
from fuseplan.layout import ceil_div
from fuseplan.runtime.steps import Step, Target

THREADS = 256


class Window(windows.WindowEngine):
    name, device, notes = "cuda.window", "cuda", NOTES

    def seconds(self, problem: Windowed, target: Target) -> float:
        turns = math.prod(windows.turns(problem))
        threads = math.prod(problem.shape) / _width(problem)
        cycles = turns * max(threads / (4 * target.cores), 100)
        moved = problem.body.traffic(problem.space)
        return costs.LAUNCH + max(cycles / costs.CLOCK, costs.memory_time(moved, target))

    def reduction_step(self, problem: Reduction, target: Target) -> Step:
        return reduction_step(problem, target)

    def window_step(self, problem: Windowed, target: Target) -> Step:
        shape, body, width = problem.shape, problem.body, _width(problem)
        vectors = [*shape[:-1], shape[-1] // width]
        launch = Launch(
            THREADS=THREADS,
            WIDTH=width,
            AXES=len(shape),
            WINDOWS=len(problem.windows),
            TRANSPOSE=problem.transposed,
            AXIS=problem.axes,
            STRIDE=[window.stride for window in problem.windows],
            DILATION=[window.dilation for window in problem.windows],
            TURNS=windows.unrolled_turns(problem),
        )
        launch.numbers(
            threads=math.prod(vectors),
            sources=problem.source_sizes,
            before=[window.before for window in problem.windows],
            taps=[window.taps for window in problem.windows],
            turns=windows.turns(problem),
        )
        launch.covers(*(w.count * w.stride + w.taps * w.dilation for w in problem.windows))
        launch.divisors(vectors=vectors)
        modes = [mode_of(access, len(shape) - 1, width) for access in body.accesses]
        launch.body(body, problem.space, modes)
        program = evaluate.folding(body.program, programs.window_sweeps(problem))
        parts = ("states.cuh", "Params", program, "window.cuh")
        return launch.step(self.name, parts, ceil_div(math.prod(vectors), THREADS), THREADS)


def _width(problem: Windowed) -> int:
    last = len(problem.shape) - 1
    if last in problem.axes:
        return 1
    return math.gcd(widest_vector(problem.body, last), problem.shape[-1])
