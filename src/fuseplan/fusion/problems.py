"""What engines see: a kernel's work as sizes, strides and a scalar program. No size is zero."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from fuseplan.dtypes import DType
from fuseplan.graph.attention.nodes import Band
from fuseplan.graph.node import Attribute
from fuseplan.graph.windows import Window
from fuseplan.layout import Shape, Strides, collapse, common_power_of_two, present_count

# Numbers that stand in for a buffer.
POSITION = -1  # an element's value is its own offset
SCRATCH = -2  # a choice's own space, until the plan gives it a place
# Likewise, its layout copies.
COPIES = {"a": -3, "b": -4, "q": -9, "k": -10, "v": -11, "dy": -12, "bias": -13}
PACKED = -5  # see Config.packed
SUMMARIES = -6  # see Statistics
ACCUMULATORS = -7  # what a library hands to our kernel
FAULT = -8  # where an index out of range is reported; see runtime/faults.py
KEPT = 1 << 32  # and those after it: the packed constants of a choice


def temporary(number: int) -> int:
    """Stands in for a buffer that passes between the problems of one alternative."""
    return -16 - number


AMAX_SLOTS = 32
INDEXING = frozenset({"gather", "scatter"})

Numbering = Callable[[int], int]  # gives a buffer another number


class Access(NamedTuple):
    """Where each element of an iteration space lies in a buffer."""

    buffer: int
    dtype: DType
    offset: int
    strides: Strides
    base_alignment: int = 16  # bytes, of the buffer's start

    def moved(self, strides: Sequence[int], by: int = 0) -> Access:
        return Access(self.buffer, self.dtype, self.offset + by, tuple(strides), self[4])

    def renumbered(self, number: Numbering) -> Access:
        return self if self.buffer < 0 else Access(number(self.buffer), *self[1:])

    def run_alignment(self, axis: int) -> int:
        """The alignment in bytes of each contiguous run along an axis; 0 if it has gaps."""
        if self.strides[axis] != 1 or self.buffer == POSITION:
            return 0
        others = list(self.strides)
        del others[axis]
        size, aligned = self.dtype.size, min(self.base_alignment, 16)
        return size * common_power_of_two(aligned // size, self.offset, *others)


class Instruction(NamedTuple):
    """One step of a program. `args` are the numbers of earlier instructions.

    `op` names a pointwise op, whose operands are converted to `operand_types`, or is one of:
    "load" or "scalar" (`value` numbers it), "number" (`value` is its repr), "accumulator" (a
    contraction's sum; `value` numbers any but the first) and "reduce" (`value` names the combiner).

    Two take an index term, which counts elements. "gather" loads from a scalar address, at an
    index; an engine may set its `value` to the width of a vector that it reads whole. "scatter" is
    a result: a value, an index that moves its store, and whether to store. Its `value` is None,
    or "max" to keep the larger.
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    value: Attribute = None  # for a pointwise op, its attributes as (name, value) pairs
    operand_types: tuple[DType, ...] = ()


class Program(NamedTuple):
    """What to compute for one element. It holds no size or address, so binaries key on it."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]  # the instruction that each output stores
    approximate: bool = False  # every output is a 16-bit float, so cheap approximations cannot show

    @property
    def holds_no_size(self) -> bool:
        """So `symbolic.evaluated` and its like need not go through it."""
        return True


class Given(NamedTuple):
    """A "scalar" that is known when planning, such as a size, but is kept out of the binary."""

    value: int


class Body(NamedTuple):
    """A program with the memory that it reads and writes."""

    program: Program
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    # Slots are numbered along with the buffers. An access gives its address, for a gather.
    scalars: tuple[int | Given | Access, ...] = ()

    @property
    def accesses(self) -> tuple[Access, ...]:
        return self.inputs + self.outputs

    @property
    def features(self) -> frozenset[str]:
        """See `Engine.features`."""
        steps = self.program.instructions
        return INDEXING.intersection([step.op for step in steps])

    def with_accesses(self, accesses: Sequence[Access]) -> Body:
        count = len(self.inputs)
        return Body(self.program, tuple(accesses[:count]), tuple(accesses[count:]), self.scalars)

    def remap(self, move: Callable[[Access], Access]) -> Body:
        return self.with_accesses([move(access) for access in self.accesses])

    def renumbered(self, number: Numbering) -> Body:
        def scalar(source: int | Given | Access) -> int | Given | Access:
            if isinstance(source, Access):
                return source.renumbered(number)
            return source if isinstance(source, Given) else number(source)

        scalars = tuple(map(scalar, self.scalars))
        return self.remap(lambda access: access.renumbered(number))._replace(scalars=scalars)

    def traffic(self, shape: Shape) -> int:
        """The bytes that it reads and writes over this space."""
        return sum(distinct_bytes(access, shape) for access in self.accesses)


def distinct_bytes(access: Access, shape: Shape) -> int:
    if access.buffer == POSITION:
        return 0
    sizes = (size for size, stride in zip(shape, access.strides, strict=True) if stride)
    return math.prod(sizes) * access.dtype.size


def regroup(
    shape: Shape, accesses: Sequence[Access], *parts: Sequence[int]
) -> tuple[list[Shape], list[Access]]:
    """Rearrange a space into these lists of axes, and collapse each list as far as it goes."""
    shapes = []
    strides: list[Strides] = [() for _ in accesses]
    for axes in parts:
        views = [tuple([access.strides[axis] for axis in axes]) for access in accesses]
        sizes, merged = collapse(tuple([shape[axis] for axis in axes]), views)
        shapes.append(sizes)
        strides = [old + new for old, new in zip(strides, merged, strict=True)]
    return shapes, [access.moved(new) for access, new in zip(accesses, strides, strict=True)]


class _OneBody:
    """What the problems without a contraction share."""

    body: Body

    @property
    def features(self) -> frozenset[str]:
        return self.body.features

    @property
    def accesses(self) -> tuple[Access, ...]:
        return self.body.accesses

    def renumbered(self, number: Numbering) -> Self:
        return replace(self, body=self.body.renumbered(number))  # type: ignore[type-var]


@dataclass(frozen=True)
class Pointwise(_OneBody):
    """The body at each point of `shape`. The first output is densest along the last axis."""

    shape: Shape
    body: Body

    def traffic(self) -> int:
        return self.body.traffic(self.shape)

    def transposed(self, order: Sequence[int]) -> Pointwise:
        body = self.body.remap(lambda x: x.moved([x.strides[axis] for axis in order]))
        return Pointwise(tuple(self.shape[axis] for axis in order), body)

    def with_runs_beside_last(self) -> tuple[Pointwise, bool]:
        """If an input runs along another axis than the output, make that axis the last but one."""
        strided = (x for x in self.body.inputs if x.buffer != POSITION and abs(x.strides[-1]) > 1)
        run = next((x.strides.index(1) for x in strided if 1 in x.strides), None)
        if run is None:
            return self, False
        last = len(self.shape) - 1
        order = [*(axis for axis in range(last) if axis != run), run, last]
        return self.transposed(order), True


@dataclass(frozen=True)
class Reduction(_OneBody):
    """Strides run over `kept + reduced`; the program's "reduce" steps fold the reduced axes.

    An access whose reduced strides are all 0 has one element a row. Both shapes have at least
    one axis, and the largest input is densest along the last axis of one of them.
    """

    kept: Shape
    reduced: Shape
    body: Body
    along_rows: bool  # that densest axis is a reduced one
    # The body's last outputs, one for each part, are then summed over each split of the rows.
    sums: Statistics | None = None

    @property
    def features(self) -> frozenset[str]:
        return self.body.features.union(["column sums"] if self.sums else [])

    def renumbered(self, number: Numbering) -> Self:
        sums = self.sums and self.sums.renumbered(number)
        return replace(self, body=self.body.renumbered(number), sums=sums)

    @property
    def rows(self) -> int:
        return math.prod(self.kept)

    @property
    def length(self) -> int:
        return math.prod(self.reduced)


class Origin(NamedTuple):
    """A convolution or a pool as it was written, for libraries. Axes are (N, C, spatial...)."""

    op: str
    windows: tuple[Window, ...]
    shapes: tuple[Shape, ...]  # of the operands, and then of the result
    operands: tuple[Access, ...]
    body: Body
    counts_padding: bool = False  # in an average's divisor

    def renumbered(self, number: Numbering) -> Origin:
        operands = tuple(access.renumbered(number) for access in self.operands)
        return self._replace(operands=operands, body=self.body.renumbered(number))


@dataclass(frozen=True)
class Windowed(_OneBody):
    """The body at each point of `shape`; the program's "reduce" steps fold a window's taps.

    `windows[i]` slides along axis `axes[i]`. Strides run over `shape`, then the coordinate that
    a tap reads on each window, then the tap's own number on each window. Taps in the padding
    are skipped. If `transposed`, the points are elements, and taps read the positions that
    cover them.
    """

    shape: Shape
    axes: tuple[int, ...]
    windows: tuple[Window, ...]
    transposed: bool
    body: Body
    origin: Origin | None = None

    def renumbered(self, number: Numbering) -> Self:
        origin = self.origin and self.origin.renumbered(number)
        return replace(self, body=self.body.renumbered(number), origin=origin)

    @property
    def source_sizes(self) -> Shape:
        return tuple(w.count if self.transposed else w.size for w in self.windows)

    @property
    def space(self) -> Shape:
        return self.shape + self.source_sizes + tuple(w.taps for w in self.windows)


class Statistics(NamedTuple):
    """Sums over a problem's rows, in terms of summaries of them.

    An engine may cut the rows into any number of splits, and write each split's parts one after
    another, as a float32 for each column. A contraction's are the count, the sum and the sum of
    squared deviations of its last output.
    """

    columns: int
    body: Body  # over (column, split); it reads the buffer SUMMARIES
    parts: int = 3

    def size(self, splits: int) -> int:
        return 4 * self.parts * self.columns * splits

    def renumbered(self, number: Numbering) -> Statistics:
        return self._replace(body=self.body.renumbered(number))

    def join(self, splits: int, buffer: int) -> Reduction:
        body = self.body.remap(lambda x: x._replace(buffer=buffer) if x.buffer == SUMMARIES else x)
        return Reduction((self.columns,), (splits,), body, along_rows=False)


class Prologue(NamedTuple):
    """Computes a contraction's operand, in place of a load.

    Each axis of the operand is cut into factors, and the body's strides run over all of those. So
    4-bit weights in groups of 128 have K as (K / 128, 64, 2): their scales step along the first
    factor, their bytes along two, and a position along the last selects a half.
    """

    operand: Access
    axes: tuple[Shape, ...]  # an axis of size 1 may have no factor
    body: Body  # with one result, and no output

    @property
    def factors(self) -> Shape:
        return tuple(size for sizes in self.axes for size in sizes)

    def renumbered(self, number: Numbering) -> Prologue:
        return Prologue(self.operand.renumbered(number), self.axes, self.body.renumbered(number))


class Scale(NamedTuple):
    """Multiplies an FP8 operand. Its strides run over the batch, the blocks of M or of N, and the
    blocks of K."""

    access: Access
    rows: int  # of a block, along M or N
    depth: int  # of a block, along K


class Picks(NamedTuple):
    """Row i of `a` starts at the offset that a formula gives for i. That is a multiple of `a`'s
    stride along M, which is not otherwise used."""

    offsets: Body  # over the rows, with one result and no output
    reach: int  # no element lies further


class Ends(NamedTuple):
    """Matrix g of a batch takes only the stretch from end g - 1 to end g, along M or along K.

    An engine reads them on the device, and takes each as at most the axis's size, and as no less
    than 0 and those before it. Along M, all matrices share `a` and the body, and the body also runs
    past the last end, on accumulators of zero.
    """

    access: Access  # int32 or int64, over the batch
    axis: Literal["m", "k"]


class Contraction(NamedTuple):
    """Matmul and every convolution: a sum over taps and channels of a times b.

    Strides of `a` run over (batch..., image, spatial..., channel); of `b`, over (batch...,
    column, taps..., channel); and of the body, over (batch..., image, positions..., column).
    A matmul has no windows: its rows are the images. A convolution's groups are its batch.
    """

    batch: Shape
    images: int
    columns: int
    channels: int
    windows: tuple[Window, ...]
    a: Access
    b: Access
    body: Body
    constants: tuple[str, ...] = ()  # of "a" and "b", those that never change
    statistics: Statistics | None = None
    origin: Origin | None = None
    has_phases: bool = False  # it is the first phase of its origin, which is to be solved whole
    # The a and b of each further accumulator. Each pair shares an operand with an earlier one.
    further: tuple[tuple[Access, Access], ...] = ()
    prologues: tuple[Prologue, ...] = ()
    ends: Ends | None = None
    scales: tuple[Scale, ...] = ()  # that of `a`, and then of each `b`
    picks: Picks | None = None
    # The body's last output is not stored. Its largest goes to any of AMAX_SLOTS; see `amax`.
    has_amax: bool = False

    @property
    def features(self) -> frozenset[str]:
        wanted = {
            "statistics": self.statistics is not None,
            "all phases": self.has_phases,
            "accumulators": bool(self.further),
            "prologues": bool(self.prologues),
            "ends": self.ends is not None,
            "fp8": self.a.dtype.is_fp8,
            "picks": self.picks is not None,
            "amax": self.has_amax,
        }
        own = [name for name, is_wanted in wanted.items() if is_wanted]
        return self.body.features.union(own, *(each.body.features for each in self.prologues))

    @property
    def accesses(self) -> tuple[Access, ...]:
        operands = (operand for pair in self.pairs for operand in pair)
        computed_from = (access for prologue in self.prologues for access in prologue.body.inputs)
        ends = [self.ends.access] if self.ends else []
        scales = (scale.access for scale in self.scales)
        picking = self.picks.offsets.inputs if self.picks else ()
        return *operands, *self.body.accesses, *computed_from, *ends, *scales, *picking

    @property
    def pairs(self) -> tuple[tuple[Access, Access], ...]:
        """The operands of each accumulator."""
        return (self.a, self.b), *self.further

    @property
    def is_matrix_vector(self) -> bool:
        return not self.windows and not self.ends and 1 in (self.m, self.n) and self.k > 1

    def renumbered(self, number: Numbering) -> Contraction:
        a, b = self.a.renumbered(number), self.b.renumbered(number)
        body, statistics = self.body.renumbered(number), self.statistics
        statistics = statistics and statistics.renumbered(number)
        origin = self.origin and self.origin.renumbered(number)
        return self._replace(
            a=a,
            b=b,
            body=body,
            statistics=statistics,
            origin=origin,
            further=tuple((x.renumbered(number), y.renumbered(number)) for x, y in self.further),
            prologues=tuple(prologue.renumbered(number) for prologue in self.prologues),
            ends=self.ends and self.ends._replace(access=self.ends.access.renumbered(number)),
            scales=tuple(x._replace(access=x.access.renumbered(number)) for x in self.scales),
            picks=self.picks and self.picks._replace(offsets=self.picks.offsets.renumbered(number)),
        )

    def prologue(self, operand: Access) -> Prologue | None:
        return next((each for each in self.prologues if each.operand == operand), None)

    @property
    def products(self) -> int:
        """Of one accumulator. Groups share out their rows."""
        return (1 if self.ends else math.prod(self.batch)) * self.m * self.n * self.k

    @property
    def m(self) -> int:
        return self.images * math.prod(window.count for window in self.windows)

    @property
    def n(self) -> int:
        return self.columns

    @property
    def k(self) -> int:
        return self.taps * self.channels

    @property
    def rows(self) -> int:
        """The released name of `m`."""
        return self.m

    @property
    def depth(self) -> int:
        """The released name of `k`."""
        return self.k

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def shape(self) -> Shape:
        return (*self.batch, self.images, *(w.count for w in self.windows), self.columns)

    @property
    def accumulator(self) -> DType:
        return self.a.dtype.compute

    def operand(self, name: str) -> tuple[Access, Shape]:
        """Operand "a" or "b", with the sizes that its strides run over."""
        if name == "a":
            sizes = (self.images, *(window.size for window in self.windows))
            return self.a, (*self.batch, *sizes, self.channels)
        sizes = (self.columns, *(window.taps for window in self.windows))
        return self.b, (*self.batch, *sizes, self.channels)

    def with_operand(self, name: str, access: Access) -> Contraction:
        """In each pair that shares it."""
        old = self.a if name == "a" else self.b
        (a, b), *further = (
            (access if (name, x) == ("a", old) else x, access if (name, y) == ("b", old) else y)
            for x, y in self.pairs
        )
        return self._replace(a=a, b=b, further=tuple(further))

    def traffic(self) -> int:
        loaded = (x for x in map(self.operand, "ab") if not self.prologue(x[0]))
        computed = sum(each.body.traffic(each.factors) for each in self.prologues)
        return sum(distinct_bytes(*x) for x in loaded) + computed + self.body.traffic(self.shape)


@dataclass(frozen=True)
class Attention:
    """Attention, or some of its gradients. `Attending` tells the arrays and the formulas.

    The body's accumulators are the `results`: y, dq, dk, dv, or both dk and dv. With y, the array
    "lse" is written, if there is one. The formula "score" is a function of the accumulator, which
    there is a scaled product, and "slope" is its derivative.
    """

    results: tuple[str, ...]
    space: Shape  # sequences, heads, queries and keys
    key_shape: Shape  # of the array k
    value_size: int
    arrays: tuple[tuple[str, Access], ...]
    band: Band
    is_strict: bool
    formulas: tuple[str, ...]  # the results of `scoring`, which runs over `space`
    scoring: Body
    body: Body  # over `shape`
    constants: tuple[str, ...] = ()

    @property
    def features(self) -> frozenset[str]:
        own = {"attention", "fp8"} if self.dtype.is_fp8 else {"attention"}
        return self.body.features | self.scoring.features | own

    @property
    def accesses(self) -> tuple[Access, ...]:
        return *dict(self.arrays).values(), *self.scoring.inputs, *self.body.accesses

    def renumbered(self, number: Numbering) -> Attention:
        arrays = tuple((name, access.renumbered(number)) for name, access in self.arrays)
        scoring, body = self.scoring.renumbered(number), self.body.renumbered(number)
        return replace(self, arrays=arrays, scoring=scoring, body=body)

    def has(self, name: str) -> bool:
        """An array, a formula or the bias."""
        if name == "bias":
            return self.bias is not None
        return name in self.formulas or any(name == own for own, _ in self.arrays)

    @property
    def dtype(self) -> DType:
        return self.arrays[0][1].dtype

    @property
    def size(self) -> int:
        """Of a query and a key."""
        return self.key_shape[3]

    @property
    def group(self) -> int:
        """The heads that share their keys."""
        return self.space[1] // self.key_shape[1]

    @property
    def is_by_keys(self) -> bool:
        """Whether the results have a row for each key, and not for each query."""
        return self.results[0] in ("dk", "dv")

    @property
    def shape(self) -> Shape:
        return self.shape_of({"y": "dy", "dq": "q", "dk": "k", "dv": "v"}[self.results[0]])

    @property
    def n(self) -> int:
        return self.shape[3]

    @property
    def bias(self) -> int | None:
        """The number of the formulas' first 16-bit input that varies by query and by key."""
        inputs = enumerate(self.scoring.inputs)
        return next((n for n, x in inputs if x.dtype.is_half and all(x.strides[2:])), None)

    def operand(self, name: str) -> tuple[Access, Shape]:
        """An array or the bias, with the sizes that its strides run over."""
        if name == "bias" and self.bias is not None:
            return self.scoring.inputs[self.bias], self.space
        return dict(self.arrays)[name], self.shape_of(name)

    def shape_of(self, name: str) -> Shape:
        sequences, heads, queries, keys = self.space
        rows = (1 if self.has("q_offsets") else sequences, heads, queries)
        shapes = {
            "q": (*rows, self.size),
            "k": self.key_shape,
            "v": (*self.key_shape[:3], self.value_size),
            "dy": (*rows, self.value_size),
            "lse": (*rows, 1),
            "delta": (*rows, 1),
            "sinks": (1, heads, 1, 1),
            "page_table": (sequences, 1, keys // self.key_shape[2], 1),
        }
        return shapes.get(name, (sequences + name.endswith("offsets"), 1, 1, 1))

    def with_operand(self, name: str, access: Access) -> Attention:
        if name == "bias":
            inputs = [access if n == self.bias else x for n, x in enumerate(self.scoring.inputs)]
            return replace(self, scoring=self.scoring.with_accesses(inputs))
        return replace(self, arrays=tuple((dict(self.arrays) | {name: access}).items()))

    @property
    def depth(self) -> int:
        """The products that each score takes."""
        sizes = {"y": self.value_size, "dq": self.size, "dk": self.size, "dv": self.value_size}
        needs_dp = self.results[0] in ("dq", "dk")
        return self.size + needs_dp * self.value_size + sum(sizes[name] for name in self.results)

    @property
    def density(self) -> float:
        """About what share of the scores lies within the band, and within one sequence."""
        sequences, _, queries, keys = map(float, self.space)
        queries /= sequences if self.has("q_offsets") else 1
        keys /= sequences if self.has("kv_offsets") else 1
        left, right = (math.inf if side is None else float(side) for side in self.band[:2])
        diagonal = (keys - queries) * self.band.is_bottom_right
        rows = [diagonal + queries * (n + 0.5) / 8 for n in range(8)]
        seen = sum(max(0, min(keys, row + right + 0.5) - max(0, row - left - 0.5)) for row in rows)
        return seen / 8 * queries / present_count(self.space[2:])

    def traffic(self) -> int:
        arrays = sum(distinct_bytes(*self.operand(name)) for name, _ in self.arrays)
        return arrays + self.scoring.traffic(self.space) + self.body.traffic(self.shape)


@dataclass(frozen=True)
class Bundle:
    """The same pointwise program on several sets of arrays, in any order, as in an optimizer."""

    parts: tuple[Pointwise, ...]

    @property
    def body(self) -> Body:
        return self.parts[0].body

    @property
    def features(self) -> frozenset[str]:
        return self.body.features | {"bundle"}

    @property
    def accesses(self) -> tuple[Access, ...]:
        return tuple(access for part in self.parts for access in part.accesses)

    def renumbered(self, number: Numbering) -> Bundle:
        return Bundle(tuple(part.renumbered(number) for part in self.parts))

    def traffic(self) -> int:
        return sum(part.traffic() for part in self.parts)


Problem = Pointwise | Bundle | Reduction | Windowed | Contraction | Attention
