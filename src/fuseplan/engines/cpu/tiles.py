"""Shares out a space among tasks, in tiles of its last two axes, and walks it in vectors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from fuseplan.engines.cpu.ir import Value
from fuseplan.engines.cpu.kernel import Kernel, Launch
from fuseplan.layout import Shape, ceil_div, round_up
from fuseplan.runtime.steps import Target

SMALLEST_TASK = 16384  # units of work; a smaller one costs more to hand over than to do
TASKS_A_THREAD = 8  # evens out threads that run at different speeds


def task_size(work: int, target: Target) -> int:
    return max(SMALLEST_TASK, work // (TASKS_A_THREAD * target.cores))


def plan_tiles(
    launch: Launch, shape: Shape, target: Target, cost: int = 1, widest: int = 4096, run: int = 1
) -> int:
    """Add the arguments of `each_row`, and return the number of tasks. `cost` is per element."""
    *outer, rows, columns = (1, *shape) if len(shape) == 1 else shape
    elements = max(64, task_size(math.prod(shape) * cost, target) // cost)
    width = min(columns, widest, elements // 64 * 64)
    height = round_up(min(rows, max(1, min(elements, 4096) // width)), run)
    grid = (*outer, ceil_div(rows, height), ceil_div(columns, width))
    share = max(1, elements // (width * height))
    launch.numbers(
        grid=grid, tile=(height, width), edge=(rows, columns), share=share, tiles=math.prod(grid)
    )
    return ceil_div(math.prod(grid), share)


@contextmanager
def each_row(kernel: Kernel, rank: int, run: int = 1) -> Iterator[tuple[list[Value], Value]]:
    """Loop over every `run`-th row of this task's tiles: its first coordinates, and its end."""
    f = kernel.f
    (height, width), (rows, columns) = kernel.numbers("tile"), kernel.numbers("edge")
    first = f.task * kernel.number("share")
    with f.loop(first, f.min(first + kernel.number("share"), kernel.number("tiles"))) as tile:
        *outer, down, across = kernel.unflatten(tile, kernel.numbers("grid"))
        top, left = down * height, across * width
        bottom, right = f.min(top + height, rows), f.min(left + width, columns)
        with f.loop(top, bottom, run) as row:
            yield [*outer, row, left][-rank:], right


@contextmanager
def each_vector(
    kernel: Kernel, first: list[Value], end: Value
) -> Iterator[tuple[list[Value], Value]]:
    """Loop over a row's vectors: their first coordinates, and how many elements are left."""
    with kernel.f.loop(first[-1], end, kernel.lanes) as column:
        yield [*first[:-1], column], end - column
