"""cpu.map: pointwise work and copies."""

import functools
import itertools
import math

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cpu import machine, tiles
from fuseplan.engines.cpu.ir import Function, Variable
from fuseplan.engines.cpu.kernel import Kernel, Launch, Spec
from fuseplan.fusion.problems import Bundle, Pointwise, Problem
from fuseplan.fusion.rewrite import as_pointwise
from fuseplan.runtime.steps import Step, Target, by_source

FEWEST_PAIRS = 8  # that are worth a vector of their own


class Map(Engine):
    name, device, general, notes = "cpu.map", "cpu", True, machine.NOTES
    features, is_symbolic = programs.FEATURES | {"scatter", "bundle"}, True

    def configs(self, given: Problem, target: Target) -> list[Config] | str:
        problem = as_pointwise(given)
        if problem is None:
            return "it takes pointwise work only"
        parts = problem.parts if isinstance(problem, Bundle) else (problem,)
        computing = sum(math.prod(part.shape) for part in parts) * 0.1 / machine.CLOCK
        return [Config({}, machine.CALL + problem.traffic() / machine.BYTES_PER_SECOND + computing)]

    def steps(self, given: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        problem = as_pointwise(given)
        if isinstance(problem, Bundle):
            steps = [map_step(part, target) for part in problem.parts]
            return [_bundled(alike) for alike in by_source(steps).values()]
        assert isinstance(problem, Pointwise)
        return [map_step(problem, target)]


def _bundled(steps: list[Step]) -> Step:
    """Each one's arguments follow the number of the task that is past its last."""
    ends = [*itertools.accumulate(step.blocks for step in steps)]
    pairs = zip(ends, steps, strict=True)
    arguments = tuple(word for end, step in pairs for word in (end, *step.arguments))
    source = _choosing(steps[0].source, len(steps[0].arguments))
    return steps[0]._replace(source=source, arguments=arguments, blocks=ends[-1])


@functools.lru_cache(64)
def _choosing(source: str, words: int) -> str:
    f = Function()
    part, first = Variable(f.arguments), Variable(f.constant(0))
    with f.repeat_while(lambda: f.task >= f.load("i64", part.get())):
        first.set(f.load("i64", part.get()))
        part.set(f.at(part.get(), words + 1, "i64"))
    f.do(f"call void @part({f.at(part.get(), 1, 'i64')}, {f.task - first.get()}, {f.scratch})")
    return source.replace("define void @kernel", "define internal void @part") + f.text()


def map_step(problem: Pointwise, target: Target) -> Step:
    if _ends_in_pairs(problem):  # vectors then take every other element
        *outer, rows, columns = range(len(problem.shape))
        problem, transposes = problem.transposed([*outer, columns, rows]), True
        launch = Launch(problem.body, known_strides=(0, 1, 2))
    else:
        problem, transposes = problem.with_runs_beside_last()
        launch = Launch(problem.body)
    cost = 1 + len(problem.body.program.instructions) // 8
    # A transposed operand's cache lines must survive from one row of a tile to the next.
    tasks = tiles.plan_tiles(launch, problem.shape, target, cost, widest=64 if transposes else 4096)
    return launch.step(Map.name, _write, len(problem.shape), tasks, target)


def _ends_in_pairs(problem: Pointwise) -> bool:
    """As an interleaved rotary embedding does."""
    return len(problem.shape) > 1 and problem.shape[-1] == 2 and problem.shape[-2] >= FEWEST_PAIRS


def _write(spec: Spec[int]) -> Kernel:
    kernel = Kernel(spec, spec.machine.lanes())
    once = kernel.compute_at(kernel.invariant(range(spec.knobs)), {}, [0], None)
    with tiles.each_row(kernel, rank=spec.knobs) as (first, end):
        shared = kernel.compute_at(kernel.invariant([-1]), once, first, None)
        with tiles.each_vector(kernel, first, end) as (at, count):
            kernel.evaluate(at, count, known=shared)
    return kernel
