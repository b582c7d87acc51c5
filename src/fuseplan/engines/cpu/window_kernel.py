"""The code of cpu.window. window.py chooses what is compiled in."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from fuseplan.engines import windows
from fuseplan.engines.cpu import epilogue, tiles
from fuseplan.engines.cpu.expressions import as_expr, stored_type
from fuseplan.engines.cpu.folds import Folds
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Operand, Spec, Values
from fuseplan.engines.programs import Sweeps

LONGEST_UNROLLED = 8  # instructions for each tap; unrolling multiplies the code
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


def write(spec: Spec[Knobs]) -> Kernel:
    kernel, knobs = Kernel(spec, spec.machine.lanes()), spec.knobs
    with (
        tiles.each_row(kernel, knobs.rank, knobs.run) as row,
        tiles.each_vector(kernel, *row) as (at, count),
    ):
        general = (Taps if knobs.run == 1 else Run)(kernel, knobs, at, count)
        if isinstance(general, Run) and general.across is None:
            plain = Run(kernel, knobs, at, None)
            kernel.f.either((count >= kernel.lanes) & plain.is_plain(), plain.write, general.write)
        else:
            general.write()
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
    """The loops over the taps of an output vector."""

    def __init__(self, kernel: Kernel, knobs: Knobs, at: list[Value], count: Value | None) -> None:
        self.kernel, self.knobs, self.at, self.count = kernel, knobs, at, count
        (self.sweep,) = knobs.sweeps.sweeps
        self.folds = Folds(kernel, self.sweep)
        axes = [slide.axis for slide in knobs.slides]
        self.across = axes.index(len(at) - 1) if len(at) - 1 in axes else None
        self.order = list(range(len(axes)))
        self.ending = self.sweep.before + knobs.sweeps.after

    def write(self) -> None:
        self.outer = self.kernel.compute_at(self.sweep.before, {}, self.at, self.count)
        running = self._states()
        self._window(Tap({}, {}), running)
        self._finish([[part.get() for part in state] for state in running])

    def _finish(self, states: list[list[Value]]) -> None:
        self._store(self.kernel, self.outer | self.folds.results(states[0]), self.at)

    def _store(self, kernel: Kernel, known: Values, at: Sequence[Integer]) -> None:
        values = kernel.compute_at(self.ending, known, at, self.count)
        kernel.store(self.knobs.sweeps.stores, values, at, len(at) - 1, self.count)

    def _states(self) -> States:
        return [[Variable(part) for part in self.folds.identity()] for _ in range(self.knobs.run)]

    def _window(self, tap: Tap, running: States) -> None:
        level = len(tap.sources)
        if level == len(self.order):
            values = self.kernel.compute(self.sweep.inner, self.outer, lambda x: self._load(x, tap))
            return self.folds.take(running[0], values, tap.mask)
        window = self.order[level]
        turns = self.knobs.slides[window].turns
        is_short = len(self.sweep.inner) <= LONGEST_UNROLLED and self.knobs.run == 1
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
            assert self.count is not None
            return self._window(tap._replace(mask=inside & kernel.mask(self.count)), running)
        with f.when(inside):
            return self._window(tap, running)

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


class Run(Taps):
    """The same for several neighbours along a window, which load each element once between them.

    With no `count`, the run must be plain, and its vectors whole.
    """

    def __init__(self, kernel: Kernel, knobs: Knobs, at: list[Value], count: Value | None) -> None:
        # A line's last run starts early, and repeats some points, rather than pass the end.
        f, length = kernel.f, kernel.numbers("edge")[0]
        start = f.min(at[-2], length - f.min(length, knobs.run))
        super().__init__(kernel, knobs, [*at[:-2], start, at[-1]], count)
        self.due, self.points = at, f.min(knobs.run, length - at[-2])
        self.along = [slide.axis for slide in knobs.slides].index(len(at) - 2)
        self.order.sort(key=lambda window: window == self.along)
        self.slide, self.size = knobs.slides[self.along], kernel.numbers("sources")[self.along]
        self.first = start * self.slide.stride - kernel.numbers("before")[self.along]
        centre = (self.slide.turns - 1) // 2 * self.slide.dilation
        self.middle = range(centre, centre + (knobs.run - 1) * self.slide.stride + 1)

    def is_plain(self) -> Value:
        """Whether there is no padding from the centre of its first window to that of its last."""
        return self._exists(self.middle[0]) & self._exists(self.middle[-1])

    def _exists(self, shift: int) -> Value:
        return (self.first + shift).in_range(self.size)

    def _window(self, tap: Tap, running: States) -> None:
        if len(tap.sources) < len(self.order) - 1:
            return super()._window(tap, running)
        kernel, f, slide = self.kernel, self.kernel.f, self.slide
        users = defaultdict(list)  # the points and taps that read each element
        for point, turn in itertools.product(range(self.knobs.run), range(slide.turns)):
            users[point * slide.stride + turn * slide.dilation].append((point, turn))

        steps, axis = kernel.program.instructions, len(self.at) + self.along
        loads = [index for index in self.sweep.inner if steps[index].op == "load"]
        rest = [index for index in self.sweep.inner if index not in loads]
        operands = {index: kernel.operands[f"in{steps[index].value}"] for index in loads}
        sliding = {index: x for index, x in operands.items() if x.spec.strides[axis] != 0}
        fixed = {index: x for index, x in operands.items() if index not in sliding}

        def load(operands: dict[int, Operand], turn: int) -> Values:
            moved = tap.moved(self.along, self.first, f.constant(turn))
            return {index: as_expr(self._load(x, moved)) for index, x in operands.items()}

        by_turn = [load(fixed, turn) for turn in range(slide.turns)]
        if self.across is None:  # each step then costs one addition
            leading = tap.moved(self.along, self.first, f.constant(0))
            sliding = {index: self._pinned(x, leading) for index, x in sliding.items()}
        for shift in range(max(users) + 1):
            if self.across is None and shift < self.knobs.run * slide.stride:
                self._prefetch(sliding.values(), axis)
            is_sure = self.count is None and shift in self.middle
            with nullcontext() if is_sure else f.when(self._exists(shift)):
                element = self.outer | load(sliding, 0)
                for point, turn in users[shift]:
                    known = element | by_turn[turn]
                    values = kernel.compute(rest, known, lambda x: self._load(x, tap))
                    self.folds.take(running[point], values, tap.mask)
            sliding = {index: x.moved(x.strides[axis]) for index, x in sliding.items()}
        return None

    def _pinned(self, operand: Operand, tap: Tap) -> Operand:
        """It starts at this tap's element, and `_load` reads there, whatever the tap."""
        spec = operand.spec._replace(strides=(0,) * len(operand.strides))
        return operand.moved(self._offset(operand, tap))._replace(spec=spec)

    def _prefetch(self, operands: Iterable[Operand], axis: int) -> None:
        """A run leaps from pixel to pixel. Only Intel's prefetcher follows, at stride 1."""
        kernel, stride = self.kernel, self.slide.stride
        ahead = self.knobs.run * stride * (2 if kernel.machine.is_zen else 1)
        for x in operands if kernel.machine.is_zen or stride > 1 else ():
            if not x.spec.is_position:
                kernel.prefetch(x.pointer(x.strides[axis] * ahead))

    def _finish(self, states: list[list[Value]]) -> None:
        f, type = self.kernel.f, states[0][0].type
        kept = f.allocate(f"[{len(states)} x {type}]")
        for point, (state,) in enumerate(states):
            f.store(state, f.at(kept, point, type))
        first = f.at(kept, self.due[-2] - self.at[-2], type)

        def end(spot: epilogue.Spot) -> None:
            row = spot.row
            state = states[row] if isinstance(row, int) else [f.load(type, f.at(first, row, type))]
            self._store(spot.view, spot.shared | self.folds.results(state), [0] * len(self.at))

        def each(points: Integer) -> None:
            epilogue.each_vector(self.kernel, self.ending, self.due, points, self.count, end)

        if self.count is None and epilogue.is_light(self.kernel, self.ending, len(self.at) - 1):
            run = self.knobs.run
            f.either(self.points.equals(run), lambda: each(run), lambda: each(self.points))
        else:
            each(self.points)
