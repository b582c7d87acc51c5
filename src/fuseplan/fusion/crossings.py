"""The alternative for a norm or a window whose large arrays have different innermost axes.

Such kernels have no tiles to transpose in, so on a GPU each element that lies across their way
costs a whole sector. Here those arrays pass through transposing copies instead.
"""

import math
from collections.abc import Mapping, Sequence

from fuseplan.fusion import describe
from fuseplan.fusion.alternatives import Alternative
from fuseplan.fusion.problems import POSITION, Access, Problem, Reduction, Windowed, temporary
from fuseplan.fusion.terms import tidy
from fuseplan.layout import Shape, dense_strides, present_count
from fuseplan.symbolic import value_of

TRANSPOSED = ("transposed", 1)  # its knob
LEAST_COUNT = 1 << 16  # elements; fewer take less time than a launch


def _is_large(access: Access, shape: Shape) -> bool:
    moves = all(step or value_of(n) == 1 for step, n in zip(access.strides, shape, strict=True))
    return moves and access.buffer != POSITION and present_count(shape) >= LEAST_COUNT


def _lies_across(access: Access, shape: Shape, axis: int) -> bool:
    steps = [abs(value_of(step)) for step in access.strides]
    return _is_large(access, shape) and steps[axis] > 1 and 1 in steps


def _sources(problem: Windowed) -> list[Access]:
    """What its taps read, with the strides along the windows in the place of their axes."""
    rank, found = len(problem.shape), []
    for access in problem.body.inputs:
        behind = dict(zip(problem.axes, access.strides[rank:], strict=False))
        found.append(access.moved([behind.get(axis, access.strides[axis]) for axis in range(rank)]))
    return found


def crossing(problem: Reduction | Windowed) -> list[tuple[Access, int]]:
    """The large accesses that lie across a kernel's way, each with its step along that."""
    if isinstance(problem, Windowed):
        accesses, shape, axis = _sources(problem), problem.shape, -1
    else:
        accesses, shape = [*problem.body.accesses], problem.kept + problem.reduced
        axis = -1 if problem.along_rows else len(problem.kept) - 1
    return [(x, x.strides[axis]) for x in accesses if _lies_across(x, shape, axis)]


def _stand_ins(
    accesses: Sequence[Access], shape: Shape, order: Sequence[int]
) -> dict[Access, Access]:
    strides = dense_strides(shape, order)
    return {
        access: tidy(Access(temporary(number), access.dtype, 0, strides), shape)
        for number, access in enumerate(dict.fromkeys(accesses))
    }


def _with_copies(
    main: Reduction | Windowed,
    shape: Shape,
    stand_ins: Mapping[Access, Access],
    read: Sequence[Access],
) -> Alternative:
    before = (describe.copy(shape, x, own) for x, own in stand_ins.items() if x in read)
    after = (describe.copy(shape, own, x) for x, own in stand_ins.items() if x not in read)
    sizes = tuple(math.prod(shape) * access.dtype.size for access in stand_ins)
    return Alternative(main, tuple(before), tuple(after), sizes, (TRANSPOSED,))


def _of_reduction(problem: Reduction, across: Sequence[Access]) -> Alternative:
    shape, rank = problem.kept + problem.reduced, len(problem.kept)
    kept, reduced = range(rank), range(rank, len(shape))
    order = (*kept, *reduced) if problem.along_rows else (*reduced, *kept)
    stand_ins = _stand_ins(across, shape, order)
    main = describe.reduction(shape, reduced, problem.body.remap(lambda x: stand_ins.get(x, x)))
    return _with_copies(main, shape, stand_ins, problem.body.inputs)


def _of_window(problem: Windowed, source: Access) -> Alternative:
    """It follows its source, and its results are copied."""
    shape, rank = problem.shape, len(problem.shape)
    targets = [x.moved(x.strides[:rank]) for x in problem.body.outputs]
    stand_ins = _stand_ins(targets, shape, describe.outermost_first(range(rank), source))
    body = problem.body._replace(outputs=tuple(stand_ins[x] for x in targets))
    sliding = dict(zip(problem.axes, problem.windows, strict=True))
    main = describe.windowed(shape, sliding, problem.transposed, body)
    return _with_copies(main, shape, stand_ins, ())


def transposed(problem: Problem | None) -> list[Alternative]:
    """That alternative, if the problem has use for it."""
    if not isinstance(problem, Reduction | Windowed):
        return []
    if not (across := [access for access, _ in crossing(problem)]):
        return []
    if isinstance(problem, Windowed):
        return [_of_window(problem, across[0])]
    return [_of_reduction(problem, across)]
