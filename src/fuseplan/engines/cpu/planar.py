"""cpu.planar: contractions whose results lie in planes, as in NCHW.

It is cpu.gemm with the operands exchanged. The filters are the rows, and vectors run along the
positions, so a task packs the windows of its own positions and stores whole vectors. Small planes
would leave much of each tile empty, so there the positions of all images are joined into one run.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cpu import gemm, gemm_kernel, gemm_tables, machine
from fuseplan.engines.cpu.expressions import stored_type
from fuseplan.engines.cpu.gemm_kernel import Block
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Spec
from fuseplan.engines.cpu.products import tiles_for
from fuseplan.engines.implicit_gemm import ImplicitGemm, Walk, implicit_gemm
from fuseplan.fusion.problems import Contraction, Problem, regroup
from fuseplan.layout import dense_strides
from fuseplan.runtime.steps import Step, Target

STEPS = (1, 2)  # between positions, for which masked loads will do; others are gathered
LARGEST_JOINED = 512  # positions of a plane; joining slows the epilogue
PLANES = 8  # that are packed together, since they share their masks
PACKING_CYCLES = {True: 5, False: 12}  # for each vector, by whether the stride is 1


class Exchanged(NamedTuple):
    matmul: Contraction  # whose `b` has no strides but the batch's
    view: ImplicitGemm  # of one image, or of all if they are joined
    positions: int  # of one image
    image_steps: list[int]  # of the body's operands, if images are joined


def exchanged(problem: Contraction) -> Exchanged | None:
    """None unless the results of one image and filter make a single run."""
    rank, accesses = len(problem.batch) + bool(problem.windows), problem.body.accesses
    (sizes,), runs = regroup(problem.shape, accesses, range(rank, len(problem.shape) - 1))
    if len(sizes) != 1 or runs[len(problem.body.inputs)].strides != (1,):
        return None

    # `implicit_gemm` walks the images first, unless they are the operand's innermost axis.
    is_joined = problem.windows and sizes[0] <= LARGEST_JOINED and problem.a.strides[rank - 1] != 1
    image_steps = []
    if is_joined:
        rank -= 1  # the images leave the batch
        image_steps = [x.strides[rank] for x in accesses]
    viewed = problem._replace(images=1) if problem.windows and not is_joined else problem
    view = implicit_gemm(viewed)

    pairs = zip(accesses, runs, strict=True)
    moved = [x.moved([*x.strides[:rank], x.strides[-1], *run.strides]) for x, run in pairs]
    batch = (*problem.b.strides[: len(problem.batch)], 0)[:rank]
    a = problem.b.moved([*batch, *view.b.mn.strides, view.b.k.strides[-1]])
    b = view.a.access.moved([*problem.a.strides[:rank], 0, 0])
    shape = (problem.shape[:rank], problem.n, view.a.mn.length, problem.k)
    matmul = Contraction(*shape, (), a, b, problem.body.with_accesses(moved))
    return Exchanged(matmul, view, sizes[0], image_steps)


class Planar(Engine):
    name, device, notes = "cpu.planar", "cpu", machine.NOTES
    features, is_symbolic = programs.FEATURES, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Contraction):
            return "it takes contractions only"
        if (found := exchanged(problem)) is None:
            return "it takes results that are contiguous along the positions only"
        if any(w.size + w.count * w.stride + w.taps * w.dilation >= 2**30 for w in problem.windows):
            return "an axis is too long for its 32-bit coordinates"
        copies = {}
        if len(found.view.b.k.sizes) > 1:  # a filter must be one run, in the image's order
            shape, rank = problem.operand("b")[1], len(problem.batch)
            order = [*range(rank + 1), len(shape) - 1, *range(rank + 1, len(shape) - 1)]
            copies["b"] = dense_strides(shape, None if problem.a.strides[-1] == 1 else order)

        matmul, configs = found.matmul, []
        sizes = (matmul.batch, matmul.m, matmul.n, matmul.k)
        for tile in tiles_for(problem.accumulator, target):
            vectors = math.prod(matmul.batch) * matmul.n * matmul.k / tile.lanes
            packing = vectors * PACKING_CYCLES[found.view.a.mn.strides[-1] == 1]
            if found.view.a.mn.strides[-1] not in STEPS:  # no cache makes a gather cheap again
                packing *= gemm.row_blocks(matmul, tile, target)
            seconds = gemm.seconds(problem, tile.cycles(*sizes) + packing)
            configs.append(Config(tile.knobs(), seconds, copies=copies))
        return configs

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        found = exchanged(problem)
        assert found is not None and len(found.view.b.k.sizes) == 1
        launch, knobs, tasks = gemm.launch_of(found.matmul, config, target)
        gemm.add_walks(launch, b_n=found.view.a.mn, b_k=found.view.a.k)
        starts, sizes = ([guard[i] for guard in found.view.guards] for i in range(2))
        launch.numbers(b_guard_starts=starts, b_guard_sizes=sizes)
        step = found.view.a.mn.strides[-1]
        launch.numbers(planes=_planes(found.view.a.k), step=step if step in STEPS else 0)
        launch.numbers(positions=found.positions, image_steps=found.image_steps)
        return [launch.step(self.name, _write, knobs, tasks, target)]


def _planes(k: Walk) -> tuple[int, int]:
    """The K after which the taps repeat, in the next plane, and the step to that plane."""
    if any(shift[0] for shift in k.shifts):
        return k.length, 0
    return k.length // k.sizes[0], k.strides[0]


def _write(spec: Spec[gemm_kernel.Knobs]) -> Kernel:
    is_joined = dict(spec.fields)["image_steps"] > 0
    return gemm_kernel.write(spec, JoinedBlock if is_joined else PlanarBlock)


class PlanarBlock(Block):
    """Its columns are positions. Tables hold their offsets and guarded coordinates."""

    def _entry(self, array: int, column: Integer) -> Value:
        return self.f.at(self.scratch["columns"], column + array * gemm_tables.MOST_N, "i64")

    def _pack_b(self) -> None:
        kernel, f, lanes = self.kernel, self.f, self.kernel.lanes
        origins = [*self._walk("b_batch", self.batch), *kernel.numbers("b_guard_starts")]
        self._list("b_n", self.left, self.block_n, origins, self._entry)
        with f.loop(0, self.block_n, lanes) as column:
            self._summarize(column)

        period = kernel.numbers("planes")[0]
        with f.loop(0, self.channels, period * PLANES) as start:
            stop = f.min(start + period * PLANES, self.channels)
            taps = self._each("b_k", self.channel + start, f.min(period, stop - start))
            with taps as (tap, (offset, *shifts)), f.loop(0, self.block_n, lanes) as column:
                self._pack_vector(column, offset, self._inside(column, shifts), start + tap, stop)

        padded = (self.block_n + (self.panel - 1)) // self.panel * self.panel
        with (
            f.loop((self.block_n + (lanes - 1)) & -lanes, padded, lanes) as column,
            f.loop(0, self.channels) as k,
        ):
            f.store(f.constant("zeroinitializer", self.type), self._packed(column, k))

    def _summarize(self, column: Value) -> None:
        """Narrow the coordinates. Turn each offset into a *base*: where lane 0 would lie, if the
        step held from there to this lane."""
        kernel, f, type = self.kernel, self.f, vector("i64", self.kernel.lanes)
        offsets = f.load(type, self._entry(0, column))
        f.store(offsets - kernel.lane_numbers * kernel.number("step"), self._entry(0, column))
        for guard in range(len(kernel.numbers("b_guard_sizes"))):
            entry = self._entry(1 + guard, column)
            f.store(f.convert("trunc", f.load(type, entry), "i32"), entry)

    def _inside(self, column: Value, shifts: list[Value]) -> Value:
        kernel, f = self.kernel, self.f
        inside = kernel.mask(self.block_n - column)
        for guard, size in enumerate(kernel.numbers("b_guard_sizes")):
            places = f.load(vector("i32", kernel.lanes), self._entry(1 + guard, column))
            shifted = places + f.convert("trunc", shifts[guard], "i32")
            inside = inside & shifted.in_range(f.convert("trunc", size, "i32"))
        return inside

    def _pack_vector(
        self, column: Value, offset: Value, inside: Value, start: Value, stop: Value
    ) -> None:
        """One tap of a vector of positions, in each plane from k = `start` to `stop`."""
        kernel, f, lanes = self.kernel, self.f, self.kernel.lanes
        element, step = stored_type(self.dtype), kernel.number("step")
        period, plane = kernel.numbers("planes")
        bases = f.load(vector("i64", lanes), self._entry(0, column))
        target = self._packed(column, 0)

        def copy(base: Value, read: Callable[[Value], Value], written: Value | None) -> None:
            moved = Variable(offset)
            with f.loop(start, stop, period) as k:
                # A task reads a short stretch of each plane, which a processor's prefetcher misses.
                kernel.prefetch(self.b.pointer(base + moved.get() + plane * PLANES))
                values = kernel.vectors.widen(read(moved.get()), self.dtype)
                cell = f.at(target, k * self.panel, self.element)
                if written is not None:
                    values = f.select(written, values, f.load(self.type, cell))
                f.store(values, cell)
                moved.set(moved.get() + plane)

        def spaced(by: int) -> None:
            """The lanes that share a base take one load. A new row or image has another."""
            exists = kernel.mask(self.block_n - column)
            waiting = Variable(exists)
            with f.repeat_while(lambda: f.first_true(waiting.get()) < lanes):
                base = f.load("i64", self._entry(0, column + f.first_true(waiting.get())))
                shares = bases.equals(base)
                mask = inside & shares

                def read(shift: Value) -> Value:
                    return f.spaced_load(element, self.b.pointer(base + shift), by, mask)

                copy(base, read, shares | ~exists)
                waiting.set(waiting.get() & ~shares)

        def gathered() -> None:
            def read(shift: Value) -> Value:
                return f.masked_load(vector(element, lanes), self.b.pointer(bases + shift), inside)

            copy(f.extract(bases, 0), read, None)

        f.either(
            step.equals(1),
            lambda: spaced(1),
            lambda: f.either(step.equals(2), lambda: spaced(2), gathered),
        )


class JoinedBlock(PlanarBlock):
    """A vector may span several images."""

    def _summarize(self, column: Value) -> None:
        super()._summarize(column)
        image = (self.left + column) // self.kernel.number("positions")
        self.f.store(image, self._entry(4, column))

    def _unrolls_epilogue(self) -> bool:
        return False

    def _end_column(self, at: list[Value], rows: Value, column: Value, first: Value) -> None:
        """Each image's part of them in turn."""
        kernel, f, positions = self.kernel, self.f, self.kernel.number("positions")
        image = Variable(f.load("i64", self._entry(4, column)))
        position = Variable(self.left + column - image.get() * positions)
        left, part = Variable(f.min(self.block_n - column, kernel.lanes)), Variable(first)
        with f.repeat_while(lambda: left.get() > 0):
            count = f.min(left.get(), positions - position.get())
            shifts = [image.get() * step for step in kernel.numbers("image_steps")]
            self._evaluate(kernel.shifted(shifts), [*at, position.get()], rows, count, part.get())
            left.set(left.get() - count)
            part.set(f.at(part.get(), count, self.element))
            image.set(image.get() + 1)
            position.set(f.constant(0))
