"""What an engine must do, and the list of engines."""

import functools
import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from fuseplan.errors import UnsupportedError
from fuseplan.fusion.problems import Problem
from fuseplan.layout import Strides
from fuseplan.runtime.locks import setup_lock
from fuseplan.runtime.steps import Step, Target

# A config with one of these notes changes numerics, and is barred unless the user allows it.
NUMERIC_NOTES = (
    "tf32",
    "reduced_precision_reduction",
    "nondeterministic",
    "drops_nan",
    "winograd",
    "fft",
)
NOTES = (*NUMERIC_NOTES, "tensor_core", "runtime_compilation", "graph_capture")

# The knob that counts the splits of K, or of a reduction. Knobs are stored in plans and named in
# filters, so they keep their released names: a tile's M, N and K are "rows", "columns" and "depth".
SPLITS = "pieces"


class Config(NamedTuple):
    """One way in which an engine can solve a problem."""

    knobs: Mapping[str, int]
    seconds: float  # an estimate, for ranking only
    notes: frozenset[str] = frozenset()
    workspace: int = 0  # bytes
    # Operands of a contraction that the planner must first copy, and the strides to give them.
    copies: Mapping[str, Strides] = MappingProxyType({})
    # Bytes of the buffer PACKED, which stays with the plan. It starts as zeros, and the steps
    # whose purpose is "packing" fill it, once, from the problem's constants.
    packed: int = 0
    is_steady: bool = True  # its binary stays the same however large the sizes are
    may_lead: bool = True  # a vendor's: it may be chosen without being timed
    variant: str = ""  # of a library's engines; it follows the name, as in "cudnn.eng41"
    detail: object = None  # whatever else `steps` needs


class Engine(ABC):
    name: str  # "family.engine"
    device: str  # "cpu" or "cuda"
    general = False  # takes every problem of its kind, with a config that needs no workspace
    is_opt_in = False  # it is asked only if the filter `engines` names it
    notes: frozenset[str] = frozenset()  # true of all its configs
    # It is offered only problems whose features are among these.
    features: frozenset[str] = frozenset()
    # Whether it takes sizes that are `SymInt`s. Else it plans anew for each size of a Dim. A float
    # that is made of a size may then decide an estimate, but nothing else.
    is_symbolic = False

    @abstractmethod
    def configs(self, problem: Problem, target: Target, /) -> list[Config] | str:
        """The ways to solve this problem, or why there is none. It compiles nothing.

        A matmul's M may have been rounded up, so each config must also serve a smaller M (but 1).
        """

    def configs_like(
        self, problem: Problem, target: Target, knobs: Mapping[str, int], /
    ) -> list[Config] | str:
        """The same, where knobs that were chosen at other sizes are all that is looked for."""
        return self.configs(problem, target)

    @abstractmethod
    def steps(
        self, problem: Problem, config: Config, target: Target, workspace: int, /
    ) -> list[Step]:
        """The launches, for a problem whose operands have been copied as the config asked.

        `workspace` is the buffer that holds the config's workspace, dirty.
        """


class Vendor(Engine):
    """An engine whose `configs` asks a library, about the very sizes. It lists them the best
    first, and raises DeviceError if the library is missing."""

    device = "cuda"
    package: str  # that installs its library; tuning starts afresh when that changes

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def is_favoured(self, problem: Problem, target: Target, /) -> bool:
        """Whether it is expected to beat our engines. That is known without loading it."""


_registered: list[Engine] = []


def register(engine: Engine) -> None:
    """Let an engine of your own compete in every plan that is built from now on."""
    if not isinstance(engine, Engine) or getattr(engine, "device", None) not in ("cpu", "cuda"):
        raise UnsupportedError(f"register takes an Engine for 'cpu' or 'cuda', got {engine!r}.")
    name = getattr(engine, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9]+(\.[a-z0-9]+)?", name):
        raise UnsupportedError(f"an engine's name is like 'family.engine', got {name!r}.")
    if name in engine_names():
        raise UnsupportedError(f"there is an engine named {name!r} already. Choose another name.")
    _registered.append(engine)
    engines_for.cache_clear()
    vendors_for.cache_clear()


def _family(name: str, device: str) -> list[Engine]:
    """A family is imported when it is first needed."""
    with setup_lock:
        listed = (*importlib.import_module(f"fuseplan.engines.{name}").ENGINES, *_registered)
    return [engine for engine in listed if engine.device == device]


@functools.cache
def engines_for(device: str) -> tuple[Engine, ...]:
    """The engines of a kind of device, but for the vendors."""
    return tuple(engine for engine in _family(device, device) if not isinstance(engine, Vendor))


@functools.cache
def vendors_for(device: str) -> tuple[Vendor, ...]:
    listed = _family("vendor" if device == "cuda" else device, device)
    return tuple(engine for engine in listed if isinstance(engine, Vendor))


def engine_names() -> list[str]:
    return [e.name for kind in ("cpu", "cuda") for e in (*engines_for(kind), *vendors_for(kind))]
