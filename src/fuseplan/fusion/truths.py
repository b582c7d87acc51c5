"""Conditions that hold everywhere.

transformers writes "every query sees every key" as `arange(n) >= 0`, and joins that to the padding
mask. Without it, the mask varies by key alone, or is not needed at all.
"""

from fuseplan.dtypes import BOOL, INT64
from fuseplan.fusion.problems import POSITION
from fuseplan.fusion.terms import Term, Terms

LARGEST_OFFSET = 1 << 32  # that surely does not make a position overflow


def is_true(term: Term) -> bool:
    if term.dtype is BOOL and term.op in ("cast", "retype"):
        return is_true(term.args[0])
    return term.dtype is BOOL and term.op == "number" and term.value == repr(True)


def simplified(term: Term, terms: Terms) -> Term:
    if term.op == "greater_equal" and term.operand_types == (INT64, INT64):
        holds = _counts(term.args[0]) and _natural(term.args[1]) == 0
        return terms.number(True, BOOL) if holds else term
    if term.op in ("bitwise_and", "logical_and") and all(x.dtype is BOOL for x in term.args):
        first, second = term.args
        return second if is_true(first) else first if is_true(second) else term
    return term


def _counts(term: Term) -> bool:
    """Whether it is a position, or lies a fixed way past one."""
    if term.op == "add" and (offset := _natural(term.args[1])) is not None:
        return offset <= LARGEST_OFFSET and _counts(term.args[0])
    return term.op == "load" and term.value.buffer == POSITION


def _natural(term: Term) -> int | None:
    is_natural = term.op == "number" and term.dtype is INT64 and term.value.isdigit()
    return int(term.value) if is_natural else None
