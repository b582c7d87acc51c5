"""Recognizes a call that a loop makes again and again, faster than its arrays can be read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.form import Framework


class Repeat(NamedTuple):
    """A call that has passed every check twice in a row. It holds none of the arrays."""

    keys: list[Any]
    recognize: Callable[..., bool]
    framework: Framework
    prepared: Any  # what the checks led to

    @staticmethod
    def of(given: Mapping[Any, Any], framework: Framework, prepared: Any) -> "Repeat | None":
        arrays = list(given.values())
        if any(adapters.framework_of(array) is not framework for array in arrays):
            return None
        recognize = framework.recognizer(arrays)
        return recognize and Repeat(list(given), recognize, framework, prepared)

    def matches(self, given: Any) -> bool:
        try:
            return type(given) is dict and [*given] == self.keys and self.recognize(*given.values())
        except (AttributeError, RuntimeError, TypeError):  # the full checks will say what is wrong
            return False
