"""cpu.window: pooling, padding and depthwise convolution."""

import math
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


class Slide(NamedTuple):
    """The part of a window that is compiled in."""

    axis: int
    stride: int
    dilation: int
    turns: int  # 0 if the count comes with the call


class Knobs(NamedTuple):
    rank: int
    slides: tuple[Slide, ...]
    transposed: bool
    sweeps: Sweeps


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
        tasks = tiles.plan_tiles(launch, problem.shape, target, cost=math.prod(turns))
        triples = zip(problem.axes, problem.windows, windows.unrolled_turns(problem), strict=True)
        slides = tuple(Slide(axis, w.stride, w.dilation, count) for axis, w, count in triples)
        knobs = Knobs(
            len(problem.shape), slides, problem.transposed, programs.window_sweeps(problem)
        )
        return launch.step(self.name, _write, knobs, tasks, target)


def _write(spec: Spec) -> Kernel:
    kernel, plan = Kernel(spec, spec.machine.lanes()), spec.knobs.sweeps
    with tiles.each_vector(kernel, spec.knobs.rank) as (at, count):

        def load(operand: Operand) -> Value:
            return kernel.read(operand, operand.offset(at), len(at) - 1, count)

        (sweep,) = plan.sweeps
        values = kernel.compute(sweep.before, {}, load)
        values |= Taps(kernel, spec.knobs, at, count, values).fold()
        kernel.store(plan.stores, kernel.compute(plan.after, values, load), at, len(at) - 1, count)
    return kernel


class Tap(NamedTuple):
    """Coordinates so far. Those of a window along the vector's own axis are vectors."""

    sources: tuple[Value, ...] = ()
    numbers: tuple[Value, ...] = ()
    mask: Value | None = None  # the lanes whose element exists, once they differ


class Taps:
    """The loops over one output vector's taps."""

    def __init__(
        self, kernel: Kernel, knobs: Knobs, at: list[Value], count: Value, outer: Values
    ) -> None:
        self.kernel, self.knobs, self.at, self.count, self.outer = kernel, knobs, at, count, outer
        (self.sweep,) = knobs.sweeps.sweeps
        self.folds = Folds(kernel, self.sweep.folds)
        axes = [slide.axis for slide in knobs.slides]
        self.across = axes.index(len(at) - 1) if len(at) - 1 in axes else None
        # Unrolling multiplies the code, so it is kept for short formulas.
        self.unrolls = len(self.sweep.inner) <= 8

    def fold(self) -> Values:
        running = [Variable(part) for part in self.folds.identity()]
        self._window(Tap(), running)
        return self.folds.results([part.get() for part in running])

    def _window(self, tap: Tap, running: list[Variable]) -> None:
        number = len(tap.sources)
        if number == len(self.knobs.slides):
            values = self.kernel.compute(self.sweep.inner, self.outer, lambda x: self._load(x, tap))
            return self.folds.absorb(running, self.folds.elements(values), tap.mask)
        turns = self.knobs.slides[number].turns
        if turns and self.unrolls and number >= len(self.knobs.slides) - 2:
            for turn in range(turns):
                self._turn(tap, turn, running)
            return None
        line = [Variable(part) for part in self.folds.identity()]  # keeps a large window accurate
        with self.kernel.f.loop(0, self.kernel.numbers("turns")[number]) as counter:
            self._turn(tap, counter, line)
        return self.folds.absorb(running, [part.get() for part in line])

    def _turn(self, tap: Tap, turn: Integer, running: list[Variable]) -> None:
        kernel, f, number = self.kernel, self.kernel.f, len(tap.sources)
        slide, size = self.knobs.slides[number], kernel.numbers("sources")[number]
        before, which = kernel.numbers("before")[number], f.integer(turn)
        point = (
            self.at[slide.axis] + kernel.lane_numbers
            if number == self.across
            else self.at[slide.axis]
        )
        if not self.knobs.transposed:
            source = point * slide.stride + (which * slide.dilation - before)
            inside = source.in_range(size)
        else:
            if slide.dilation == 1:  # only every stride-th tap can land on a position
                which = (point + before) % slide.stride + which * slide.stride
            start = point + before - which * slide.dilation
            source = start // slide.stride
            inside = (start >= 0) & (source < size) & (start % slide.stride).equals(0)
            inside = inside & (which < kernel.numbers("taps")[number])

        tap = Tap((*tap.sources, source), (*tap.numbers, which), tap.mask)
        if inside.lanes:
            return self._window(tap._replace(mask=inside & kernel.mask(self.count)), running)
        with f.when(inside):
            return self._window(tap, running)

    def _load(self, operand: Operand, tap: Tap) -> Value:
        kernel, f, rank = self.kernel, self.kernel.f, len(self.at)
        offset = operand.offset([*self.at, *tap.sources, *tap.numbers])
        if not offset.lanes:
            return kernel.read(operand, offset, rank - 1, self.count)
        assert self.across is not None and tap.mask is not None
        if operand.spec.is_position:
            return operand.start + offset

        dtype, stride = operand.spec.dtype, self.knobs.slides[self.across].stride
        element, first = stored_type(dtype), operand.pointer(f.extract(offset, 0))
        is_run = operand.spec.strides[rank + self.across] == 1 and not self.knobs.transposed
        if is_run and stride <= 2:
            # One contiguous load of every element, of which each stride-th is kept.
            nothing = f.constant("false", tap.mask.type)
            picks = [
                kernel.lanes if i % stride else i // stride for i in range(stride * kernel.lanes)
            ]
            run = f.masked_load(
                vector(element, len(picks)), first, f.shuffle(tap.mask, nothing, picks)
            )
            stored = f.shuffle(run, run, range(0, len(picks), stride))
        else:
            stored = f.masked_load(vector(element, kernel.lanes), operand.pointer(offset), tap.mask)
        return kernel.vectors.widen(stored, dtype)
