"""The user's limits on which configs may run."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, SupportsIndex

from fuseplan.engines.contract import NOTES, NUMERIC_NOTES, Engine, engine_names
from fuseplan.errors import UnsupportedError, suggest

HEURISTICS = ("default", "fallback")


@dataclass(frozen=True)
class Filters:
    require: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    engines: tuple[str, ...] | None = None
    exclude_engines: tuple[str, ...] = ()
    max_workspace: int | None = None
    heuristic: str = "default"

    @staticmethod
    def parse(keywords: Mapping[str, object]) -> "Filters":
        if not keywords:
            return NO_FILTERS
        known = [field.name for field in fields(Filters)]
        chosen: dict[str, Any] = {}
        for key, value in keywords.items():
            if key not in known:
                hint = suggest(key, [*known, "tune"])
                hint = "Only build and fuse take it." if key == "tune" else hint
                raise UnsupportedError(f"unknown keyword {key!r}. {hint}")
            if value is not None:
                chosen[key] = _CHECKS.get(key, _notes)(key, value)
        return Filters(**chosen)

    def bars_engine(self, engine: Engine) -> str | None:
        """The filter that removes every config of this engine, if one does."""
        if self.heuristic == "fallback" and not engine.general:
            return "heuristic='fallback' keeps only the general engines"
        if engine.is_opt_in and not any(_selects(engine.name, word) for word in self.engines or ()):
            return f"it is off unless engines=[...] names {engine.name!r}"
        if self.engines is not None and not any(
            _selects(word, engine.name) or _selects(engine.name, word) for word in self.engines
        ):
            return f"engines={list(self.engines)} leaves it out"
        if any(_selects(word, engine.name) for word in self.exclude_engines):
            return f"exclude_engines={list(self.exclude_engines)} names it"
        return None

    def bars(self, name: str, notes: frozenset[str], workspace: int, contracts: bool) -> str | None:
        """The filter that removes a config, if one does. `workspace` is the plan's with it."""
        if self.engines is not None and not any(_selects(word, name) for word in self.engines):
            return f"engines={list(self.engines)} leaves it out"
        if any(_selects(word, name) for word in self.exclude_engines):
            return f"exclude_engines={list(self.exclude_engines)} names it"
        for note in self.exclude:
            if note in notes:
                return f"exclude={list(self.exclude)} bars its note {note!r}"
        for note in self.require:
            if note not in notes and (contracts or note not in CONTRACTION_NOTES):
                return f"require={list(self.require)} asks for the note {note!r}, which it lacks"
        for note in NUMERIC_NOTES:
            if note in notes and note not in self.allow and note not in self.require:
                return f"its note {note!r} changes numerics; pass allow=[{note!r}] to accept that"
        if self.max_workspace is not None and workspace > self.max_workspace:
            return f"max_workspace={self.max_workspace} is less than the {workspace} bytes needed"
        return None


NO_FILTERS = Filters()
# Requiring one of these leaves other work free.
CONTRACTION_NOTES = ("tensor_core", "tf32", "winograd", "fft")


def _selects(word: str, name: str) -> bool:
    """A word selects a config by its whole name, or by its engine, family or first knobs."""
    return name == word or name.startswith((word + ".", word + "_"))


def _words(key: str, value: object) -> tuple[str, ...]:
    words = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(word, str) for word in words):
        raise UnsupportedError(f"{key} takes a list of names, got {value!r}.")
    return tuple(sorted(set(words)))


def _notes(key: str, value: object) -> tuple[str, ...]:
    for word in _words(key, value):
        if word not in NOTES:
            raise UnsupportedError(f"{key}: unknown note {word!r}. {suggest(word, NOTES)}")
    return _words(key, value)


def _engines(key: str, value: object) -> tuple[str, ...]:
    known = engine_names()
    for word in _words(key, value):
        if not any(_selects(word, name) or _selects(name, word) for name in known):
            raise UnsupportedError(f"{key}: unknown engine {word!r}. {suggest(word, known)}")
    return _words(key, value)


def _bytes(key: str, value: object) -> int:
    if not isinstance(value, SupportsIndex) or operator.index(value) < 0:
        raise UnsupportedError(f"{key} takes a whole number of bytes, 0 or more; got {value!r}.")
    return operator.index(value)


def _heuristic(key: str, value: object) -> str:
    if value not in HEURISTICS:
        raise UnsupportedError(f"unknown heuristic {value!r}. {suggest(value, HEURISTICS)}")
    return str(value)


_CHECKS = {
    "engines": _engines,
    "exclude_engines": _engines,
    "max_workspace": _bytes,
    "heuristic": _heuristic,
}


def check_build_options(options: Mapping[str, object]) -> None:
    """For callers that build later, and should refuse a bad option at once."""
    Filters.parse({key: value for key, value in options.items() if key != "tune"})
