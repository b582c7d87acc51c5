"""cuda.window: pooling, padding and depthwise convolution."""

import math

from fuseplan.engines import programs, windows
from fuseplan.engines.contract import Config
from fuseplan.engines.cuda import costs, evaluate
from fuseplan.engines.cuda.reduce import reduction_step
from fuseplan.engines.cuda.source import NOTES, Launch, mode_of, widest_vector
from fuseplan.fusion.problems import POSITION, Problem, Reduction, Windowed
from fuseplan.layout import ceil_div, common_power_of_two
from fuseplan.runtime.steps import Step, Target

# A block's threads, by the elements that each reads at most. A GPU starts 0.75 blocks a nanosecond.
THREADS = {4: 512, 16: 256, math.inf: 128}
MOST_POINTS = 4  # of a thread's patch
LONGEST_SHARED = 8  # instructions for each tap; a longer formula is not copied for each point


class Window(windows.WindowEngine):
    name, device, notes = "cuda.window", "cuda", NOTES

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Windowed):
            return super().configs(problem, target)
        lanes = min(32, math.ceil(float(problem.shape[-1]) / _width(problem)))
        reads = float(math.prod(windows.turns(problem)))
        crossing = costs.crossing_time(problem, lanes, reads, target)
        return [Config({}, self.seconds(problem, target) + crossing)]

    def seconds(self, problem: Windowed, target: Target) -> float:
        turns = math.prod(windows.turns(problem))
        threads = math.prod(problem.shape) / _width(problem)
        cycles = turns * max(threads / (4 * target.cores), costs.RATES[self.name].latency)
        moved = problem.body.traffic(problem.space)
        return costs.streaming_time(self.name, cycles, moved, target)

    def reduction_step(self, problem: Reduction, target: Target) -> Step:
        return reduction_step(problem, target)

    def window_step(self, problem: Windowed, target: Target) -> Step:
        shape, body, width, runs = problem.shape, problem.body, _width(problem), _runs(problem)
        patches = [*shape[:-1], shape[-1] // width]
        for axis, run in zip(problem.axes, runs, strict=True):
            patches[axis] = ceil_div(patches[axis], run)
        pairs = zip(problem.windows, runs, strict=True)
        phased = [w if problem.transposed and run > 1 else None for w, run in pairs]
        reads = width * math.prod(runs) * math.prod(windows.unrolled_turns(problem)) or math.inf
        threads = next(count for most, count in THREADS.items() if reads <= most)
        launch = Launch(
            THREADS=threads,
            WIDTH=width,
            POINTS=math.prod(runs),
            AXES=len(shape),
            WINDOWS=len(problem.windows),
            TRANSPOSE=problem.transposed,
            AXIS=problem.axes,
            RUN=runs,
            STRIDE=[window.stride for window in problem.windows],
            DILATION=[window.dilation for window in problem.windows],
            TURNS=windows.unrolled_turns(problem),
            LEAP=windows.leaps(problem),
            BLOCK=windows.BLOCK,
            PHASE=[w.before % w.stride if w else 0 for w in phased],
            TAPS=[w.taps if w else 0 for w in phased],
        )
        launch.numbers(
            threads=math.prod(patches),
            edges=[shape[axis] for axis in problem.axes],
            sources=problem.source_sizes,
            before=[window.before for window in problem.windows],
            taps=[window.taps for window in problem.windows],
            turns=windows.turns(problem),
        )
        launch.covers(
            *((w.count + MOST_POINTS) * w.stride + w.taps * w.dilation for w in problem.windows)
        )
        launch.divisors(patches=patches)
        modes = [mode_of(access, len(shape) - 1, width) for access in body.accesses]
        launch.body(body, problem.space, modes)
        program = evaluate.folding(body.program, programs.window_sweeps(problem))
        parts = ("states.cuh", "Params", program, "window.cuh")
        return launch.step(self.name, parts, ceil_div(math.prod(patches), threads), threads)


def _width(problem: Windowed) -> int:
    last = len(problem.shape) - 1
    if last in problem.axes:
        return 1
    # Indices take many registers, so no operand gets more than 32 bytes.
    sizes = [x.dtype.size for x in problem.body.accesses if x.buffer != POSITION]
    return common_power_of_two(
        widest_vector(problem.body, last), 32 // max(sizes), problem.shape[-1]
    )


def _runs(problem: Windowed) -> list[int]:
    """A patch's points along each window: enough to share the loads of overlapping windows."""
    runs = [1] * len(problem.windows)
    (sweep,) = programs.window_sweeps(problem).sweeps
    if 0 in windows.unrolled_turns(problem) or len(sweep.inner) > LONGEST_SHARED:
        return runs
    for number in sorted(range(len(runs)), key=lambda number: problem.axes[number]):
        w, room = problem.windows[number], MOST_POINTS // math.prod(runs)
        if w.dilation > 1 or w.taps == 1 or w.stride > room:
            continue
        if problem.transposed and w.stride > 1:
            runs[number] = w.stride
        elif w.taps > w.stride and max(runs) == 1:
            runs[number] = room // w.stride
    return runs
