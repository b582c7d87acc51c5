"""cpu.map: pointwise work and copies."""

import math

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cpu import machine, tiles
from fuseplan.engines.cpu.kernel import Kernel, Launch, Spec
from fuseplan.fusion.problems import Pointwise, Problem
from fuseplan.runtime.steps import Step, Target


class Map(Engine):
    name, device, general, notes = "cpu.map", "cpu", True, machine.NOTES
    features, is_symbolic = programs.FEATURES | {"scatter"}, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Pointwise):
            return "it takes pointwise work only"
        moving = problem.body.traffic(problem.shape) / machine.BYTES_PER_SECOND
        return [Config({}, machine.CALL + moving + math.prod(problem.shape) * 0.1 / machine.CLOCK)]

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Pointwise)
        return [map_step(problem, target)]


def map_step(problem: Pointwise, target: Target) -> Step:
    problem, transposes = problem.with_runs_beside_last()
    launch = Launch(problem.body)
    cost = 1 + len(problem.body.program.instructions) // 8
    # A transposed operand's cache lines must survive from one row of a tile to the next.
    tasks = tiles.plan_tiles(launch, problem.shape, target, cost, widest=64 if transposes else 4096)
    return launch.step(Map.name, _write, len(problem.shape), tasks, target)


def _write(spec: Spec[int]) -> Kernel:
    kernel = Kernel(spec, spec.machine.lanes())
    with tiles.each_vector(kernel, rank=spec.knobs) as (at, count):
        kernel.evaluate(at, count)
    return kernel
