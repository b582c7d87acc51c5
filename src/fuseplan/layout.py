"""Arithmetic on shapes and strides, which may be symbolic. Strides count elements."""

import math
from collections.abc import Sequence

from fuseplan.symbolic import SymInt, maximum, value_of

Shape = tuple[int, ...]
Strides = tuple[int, ...]
Order = tuple[int, ...]  # axes, from the outermost in memory to the innermost


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def present_count(shape: Shape) -> float:
    """The elements at the present sizes, for estimates. It leaves no guard."""
    return math.prod(map(float, shape))


def next_power_of_two(a: int) -> int:
    """A plain number, even of a symbolic one."""
    power = 1 << max(value_of(a) - 1, 0).bit_length()
    is_in_octave = a <= power and (power == 1 or a > power // 2)  # these leave the guards
    assert is_in_octave
    return power


def common_power_of_two(most: int, *numbers: int) -> int:
    """The largest that divides `most` and all these. It is a number, even of symbols."""
    power = most & -most
    for number in numbers:
        if not isinstance(number, SymInt):
            power = math.gcd(power, number)
    for number in numbers:
        while isinstance(number, SymInt) and number % power:
            power //= 2
    return power


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def usual_orders(rank: int) -> tuple[Order, Order]:
    return tuple(range(rank)), channels_last(rank)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Strides:
    """The strides of a gapless array, row-major unless `order` says otherwise."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= maximum(shape[axis], 1) if isinstance(shape[axis], SymInt) else shape[axis] or 1
    return tuple(strides)


def memory_order(shape: Shape, strides: Strides) -> Order | None:
    """The order of the axes in memory, or None where the strides do not tell."""
    rank = len(shape)
    telling = [axis for axis in range(rank) if shape[axis] > 1 and strides[axis]]
    if len(telling) < 2:
        return None
    ordered = sorted(telling, key=lambda axis: -abs(strides[axis]))

    # An axis of size 1 has no place of its own, so the two usual layouts get the first claim.
    usual = usual_orders(rank)
    for order in usual:
        if strides == dense_strides(shape, order):
            return order
    for order in usual:
        if [axis for axis in order if axis in telling] == ordered:
            return order
    remaining = iter(ordered)
    return tuple(next(remaining) if axis in telling else axis for axis in range(rank))


def restride(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """Strides that show the same memory reshaped, or None if that takes a copy."""
    if shape == new_shape:
        return strides
    if 0 in shape:
        return dense_strides(new_shape)
    sizes, (steps,) = collapse(shape, [strides])
    runs = list(zip(sizes, steps, strict=True))
    result = []
    left, step = 1, 0
    for size in reversed(new_shape):
        if size == 1:
            result.append(0)
            continue
        if left == 1:
            left, step = runs.pop()
        if left % size:
            return None
        result.append(step)
        left //= size
        step *= size
    return tuple(reversed(result))


def common_factors(first: Shape, second: Shape) -> Shape | None:
    """The fewest factors that refine two ways to cut one length, or None if those do not nest."""
    left, right = ([size for size in sizes if size != 1] for sizes in (first, second))
    factors = []
    while left and right:
        if left[-1] > right[-1]:
            left, right = right, left
        factors.append(left.pop())
        if right[-1] % factors[-1]:
            return None
        if (rest := right.pop() // factors[-1]) != 1:
            right.append(rest)
    return tuple(reversed(factors))


def collapse(shape: Shape, views: Sequence[Strides]) -> tuple[Shape, list[Strides]]:
    """Drop axes of size 1, and merge neighbours that every view steps through evenly."""
    sizes: list[int] = []
    innermost: list[int] = []  # of each merged run, the axis whose stride it keeps
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(view[innermost[-1]] == view[axis] * size for view in views):
            sizes[-1] *= size
            innermost[-1] = axis
        else:
            sizes.append(size)
            innermost.append(axis)
    return tuple(sizes), [tuple([view[axis] for axis in innermost]) for view in views]


def reach(shape: Shape, strides: Strides) -> tuple[int, int]:
    """The lowest offset of an element, and one past the highest. (0, 0) if there is none."""
    if 0 in shape:
        return 0, 0
    low = high = 0
    for size, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high + 1


def same_elements(shape: Shape, a: Strides, b: Strides) -> bool:
    """Whether two sets of strides agree on every axis that is stepped along."""
    return 0 in shape or all(x == y or size == 1 for size, x, y in zip(shape, a, b, strict=True))


def may_overlap_itself(shape: Shape, strides: Strides) -> bool:
    """False if each axis steps over all the finer ones, so no two elements share an address."""
    if 0 in shape:
        return False
    span = 1
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


def is_dense(shape: Shape, strides: Strides) -> bool:
    """Whether the elements fill their memory once, from its start, in any order of axes."""
    return reach(shape, strides) == (0, math.prod(shape)) and not may_overlap_itself(shape, strides)


def alignment_of(*offsets: int) -> int:
    """The largest power of two, up to 16, that divides all these byte offsets."""
    return common_power_of_two(16, *offsets)
