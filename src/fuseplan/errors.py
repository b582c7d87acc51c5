"""The exceptions that fuseplan raises."""

import difflib
import sys
from collections.abc import Iterable


class Error(Exception):
    """The base of every fuseplan exception."""


class GraphError(Error):
    """A bad shape, type or attribute, raised by the call that adds the node."""


class UnsupportedError(Error):
    """No engine is left for a part of the graph, or a filter makes no sense."""


class BindError(Error):
    """The arrays do not fit the plan. Nothing was written."""


class IndexRangeError(Error, IndexError):
    """An index that came with a call is out of range. No memory outside its array was touched."""


class PlanFileError(Error):
    """A stored plan cannot be read."""


class DeviceError(Error):
    """A device, its driver or its compiler is missing or has failed."""


def callers_line() -> str:
    """Where the user's code called us, directly or through NumPy."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in (
        "fuseplan",
        "numpy",
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def suggest(word: object, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest spelling, or else the choices."""
    known = list(choices)
    spellings = (str(word), str(word).lower())
    nearest = [match for each in spellings for match in difflib.get_close_matches(each, known, n=1)]
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    more = ", ..." if len(known) > 16 else "."
    return f"Choose from: {', '.join(known[:16]) or 'nothing'}{more}"
