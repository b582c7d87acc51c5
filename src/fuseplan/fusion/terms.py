"""Terms: the expression that gives one element of a tensor, down to strided loads."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from fuseplan.dtypes import DType
from fuseplan.fusion.problems import POSITION, Access, Body, Given, Instruction, Program
from fuseplan.graph.node import Attribute
from fuseplan.layout import Shape


@dataclass(eq=False, slots=True)
class Term:
    """As `Instruction`, but `value` is a load's `Access`, or one of `Body.scalars`."""

    op: str
    dtype: DType
    args: tuple["Term", ...]
    value: Attribute
    operand_types: tuple[DType, ...]


def walk(roots: Iterable[Term]) -> list[Term]:
    """Each distinct term under these roots, operands first."""
    done: dict[Term, None] = {}
    pending = list(roots)[::-1]
    while pending:
        args = pending[-1].args
        if args and (missing := [arg for arg in args if arg not in done]):
            pending.extend(reversed(missing))
        else:
            done[pending.pop()] = None
    return list(done)


def sources(roots: Iterable[Term]) -> set[int]:
    """The buffers and run-time scalars that these terms read."""
    found = (term.value for term in walk(roots) if term.op in ("load", "scalar"))
    given = (each for each in found if not isinstance(each, Given))
    return {each.buffer if isinstance(each, Access) else each for each in given} - {POSITION}


def loads(terms: Iterable[Term]) -> list[Access]:
    """What these terms load from memory."""
    return [term.value for term in terms if term.op == "load" and term.value.buffer != POSITION]


def tables(terms: Iterable[Term]) -> list[Access]:
    """The starts of the buffers that these terms gather from."""
    return [term.args[0].value for term in terms if term.op == "gather"]


def cuts(root: Term) -> list[Term]:
    """The terms through which alone the root depends on its anchor, from the root back."""
    anchors = ("accumulator", "reduce")
    bound: dict[Term, None] = {}
    for term in walk([root]):
        if term.op in anchors or any(arg in bound for arg in term.args):
            bound[term] = None
    found, waiting = [root], {root}
    for term in reversed(bound):
        if waiting == {term} and term is not root:
            found.append(term)
        if term.op in anchors:
            break
        waiting = waiting - {term} | {arg for arg in term.args if arg in bound}
    return found


def tidy(access: Access, shape: Shape) -> Access:
    """With stride 0 on axes of size 1, so that equal accesses compare equal."""
    if 1 not in shape:
        return access
    pairs = zip(shape, access.strides, strict=True)
    return access.moved([0 if size == 1 else stride for size, stride in pairs])


class Terms:
    """Makes each distinct term once, so that a shared subexpression is computed once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Term] = {}

    def make(
        self,
        op: str,
        dtype: DType,
        args: tuple[Term, ...] = (),
        value: Attribute = None,
        operand_types: tuple[DType, ...] = (),
    ) -> Term:
        key = (op, dtype, args, value, operand_types)
        if key not in self._known:
            self._known[key] = Term(*key)
        return self._known[key]

    def number(self, value: float, dtype: DType) -> Term:
        # The repr keeps every digit, and tells -0.0 from 0.0.
        return self.make("number", dtype, value=repr(value))

    def load(self, access: Access) -> Term:
        return self.make("load", access.dtype, value=access)

    def swap(self, root: Term, old: Term, new: Term) -> Term:
        made = {old: new}
        for term in walk([root]):
            if term is not old:
                args = tuple([made[arg] for arg in term.args])
                made[term] = self.make(term.op, term.dtype, args, term.value, term.operand_types)
        return made[root]

    def move(self, root: Term, move: Callable[[Access], Access | None]) -> Term | None:
        """The term with each load moved, or None if one of them cannot be."""
        moved: dict[Term, Term] = {}
        for term in walk([root]):
            value = term.value
            if term.op == "load" and (value := move(value)) is None:
                return None
            args = tuple([moved[arg] for arg in term.args])
            moved[term] = self.make(term.op, term.dtype, args, value, term.operand_types)
        return moved[root]


def body_of(stores: list[tuple[Term, Access]]) -> Body:
    """Number the terms, and part the program from the memory that it works on."""
    outputs = tuple(access for _, access in stores)
    approximate = all(access.dtype.is_half for access in outputs)
    return formulas_of([term for term, _ in stores], approximate)._replace(outputs=outputs)


def formulas_of(roots: list[Term], approximate: bool) -> Body:
    """The same for results that are not stored."""
    numbers: dict[Term, int] = {}
    instructions: list[Instruction] = []
    listed: dict[str, list[Attribute]] = {"load": [], "scalar": []}
    for term in walk(roots):
        value = term.value
        if term.op in listed:
            value = len(listed[term.op])
            listed[term.op].append(term.value)
        numbers[term] = len(instructions)
        args = tuple([numbers[arg] for arg in term.args])
        instructions.append(Instruction(term.op, term.dtype, args, value, term.operand_types))

    program = Program(tuple(instructions), tuple(numbers[term] for term in roots), approximate)
    return Body(program, tuple(listed["load"]), (), tuple(listed["scalar"]))


def stores_of(
    body: Body, terms: Terms, replace: Callable[[Term], Term] = lambda term: term
) -> list[tuple[Term, Access]]:
    """The inverse of `body_of`."""
    return [*zip(results_of(body, terms, replace), body.outputs, strict=True)]


def results_of(
    body: Body, terms: Terms, replace: Callable[[Term], Term] = lambda term: term
) -> list[Term]:
    """Each term passes through `replace` before its users are made."""
    made: list[Term] = []
    listed = {"load": body.inputs, "scalar": body.scalars}
    for step in body.program.instructions:
        value = listed[step.op][step.value] if step.op in listed else step.value
        args = tuple(made[arg] for arg in step.args)
        made.append(replace(terms.make(step.op, step.dtype, args, value, step.operand_types)))
    return [made[result] for result in body.program.results]
