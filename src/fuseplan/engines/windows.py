"""What the window engines of both families share: the problems they take, and their tap loops."""

import math
from abc import abstractmethod

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.fusion import rewrite
from fuseplan.fusion.problems import Contraction, Problem, Reduction, Windowed
from fuseplan.layout import ceil_div, dense_strides
from fuseplan.runtime.steps import Step, Target

MOST_UNROLLED = 27  # taps
BLOCK = 128  # the most taps, or sums of taps, that are added one after another


def turns(problem: Windowed) -> list[int]:
    """The taps that each window visits. Undilated and transposed, it skips those that miss."""
    return [
        ceil_div(w.taps, w.stride) if problem.transposed and w.dilation == 1 else w.taps
        for w in problem.windows
    ]


def unrolled_turns(problem: Windowed) -> list[int]:
    """The same, with 0 for a count that comes with the call."""
    counts = [count if count <= 7 else 0 for count in turns(problem)]
    for axis in range(len(counts)):
        if math.prod(count or 1 for count in counts) > MOST_UNROLLED:
            counts[axis] = 0
    return counts


def leaps(problem: Windowed) -> list[int]:
    """The step of the outermost loop over each window's turns. Each loop within it steps BLOCK
    times less, down to 1, and has a sum of its own, so that a long window stays accurate."""
    found = []
    for count in turns(problem):
        leap = 1
        while leap * BLOCK < count:
            leap *= BLOCK
        found.append(leap)
    return found


class WindowEngine(Engine):
    general = True
    features, is_symbolic = programs.FEATURES, True

    @abstractmethod
    def seconds(self, problem: Windowed, target: Target) -> float: ...

    @abstractmethod
    def window_step(self, problem: Windowed, target: Target) -> Step: ...

    @abstractmethod
    def reduction_step(self, problem: Reduction, target: Target) -> Step: ...

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if isinstance(problem, Windowed):
            return [Config({}, self.seconds(problem, target))]
        if not isinstance(problem, Contraction) or not (found := rewrite.depthwise(problem, 0)):
            return "it takes pooling and depthwise convolution only"
        seconds = self.seconds(found.window, target)
        if found.then:
            return [Config({}, seconds, workspace=found.then.workspace)]
        if not problem.batch or problem.a.strides[0] != 1 or problem.b.strides[0] == 1:
            return [Config({}, seconds)]
        # Vectors run along the groups, so a filter that does not is worth a small copy.
        shape = problem.operand("b")[1]
        strides = dense_strides(shape, (*range(1, len(shape)), 0))
        uncopied = Config({"gather": 1}, seconds * (1 + problem.taps / 60))
        return [Config({}, seconds, copies={"b": strides}), uncopied]

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        if isinstance(problem, Windowed):
            return [self.window_step(problem, target)]
        assert isinstance(problem, Contraction)
        found = rewrite.depthwise(problem, workspace)
        assert found is not None
        joins = [self.reduction_step(found.then.second, target)] if found.then else []
        return [self.window_step(found.window, target), *joins]
