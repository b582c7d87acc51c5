"""What a profile holds and counts. How long anything takes is a benchmark's business."""

import itertools

import numpy as np
import pytest
from support import channels_last, normal, place, trace

import fuseplan as fp
from fuseplan.planning import floors, trials

BYTE_RATE, PRODUCT_RATE = 1e9, 4e9


@pytest.fixture
def known_rates(monkeypatch):
    monkeypatch.setattr(floors, "_byte_rate", lambda *_: BYTE_RATE)
    monkeypatch.setattr(floors, "_product_rate", lambda *_: PRODUCT_RATE)
    monkeypatch.setattr(trials.Stopwatch, "seconds", lambda _, run: run() or 1.0)


def layers(rows=48):
    g = fp.Graph()
    x, w = g.input("x", (rows, 64)), g.constant("w", normal((64, 200)))
    g.output("y", fp.softmax(fp.gelu(x @ w) * g.scalar("scale")))
    return g


def test_each_kernel_is_listed_once_and_the_largest_first(device):
    plan = layers().build(device)
    profile = plan.profile()

    assert sorted(x.kernel.nodes for x in profile) == sorted(x.nodes for x in plan.kernels)
    assert all(a.seconds >= b.seconds for a, b in itertools.pairwise(profile))
    assert all(0 < x.floor <= x.seconds for x in profile)
    header, *rows, total = str(profile).splitlines()
    assert header.split() == ["time,", "us", "floor,", "us", "share", "engine", "nodes"]
    assert [row.split()[3] for row in rows] == [x.kernel.engine for x in profile]
    assert float(total.split()[0]) == pytest.approx(sum(x.seconds for x in profile) * 1e6, abs=0.1)


def test_a_time_belongs_to_its_kernel(known_rates, monkeypatch):
    plan, clock = layers().build("cpu"), itertools.cycle([1.0, 3.0])
    monkeypatch.setattr(trials.Stopwatch, "seconds", lambda *_: next(clock))
    first, second = plan.kernels
    assert [x[:2] for x in plan.profile()] == [(second, 3.0), (first, 1.0)]


X, IMAGE, FILTER = normal((40, 50)), channels_last(normal((2, 8, 10, 10))), normal((16, 8, 3, 3))
FLOORS = {  # the function, its arrays, and the elements and products that it cannot do without
    "map": (lambda x, b: x + b, (X, X[0]), 2 * 2000 + 50, 0),
    "overlapping views": (lambda x: x[1:] + x[:-1], (X,), 2000 + 1950, 0),
    "a slice": (lambda x: x[:, ::2] * 2, (X,), 2 * 1000, 0),
    "softmax": (fp.softmax, (X,), 2 * 2000, 0),
    "pool": (lambda x: fp.max_pool(x, 2, 2), (IMAGE,), 1600 + 400, 0),
    "vector": (lambda x, w: x @ w.T, (X[:1], X), 50 + 2000 + 40, 2000),
    "conv": (fp.conv, (IMAGE, FILTER), 1600 + 1152 + 2048, 2048 * 72),
    "gate": (lambda x, a, b: (x @ a.T) * (x @ b.T), (X[:1], X, X + 1), 50 + 4000 + 40, 4000),
    "dequantized": (
        lambda x, w: x @ fp.cast(w, "float32").T,
        (X[:1], X.astype("int8")),
        50 + 2000 / 4 + 40,
        2000,
    ),
}


@pytest.mark.parametrize("case", FLOORS)
def test_the_floor_counts_bytes_or_products(known_rates, case):
    function, arrays, elements, products = FLOORS[case]
    (row,) = trace(function, *arrays)[0].build("cpu").profile()
    assert row.floor == pytest.approx(max(4 * elements / BYTE_RATE, products / PRODUCT_RATE))


def test_the_arrays_give_the_sizes_and_are_not_written(device, known_rates):
    g = fp.Graph()
    g.output("y", g.input("x", (fp.Dim("rows", max=100), 8)) + 1)
    plan, sized = g.build(device), trace(lambda x: x, normal((10, 8)))[0].inputs["x0"]
    x = place(sized, device, values=2)

    assert plan.profile({"x": x.array, "y": x.array})[0].floor == 640 / BYTE_RATE
    assert (x.result() == 2).all()
    assert plan.profile()[0].floor == 6400 / BYTE_RATE


def test_made_up_indices_are_no_error(device, known_rates):
    g = fp.Graph()
    g.output("y", g.input("table", (1, 8))[g.input("at", (500,), "int64")])
    plan = g.build(device)
    assert len(plan.profile()) == len(plan.kernels)
    fp.check_indices()


def test_a_plan_with_nothing_to_run():
    profile = trace(fp.relu, np.ones((0, 4), "float32"))[0].build("cpu").profile()
    assert profile == () and "0 kernel(s)" in str(profile)


@pytest.mark.parametrize(
    "arrays, message",
    [({"x": X}, "scale"), ({"x": X, "scale": 1.0}, "shape"), ([X], "list")],
)
def test_bad_arrays_get_a_calls_error(arrays, message):
    with pytest.raises(fp.BindError, match=message):
        layers().build("cpu").profile(arrays)
