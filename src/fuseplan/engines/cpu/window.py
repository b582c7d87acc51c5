"""cpu.window: pooling, padding and depthwise convolution."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fuseplan.engines import programs, windows
from fuseplan.engines.cpu import machine, tiles
from fuseplan.engines.cpu.expressions import stored_type
from fuseplan.engines.cpu.folds import Folds
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Launch, Operand, Spec, Values
from fuseplan.engines.cpu.reduce import reduction_step
from fuseplan.engines.programs import Sweeps
from fuseplan.fusion.problems import Reduction, Windowed
from fuseplan.runtime.steps import Step, Target

LONGEST_UNROLLED = 8  # instructions for each tap; unrolling multiplies the code
MOST_RUN_TAPS = 16
AHEAD = 1024  # elements of a plane that are prefetched


class Slide(NamedTuple):
    """The part of a window that is compiled in."""

    axis: int
    stride: int
    dilation: int
    turns: int  # 0 if the count comes with the call
    leap: int


class Knobs(NamedTuple):
    rank: int
    slides: tuple[Slide, ...]
    transposed: bool
    sweeps: Sweeps
    run: int  # points of the last axis but one that are folded together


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
        run = _run(problem, target)
        tasks = tiles.plan_tiles(launch, problem.shape, target, cost=math.prod(turns), run=run)
        unrolled = list(windows.unrolled_turns(problem))
        if run > 1:
            along = problem.axes.index(len(problem.shape) - 2)
            unrolled[along] = turns[along]
        each = zip(problem.axes, problem.windows, unrolled, windows.leaps(problem), strict=True)
        slides = tuple(Slide(axis, w.stride, w.dilation, n, leap) for axis, w, n, leap in each)
        sweeps = programs.window_sweeps(problem)
        knobs = Knobs(len(problem.shape), slides, problem.transposed, sweeps, run)
        return launch.step(self.name, _write, knobs, tasks, target)


def _run(problem: Windowed, target: Target) -> int:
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
    has_room = machine.machine_of(target).registers > 16
    return 7 if has_room and problem.windows[window].stride == 1 else 4


def _write(spec: Spec[Knobs]) -> Kernel:
    kernel, knobs = Kernel(spec, spec.machine.lanes()), spec.knobs
    with tiles.each_vector(kernel, knobs.rank, knobs.run) as (at, count):
        Taps(kernel, knobs, at, count).write()
    return kernel


class Tap(NamedTuple):
    """Coordinates so far, by window. Those along the vector's own axis are vectors."""

    sources: dict[int, Value]
    numbers: dict[int, Value]
    mask: Value | None = None  # the lanes whose element exists, once they differ

    def moved(self, window: int, source: Value, number: Value) -> "Tap":
        return Tap(self.sources | {window: source}, self.numbers | {window: number}, self.mask)


States = list[list[Variable]]  # for each point of a run


class Taps:
    """The loops over the taps of a run of output vectors."""

    def __init__(self, kernel: Kernel, knobs: Knobs, at: list[Value], count: Value) -> None:
        self.kernel, self.knobs, self.at, self.count = kernel, knobs, at, count
        (self.sweep,) = knobs.sweeps.sweeps
        self.folds = Folds(kernel, self.sweep)
        axes = [slide.axis for slide in knobs.slides]
        self.across = axes.index(len(at) - 1) if len(at) - 1 in axes else None
        self.along = axes.index(len(at) - 2) if knobs.run > 1 else None  # the run's window
        self.order = sorted(range(len(axes)), key=lambda window: window == self.along)
        self.outer = self._outer(self.sweep.before, {}, at)

    def write(self) -> None:
        kernel, f, plan, running = self.kernel, self.kernel.f, self.knobs.sweeps, self._states()
        self._window(Tap({}, {}), running)

        def finish(at: list[Value]) -> None:
            values = self.folds.results([part.get() for part in running[0]])
            values = self._outer(self.sweep.before + plan.after, values, at)
            kernel.store(plan.stores, values, at, len(at) - 1, self.count)

        if self.along is None:
            return finish(self.at)
        # The points move up by one each turn, so the rest of the formula is written once.
        *before, first, last = self.at
        with f.loop(first, f.min(first + self.knobs.run, kernel.numbers("edge")[0])) as point:
            finish([*before, point, last])
            for (target,), (source,) in itertools.pairwise(running):
                target.set(source.get())

    def _outer(self, indices: Sequence[int], values: Values, at: list[Value]) -> Values:
        kernel = self.kernel
        return kernel.compute(
            indices, values, lambda x: kernel.read(x, x.offset(at), len(at) - 1, self.count)
        )

    def _states(self) -> States:
        return [[Variable(part) for part in self.folds.identity()] for _ in range(self.knobs.run)]

    def _window(self, tap: Tap, running: States) -> None:
        level = len(tap.sources)
        if level == len(self.order):
            values = self.kernel.compute(self.sweep.inner, self.outer, lambda x: self._load(x, tap))
            return self.folds.take(running[0], values, tap.mask)
        window = self.order[level]
        if window == self.along:
            return self._run(tap, running)
        turns = self.knobs.slides[window].turns
        is_short = len(self.sweep.inner) <= LONGEST_UNROLLED and self.along is None
        if turns and is_short and level >= len(self.order) - 2:
            for turn in range(turns):
                self._turn(tap, window, turn, running)
            return None
        end = self.kernel.numbers("turns")[window]
        if not turns:
            return self._block(tap, 0, end, self.knobs.slides[window].leap, running)
        with self.kernel.f.loop(0, end) as counter:
            return self._turn(tap, window, counter, running)

    def _block(self, tap: Tap, begin: Integer, end: Value, leap: int, running: States) -> None:
        """These turns of the next window, folded on their own. See `windows.leaps`."""
        f, block = self.kernel.f, self._states()
        with f.loop(begin, end, leap) as turn:
            if leap == 1:
                self._turn(tap, self.order[len(tap.sources)], turn, block)
            else:
                self._block(tap, turn, f.min(turn + leap, end), leap // windows.BLOCK, block)
        for total, parts in zip(running, block, strict=True):
            self.folds.absorb(total, [part.get() for part in parts])

    def _turn(self, tap: Tap, window: int, turn: Integer, running: States) -> None:
        kernel, f = self.kernel, self.kernel.f
        slide, size = self.knobs.slides[window], kernel.numbers("sources")[window]
        before, which = kernel.numbers("before")[window], f.integer(turn)
        point = self.at[slide.axis]
        point = point + kernel.lane_numbers if window == self.across else point
        if not self.knobs.transposed:
            source = point * slide.stride + (which * slide.dilation - before)
            inside = source.in_range(size)
        else:
            if slide.dilation == 1:  # only every stride-th tap can land on a position
                which = (point + before) % slide.stride + which * slide.stride
            start = point + before - which * slide.dilation
            source = start // slide.stride
            inside = (start >= 0) & (source < size) & (start % slide.stride).equals(0)
            inside = inside & (which < kernel.numbers("taps")[window])

        tap = tap.moved(window, source, which)
        if inside.lanes:
            return self._window(tap._replace(mask=inside & kernel.mask(self.count)), running)
        with f.when(inside):
            return self._window(tap, running)

    def _run(self, tap: Tap, running: States) -> None:
        """Every tap of the run's own window, for all its points. Each element is loaded once."""
        assert self.along is not None
        kernel, f, window = self.kernel, self.kernel.f, self.along
        slide, size = self.knobs.slides[window], kernel.numbers("sources")[window]
        first = self.at[slide.axis] * slide.stride - kernel.numbers("before")[window]
        users = defaultdict(list)  # the points and taps that read each element
        for point, turn in itertools.product(range(self.knobs.run), range(slide.turns)):
            users[point * slide.stride + turn * slide.dilation].append((point, turn))

        rank, steps = len(self.at), kernel.program.instructions
        loads = [index for index in self.sweep.inner if steps[index].op == "load"]
        rest = [index for index in self.sweep.inner if index not in loads]
        operands = {index: kernel.operands[f"in{steps[index].value}"] for index in loads}
        sliding = [index for index, x in operands.items() if x.spec.strides[rank + window] != 0]

        def load(indices: Sequence[int], source: Value, turn: int) -> Values:
            moved = tap.moved(window, source, f.constant(turn))
            return kernel.compute(indices, {}, lambda x: self._load(x, moved))

        fixed = [index for index in loads if index not in sliding]
        by_turn = [load(fixed, f.constant(0), turn) for turn in range(slide.turns)]
        advance = self.knobs.run * slide.stride
        ahead = advance * (2 if kernel.machine.is_zen else 1)
        for x in (operands[index] for index in sliding if self.across is None):
            # A run leaps from pixel to pixel, which a processor's own prefetcher does not follow.
            for shift in range(ahead, ahead + advance) if not x.spec.is_position else ():
                kernel.prefetch(x.pointer(self._offset(x, tap.moved(window, first + shift, first))))
        for shift in sorted(users):
            with f.when((first + shift).in_range(size)):
                element = self.outer | load(sliding, first + shift, 0)
                for point, turn in users[shift]:
                    values = kernel.compute(
                        rest, element | by_turn[turn], lambda x: self._load(x, tap)
                    )
                    self.folds.take(running[point], values, tap.mask)

    def _offset(self, operand: Operand, tap: Tap) -> Value:
        places = (part[window] for part in tap[:2] for window in range(len(self.order)))
        return operand.offset([*self.at, *places])

    def _load(self, operand: Operand, tap: Tap) -> Value:
        kernel, f, rank = self.kernel, self.kernel.f, len(self.at)
        offset = self._offset(operand, tap)
        if not offset.lanes:
            return kernel.read(operand, offset, rank - 1, self.count)
        assert self.across is not None and tap.mask is not None
        if operand.spec.is_position:
            return operand.start + offset

        dtype, stride = operand.spec.dtype, self.knobs.slides[self.across].stride
        element, first = stored_type(dtype), operand.pointer(f.extract(offset, 0))
        is_run = operand.spec.strides[rank + self.across] == 1 and not self.knobs.transposed
        if is_run and stride <= 2:
            for line in range(stride) if kernel.machine.is_zen else ():
                kernel.prefetch(f.at(first, AHEAD + line * kernel.lanes, element))
            stored = f.spaced_load(element, first, stride, tap.mask)
        else:
            stored = f.masked_load(vector(element, kernel.lanes), operand.pointer(offset), tap.mask)
        return kernel.vectors.widen(stored, dtype)
