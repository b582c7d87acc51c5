"""The tiles that cuda.wgmma offers: a few for any problem, and others cut to fill its last wave."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from fuseplan.engines.cuda import epilogue, fp8, hopper
from fuseplan.engines.cuda.source import BLOCK_RESERVE
from fuseplan.engines.cuda.wgmma_forms import Kind, WgmmaForm
from fuseplan.fusion.problems import Contraction
from fuseplan.layout import ceil_div, round_up
from fuseplan.runtime.steps import Target

MOST_STAGES = 8
REGISTERS = {1: 200, 2: 232, 3: 160}  # of a thread, by the number of consumers
MOST_HELD = {1: 160, 2: 192, 3: 128}  # sums in a thread's registers, by the number of consumers


class WgmmaTile(NamedTuple):
    """See wgmma.cuh."""

    m: int
    n: int
    ping_pong: bool = False
    cluster: int = 1  # blocks along M
    consumers: int = 2
    blocks: int = 1  # on a multiprocessor
    cluster_k: int = 1
    cluster_n: int = 1
    promoted: int = 0  # the columns of one wgmma, if each K tile's sums are added in float32

    @classmethod
    def from_knobs(cls, knobs: Mapping[str, int]) -> Self:
        others = {name: knobs[name] for name in cls._fields[3:] if name in knobs}
        return cls(knobs["rows"], knobs["columns"], bool(knobs["ping_pong"]), **others)

    def knobs(self) -> dict[str, int]:
        """The later ones are left out at their defaults, so released names still hold."""
        knobs = {"rows": self.m, "columns": self.n}
        knobs |= {"ping_pong": int(self.ping_pong), "cluster": self.cluster}
        for name, value in zip(self._fields[4:], self[4:], strict=True):
            if value != self._field_defaults[name]:
                knobs[name] = value
        return knobs

    def counts(self, problem: Contraction, form: WgmmaForm) -> tuple[int, int]:
        """Of a cluster's tiles, down and across one matrix."""
        columns = self.n // len(problem.pairs) * self.cluster_n
        return ceil_div(form.m, self.m * self.cluster), ceil_div(problem.n, columns)

    @property
    def cluster_size(self) -> int:
        return self.cluster * self.cluster_n * self.cluster_k

    def suits(self, problem: Contraction, form: WgmmaForm, target: Target) -> bool:
        """It can run, and is not mostly empty."""
        products = len(problem.pairs)
        if self.n * self.cluster_n >= 2 * products * max(problem.n, 32 if form.b_k_major else 64):
            return False
        if products > 1 and self.n % (32 if form.b_k_major else 128 * self.cluster):
            return False
        if self.cluster_k > 1 and (products > 1 or problem.ends):
            return False
        if self.cluster > 1 and problem.ends and problem.ends.axis == "m":
            return False
        if problem.picks and (self.consumers != 2 or self.cluster_size > 1 or self.m > 128):
            return False
        if not self._suits_scales(problem):
            return False
        if self.m * self.cluster >= 2 * max(form.m, 64):
            return False
        if not form.b_k_major and self.cluster > 1 and self.n // self.cluster % 64:
            return False
        if self.cluster_n > 1:
            is_divisible = form.a_k_major or self.m // self.cluster_n % 64 == 0
            return form.kind is Kind.MATRIX and is_divisible
        if self.cluster_k > 1:
            divides = form.kind is not Kind.IMAGE or form.k_tiles % self.cluster_k == 0
            holds_sums = self.stages(form, target) * self.stage_bytes(form) >= 4 * self.m * self.n
            return divides and holds_sums and form.k_tiles >= 2 * self.cluster_k
        return self.blocks == 1 or self.stages(form, target) > 1

    def _suits_scales(self, problem: Contraction) -> bool:
        if not fp8.scales_by_k_tile(problem):
            return True
        if not self.promoted or self.n // len(problem.pairs) % self.promoted:
            return False
        scale = problem.scales[1]
        is_by_parts = scale.access.strides[-2] and not fp8.has_column_scales(problem)
        return not is_by_parts or scale.rows % self.promoted == 0

    def with_promotion(self) -> list[Self]:
        """In as few parts as its registers allow, and in parts that fit blocks of scales. Taking
        turns, a consumer would leave the tensor cores idle while it adds."""
        room = 2 * (MOST_HELD[self.consumers] - self.accumulators)
        widths = [n for n in (self.n, self.n // 2) if min(self.n, 96) <= n <= room][:1]
        widths += [n for n in (128, 64) if n <= room and self.n % n == 0]
        return [] if self.ping_pong else [self._replace(promoted=n) for n in dict.fromkeys(widths)]

    @property
    def accumulators(self) -> int:
        """That each thread of a consumer holds."""
        return self.m * self.n // 128 // (1 if self.ping_pong else self.consumers)

    @property
    def free_registers(self) -> int:
        return REGISTERS[self.consumers] - self.accumulators

    def has_room(self, words: int) -> bool:
        """For an epilogue's operands to wait in registers, from before the main loop. See
        `epilogue.words_held`."""
        held = (self.accumulators * words + self.promoted) / 2
        return held + (0 if self.accumulators <= 64 else 40) <= self.free_registers

    def fragment_width(self, words: int) -> int:
        return 32 if words and self.free_registers < 64 else 64

    def spills(self, words: int) -> bool:
        """As the compiler's reports have it. Shared memory leaves no L1 cache for what spills."""
        return self.free_registers < 24 + 12 * words

    def stage_bytes(self, form: WgmmaForm) -> int:
        return (self.m + (self.n if form.b_k_major else round_up(self.n, 64))) * hopper.ROW_BYTES

    @property
    def fixed_bytes(self) -> int:
        """The shared memory besides the stages."""
        staging = epilogue.staging_bytes(self.n // self.cluster_k)
        return hopper.OVERHEAD + 4 * self.consumers * staging

    def stages(self, form: WgmmaForm, target: Target) -> int:
        room = (target.shared_memory + BLOCK_RESERVE) // self.blocks - BLOCK_RESERVE
        return min(MOST_STAGES, (room - self.fixed_bytes) // self.stage_bytes(form))

    def keeps_b(self, problem: Contraction, form: WgmmaForm, target: Target) -> bool:
        """Whether each block, unless K is split, keeps to one column and loads its `b` once."""
        stages, slots = self.stages(form, target), self.slots(target)
        if stages < 4 or form.k_tiles > stages or problem.batch or self.cluster_k > 1:
            return False
        down, across = self.counts(problem, form)
        wastes_little = 3 * (stages % form.k_tiles) <= stages and 32 * (slots % across) <= slots
        return wastes_little and down * across > slots

    def slots(self, target: Target) -> int:
        """The clusters that run at once."""
        return self.cores(target) * self.blocks // self.cluster_size

    def cores(self, target: Target) -> int:
        """A cluster lies within one GPC, so large clusters leave some multiprocessors idle."""
        return target.cores * 10 // 11 if self.cluster_size > 2 else target.cores


STANDARD = (
    WgmmaTile(m=128, n=256),
    WgmmaTile(m=128, n=256, cluster=2),
    WgmmaTile(m=256, n=128),
    WgmmaTile(m=128, n=192),
    WgmmaTile(m=128, n=96),
    WgmmaTile(m=192, n=128, ping_pong=True),
    WgmmaTile(m=128, n=128, ping_pong=True),
    WgmmaTile(m=64, n=256, ping_pong=True),
    WgmmaTile(m=256, n=64, ping_pong=True),
    WgmmaTile(m=64, n=128, ping_pong=True),
    WgmmaTile(m=128, n=64, ping_pong=True),
    WgmmaTile(m=64, n=64, ping_pong=True),
    WgmmaTile(m=256, n=32, ping_pong=True),
    WgmmaTile(m=64, n=32, ping_pong=True),
)
# Further ones for FP8, whose widths fit blocks of scales.
PROMOTING = (
    WgmmaTile(m=256, n=128, cluster=2),
    WgmmaTile(m=192, n=128, consumers=3),
    WgmmaTile(m=128, n=128),
    WgmmaTile(m=64, n=128, consumers=1, blocks=2),
    WgmmaTile(m=64, n=64, consumers=1, blocks=2),
    WgmmaTile(m=64, n=128, consumers=1, blocks=2, cluster_k=4),
)
# The widest of each kind that is cut to fit, as its registers allow.
WIDEST = (
    WgmmaTile(m=128, n=256),
    WgmmaTile(m=128, n=256, cluster=2),
    WgmmaTile(m=256, n=192),
    WgmmaTile(m=256, n=192, cluster=2),
    WgmmaTile(m=192, n=192, consumers=3),
    WgmmaTile(m=128, n=192, ping_pong=True),
    WgmmaTile(m=128, n=192, ping_pong=True, cluster=2),
    WgmmaTile(m=64, n=256, ping_pong=True),
    WgmmaTile(m=64, n=192, consumers=1, blocks=2),
    WgmmaTile(m=64, n=192, consumers=1, blocks=2, cluster_k=4),
    WgmmaTile(m=64, n=192, consumers=1, blocks=2, cluster_k=2),
    WgmmaTile(m=128, n=256, cluster_k=2),
    WgmmaTile(m=128, n=256, cluster_k=4),
    WgmmaTile(m=128, n=256, cluster_n=2),
    WgmmaTile(m=192, n=192, consumers=3, cluster_n=2),
    WgmmaTile(m=128, n=192, ping_pong=True, cluster_n=2),
)


def tiles_for(problem: Contraction, form: WgmmaForm, target: Target) -> list[WgmmaTile]:
    cut = (tile for widest in WIDEST for tile in _cut(widest, problem, form, target))
    tiles = [*STANDARD, *cut]
    if problem.a.dtype.is_fp8:
        tiles += [each for tile in (*tiles, *PROMOTING) for each in tile.with_promotion()]
    return [tile for tile in dict.fromkeys(tiles) if tile.suits(problem, form, target)]


def _cut(
    widest: WgmmaTile, problem: Contraction, form: WgmmaForm, target: Target
) -> Iterator[WgmmaTile]:
    """The narrowest tiles that take the fewest waves, and one wave more. Or, if K is to be split,
    the narrowest that take one wave, and the widest."""
    down, fewest = widest.counts(problem, form)
    down *= math.prod(problem.batch) * widest.cluster_size
    cores = widest.cores(target)
    waves = ceil_div(down * fewest, cores)
    counts = [waves * cores // down]
    if widest.cluster_k > 1 and waves > 1:
        return
    if waves == 1 and form.k_tiles >= 8 and counts[0] >= 2 * fewest:
        counts.append(fewest)
    elif widest.cluster_k == 1:
        counts.append(max(counts[0] + 1, (waves + 1) * cores // down))
    for across in counts:
        # An MN-major `b` comes in boxes of 64 columns, which are slow if they straddle lines.
        step = 16 * widest.cluster_k if form.b_k_major or across * widest.cluster_n == 1 else 64
        columns = round_up(ceil_div(problem.n, across * widest.cluster_n), step)
        yield widest._replace(n=min(widest.n, len(problem.pairs) * columns))
