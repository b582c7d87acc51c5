"""cpu.planar: contractions whose results lie in planes, as in NCHW.

It is cpu.gemm with the operands exchanged. The filters are the rows, and vectors run along the
positions, so a task packs the windows of its own positions and stores whole vectors.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cpu import gemm, gemm_kernel, machine
from fuseplan.engines.cpu.expressions import stored_type
from fuseplan.engines.cpu.gemm_kernel import Block
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Spec
from fuseplan.engines.cpu.products import tiles_for
from fuseplan.engines.gather import Gather, Walk, gather
from fuseplan.fusion.problems import Contraction, Problem, regroup
from fuseplan.layout import dense_strides
from fuseplan.runtime.steps import Step, Target

STEPS = (1, 2)  # between a vector's elements, for which one masked load will do
PLANES = 8  # that are packed together, since they share their masks
PACKING_CYCLES = {True: 5, False: 12}  # for each vector, by whether the stride is 1


class Exchanged(NamedTuple):
    matmul: Contraction  # whose `b` has no strides but the batch's
    view: Gather  # of one image


def exchanged(problem: Contraction) -> Exchanged | None:
    """None unless the results of one image and filter make a single run."""
    rank = len(problem.batch) + bool(problem.windows)
    lead, last = problem.shape[:rank], len(problem.shape) - 1
    (positions,), runs = regroup(problem.shape, problem.body.accesses, range(rank, last))
    if len(positions) != 1 or runs[len(problem.body.inputs)].strides != (1,):
        return None
    pairs = zip(problem.body.accesses, runs, strict=True)
    moved = [x.moved([*x.strides[:rank], x.strides[-1], *run.strides]) for x, run in pairs]

    view = gather(problem._replace(images=1) if problem.windows else problem)
    batch = (*problem.b.strides[: len(problem.batch)], 0)[:rank]
    a = problem.b.moved([*batch, *view.b.lines.strides, view.b.depth.strides[-1]])
    b = view.a.access.moved([*problem.a.strides[:rank], 0, 0])
    body = problem.body.with_accesses(moved)
    return Exchanged(
        Contraction(lead, problem.columns, *positions, problem.depth, (), a, b, body), view
    )


class Planar(Engine):
    name, device, notes = "cpu.planar", "cpu", machine.NOTES

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Contraction):
            return "it takes contractions only"
        if (found := exchanged(problem)) is None:
            return "it takes results that are contiguous along the positions only"
        if any(w.size + w.count * w.stride + w.taps * w.dilation >= 2**30 for w in problem.windows):
            return "an axis is too long for its 32-bit coordinates"
        copies = {}
        if len(found.view.b.depth.sizes) > 1:  # a filter must be one run, in the image's order
            shape, rank = problem.operand("b")[1], len(problem.batch)
            order = [*range(rank + 1), len(shape) - 1, *range(rank + 1, len(shape) - 1)]
            copies["b"] = dense_strides(shape, None if problem.a.strides[-1] == 1 else order)

        matmul, configs = found.matmul, []
        sizes = (matmul.batch, matmul.rows, matmul.columns, matmul.depth)
        for tile in tiles_for(problem.accumulator, target):
            vectors = math.prod(matmul.batch) * matmul.columns * matmul.depth / tile.lanes
            packing = vectors * PACKING_CYCLES[found.view.a.lines.strides[-1] == 1]
            seconds = gemm.seconds(problem, tile.cycles(*sizes) + packing)
            configs.append(
                Config({"rows": tile.rows, "columns": tile.columns}, seconds, copies=copies)
            )
        return configs

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        found = exchanged(problem)
        assert found is not None and len(found.view.b.depth.sizes) == 1
        launch, knobs, tasks = gemm.launch_of(found.matmul, config, target)
        gemm.add_walks(launch, b_columns=found.view.a.lines, b_depth=found.view.a.depth)
        starts, sizes = ([guard[i] for guard in found.view.guards] for i in range(2))
        launch.numbers(b_guard_starts=starts, b_guard_sizes=sizes)
        launch.numbers(planes=_planes(found.view.a.depth))
        return [launch.step(self.name, _write, knobs, tasks, target)]


def _planes(depth: Walk) -> tuple[int, int]:
    """The depth after which the taps repeat, in the next plane, and the step to that plane."""
    if any(shift[0] for shift in depth.shifts):
        return depth.length, 0
    return depth.length // depth.sizes[0], depth.strides[0]


def _write(spec: Spec) -> Kernel:
    return gemm_kernel.write(spec, PlanarBlock)


class PlanarBlock(Block):
    """Its columns are positions. Tables hold their offsets and guarded coordinates."""

    def _entry(self, array: int, column: Integer) -> Value:
        return self.f.at(self.scratch["columns"], column + array * gemm_kernel.MOST_COLUMNS, "i64")

    def _pack_b(self) -> None:
        kernel, f, lanes = self.kernel, self.f, self.kernel.lanes
        origins = [*self._walk("b_batch", self.batch), *kernel.numbers("b_guard_starts")]
        self._list("b_columns", self.left, self.columns, origins, self._entry)
        with f.loop(0, self.columns, lanes) as column:
            self._summarize(column)

        period = kernel.numbers("planes")[0]
        with f.loop(0, self.channels, period * PLANES) as start:
            stop = f.least(start + period * PLANES, self.channels)
            taps = self._each("b_depth", self.channel + start, f.least(period, stop - start))
            with taps as (tap, (offset, *shifts)), f.loop(0, self.columns, lanes) as column:
                self._pack_vector(column, offset, self._inside(column, shifts), start + tap, stop)

        padded = (self.columns + (self.panel - 1)) // self.panel * self.panel
        with (
            f.loop((self.columns + (lanes - 1)) & -lanes, padded, lanes) as column,
            f.loop(0, self.channels) as depth,
        ):
            f.store(f.constant("zeroinitializer", self.type), self._packed(column, depth))

    def _summarize(self, column: Value) -> None:
        """Note the step between this vector's offsets, or 0, and narrow its coordinates."""
        kernel, f, type = self.kernel, self.f, vector("i64", self.kernel.lanes)
        offsets, step = f.load(type, self._entry(0, column)), f.constant(0)
        is_spare = kernel.lane_numbers >= self.columns - column
        for wanted in STEPS:
            even = kernel.lane_numbers * wanted + f.extract(offsets, 0)
            step = f.select(f.all(offsets.equals(even) | is_spare), wanted, step)
        f.store(step, self._entry(4, column))
        for guard in range(len(kernel.numbers("b_guard_sizes"))):
            entry = self._entry(1 + guard, column)
            f.store(f.convert("trunc", f.load(type, entry), "i32"), entry)

    def _inside(self, column: Value, shifts: list[Value]) -> Value:
        kernel, f = self.kernel, self.f
        inside = kernel.mask(self.columns - column)
        for guard, size in enumerate(kernel.numbers("b_guard_sizes")):
            places = f.load(vector("i32", kernel.lanes), self._entry(1 + guard, column))
            shifted = places + f.convert("trunc", shifts[guard], "i32")
            inside = inside & shifted.in_range(f.convert("trunc", size, "i32"))
        return inside

    def _pack_vector(
        self, column: Value, offset: Value, inside: Value, start: Value, stop: Value
    ) -> None:
        """One tap of a vector of positions, in each plane from depth `start` to `stop`."""
        kernel, f, lanes = self.kernel, self.f, self.kernel.lanes
        element, step = stored_type(self.dtype), f.load("i64", self._entry(4, column))
        period, plane = kernel.numbers("planes")
        first, target = f.load("i64", self._entry(0, column)), self._packed(column, 0)

        def copy(read: Callable[[Value], Value]) -> None:
            moved = Variable(offset)
            with f.loop(start, stop, period) as depth:
                # A task reads a short stretch of each plane, which a processor's prefetcher misses.
                kernel.prefetch(self.b.pointer(first + moved.get() + plane * PLANES))
                values = kernel.vectors.widen(read(moved.get()), self.dtype)
                f.store(values, f.at(target, depth * self.panel, self.element))
                moved.set(moved.get() + plane)

        def spaced(by: int) -> None:
            copy(lambda shift: f.spaced_load(element, self.b.pointer(first + shift), by, inside))

        def gathered() -> None:
            offsets = f.load(vector("i64", lanes), self._entry(0, column))
            type = vector(element, lanes)
            copy(lambda shift: f.masked_load(type, self.b.pointer(offsets + shift), inside))

        f.either(
            step.equals(1),
            lambda: spaced(1),
            lambda: f.either(step.equals(2), lambda: spaced(2), gathered),
        )
