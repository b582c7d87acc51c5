"""The ways to run one fused group: an alternative, with an engine's config for each problem."""

from dataclasses import dataclass
from typing import NamedTuple

from fuseplan.engines.contract import Config, Engine
from fuseplan.lazy import cached_property


class Part(NamedTuple):
    """The engine and config for one problem."""

    engine: Engine
    config: Config
    seconds: float  # with its layout copies
    scratch: int  # likewise
    is_lavish: bool = False  # that is more than its own tensors take, so it ranks last

    @property
    def engine_name(self) -> str:
        return f"{self.engine.name}.{self.config.variant}".rstrip(".")

    @property
    def name(self) -> str:
        return "_".join([self.engine_name, *(f"{k}={v}" for k, v in self.config.knobs.items())])

    @property
    def notes(self) -> frozenset[str]:
        return self.engine.notes | self.config.notes


@dataclass(frozen=True, eq=False)
class Choice:
    """The first part, that of the alternative's main problem, names it."""

    alternative: int  # its number among the group's
    parts: tuple[Part, ...]  # in the order of the alternative's `problems`
    temporaries: int = 0  # the bytes that those pass to one another

    @property
    def name(self) -> str:
        return self.parts[0].name

    @cached_property
    def key(self) -> str:
        """Tells it from other choices of the group, at any size."""
        return " ".join([str(self.alternative), *(part.name for part in self.parts)])

    @cached_property
    def notes(self) -> frozenset[str]:
        return frozenset().union(*(part.notes for part in self.parts))

    @cached_property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts)

    @property
    def is_lavish(self) -> bool:
        return any(part.is_lavish for part in self.parts)

    @property
    def scratch(self) -> int:
        return self.temporaries + max(part.scratch for part in self.parts)


class Ranking(NamedTuple):
    choices: list[Choice]  # the best first
    left_out: dict[str, str]  # why, for each engine that offers nothing

    def find(self, name: object) -> Choice | None:
        return next((choice for choice in self.choices if choice.name == name), None)
