"""Steps with no data hazard between them run side by side on a GPU."""

import numpy as np
import pytest
from random_graphs import Drawing, bound
from support import assert_within, normal, place, run, trace

import fuseplan as fp
from fuseplan.runtime import launchers


def marks(function, *shapes):
    graph, _ = trace(function, *(normal(shape, "float16") for shape in shapes))
    best = graph.candidates("sm_90")[0]
    return [step.is_independent for step in best._planner.draft(best._chosen).steps]


SQUARE, WIDE = (64, 64), (64, 128)


def test_products_of_one_input_are_independent():
    assert marks(lambda x, a, b: (x @ a, x @ b), SQUARE, SQUARE, WIDE) == [False, True]


def test_a_reader_waits_for_any_step_that_may_still_run():
    def three(x, a, b):
        first = x @ a
        return first, x @ b, first @ b

    assert marks(three, SQUARE, SQUARE, WIDE) == [False, True, False]


def test_a_step_waits_before_it_reuses_workspace():
    chains = marks(lambda x, a, b: (x @ a @ a, x @ b @ b.T), SQUARE, SQUARE, WIDE)
    assert chains == [False] * 4


def test_a_step_waits_if_its_output_may_be_an_input():
    assert marks(lambda x, w: (x @ w, fp.tanh(x)), SQUARE, WIDE) == [False, False]


@pytest.fixture
def reversed_runs(monkeypatch):
    """On the CPU, an independent step goes before all that a GPU might still be running."""
    load, moved = launchers.load, []

    def load_reversed(steps, *rest):
        order, start = [], 0
        for step in steps:
            start = start if step.is_independent else len(order)
            order.insert(start, step)
        moved.extend(step for step in steps if step.is_independent)
        return load(order, *rest)

    monkeypatch.setattr(launchers, "load", load_reversed)
    return moved


def test_random_graphs_in_the_opposite_order(reversed_runs):
    for seed in range(1000, 1040):
        drawing = Drawing(seed)
        results = run(drawing.graph.build("cpu"), drawing.graph, drawing.inputs, "cpu")
        for name, value in drawing.expected.items():
            assert_within(results[name], value.data.numpy(), bound(value), f"{seed}, {name}")
    assert len(reversed_runs) > 5


def gradients(x, *weights):
    def loss(*weights):
        y = x
        for w, bias in zip(weights[::2], weights[1::2], strict=True):
            y = y + fp.tanh(y @ w + bias)
        return fp.sum(y * y)

    return fp.grad(loss, argnums=tuple(range(len(weights))))(*weights)


def layers(rows, width):
    shapes = [(rows, width), *[(width, width), (width,)] * 4]
    arrays = [normal(shape, seed=n, scale=0.1) for n, shape in enumerate(shapes)]
    return trace(gradients, *arrays)


def test_gradients_in_the_opposite_order(reversed_runs):
    graph, values = layers(3000, 24)
    results = run(graph.build("cpu"), graph, values, "cpu")
    for name, expected in fp.reference(graph, values).items():
        assert_within(results[name], expected, 1e-4 * np.abs(expected).max(), name)
    assert len(reversed_runs) > 4


def test_a_later_step_waits_for_a_slow_one_behind_a_quick_one(gpu):
    """Few blocks make the product, so the rest of the GPU is free to run ahead."""

    def three(x, w, small):
        slow = fp.matmul(x, w)
        return slow, fp.sum(small), fp.sum(slow * fp.sum(small), axis=0)

    arrays = np.ones((64, 1 << 15), "f"), np.ones((1 << 15, 64), "f"), np.ones(8, "f")
    graph, values = trace(three, *arrays)
    plan = graph.build("cuda", max_workspace=256, exclude_engines=["cublaslt", "cudnn", "cub"])
    assert [step.is_independent for step in plan.steps] == [False, True, False]
    inputs = {name: place(port, "cuda", values[name]).array for name, port in graph.inputs.items()}
    for _ in range(20):
        outputs = {name: place(port, "cuda") for name, port in graph.outputs.items()}
        plan.execute(inputs | {name: each.array for name, each in outputs.items()})
        assert (outputs["y2"].result() == 64 * 8 * (1 << 15)).all()
