"""Walks a graph in order, and works out for each node how its elements are obtained.

Pointwise ops and views only build terms; nothing is stored until an output, a contraction or
a change of iteration space needs it. Whether a node stays in its producer's kernel is decided
by its strides alone, never by its name.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence

from fuseplan.dtypes import BOOL
from fuseplan.fusion import truths
from fuseplan.fusion.anchors import Anchor, ContractionAnchor, ReductionAnchor, WindowAnchor
from fuseplan.fusion.assembler import Assembler
from fuseplan.fusion.attention import Attender
from fuseplan.fusion.destinations import Destinations
from fuseplan.fusion.groups import Group, Value, made_by, row_major, short_run
from fuseplan.fusion.indexer import Indexer
from fuseplan.fusion.layouts import Layouts, natural_order
from fuseplan.fusion.overlaps import extra_reads
from fuseplan.fusion.overwriter import Late, Overwriter
from fuseplan.fusion.padding import with_padded_convolutions, with_trimmed_convolutions
from fuseplan.fusion.problems import Access, Given
from fuseplan.fusion.projections import with_joined_projections
from fuseplan.fusion.prologues import Operand, Prologues
from fuseplan.fusion.reuse import Reuse
from fuseplan.fusion.scales import with_scaled_sums
from fuseplan.fusion.schedule import Schedule
from fuseplan.fusion.terms import Term, Terms, tidy, walk
from fuseplan.fusion.widening import Widening
from fuseplan.graph.attention.patterns import with_attention
from fuseplan.graph.graph import Graph, Port
from fuseplan.graph.node import (
    ARGUMENT,
    EMPTY,
    INDEX,
    INPUT,
    LITERAL,
    SCALAR,
    Attrs,
    Kind,
    Node,
    Op,
    Users,
    ancestors,
    unbound,
    users_of,
)
from fuseplan.graph.ops.contractions import is_convolution
from fuseplan.graph.ops.pooling import WINDOW_TRANSPOSE
from fuseplan.graph.ops.views import BROADCAST, RESHAPE, SLICE, TRANSPOSE
from fuseplan.layout import Order, Shape
from fuseplan.lazy import cached_property
from fuseplan.symbolic import SymInt, dims_in

MAX_FREE_TERMS = 128  # a longer formula is stored, not copied into each of its users
TRIP_TERMS = 12  # computing this many costs about as much as a store and a load
LEAST_SPREAD = 1 << 16  # elements; fewer are copied as fast as their operands are
LIGHT_OPS = ("multiply", "cast", "retype")
REWRITES = (
    with_attention,
    with_scaled_sums,
    with_joined_projections,
    with_padded_convolutions,
    with_trimmed_convolutions,
)


def slot_names(graph: Graph) -> list[str]:
    """The names of the slots that a caller fills. Temporary buffers are numbered after them."""
    return [*graph.inputs, *graph.outputs, *graph.scalars]


def _access(port: Port, slots: Mapping[str, int]) -> Access:
    return Access(slots[port.name], port.dtype, 0, port.symbolic_strides, port.alignment)


class Fuser:
    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        targets: dict[Node, list[Access]],
        known: dict[Node, Value],
        late: Sequence[Late] = (),
    ) -> None:
        """It writes each of the `targets`. `known` has the values of inputs not the graph's."""
        self.graph, self.schedule, self.terms = graph, schedule, schedule.terms
        self.slots = {name: slot for slot, name in enumerate(slot_names(graph))}
        self.values, self._is_whole_graph = known, not known
        self._folds: dict[Node, Value] = {}
        self._aligned: dict[Node, Value] = {}
        self.roots, self.unwritten = list(targets), {x: [*to] for x, to in targets.items()}
        self.written: dict[Node, Access] = {}
        self.begun: dict[Node, Access] = {}  # concatenations that a part has been written to
        self._late = late
        self.roots += [each.node for each in late]
        self.nodes = ancestors(self.roots)

    @staticmethod
    def of(graph: Graph, late: Container[str] = ()) -> "Fuser":
        """The `late` outputs are written when all else is done."""
        for rewrite in REWRITES:
            graph = rewrite(graph)
        slots = {name: n for n, name in enumerate(slot_names(graph))}
        schedule = Schedule(len(slots), {slots[name] for name in graph.constants}, Terms())
        targets: dict[Node, list[Access]] = {}
        last, schedule.state = [], {slots[name] for name in graph.overwritten}
        for name, port in graph.outputs.items():
            if name in late:
                old = _access(graph.inputs[graph.overwritten[name]], slots)
                last.append(Late(port.node, _access(port, slots), old))
            else:
                targets.setdefault(port.node, []).append(_access(port, slots))
        return Fuser(graph, schedule, targets, {}, last)

    @cached_property
    def orders(self) -> Mapping[Node, Order | None]:
        """Worked out only if some value is stored."""
        ports = (*self.graph.outputs.values(), *self.graph.inputs.values())
        return Layouts(self.nodes, {port.node: port.order for port in ports}).orders

    @cached_property
    def users(self) -> Users:
        return users_of(self.nodes, self.roots)

    @cached_property
    def widening(self) -> Widening:
        return Widening(self.nodes)

    def run(self) -> Schedule:
        assembler = Assembler(self)
        lower: dict[Kind, Callable[[Node], Value | None]] = {
            Kind.SOURCE: self._source,
            Kind.POINTWISE: self.pointwise,
            Kind.VIEW: self._view,
            Kind.ASSEMBLY: assembler.lower,
            Kind.CONTRACTION: self._contraction,
            Kind.REDUCTION: self._reduction,
            Kind.WINDOW: self._window,
            Kind.INDEXING: Indexer(self).lower,
            Kind.ATTENTION: Attender(self).lower,
        }
        rereads, overwriter = extra_reads(self.nodes), Overwriter(self, self._late)
        reuse = Reuse(self)
        for node in self.nodes:
            reuse.prepare(node)
            if node.op.kind is Kind.POINTWISE and assembler.has_parts(node):
                value = assembler.pointwise(node)
            else:
                value = self._filled(node, 0) if 0 in node.shape else lower[node.op.kind](node)
            if value is None:
                continue
            self.values[node] = value
            for target in self.unwritten.pop(node, []):
                self.schedule.write(value, target)
                self.written[node] = target
            if value.group is None and _is_worth_storing(value.term, rereads.get(node, 0)):
                self.stored(node)
            else:
                reuse.note(node, value)
            overwriter.note(node)
        overwriter.finish()
        return self.schedule

    def _filled(self, node: Node, number: int) -> Value:
        return made_by(node, Value(self.terms.number(number, node.dtype), node.shape))

    def free(self, node: Node) -> Value:
        return self._freed(self.values[node], node)

    def _freed(self, value: Value, node: Node) -> Value:
        if value.group is None:
            return value
        calls = {user and user.call for user in self.users[node]}  # one is mostly one kernel
        return self.schedule.free(value, self.orders[node], len(calls) > 1, self._fork_before(node))

    def _fork_before(self, node: Node) -> Term | None:
        """The term of a value in its group that has other users, if only light work lies between.
        Those may have to leave the group too, as a rotary embedding's gradient does."""
        group = self.values[node].group
        while node.op.name in LIGHT_OPS:
            bound = [x for x in node.inputs if self.values[x].group is group]
            if len(bound) != 1:
                break
            (node,) = bound
            if len(self.users[node]) > 1:
                return self.values[node].term
        return None

    def formula(self, node: Node) -> Value:
        """A free value that stores little: pointwise work on a reduction's rows is done again."""
        value = self.values[node]
        is_row = value.group and value.group.reduced_axes and value.shape == value.group.shape
        if not is_row or node.op.kind is not Kind.POINTWISE:
            return self.free(node)
        operands = [self.free_broadcast(self.formula(x), x, node.shape) for x in node.inputs]
        return self.applied(node, operands, node.shape)

    def stored(self, node: Node, order: Order | None = None) -> Value:
        if node in self.written:
            value = self.schedule.load(self.written[node], node.shape)
        elif (value := self.values[node]).is_in_memory:
            return value
        else:
            value = self.schedule.store(value, order or self.orders[node])
        if self.values[node].group is None:
            self.values[node] = value
        return value

    def stored_once(self, node: Node) -> Value:
        """The same, without the copies along axes where it does not vary."""
        value = self.values[node]
        if value.group or value.is_in_memory or node in self.written:
            return self.stored(node)
        distinct = self.schedule.store(value._replace(shape=value.unrepeated), self.orders[node])
        self.values[node] = distinct._replace(shape=node.shape)
        return self.values[node]

    def _source(self, node: Node) -> Value:
        if node in self.values:
            return self.values[node]
        if node.op is ARGUMENT:
            raise unbound(node)
        if node.op is INPUT:
            access = _access(self.graph.inputs[node.attrs["name"]], self.slots)
            return self.schedule.load(access, node.shape)
        if node.op is INDEX:
            return made_by(node, self.schedule.load(row_major(node.shape), node.shape))
        if node.op is LITERAL:
            return self.schedule.literal(node.attrs["values"])
        if node.op is EMPTY:
            return self._filled(node, 0)
        if node.op is SCALAR:
            slot = self.slots[node.attrs["name"]]
            return Value(self.terms.make("scalar", node.dtype, value=slot), ())
        if "is_size" in node.attrs:
            return Value(
                self.terms.make("scalar", node.dtype, value=Given(node.attrs["value"])), ()
            )
        return Value(self.terms.number(node.attrs["value"], node.dtype), ())

    # Views

    def _view(self, node: Node) -> Value:
        (source,) = node.inputs
        value = self.values[source]
        moved = self._seen_through(value, node.op, node.shape, node.attrs)
        if moved is not None:
            return made_by(node, moved)
        if node.op is RESHAPE:
            found = self._spread_reshaped(node, value) or self._reload_reshaped(node, value)
            return found or self._copy_reshaped(node, value)
        moved = self._seen_through(self.free(source), node.op, node.shape, node.attrs)
        assert moved is not None
        return made_by(node, moved)

    def _seen_through(self, value: Value, view: Op, shape: Shape, attrs: Attrs) -> Value | None:
        """The value after a view, unless that would take it out of its group or need a copy."""
        move = _mover(view, value.shape, shape, attrs)
        if value.group is None:
            term = self.terms.move(value.term, move)
            return None if term is None else value._replace(term=term, shape=shape)
        place = None if view is SLICE else move(value.place)
        if place is None:
            return None
        if math.prod(shape) == math.prod(value.shape):
            return value._replace(shape=shape, place=place)

        # A reduction's result may spread back over the row that it came from.
        group = value.group
        is_row = group.reduced_axes and _are_alike(shape, group.shape)
        if is_row and place == row_major(group.kept) and group.rows_fit_one_kernel():
            return value._replace(shape=shape, place=row_major(shape), space=shape)
        return None

    def _broadcast(self, value: Value, shape: Shape) -> Value | None:
        if value.shape == shape:
            return value
        return self._seen_through(value, BROADCAST, shape, {"shape": shape})

    def free_broadcast(self, value: Value, operand: Node, shape: Shape) -> Value:
        found = self._broadcast(self._freed(value, operand), shape)
        assert found is not None
        return found

    def _spread_reshaped(self, node: Node, value: Value) -> Value | None:
        """If only small operands stand in the way, those are copied, and spread over one more
        axis. So a group's statistics become each of its channels'."""
        if value.group or math.prod(value.shape) < LEAST_SPREAD:
            return None
        move = _mover(RESHAPE, value.shape, node.shape, node.attrs)
        stuck = [t for t in walk([value.term]) if t.op == "load" and move(t.value) is None]
        shapes = [_spread_shape(load.value, value.shape, move) for load in stuck]
        if None in shapes:
            return None
        for load, shape in zip(stuck, filter(None, shapes), strict=True):
            small = self.schedule.load(load.value, shape)
            target = self.schedule.allocate(shape, load.dtype, None, small)
            self.schedule.write(made_by(node, small), target)
            copy = self.schedule.load(target, shape)
            term = self.terms.swap(value.term, load, copy.term)
            value = value._replace(term=term, after=max(value.after, copy.after))
        moved = self._seen_through(value, RESHAPE, node.shape, node.attrs)
        return moved and made_by(node, moved)

    def _reload_reshaped(self, node: Node, value: Value) -> Value | None:
        """From where the value is stored anyway, unless the node has to be stored too."""
        copies = () if node in self.unwritten else self.schedule.copies(value)
        moved = (self._seen_through(x, RESHAPE, node.shape, node.attrs) for x in copies)
        return next((made_by(node, x) for x in moved if x), None)

    def _copy_reshaped(self, node: Node, value: Value) -> Value:
        back = _mover(RESHAPE, node.shape, value.shape, {"shape": value.shape})
        target = Destinations(self).within_whole(node, [value], lambda x: back(x) is not None)
        through = back(target)
        assert through is not None
        self.schedule.write(made_by(node, value), through)
        return self.schedule.load(target, node.shape)

    # Pointwise ops

    def folded(self, node: Node) -> Value:
        if node not in self._folds:
            folded = self.schedule.fold(self.free(node), self.orders[node])
            self._folds[node] = folded._replace(after=-1)
        return self._folds[node]

    def _operands(self, node: Node) -> list[Value]:
        """Where work on constants meets what varies, it is cut off, to be done just once."""
        values = [self.values[operand] for operand in node.inputs]
        fixed = [self.schedule.is_constant(value) for value in values]
        if all(fixed) or not any(fixed):
            return values
        triples = zip(node.inputs, values, fixed, strict=True)
        return [self.folded(x) if is_fixed else value for x, value, is_fixed in triples]

    def pointwise(self, node: Node) -> Value:
        operands = self._operands(node)
        values = [self._broadcast(value, node.shape) for value in operands]
        bound = [(value.group.index, value) for value in values if value and value.group]
        if bound:
            host = max(bound, key=lambda pair: pair[0])[1]
            if joined := self._join(node, operands, values, host):
                return joined
        free = [
            value if value and not value.group else self.free_broadcast(given, x, node.shape)
            for x, given, value in zip(node.inputs, operands, values, strict=True)
        ]
        return self.applied(node, free, node.shape)

    def applied(self, node: Node, free: Sequence[Value], shape: Shape) -> Value:
        term = self.term_of(node, [value.term for value in free])
        return made_by(node, Value(term, shape), *free)

    def _join(
        self, node: Node, operands: list[Value], values: list[Value | None], host: Value
    ) -> Value | None:
        """The node computed in the host's group, if each operand can be had there. `values` are
        the operands after broadcasting, where that needs no store."""
        assert host.group is not None
        terms, used = [], []
        for operand, given, value in zip(node.inputs, operands, values, strict=True):
            term: Term | None
            if value and value.is_colocated_with(host):
                term = value.term
            else:
                if not value or value.group:
                    value = self.free_broadcast(given, operand, node.shape)
                is_ready = value.after < host.group.index
                term = self.terms.move(value.term, host.to_group) if is_ready else None
            if term is None:
                return None
            terms.append(term)
            used.append(value)
        result = self.term_of(node, terms)
        if not host.group.admit(result):
            return None
        return made_by(node, host._replace(term=result), *used)

    def term_of(self, node: Node, args: list[Term]) -> Term:
        attrs = tuple(node.attrs.items())
        term = self.terms.make(node.op.name, node.dtype, tuple(args), attrs, node.operand_types)
        return truths.simplified(term, self.terms)

    # Anchors

    def _place(self, term: Term, reads: list[Value], shape: Shape, anchor: Anchor) -> Group:
        after, is_constant = max(value.after for value in reads), self.runs_once(shape, reads)
        return self.schedule.place(term, after, shape, anchor, is_constant)

    def runs_once(self, shape: Shape, reads: list[Value]) -> bool:
        sizes = (*shape, *(size for value in reads for size in value.shape))
        return self.schedule.is_constant(*reads) and not dims_in(sizes)

    def _matrix(self, node: Node) -> Value:
        """A matmul's operand. What several use, in any view, is stored or aligned just once."""
        value, is_shared = self.values[node], len(self.users[node]) > 1
        if self.schedule.is_constant(value):
            return self.stored(node)
        if node.op in (TRANSPOSE, RESHAPE) and len(self.users[source := node.inputs[0]]) > 1:
            viewed = self._seen_through(self._matrix(source), node.op, node.shape, node.attrs)
            if viewed and 1 in viewed.term.value.strides[-2:]:
                return made_by(node, viewed)
        is_stored = value.is_in_memory or node in self.written
        is_ours = node not in self._aligned and not value.group and (is_shared or not is_stored)
        if is_ours and (padded := self.schedule.padded(value, self.orders[node])):
            self._aligned[node] = padded
            self.values[node] = value if is_stored else padded
        return self._aligned.get(node) or self.stored(node)

    def _operand(self, node: Node, x: Node, is_constant: bool) -> Operand:
        may_compute = self._is_whole_graph and not is_constant and len(x.shape) > 1
        if may_compute and (computed := Prologues(self).of(x, node)):
            return computed
        if is_convolution(node):  # if it has yet to be stored, it gets the fastest layout
            return Operand.loaded(self.stored(x, natural_order(node)))
        return Operand.loaded(self._matrix(x))

    def _contraction(self, node: Node) -> Value:
        if any(0 in operand.shape for operand in node.inputs):
            return self._filled(node, 0)
        # Work on constants has no workspace, which a decomposition needs.
        is_grouped, given = len(node.inputs) > 2, [self.values[x] for x in node.inputs]
        is_constant = not is_grouped and self.runs_once(node.shape, given)
        values, accesses, computed = zip(
            *(self._operand(node, x, is_constant) for x in node.inputs), strict=True
        )
        # A constant that is also an output is read from there.
        is_constant = is_constant and self.runs_once(node.shape, [*values])
        anchor = ContractionAnchor(
            node,
            accesses[0],
            accesses[1],
            accesses[2] if is_grouped else None,
            tuple(filter(None, computed)),
        )
        group = self.schedule.begin(node.shape, anchor, max(x.after for x in values), is_constant)
        term = self.terms.make("accumulator", node.dtype)
        value = Value(term, node.shape, group=group, place=row_major(node.shape), space=node.shape)
        return made_by(node, value, *values)

    def _reduction(self, node: Node) -> Value:
        shape, combiner = node.inputs[0].shape, node.attrs["combiner"]
        axes = tuple(axis for axis in node.attrs["axes"] if shape[axis] != 1)
        if 0 in shape:
            return self._filled(node, int(combiner == "prod"))
        if not axes:
            return made_by(node, self.values[node.inputs[-1]])

        def fold(values: list[Value]) -> Term:
            return self.terms.make("reduce", node.dtype, tuple(v.term for v in values), combiner)

        values = [self.values[operand] for operand in node.inputs]
        group = values[0].group
        stays = (
            group is not None
            and (group.reduced_axes, group.shape) == (axes, shape)
            and (values[0].shape, values[0].place) == (shape, row_major(shape))
            and group.admit(fold(values))
        )
        if not stays:
            values = [self.free(operand) for operand in node.inputs]
            if len(values) == 1 and (short := short_run(values[0], axes)):
                values = [self._reduced_across(node, values[0], set(axes) - set(short))]
                shape, axes = values[0].shape, short
            group = self._place(fold(values), values, shape, ReductionAnchor(axes))
        place = row_major(node.shape)
        value = Value(fold(values), node.shape, group=group, place=place, space=node.shape)
        return made_by(node, value, *values)

    def _reduced_across(self, node: Node, value: Value, axes: set[int]) -> Value:
        """A first stage of the node, stored in full precision."""
        term = self.terms.make("reduce", node.dtype.compute, (value.term,), node.attrs["combiner"])
        group = self._place(term, [value], value.shape, ReductionAnchor(tuple(sorted(axes))))
        kept = group.kept
        partial = Value(term, kept, group=group, place=row_major(kept), space=kept)
        return self.schedule.store(made_by(node, partial, value), None)

    def _window(self, node: Node) -> Value:
        if 0 in node.inputs[0].shape:
            return self._filled(node, 0)
        rank, transposed = len(node.shape), node.op is WINDOW_TRANSPOSE
        every = dict(enumerate(node.attrs["windows"], rank - len(node.attrs["windows"])))
        sliding = {a: w for a, w in every.items() if w[1:] != (w.size, 1, 1, 1, 0)}
        sliding = sliding or {rank - 1: every[rank - 1]}

        def to_source(access: Access) -> Access:
            """Strides along the windows move behind the output's axes."""
            staying = [0 if axis in sliding else step for axis, step in enumerate(access.strides)]
            return access.moved(staying + [access.strides[axis] for axis in sliding])

        values = [self.free(operand) for operand in node.inputs]
        moved = [self.terms.move(value.term, to_source) for value in values[:2]]
        args = [term for term in moved if term is not None]
        if transposed and len(values) == 3:  # dy counts only where its index names this element
            args = [self._if_equal(args[1], values[2].term, args[0])]
        term = self.terms.make("reduce", node.dtype, tuple(args), node.attrs.get("combiner", "sum"))
        group = self._place(term, values, node.shape, WindowAnchor(sliding, transposed))
        value = Value(term, node.shape, group=group, place=row_major(node.shape), space=node.shape)
        return made_by(node, value, *values)

    def _if_equal(self, a: Term, b: Term, then: Term) -> Term:
        matches = self.terms.make("equal", BOOL, (a, b), (), (a.dtype, b.dtype))
        args = (matches, then, self.terms.number(0, then.dtype))
        return self.terms.make("where", then.dtype, args, (), (BOOL, then.dtype, then.dtype))


def _are_alike(first: Shape, second: Shape) -> bool:
    """Equal, and not just as a Dim passes a fixed size: the graph would be fused anew there."""
    varying = [[isinstance(size, SymInt) for size in shape] for shape in (first, second)]
    return varying[0] == varying[1] and first == second


def _is_worth_storing(term: Term, extra_reads: float) -> bool:
    """Ten steps of a stencil in one formula would compute the first of them hundreds of times."""
    count = len(walk([term]))
    return count > MAX_FREE_TERMS or count * extra_reads > TRIP_TERMS


def _spread_shape(
    load: Access, whole: Shape, move: Callable[[Access], Access | None]
) -> Shape | None:
    for spread in range(len(whole)):
        shape = tuple(n if load.strides[a] or a == spread else 1 for a, n in enumerate(whole))
        if 16 * math.prod(shape) <= math.prod(whole) and move(row_major(shape)):
            return shape
    return None


def _mover(
    view: Op, source: Shape, shape: Shape, attrs: Attrs
) -> Callable[[Access], Access | None]:
    def move(access: Access) -> Access | None:
        assert view.lower is not None
        moved = view.lower(source, access.strides, **attrs)
        return None if moved is None else tidy(access.moved(moved[1], by=moved[0]), shape)

    return move
