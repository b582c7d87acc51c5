"""cuda.map: pointwise work and copies."""

import math

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, evaluate, gathers
from fuseplan.engines.cuda.source import ALONE, NOTES, Launch, bundled, mode_of, widest_vector
from fuseplan.engines.programs import Mode
from fuseplan.fusion.problems import POSITION, Access, Bundle, Pointwise, Problem
from fuseplan.layout import Shape, ceil_div, next_power_of_two
from fuseplan.runtime.steps import Step, Target

THREADS = 256
STACK = 8  # patches of a transpose that lie one above another


class Map(Engine):
    name, device, general, notes = "cuda.map", "cuda", True, NOTES
    features, is_symbolic = programs.FEATURES | {"scatter", "bundle"}, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Pointwise | Bundle):
            return "it takes pointwise work only"
        seconds = costs.LAUNCH + costs.memory_time(problem.traffic(), target)
        return [Config({}, seconds)]

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        if isinstance(problem, Bundle):
            return bundled([self._step(part) for part in problem.parts])
        assert isinstance(problem, Pointwise)
        return [self._step(problem)]

    def _step(self, problem: Pointwise) -> Step:
        problem, transposes = problem.with_runs_beside_last()
        shape, body = problem.shape, problem.body
        output = body.outputs[0]
        large = tuple(access for access in body.inputs if _is_large(access))
        width = widest_vector(body._replace(inputs=large), -1)
        if not transposes and _runs_over_rows(problem, width):
            return self._flat_step(problem, width)
        if transposes and "gather" in body.features:  # a patch's indices must fit in registers
            width = min(width, 4)
        rows = width if transposes else 1
        if len(shape) > 1:
            # Strided stores cost most, so the output's alignment sets the width.
            aligned = output.run_alignment(-1) // output.dtype.size
            width = max(1, min(width, aligned, next_power_of_two(shape[-1])))
            rows = max(rows, 4 // width)
        stack = min(STACK, max(2, next_power_of_two(shape[-2] // rows))) if transposes else 1

        modes = [_mode(access, width) for access in body.accesses]
        for number, access in enumerate(body.inputs if transposes else ()):
            if modes[number] is Mode.STRIDED and mode_of(access, -2, rows) is Mode.CONTIGUOUS:
                modes[number] = Mode.TRANSPOSED

        body, modes = gathers.in_vectors(body, modes, -1, width if rows == 1 else 1)
        patches = [*shape[:-1], ceil_div(shape[-1], width)]
        if rows > 1:
            patches[-2] = ceil_div(shape[-2], rows * stack)
        threads = math.prod(patches) * stack
        launch = Launch(THREADS=THREADS, ROWS=rows, WIDTH=width, STACK=stack)
        launch.numbers(threads=threads, rows=shape[-2] if rows > 1 else 1, columns=shape[-1])
        launch.divisors(patches=patches)
        launch.body(body, shape, modes)
        parts = ("Params", evaluate.pointwise(body.program), "rectangle.cuh", "map.cuh", ALONE)
        return launch.step(self.name, parts, ceil_div(threads, THREADS), THREADS)

    def _flat_step(self, problem: Pointwise, width: int) -> Step:
        shape, body = problem.shape, problem.body
        threads = math.prod(shape) // width
        launch = Launch(THREADS=THREADS, WIDTH=width)
        launch.numbers(threads=threads)
        launch.divisors(sizes=shape)
        launch.covers(math.prod(shape))
        launch.body(body, shape, [_flat_mode(access, shape, width) for access in body.accesses])
        parts = ("Params", evaluate.pointwise(body.program), "map_flat.cuh", ALONE)
        return launch.step(self.name, parts, ceil_div(threads, THREADS), THREADS)


def _is_large(access: Access) -> bool:
    """Whether it comes from memory. What is broadcast comes from a cache."""
    return access.buffer != POSITION and all(access.strides)


def _mode(access: Access, width: int) -> Mode:
    """A step that is known to be 1 saves each element an address of its own."""
    mode = mode_of(access, -1, width)
    return Mode.UNALIGNED if mode is Mode.STRIDED and access.strides[-1] == 1 else mode


def _flat_mode(access: Access, shape: Shape, width: int) -> Mode:
    """Over the last two axes as one."""
    *outer, row, column = access.strides
    if row != shape[-1] * column:
        return Mode.STRIDED
    return mode_of(access.moved([*outer, column]), -1, width)


def _runs_over_rows(problem: Pointwise, width: int) -> bool:
    """Whether rows are no whole vectors, and only small operands keep them from making one run."""
    shape, body = problem.shape, problem.body
    if len(shape) < 2 or shape[-1] % width == 0 or shape[-2] * shape[-1] % width or body.features:
        return False
    large = (*body.outputs, *(access for access in body.inputs if _is_large(access)))
    return all(_flat_mode(access, shape, width) is Mode.CONTIGUOUS for access in large)
