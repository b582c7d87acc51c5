"""The groups of a graph in running order, and the buffers that pass values between them."""

import math
from collections import defaultdict
from collections.abc import Iterator

from fuseplan.dtypes import INT64, DType, NumPyArray
from fuseplan.fusion.anchors import Anchor, UpdateAnchor, can_share
from fuseplan.fusion.groups import MAX_TERMS, Group, Value
from fuseplan.fusion.layouts import ROW_ALIGNMENT, with_aligned_rows
from fuseplan.fusion.problems import POSITION, Access, distinct_bytes
from fuseplan.fusion.terms import Term, Terms, cuts, loads, sources, tidy, walk
from fuseplan.layout import Order, Shape, dense_strides
from fuseplan.symbolic import dims_in, dims_within

SIBLINGS_TRIED = 4  # of the groups that read one buffer; keeps planning linear


def _read_beside(value: Value, cut: Term) -> list[int]:
    """The sizes of what each element reads after the cut, from arrays as large as the value."""

    def is_whole(term: Term) -> bool:
        steps = [x.value.strides for x in walk([term]) if x.op == "load"]
        return all(size == 1 or any(s[a] for s in steps) for a, size in enumerate(value.space))

    after = set(walk([value.term])).difference(walk([cut]))
    reads = (term for term in after if term.op == "gather" or loads([term]))
    return [term.dtype.size for term in reads if is_whole(term)]


def _as_stored(term: Term) -> Term:
    """A store rounds as a cast to the same type does."""
    while term.op == "cast" and term.dtype.is_half and term.args[0].dtype is term.dtype:
        (term,) = term.args
    return term


def _has_aligned_rows(access: Access) -> bool:
    wanted = ROW_ALIGNMENT * access.dtype.size
    return 1 in access.strides and access.run_alignment(access.strides.index(1)) >= wanted


class Schedule:
    """Places work in groups. Buffers are numbered; those from `first_temporary` on are ours."""

    def __init__(self, first_temporary: int, constants: set[int], terms: Terms) -> None:
        self.terms = terms
        self.groups: list[Group] = []
        self.first_temporary = first_temporary
        self.temporaries: dict[int, int] = {}  # bytes, by buffer
        self.constants = set(constants)  # and the temporaries that are made from those alone
        self.literals: dict[int, NumPyArray] = {}  # those of the constants that ops have listed
        self.labels: dict[int, str] = {}  # of the checks of indices, by the number that they report
        self.updated: set[int] = set()  # buffers whose first contents do not last
        self.state: set[int] = set()  # outputs that replace inputs
        self._last_writer: dict[int, int] = defaultdict(lambda: -1)
        self._readers: dict[int, list[Group]] = defaultdict(list)
        self._last_scalar: list[Group] = []
        self._checks: dict[Shape, Group] = {}

    def allocate(self, shape: Shape, dtype: DType, order: Order | None, *of: Value) -> Access:
        """A buffer for these values."""
        buffer = self.first_temporary + len(self.temporaries)
        if self.is_constant(*of) and not dims_in(shape):
            self.constants.add(buffer)
        self.temporaries[buffer] = math.prod(shape) * dtype.size
        return tidy(Access(buffer, dtype, 0, dense_strides(shape, order)), shape)

    def literal(self, values: NumPyArray) -> Value:
        access = self.allocate(values.shape, INT64, None)
        self.constants.add(access.buffer)
        self.literals[access.buffer] = values
        return self.load(access, values.shape)

    def load(self, access: Access, shape: Shape) -> Value:
        term = self.terms.load(tidy(access, shape))
        return Value(term, shape, after=self._last_writer[access.buffer])

    def is_constant(self, *values: Value) -> bool:
        """Whether they are the same in every call of a graph that has constants, at every size."""
        return bool(self.constants) and all(
            value.group.is_constant if value.group else self._reads_constants(value.term)
            for value in values
        )

    def _reads_constants(self, root: Term) -> bool:
        leaves = (term.value for term in walk([root]) if term.op in ("load", "scalar"))
        return sources([root]) <= self.constants and not dims_within(list(leaves))

    def begin(self, shape: Shape, anchor: Anchor, after: int, is_constant: bool) -> Group:
        self.groups.append(Group(len(self.groups), shape, anchor, after, is_constant))
        return self.groups[-1]

    def place(
        self,
        term: Term,
        after: int,
        shape: Shape,
        anchor: Anchor,
        is_constant: bool,
        is_state: bool = False,
    ) -> Group:
        """A group for this term: a sibling that sweeps the same space, or else a new one. State
        joins only work on the same arrays, so that an optimizer's parameters all have one program.
        """
        buffers = {load.buffer for load in loads(walk([term]))} - {POSITION}
        nearby = {group for buffer in buffers for group in self._readers[buffer][-SIBLINGS_TRIED:]}
        if not shape:  # counters and the like, of which a model has one for each layer
            nearby.update(self._last_scalar)
        if not is_state:
            nearby.update(self.groups[-1:])
        for group in sorted(nearby, key=lambda group: -group.index):
            fits = group.index > after and group.shape == shape and can_share(group.anchor, anchor)
            if fits and group.is_constant == is_constant and group.admit(term):
                break
        else:
            group = self.begin(shape, anchor, after, is_constant)
            group.admit(term)
        if not shape:
            self._last_scalar = [group]
        group.anchor = anchor or group.anchor
        for buffer in buffers:
            if self._readers[buffer][-1:] != [group]:
                self._readers[buffer].append(group)
        return group

    def write(self, value: Value, target: Access) -> None:
        """Store a value through an access over its own shape."""
        if 0 in value.shape:
            return
        access, is_constant = tidy(target, value.shape), target.buffer in self.constants
        if value.group is None:
            group = self.place(
                value.term, value.after, value.shape, None, is_constant, target.buffer in self.state
            )
        elif len(value.group.stores) > MAX_TERMS // 2 and (copy := self._stored_already(value)):
            return self.write(copy, target)
        elif value.group.is_constant == is_constant and (moved := value.to_group(access)):
            group, access = value.group, moved
        else:
            return self.write(self.free(value, None), target)
        self._add_store(group, value, access)

    def overwrite(self, anchor: UpdateAnchor, *stores: tuple[Value, Access]) -> None:
        """Store free values of one shape, in a group of their own that follows all others."""
        first, target = stores[0]
        if 0 not in first.shape:
            after = max(first.after, self._last_writer[target.buffer])
            group = self.begin(first.shape, anchor, after, target.buffer in self.constants)
            for value, access in stores:
                self._add_store(group, value, tidy(access, value.shape))

    def check(self, *stores: tuple[Value, Access]) -> None:
        """The same for the report of a fault. Checks of one shape share a group if they can."""
        first = stores[0][0]
        group = self._checks.get(first.shape)
        if group and first.after < group.index and group.admit(*(x.term for x, _ in stores)):
            for value, access in stores:
                self._add_store(group, value, tidy(access, value.shape))
        elif 0 not in first.shape:
            self.overwrite(UpdateAnchor(), *stores)
            self._checks[first.shape] = self.groups[-1]
            self.groups[-1].admit(*(x.term for x, _ in stores))

    def _add_store(self, group: Group, value: Value, access: Access) -> None:
        group.stores.append((value.term, access))
        group.take_provenance(value)
        self._last_writer[access.buffer] = max(self._last_writer[access.buffer], group.index)

    def padded(self, value: Value, order: Order | None) -> Value | None:
        """A copy of a free value with aligned rows; or None, if they would be so anyway."""
        room = with_aligned_rows(value.shape, value.term.dtype, order)
        if room is None or (value.is_in_memory and _has_aligned_rows(value.term.value)):
            return None
        target = self.allocate(room, value.term.dtype, order, value)
        self.write(value, target)
        return self.load(target, value.shape)

    def store(self, value: Value, order: Order | None) -> Value:
        """The value as a plain load. A new buffer gets this order of axes if it can."""
        if value.is_in_memory:
            return value
        if value.group:
            if found := self._stored_already(value):
                return found
            wanted = Access(POSITION, value.term.dtype, 0, dense_strides(value.shape, order))
            if value.to_group(wanted) is None:
                order = value.order
        target = self.allocate(value.shape, value.term.dtype, order, value)
        self.write(value, target)
        return self.load(target, value.shape)

    def copies(self, value: Value) -> Iterator[Value]:
        """Loads of a bound value from where its group stores it already."""
        for term, access in value.group.stores if value.group else ():
            is_same = _as_stored(term) is _as_stored(value.term)
            if (
                is_same
                and access.buffer not in self.updated
                and (moved := value.from_group(access))
            ):
                yield self.load(moved, value.shape)

    def _stored_already(self, value: Value) -> Value | None:
        return next(self.copies(value), None)

    def _cheapest_cut(self, value: Value, fork: Term | None) -> Term:
        """The last of the narrowest, from the fork back if that is as good; or a later one that is
        stored, and spares its reader more."""
        found = cuts(value.term)
        narrowest = min(found, key=lambda term: term.dtype.bits)
        if fork and fork in found:
            early = min(found[found.index(fork) :], key=lambda term: term.dtype.bits)
            if early.dtype.bits == narrowest.dtype.bits and not _read_beside(value, early):
                return early
        wanted = narrowest.dtype.size + sum(_read_beside(value, narrowest))
        for term in found[: found.index(narrowest)]:
            is_cheaper = term.dtype.size + sum(_read_beside(value, term)) < wanted
            if is_cheaper and self._stored_already(value._replace(term=term)):
                return term
        return narrowest

    def free(
        self, value: Value, order: Order | None, is_shared: bool = False, fork: Term | None = None
    ) -> Value:
        """The value in a form that any later group can compute."""
        if value.group is None:
            return value
        cut = self._cheapest_cut(value, fork)
        # If several users would each read a wide operand too, such as a residual, nothing is saved.
        beside, size = _read_beside(value, cut) if is_shared else [], value.term.dtype.size
        if cut is value.term or max(beside, default=0) >= size or sum(beside) >= 2 * size:
            return self.store(value, order)
        hole = self.terms.make("cut", cut.dtype)
        rest = self.terms.move(self.terms.swap(value.term, cut, hole), value.from_group)
        if rest is None:
            return self.store(value, order)
        # Whatever widens a value is done after its trip through memory, not before it.
        before, after = value.provenance.split(cut)
        narrow = self.store(value._replace(term=cut, provenance=before), order)
        term = self.terms.swap(rest, hole, narrow.term)
        return Value(term, value.shape, after, max(narrow.after, value.after))

    def fold(self, value: Value, order: Order | None) -> Value:
        """A free value, made of constants, as a load of what is computed once."""
        terms, shape = walk([value.term]), value.unrepeated
        elements = sum(distinct_bytes(load, shape) // load.dtype.size for load in loads(terms))
        is_plain = all(t.op in ("load", "retype") for t in terms)
        if is_plain or dims_in(shape) or math.prod(shape) > elements:
            return value  # nothing would be saved
        dtype = value.term.dtype
        target = self.allocate(shape, dtype.compute if dtype.is_half else dtype, order, value)
        self.write(value._replace(shape=shape), target)
        stored = self.load(target, value.shape)
        if not dtype.is_half:
            return stored
        attrs = (("dtype", dtype),)
        term = self.terms.make("retype", dtype, (stored.term,), attrs, (target.dtype,))
        return stored._replace(term=term)

    def live_groups(self) -> list[Group]:
        """Without the stores that nothing reads, as happens upstream of an empty tensor."""
        read: set[int] = set()
        # Backwards. Work on constants runs first, wherever it was placed.
        for group in sorted(self.groups, key=lambda group: (group.is_constant, -group.index)):
            group.stores = [
                (term, to)
                for term, to in group.stores
                if to.buffer < self.first_temporary or to.buffer in read
            ]
            if group.stores:
                read.update(access.buffer for access in group.reads())
        return [group for group in self.groups if group.stores]
