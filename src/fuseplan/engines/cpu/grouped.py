"""cpu.grouped: channels-last convolutions whose groups are narrower than a vector.

It is cpu.gemm with all groups side by side, as the columns of one matrix. A pixel's channels are
loaded as they lie, and meet each diagonal of their group's filters in turn. Every diagonal has its
own accumulator, so lanes are exchanged only once, when those are turned into place and added.
"""

import functools

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cpu import gemm, gemm_kernel, machine
from fuseplan.engines.cpu.expressions import stored_type
from fuseplan.engines.cpu.gemm_kernel import Block, Feed
from fuseplan.engines.cpu.gemm_tables import ROW_LANES
from fuseplan.engines.cpu.ir import Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Spec
from fuseplan.fusion.problems import Access, Contraction, Problem
from fuseplan.runtime.steps import Step, Target


class Grouped(Engine):
    name, device, notes = "cpu.grouped", "cpu", machine.NOTES
    features, is_symbolic = programs.FEATURES, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Contraction) or not problem.windows or len(problem.batch) != 1:
            return "it takes grouped convolutions only"
        lanes, width = machine.machine_of(target).lanes(problem.accumulator.size), problem.channels
        if not problem.accumulator.is_float or width != problem.n:
            return "it takes floats, and as many filters as channels"
        if not 1 < width < lanes or lanes % width or problem.batch[0] * width % lanes:
            return f"it takes groups of several channels that fill vectors of {lanes} together"
        accesses = (problem.a, *problem.body.accesses)
        if problem.a.strides[-1] != 1 or any(
            x.strides[0] != width * x.strides[-1] for x in accesses
        ):
            return "it takes channels that lie together only"
        vectors = problem.m * problem.batch[0] * width / lanes
        cycles = vectors * (problem.taps * (width / 2 + 1) + 2 * width)
        seconds = gemm.seconds(problem, cycles + gemm.strided_cycles(problem))
        return [Config({"rows": ROW_LANES, "columns": lanes}, seconds)]

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        launch, knobs, tasks = gemm.launch_of(_joined(problem), config, target)
        launch.numbers(group_step=problem.b.strides[0])
        knobs = knobs._replace(feed=Feed.DIRECT, channels=problem.channels)
        return [launch.step(self.name, _write, knobs, tasks, target)]


def _joined(problem: Contraction) -> Contraction:
    def joined(access: Access) -> Access:
        return access.moved([0, *access.strides[1:]])

    return problem._replace(
        batch=(1,),
        columns=problem.batch[0] * problem.n,
        a=joined(problem.a),
        b=joined(problem.b),
        body=problem.body.with_accesses([joined(access) for access in problem.body.accesses]),
    )


def _write(spec: Spec[gemm_kernel.Knobs]) -> Kernel:
    return gemm_kernel.write(spec, GroupedBlock)


class GroupedBlock(Block):
    """`knobs.channels` is a group's width."""

    def write(self) -> None:
        f = self.f
        self.a = self.a._replace(start=self.a.pointer(self.left))
        with f.loop(0, self.block_n, self.panel) as column:  # padding is a whole pixel of zeros
            zeros = f.at(self.scratch["zeros"], column, self.element)
            f.store(f.constant("zeroinitializer", self.type), zeros)
        super().write()

    def _diagonal(self, column: Value, tap: Value, number: int) -> Value:
        place = column * self.block_k + (tap * self.knobs.channels + number) * self.panel
        return self.f.at(self.panels, place, self.element)

    def _pack_b(self) -> None:
        """In diagonal d, the lane of channel c holds the weight of filter c + d of its group."""
        kernel, f, width = self.kernel, self.f, self.knobs.channels
        type, every = vector(stored_type(self.dtype), kernel.lanes), kernel.lane_numbers >= 0
        channel = kernel.lane_numbers % width
        with f.loop(0, self.block_n, self.panel) as column, f.loop(0, self.taps) as tap:
            group = (kernel.lane_numbers + self.left + column) // width
            first = group * kernel.number("group_step") + f.load("i64", self._tap_entry(4, tap))
            for number in range(width):
                offsets = first + self.b.offset([(channel + number) % width, channel])
                stored = f.masked_load(type, self.b.pointer(offsets), every)
                weights = kernel.vectors.widen(stored, self.dtype)
                f.store(weights, self._diagonal(column, tap, number))

    def _multiply(self, row: Value, column: Value) -> list[list[Variable]]:
        together = max(1, self.kernel.machine.registers // 2 // self.knobs.channels)
        rows = range(self.knobs.tile.m)
        parts = (rows[first : first + together] for first in rows[::together])
        return [[Variable(total)] for part in parts for total in self._multiply_rows(part, column)]

    def _multiply_rows(self, rows: range, column: Value) -> list[Value]:
        f, diagonals = self.f, range(self.knobs.channels)
        zero = f.constant("zeroinitializer", self.type)
        accumulators = [[Variable(zero) for _ in diagonals] for _ in rows]
        with f.loop(0, self.taps) as tap:
            pixels = [self._pixel(row, tap, column) for row in rows]
            for number in diagonals:
                weights = f.load(self.type, self._diagonal(column, tap, number))
                for pixel, totals in zip(pixels, accumulators, strict=True):
                    totals[number].set(f.intrinsic("fmuladd", pixel, weights, totals[number].get()))
        add = functools.partial(f.binary, "fadd")
        return [
            functools.reduce(add, map(self._turned, totals, diagonals)) for totals in accumulators
        ]

    def _pixel(self, row: int, tap: Value, column: Value) -> Value:
        f = self.f
        first = f.load("ptr", f.at(self.scratch["pointers"], tap * ROW_LANES + row, "ptr"))
        return self.kernel.read_from(f.at(first, column, stored_type(self.dtype)), self.dtype, 1)

    def _turned(self, total: Variable, by: int) -> Value:
        """Each lane moves from its channel to its filter."""
        width = self.knobs.channels
        picks = [lane - lane % width + (lane - by) % width for lane in range(self.panel)]
        return self.f.shuffle(total.get(), total.get(), picks)
