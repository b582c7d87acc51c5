"""Estimates the time of each of cuda.wgmma's tiles."""

import math

from fuseplan.engines.cuda import costs, epilogue, hopper
from fuseplan.engines.cuda.wgmma_forms import Kind, WgmmaForm, tile_k
from fuseplan.engines.cuda.wgmma_tiles import WgmmaTile
from fuseplan.fusion.problems import Contraction, distinct_bytes
from fuseplan.layout import ceil_div, round_up
from fuseplan.runtime.steps import Target

# While sums are promoted, the tensor cores idle for as long as so many columns would take.
PROMOTING, PROMOTING_ALONE = 12, 320
# An epilogue takes so many times as long if its operands wait in the L2 cache, or if it spills.
WAITING, SPILLING = 1.3, 3
GATE = 0.96  # of a gate's estimate, as measured beside the same products apart


class Estimate:
    """In cycles, but for the last step."""

    def __init__(self, problem: Contraction, form: WgmmaForm, target: Target) -> None:
        self.problem, self.form, self.target = problem, form, target
        self.rates = rates = costs.RATES["cuda.wgmma"]
        self.batches = math.prod(problem.batch)
        per_byte = costs.memory_time(1, target) * costs.CLOCK
        a, b = (float(distinct_bytes(*problem.operand(name))) for name in "ab")
        # Were the rows dealt out at random, so many groups would have any.
        self.axis, groups = problem.ends and problem.ends.axis, float(self.batches)
        self.used = groups * -math.expm1(-float(problem.m) / groups) if self.axis == "m" else groups
        self.reading = rates.reading * per_byte * (a + b * len(problem.pairs) * self.used / groups)
        self.writing = rates.writing * per_byte * float(problem.body.traffic(problem.shape))
        self.finishing = epilogue.instructions(problem) / len(problem.pairs)
        self.words = epilogue.words_held(problem.body)
        self.has_residual = any(any(x.strides[:-1]) for x in problem.body.inputs)
        self.m, self.k_tiles = float(form.m), float(form.k_tiles)
        if self.axis == "k":
            self.k_tiles = self.k_tiles / groups + 0.5

        # The TMA is slow to fill missing channels with zeros, and on rows that straddle lines.
        channels = problem.images if form.kind is Kind.FILTER_GRADIENT else problem.channels
        missing = 1 - channels / round_up(channels, tile_k(problem))
        self.a_straddles = _straddles(channels if form.a_k_major or form.windows else form.m)
        self.b_straddles = _straddles(problem.channels if form.b_k_major else problem.n)
        row = 1 + rates.missing * missing
        # All blocks ask the same few banks of the L2 cache for a small `b`.
        self.queuing = rates.hot + rates.hot_straddling * (self.b_straddles > 0)
        self.queuing += rates.hot_missing * float(missing)
        self.a_row = (rates.pixel if form.windows else rates.row) * row
        self.b_row = rates.row * row

    def tiles(self, tile: WgmmaTile) -> int:
        down, across = tile.counts(self.problem, self.form)
        if self.axis == "m":  # each group ends with a tile that is about half full
            down = math.ceil(max(self.used, self.m / tile.m + self.used / 2))
            return down * across * tile.cluster_size
        return self.batches * down * across * tile.cluster_size

    def split_counts(self, tile: WgmmaTile) -> set[int]:
        """Splits are equal. K tiles past the end read zeros, but not in an image."""
        if self.axis or self.problem.further or self.problem.has_amax:
            return {1}
        slots = tile.cores(self.target)
        wanted = epilogue.split_counts(self.problem, self.tiles(tile), slots, tile.cluster_k)[-1]
        if wanted == 1:
            return {1}
        k_tiles = ceil_div(self.form.k_tiles, tile.cluster_k)
        if self.form.kind is Kind.IMAGE:
            return {1, max(splits for splits in range(1, wanted + 1) if k_tiles % splits == 0)}
        return {1, ceil_div(k_tiles, ceil_div(k_tiles, wanted))}

    def seconds(self, tile: WgmmaTile, splits: int) -> float:
        rates, count = self.rates, float(self.tiles(tile) * splits)
        cores = tile.cores(self.target)
        turns, busy = math.ceil(count / cores), min(1, count / cores)
        keeps_b = turns > 1 and splits == 1 and tile.keeps_b(self.problem, self.form, self.target)
        first_lap = tile.stages(self.form, self.target) // self.k_tiles
        b_share = min(1, first_lap / turns) if keeps_b else 1
        main, ending = self._main(tile, splits, busy, b_share), self._ending(tile, splits)
        if tile.ping_pong or tile.blocks > 1:
            hidden = (main + ending) * (rates.pair if tile.ping_pong else rates.neighbours)
            cycles = main + (turns - 1) * costs.smooth_max(main, hidden, 6) + ending
        else:
            cycles = turns * main + ending * (1 + (turns - 1) * rates.exposed)

        # The last tile's ending follows all the reading, and all the writing follows a main loop.
        reading = self.reading * (1 + rates.idle * (1 - busy))
        writing = self.writing * (1.1 if self.has_residual and tile.accumulators > 64 else 1)
        moving = max(reading + max(writing, rates.tail * ending), rates.head * main + writing)
        cycles = costs.smooth_max(cycles, moving, 3)
        rows = self.m * (1 if self.axis == "m" else float(self.batches))
        cycles += self.queuing * b_share * rows / (tile.m * tile.cluster)

        cycles += rates.start if tile.blocks == 1 else rates.start_small
        if tile.cluster_k > 1:
            foreign = min(tile.m, self.m) * tile.n * (1 - 1 / tile.cluster_k)
            cycles += rates.start_cluster_k + rates.exchange * foreign
        if splits > 1:
            partials = float(epilogue.partial_bytes(self.problem, splits))
            cycles += rates.join + rates.joining * partials / self.target.cores
            if self.problem.body.outputs[0].strides[-1] > 1:
                cycles += rates.scattering * partials / splits / self.target.cores
        cycles *= GATE if self.problem.further and not self.problem.is_matrix_vector else 1
        return float(rates.launch * 1e-6 + cycles / costs.CLOCK)

    def _main(self, tile: WgmmaTile, splits: int, busy: float, b_share: float) -> float:
        """Of a tile's main loop, when this share of the multiprocessors is loading."""
        rates, stage = self.rates, tile.stage_bytes(self.form) / hopper.ROW_BYTES
        multiplying = tile.m / 16 * (rates.column * tile.n + rates.wgmma)
        if tile.promoted:
            is_alone = tile.consumers == 1 and busy < 1
            multiplying *= 1 + (PROMOTING_ALONE if is_alone else PROMOTING) / tile.promoted
        a_rows = min(tile.m, self.m) if self.form.a_k_major else tile.m
        a_rows *= 1 + rates.straddling * self.a_straddles
        starts_off_a_line = not self.form.b_k_major and tile.n % 64 > 0 and tile.n < self.problem.n
        b_rows = (stage - tile.m) * b_share
        b_rows *= 1 + rates.straddling * self.b_straddles + rates.offset * starts_off_a_line
        a_rows *= rates.multicast if tile.cluster_n > 1 else 1
        b_rows *= rates.multicast if tile.cluster > 1 else 1
        loading = a_rows * self.a_row + b_rows * self.b_row + rates.step
        serving = (a_rows + b_rows) * busy * rates.l2
        waiting = rates.latency / tile.stages(self.form, self.target)
        waiting *= rates.lockstep if tile.cluster * tile.cluster_n > 1 else 1
        each = (multiplying**4 + loading**4 + serving**4 + waiting**4) ** 0.25
        return float(math.ceil(self.k_tiles / splits / tile.cluster_k) * each)

    def _ending(self, tile: WgmmaTile, splits: int) -> float:
        rates = self.rates
        work = rates.store + rates.instruction * self.finishing if splits == 1 else rates.partial
        elements = tile.m * tile.n / tile.cluster_k / 128
        # With most registers taken by accumulators, it has few left to overlap its work.
        crowding = 1 + rates.crowding * (tile.accumulators > 128)
        if splits == 1 and self.words and not tile.has_room(self.words):
            crowding *= SPILLING if tile.spills(self.words) else WAITING
        return float(elements * work * crowding + rates.tile)


def _straddles(run: int) -> float:
    """Whether rows of this many 16-bit elements start off a line, and off a sector too."""
    length = float(run)
    return (length > 64 and length % 64 > 0) * (1 if length % 16 else 0.5)
