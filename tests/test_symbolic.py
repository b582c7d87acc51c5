"""Expressions over Dims, beside Python's integers."""

import operator
import random

import pytest

from fuseplan import symbolic

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (lambda a, b: a // (b * b + 1), lambda a, b: a // (b * b + 1)),
    (lambda a, b: a % (b * b + 1), lambda a, b: a % (b * b + 1)),
    (symbolic.maximum, max),
    (symbolic.minimum, min),
    (lambda a, b: a if a < b else 2 * b, lambda a, b: a if a < b else 2 * b),
    (lambda a, b: a + (a == b), lambda a, b: a + (a == b)),
]


def computed(seed, m, n, is_plain):
    rng = random.Random(seed)
    values = [m, n, rng.randint(-4, 9), rng.choice([2, 8, 16])]
    for _ in range(6):
        values.append(rng.choice(OPERATIONS)[is_plain](rng.choice(values), rng.choice(values)))
    return tuple(values)


@pytest.mark.parametrize("block", range(4))
def test_a_result_holds_wherever_its_guards_do(block):
    m, n = symbolic.symbol("m", 2, 20), symbolic.symbol("n", 2, 33)
    for seed in range(100 * block, 100 * block + 100):
        assumed = {"m": 2 + seed % 19, "n": 2 + seed % 32}
        with symbolic.Assumptions(assumed) as scope:
            evaluate = scope.evaluator(computed(seed, m, n, False))
        assert evaluate(assumed) is not None
        for sizes in [assumed, *({"m": a, "n": b} for a in (2, 3, 8, 20) for b in (2, 7, 16, 33))]:
            assert evaluate(sizes) in (None, computed(seed, *sizes.values(), True)), (seed, sizes)


def test_what_the_range_decides_leaves_no_guard():
    n = symbolic.symbol("n", 2, 64)
    with symbolic.Assumptions({"n": 5}) as scope:
        assert n > 1 and n != 100 and (8 * n) % 4 == 0 and 6 * n // 3 == n + n
        assert not scope.guards
        assert n < 9
    assert [scope.evaluator()({"n": size}) for size in (8, 9)] == [(), None]
