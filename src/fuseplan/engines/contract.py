"""What an engine must do, and the list of engines."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from fuseplan.fusion.problems import Problem
from fuseplan.layout import Strides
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

PACKED = -5  # see Config.packed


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
    is_whole: bool = False  # it solves the group's later problems too


class Engine(ABC):
    name: str  # "family.engine"
    device: str  # "cpu" or "cuda"
    general = False  # takes every problem of its kind, with a config that needs no workspace
    notes: frozenset[str] = frozenset()  # true of all its configs

    @abstractmethod
    def configs(self, problem: Problem, target: Target, /) -> list[Config] | str:
        """The ways to solve this problem, or why there is none. It compiles nothing.

        A matmul's rows may have been rounded up, so each config must also serve fewer (but 1).
        """

    @abstractmethod
    def steps(
        self, problem: Problem, config: Config, target: Target, workspace: int, /
    ) -> list[Step]:
        """The launches, for a problem whose operands have been copied as the config asked.

        `workspace` is the buffer that holds the config's workspace, dirty.
        """


@functools.cache
def engines_for(device: str) -> list[Engine]:
    """The engines of a kind of device. A family is imported when it is first needed."""
    return list(importlib.import_module(f"fuseplan.engines.{device}").ENGINES)
