"""cpu.winograd: 3 x 3 convolution by F(2 x 2, 3 x 3), with 16 products in place of 36.

A patch is 4 x 4 pixels, and gives 2 x 2 results. One step transforms the filters. Then a task
transforms its own patches into scratch memory, makes 16 matrix products, and transforms those back.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cpu import gemm, machine
from fuseplan.engines.cpu.expressions import TYPES, as_expr, stored_type
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Launch, Spec
from fuseplan.engines.cpu.map import map_step
from fuseplan.engines.cpu.products import Accumulators, RegisterTile, tiles_for
from fuseplan.fusion import describe
from fuseplan.fusion.problems import PACKED, Access, Contraction, Problem
from fuseplan.fusion.terms import Term, Terms, body_of
from fuseplan.layout import ceil_div, dense_strides, round_up
from fuseplan.runtime.steps import PACKING, Step, Target
from fuseplan.scalar.expr import Expr

T = TypeVar("T")

PLANES = 16
MOST_K_BYTES = 8192  # of one pixel's channels
AHEAD = 8  # pixels along a row, at which a patch prefetches
MOST_PATCHES = 48  # of a task
PATCH_BYTES = 384 << 10  # that a task's patches should take, to stay in the L2 cache
# The parts of scratch memory.
ZEROS, ACCUMULATORS, PATCHES = 0, MOST_K_BYTES, MOST_K_BYTES + MOST_PATCHES * PLANES * 256


def _both_ways(
    transform: Callable[[Sequence[T]], Sequence[T]], square: Sequence[Sequence[T]]
) -> list[T]:
    """A transform of each row and then of each column, flat in row-major order."""
    columns = [transform(column) for column in zip(*map(transform, square), strict=True)]
    return [item for row in zip(*columns, strict=True) for item in row]


def _of_pixels(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _of_accumulators(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


class Winograd(Engine):
    name, device, notes = "cpu.winograd", "cpu", machine.NOTES | {"winograd"}
    features, is_symbolic = programs.FEATURES, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Contraction):
            return "it takes contractions only"
        geometry = [(w.taps, w.stride, w.dilation) for w in problem.windows]
        if geometry != [(3, 1, 1)] * 2 or problem.batch or not problem.a.dtype.is_float:
            return "it takes 3 x 3 convolution of floats only, with no stride, dilation or groups"
        if not 8 <= problem.channels <= MOST_K_BYTES // problem.accumulator.size:
            return f"it takes 8 to {MOST_K_BYTES // problem.accumulator.size} channels"
        copies = {} if problem.a.strides[-1] == 1 else {"a": dense_strides(problem.operand("a")[1])}
        patches, is_constant = _patch_count(problem), "b" in problem.constants
        found = []
        for tile in tiles_for(problem.accumulator, target):
            weights = PLANES * round_up(problem.n, tile.n) * problem.channels
            size = weights * problem.accumulator.size
            cycles = tile.cycles([PLANES], patches, problem.n, problem.channels)
            cycles += 40 * patches * (problem.channels + problem.n) / tile.lanes
            cycles += gemm.strided_cycles(problem) + (0 if is_constant else 2 * weights)
            config = Config(tile.knobs(), gemm.seconds(problem, cycles))
            if is_constant:
                found.append(config._replace(copies=copies, packed=size))
            elif size <= problem.traffic():
                found.append(config._replace(copies=copies, workspace=size))
        return found or "its transformed filters would be larger than the problem's own arrays"

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        tile, dtype = gemm.tile_of(problem, config, target), problem.accumulator
        shape = (ceil_div(problem.n, tile.n), PLANES, problem.channels, tile.n)
        filters = Access(PACKED if config.packed else workspace, dtype, 0, dense_strides(shape))
        purpose = PACKING if config.packed else "layout copy"
        first = [
            step._replace(purpose=purpose) for step in _filter_steps(problem, filters, tile, target)
        ]

        padded_k = round_up(problem.channels, tile.lanes)
        pitch = PLANES * padded_k + tile.lanes  # the odd vector spreads the patches over the cache
        count = _patch_count(problem)
        share = min(MOST_PATCHES, PATCH_BYTES // (pitch * dtype.size), count // (2 * target.cores))
        share = max(1, share // tile.m) * tile.m
        launch = Launch(problem.body)
        launch.operand("a", problem.a)
        launch.operand("b", filters)
        launch.numbers(
            patches=[problem.images, *(ceil_div(w.count, 2) for w in problem.windows)],
            sizes=[w.size for w in problem.windows],
            counts=[w.count for w in problem.windows],
            before=[w.before for w in problem.windows],
            task=(count, share, pitch, padded_k, problem.channels, problem.n),
        )
        return [*first, launch.step(self.name, _write, tile, ceil_div(count, share), target)]


def _patch_count(problem: Contraction) -> int:
    down, across = (ceil_div(w.count, 2) for w in problem.windows)
    return problem.images * down * across


def _filter_steps(
    problem: Contraction, filters: Access, tile: RegisterTile, target: Target
) -> list[Step]:
    terms, dtype = Terms(), problem.accumulator

    def apply(op: str, a: Term, b: Term) -> Term:
        return terms.make(op, dtype, (a, b), (), (dtype, dtype))

    def of_taps(g: Sequence[Term]) -> list[Term]:
        ends, half = apply("add", g[0], g[2]), terms.number(0.5, dtype)
        middle = (apply("multiply", apply(op, ends, g[1]), half) for op in ("add", "subtract"))
        return [g[0], *middle, g[2]]

    column, down, across, channel = problem.b.strides
    panel, plane, *within = filters.strides
    steps = []
    for first, count, width in gemm.panel_runs(problem.n, tile.n):
        taps = problem.b.moved([tile.n * column, channel, column], by=first * tile.n * column)
        square = [
            [terms.load(taps.moved(taps.strides, by=y * down + x * across)) for x in range(3)]
            for y in range(3)
        ]
        stores = [
            (term, filters.moved([panel, *within], by=first * panel + number * plane))
            for number, term in enumerate(_both_ways(of_taps, square))
        ]
        steps.append(
            map_step(describe.pointwise((count, problem.channels, width), body_of(stores)), target)
        )
    return steps


def _write(spec: Spec[RegisterTile]) -> Kernel:
    kernel = Kernel(spec, spec.knobs.lanes)
    Task(kernel, spec.knobs).write()
    return kernel


class Task:
    def __init__(self, kernel: Kernel, tile: RegisterTile) -> None:
        self.kernel, self.f, self.tile = kernel, kernel.f, tile
        self.a, self.b = kernel.operands["a"], kernel.operands["b"]
        self.element = TYPES[self.b.spec.dtype]
        self.type = vector(self.element, tile.lanes)
        total, share, self.pitch, self.padded_k, self.channels, self.n = kernel.numbers("task")
        self.first = self.f.task * share
        self.count = self.f.min(share, total - self.first)

    def write(self) -> None:
        f, tile = self.f, self.tile
        with f.loop(0, self.channels, tile.lanes) as channel:
            f.store(f.constant("zeroinitializer", self.type), self._scratch(ZEROS, channel))
        with f.loop(0, self.count) as patch:
            self._transform(patch)
        with f.loop(0, self.n, tile.n) as column:
            with f.loop(0, PLANES) as plane, f.loop(0, self.count, tile.m) as patch:
                self._multiply(patch, plane, column)
            width = f.min(tile.n, self.n - column)
            with f.loop(0, self.count) as patch:
                corner = self._corner(patch)
                with f.loop(0, width, tile.lanes) as shift:
                    self._finish(patch, corner, column, shift)

    def _scratch(self, start: int, index: Integer) -> Value:
        return self.f.at(self.f.at(self.f.scratch, start), index, self.element)

    def _patch(self, patch: Value, plane: Integer, channel: Integer) -> Value:
        return self._scratch(PATCHES, patch * self.pitch + self.padded_k * plane + channel)

    def _accumulator(self, patch: Value, plane: Integer, column: Integer) -> Value:
        return self._scratch(ACCUMULATORS, (patch * PLANES + plane) * self.tile.n + column)

    def _corner(self, patch: Value) -> list[Value]:
        image, down, across = self.kernel.unflatten(
            self.first + patch, self.kernel.numbers("patches")
        )
        return [image, 2 * down, 2 * across]

    def _transform(self, patch: Value) -> None:
        kernel, f, dtype = self.kernel, self.f, self.a.spec.dtype
        image, top, left = self._corner(patch)
        (height, width), (above, beside) = kernel.numbers("sizes"), kernel.numbers("before")

        def pixel(y: Value, x: Value) -> Value:
            inside = y.in_range(height) & x.in_range(width)
            return f.select(
                inside, self.a.pointer(self.a.offset([image, y, x])), self._scratch(ZEROS, 0)
            )

        pixels = [[pixel(top - above + i, left - beside + j) for j in range(4)] for i in range(4)]
        with f.loop(0, self.channels, kernel.lanes) as channel:

            def read(pointer: Value) -> Expr:
                source = f.at(pointer, channel, stored_type(dtype))
                return as_expr(kernel.read_from(source, dtype, 1, self.channels - channel))

            for pointer in (*pixels[2][2:], *pixels[3][2:]):  # those that no earlier patch reads
                kernel.prefetch(
                    f.at(pointer, channel + self.a.strides[2] * AHEAD, stored_type(dtype))
                )
            square = [[read(pointer) for pointer in row] for row in pixels]
            for plane, value in enumerate(_both_ways(_of_pixels, square)):
                f.store(kernel.vectors.value(value), self._patch(patch, plane, channel))

    def _multiply(self, patch: Value, plane: Value, column: Value) -> None:
        f, tile = self.f, self.tile
        # A row past the last patch repeats it. Its accumulators are never read.
        rows = [self._patch(f.min(patch + i, self.count - 1), plane, 0) for i in range(tile.m)]
        accumulators = Accumulators(self.kernel, tile, self.b.spec.dtype)
        panel = self.b.pointer((column * PLANES + plane * tile.n) * self.channels)
        accumulators.add(rows, panel, self.channels)
        for i, totals in enumerate(accumulators.rows):
            for j, total in enumerate(totals):
                f.store(total.get(), self._accumulator(patch + i, plane, j * tile.lanes))

    def _finish(self, patch: Value, corner: list[Value], column: Value, shift: Value) -> None:
        """The results move up by one each turn, so the epilogue is written once."""
        kernel, f = self.kernel, self.f
        accumulators = [
            as_expr(f.load(self.type, self._accumulator(patch, plane, shift)))
            for plane in range(PLANES)
        ]
        square = [accumulators[start : start + 4] for start in range(0, PLANES, 4)]
        results = [
            Variable(kernel.vectors.value(value)) for value in _both_ways(_of_accumulators, square)
        ]
        (image, top, left), (height, width) = corner, kernel.numbers("counts")
        with f.loop(0, 4) as number:
            at = [image, top + number // 2, left + number % 2, column + shift]
            with f.when((at[1] < height) & (at[2] < width)):
                kernel.evaluate(at, self.n - at[3], results[0].get())
            for target, source in itertools.pairwise(results):
                target.set(source.get())
