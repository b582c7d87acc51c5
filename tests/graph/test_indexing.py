"""Tensors and lists as indices, and updates, beside NumPy."""

import numpy as np
import pytest
import torch
from support import (
    assert_within,
    check,
    check_exactly,
    column_major,
    exact,
    iota,
    normal,
    numpy_type,
    place,
    run,
    trace,
)

import fuseplan as fp

TYPES = ("bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def ints(shape, size, seed=0, dtype=np.int64):
    return np.random.default_rng(seed).integers(-size, size, shape).astype(dtype)


def random_index(rng, shape):
    """A function from arrays to an index, and those arrays."""
    common = tuple(rng.integers(1, 5, rng.integers(0, 3)))
    entries, arrays = [], []
    for size in shape:
        kind = rng.choice(["all", "slice", "int", "array", "array", "list"])
        part = [n if rng.random() < 0.7 else 1 for n in common]
        picks = rng.integers(-size, size, part[rng.integers(len(part) + 1) :])
        if kind == "array":
            arrays.append(np.asarray(picks, rng.choice(["int32", "int64"])))
        bounds = [rng.choice([None, *range(-size, size)]) for _ in "ab"]
        options = {
            "all": slice(None),
            "slice": slice(*bounds, rng.choice([1, 2, -1, -3])),
            "int": int(rng.integers(-size, size)),
            "array": "array",
            "list": picks.tolist(),
        }
        entries += [options[kind], *[None] * (rng.random() < 0.15)]
    if slice(None) in entries and rng.random() < 0.5:
        entries[entries.index(slice(None))] = ...

    def index(*given):
        given = iter(given)
        return tuple(next(given) if entry == "array" else entry for entry in entries)

    return index, arrays


@pytest.mark.parametrize("seed", range(40))
def test_random_indices(device, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 2, 5, 19, 37], rng.integers(1, 4)))
    x = (iota(*shape) % 101).astype(numpy_type(TYPES[seed % len(TYPES)]))
    x = (x, x[::-1], x.T.copy().T, np.repeat(x, 2, -1)[..., ::2])[rng.integers(4)]
    index, arrays = random_index(rng, shape)
    taken, updated = np.asarray(x[index(*arrays)]), x.copy()
    values = np.asarray((iota(*taken.shape) + 3) % 97).astype(x.dtype)
    updated[index(*arrays)] = values

    def ours(x, values, *arrays):
        return x[index(*arrays)], x.at[index(*arrays)].set(values)

    check_exactly(device, ours, (x, values, *arrays), (taken, updated))
    graph, given = trace(ours, x, values, *arrays)
    again = fp.Graph.from_json(graph.to_json())
    for result, expected in zip(fp.reference(again, given).values(), (taken, updated), strict=True):
        assert_within(result, expected)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_take_and_take_along_axis(device, axis):
    x, i = iota(5, 6, 7), ints((4, 3), 5)
    check_exactly(device, lambda x, i: fp.take(x, i, axis), (x, i), np.take(x, i, axis))
    along = ints(9 if axis is None else (5, 1, 7) if axis else (2, 6, 1), 5)
    expected = np.take_along_axis(x, along, axis)
    check_exactly(device, lambda x, i: fp.take_along_axis(x, i, axis), (x, along), expected)


def test_arrays_and_lists():
    x = iota(5, 3)
    assert_within(fp.take(x, [[4, -1], [0, 2]], 0), x[[[4, -1], [0, 2]],])
    assert_within(fp.take(x, np.array([2, 0], np.uint8), 1), x[:, [2, 0]])
    assert_within(
        fp.fuse(lambda x: x[np.array([3, 1])] + fp.take(x, np.array([7])))(x), x[[3, 1]] + 7
    )
    assert_within(fp.fuse(lambda x: x[[]])(x), x[:0])


@pytest.mark.quick
def test_a_gather_fuses_into_its_reader(device):
    table, ids = ints((50, 72), 100, dtype=np.int8), ints((3, 11), 50)
    scales, a, w = normal((50, 1)), normal((33, 40)), normal((40, 72))
    rows = (table * scales)[ids]

    def normed(table, scales, ids):
        return fp.softmax((table * scales)[ids] / 50)

    expected = exact(rows / 50).softmax(-1)
    check(device, normed, (table, scales, ids), expected, slack=1e-6, every=True, kernels=2)

    def epilogue(a, w, table, ids):
        return a @ w + table[ids.reshape(-1)]

    expected = exact(a) @ exact(w) + exact(table[ids.reshape(-1)])
    check(device, epilogue, (a, w, table, ids), expected, slack=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_gather_in_each_kind_of_kernel(device, dtype):
    x, i = (iota(2, 8, 9, 10) % 7).astype(dtype), ints(8, 8)
    w = (iota(8, 8, 3, 3) % 3).astype(dtype)

    def function(library, x, w, i):
        picked, pool = x[:, i], library.max_pool2d if library is torch else fp.max_pool
        conv = torch.conv2d if library is torch else fp.conv
        return (
            pool(picked, 3, 2, 1),
            picked[:, :, 1:-1, 1:-1] + conv(x, w),
            picked.sum(0),
            picked[:, i],
        )

    expected = function(torch, exact(x), exact(w), exact(i))
    check_exactly(device, lambda *given: function(fp, *given), (x, w, i), expected)


def test_every_place_of_a_computed_index_is_checked(device):
    def ours(x):
        return fp.take_along_axis(x, fp.broadcast_to(fp.arange(6), (3, 6)), 1)

    with pytest.raises(fp.IndexRangeError, match="5"):
        fp.fuse(ours)(torch.ones(3, 5, device=device))
        fp.check_indices()


VECTORS = {
    "rows": (lambda t, i: t[i] + t[i // 2], True),
    "a norm": (lambda t, i: t[i] - t[i].max(-1, keepdims=True), True),
    "a sum of rows": (lambda t, i: t[i].sum(1), True),
    "two indices": (lambda t, i: t.reshape(10, 5, 64)[i // 5, i % 3, 16:48], True),
    "axis after axis": (lambda t, i: t.reshape(10, 5, 64)[:, i[0] % 5][i[:, 1] // 5], True),
    "reversed rows": (lambda t, i: t[::-1][i], True),
    "off a vector": (lambda t, i: t[i][..., 1:33], False),
    "an odd pitch": (lambda t, i: t.reshape(64, 50)[i][..., :48], False),
    "columns": (lambda t, i: t[:, i[:64, 0]], False),
    "every other": (lambda t, i: t[i][..., ::2], False),
    "a row for each column": (lambda t, i: t[:, None][i[:64, 0], 0, :].T + t[0, :, None], False),
}


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "int64"])
@pytest.mark.parametrize("kind", VECTORS)
def test_a_gather_reads_whole_vectors_where_it_can(device, kind, dtype):
    function, has_vectors = VECTORS[kind]
    table, ids = (iota(50, 64) % 23).astype(numpy_type(dtype)), ints((300, 4), 50)
    expected = function(table.astype(np.int64), ids)
    check_exactly(device, function, (table, ids), expected, every=True)
    if dtype == "bfloat16":
        graph, _ = trace(function, table, ids)
        planner = graph.candidates("sm_90")[0]._planner
        sources = planner.draft(planner.best()).sources
        assert any("= read_from<" in source for source in sources) == has_vectors


@pytest.mark.quick
def test_the_last_of_many_repeats_wins(device):
    x, i, values = iota(7, 3), ints(50_000, 7), iota(50_000, 3)
    expected = x.copy()
    expected[i] = values
    check_exactly(device, lambda x, i, values: x.at[i].set(values), (x, i, values), expected)


@pytest.mark.parametrize("rows, is_sorted", [(40, False), (2000, True)])
def test_only_a_large_table_has_its_indices_sorted(device, rows, is_sorted):
    def add(x, i, values):
        return x.at[i].add(values)

    x, i, values = iota(rows, 3) % 7, ints(3000, rows - 5), iota(3000, 3) % 11
    expected = x.copy()
    np.add.at(expected, i, values)
    check_exactly(device, add, (x, i, values), expected)
    assert (len(trace(add, x, i, values)[0].build(device).kernels) > 8) == is_sorted


def test_the_old_value_outlives_an_update(device):
    a, b = iota(8, 8) % 5, column_major(iota(8, 8) % 3)

    def ours(a, b):
        t = a @ b
        new = t.at[2:4].set(-1).at[[0, 0], [1, 5]].set(t[3, 3])
        return new, new @ t.T

    new = (t := a @ b).copy()
    new[2:4], new[0, [1, 5]] = -1, t[3, 3]
    check_exactly(device, ours, (a, b), (new, new @ t.T))


def in_place(device, function, x, *others):
    graph, values = trace(function, x, *others)
    placed = {name: place(port, device, values[name]) for name, port in graph.inputs.items()}
    arrays = {name: each.array for name, each in placed.items()}
    graph.build(device).execute(arrays | {"y0": arrays["x0"]})
    return placed["x0"].result()


@pytest.mark.quick
def test_in_place(device):
    x, i, j = iota(9, 40), np.array([1, 7]), np.array([4, -1])
    expected = x.copy()
    expected[i], expected[j], expected[0, ::2] = x[j], x[i] + 1, 5

    def swap(x, i, j):
        return x.at[i].set(x[j]).at[j].set(x[i] + 1).at[0, ::2].set(5)

    assert_within(in_place(device, swap, x, i, j), expected)


def test_in_place_touches_only_the_indexed_elements(tmp_path):
    """The other rows lie in pages that the file does not have."""
    path, row = tmp_path / "cache", normal((1, 4096))
    cache = np.memmap(path, np.float32, "w+", shape=(64, 4096))
    with path.open("r+b") as file:
        file.truncate(2 * row.nbytes)
    fp.fuse(lambda cache, i, row: cache.at[i].set(row))(cache, np.array([1]), row, out=cache)
    assert_within(np.array(cache[:2]), np.concatenate([0 * row, row]))


def test_no_update_is_in_place_if_the_old_value_is_read_later():
    x = iota(8, 8)
    with pytest.raises(fp.BindError, match="overlaps"):
        fp.fuse(lambda x: (y := x.at[0].set(1), y @ x))(x, out=(x, x.copy()))


def test_constants(device):
    g, table, x = fp.Graph(), iota(6, 4), iota(3, 4)
    new = g.constant("table", table).at[[1, 1]].set(fp.arange(8).reshape(2, 4))
    g.output("y", new[[5, 1, 0]] + g.input_like("x", x))
    expected = np.stack([table[5], np.arange(4, 8), table[0]]) + x
    plan = g.build(device)
    assert len(plan.steps) == 1
    assert_within(run(plan, g, {"x": x}, device)["y"], expected)


def test_dims_and_plan_files():
    g, n, length = fp.Graph(), fp.Dim("n", max=40), fp.Dim("length", max=300)
    x, i = g.input("x", (length, 24)), g.input("i", (n,), "int64")
    g.output("y", x.at[i].set(x[::-1][i] * 2))
    plan = fp.Plan.from_bytes(g.build("cpu").to_bytes())
    for rows, count in ((300, 40), (1, 3), (17, 1), (5, 0), (24, 24), (100, 7)):
        x, i = iota(rows, 24), ints(count, rows)
        expected = x.copy()
        expected[i] = x[::-1][i] * 2
        assert_within(plan(x=x, i=i), expected)


@pytest.mark.parametrize("wrong", [3, -4, 2**62, -(2**63), 2**63 - 1])
def test_an_index_out_of_range(device, wrong):
    x, i = torch.tensor([10.0, 20, 30], device=device), torch.tensor([0, wrong], device=device)
    update = fp.fuse(lambda x, i: x.at[i].set(7))
    for call, name in ((lambda: fp.take(x, i), "take"), (lambda: update(x, i, out=x), "update")):
        with pytest.raises(IndexError, match=f"{name}, on axis 0: the index {wrong} .* -3 to 2"):
            call()
            fp.check_indices()
    fp.check_indices()
    assert x.tolist() == [10 if device == "cpu" else 7, 20, 30]
    assert fp.take(x, i[:1] - 1).tolist() == [30]


def test_a_later_call_on_a_gpu_reports_it(gpu):
    x, i = torch.ones(3, device="cuda"), torch.tensor([5], device="cuda")
    fp.take(x, i)
    torch.cuda.synchronize()
    with pytest.raises(fp.IndexRangeError, match="An earlier call"):
        fp.take(x, i * 0)
    assert fp.take(x, i * 0).tolist() == [1]


def test_a_replayed_graph_reads_new_indices(gpu):
    cache, i = torch.zeros(8, 64, device="cuda"), torch.tensor([0], device="cuda")
    step = fp.fuse(lambda cache, i: cache.at[i].set(i + 1))
    step(cache, i, out=cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(cache, i, out=cache)
    for _ in range(3):
        i += 1
        graph.replay()
    assert cache[:, 5].tolist() == [1, 2, 3, 4, 0, 0, 0, 0]


def test_trials_ignore_their_indices(device):
    x, i = normal((2, 64)), np.full(200, 101)
    graph, values = trace(lambda x, i: x[i - 100] @ x.T, x, i)
    (best,) = fp.find_top(graph.candidates(device)[:3], 1)
    for plan in (best.plan, graph.build(device, tune=True)):
        assert_within(run(plan, graph, values, device)["y0"], x[i - 100] @ x.T, 1e-4)
    fp.check_indices()


def test_values_may_have_leading_axes_of_one():
    x, row = iota(3, 4), -iota(1, 1, 4)
    assert_within(fp.fuse(lambda x, row: x.at[1].set(row))(x, row)[1], row[0, 0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x[[0, 4]], "index 4 is out of range on axis 0"),
        (lambda x, i: fp.take(x, -21), "index -21 is out of range"),
        (lambda x, i: x[x > 0], "fp.where"),
        (lambda x, i: x[[True, False]], "fp.where"),
        (lambda x, i: x[i * 0.5], "must be integers"),
        (lambda x, i: x[[[0], [1, 2]]], "block of integers"),
        (lambda x, i: x[[0.5]], "block of integers"),
        (lambda x, i: x[i, [0, 1]], "broadcast"),
        (lambda x, i: x[:0][i], "is empty"),
        (lambda x, i: x[i, i, i], "too many entries"),
        (lambda x, i: x.at[i].set(x), "broadcast"),
        (lambda x, i: fp.take_along_axis(x, i), "as many axes"),
        (lambda x, i: x.at[0][1].set(9), "takes one index"),
        (lambda x, i: x.__setitem__(0, 1), r"x\.at\[index\]\.set"),
    ],
)
def test_errors(function, message):
    with pytest.raises(fp.GraphError, match=message):
        trace(function, iota(4, 5), ints(3, 4))


def test_rows_of_a_constant_at_constant_indices(device):
    g, table = fp.Graph(), np.arange(12.0).reshape(4, 3)
    rows = g.constant("table", table)[g.constant("indices", np.array([3, 1]))]
    g.output("y", rows * 2 + g.input("x", (2, 3), "float64"))
    (y,) = run(g.build(device), g, {"x": np.ones((2, 3))}, device).values()
    assert y.tolist() == (table[[3, 1]] * 2 + 1).tolist()
