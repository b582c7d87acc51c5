"""A library may accept strides and then ignore them. So each array is tried in every layout."""

import itertools

import numpy as np
import pytest
from support import assert_within, first_of_each_engine, is_vendors, normal, run

import fuseplan as fp
from fuseplan.engines.vendor import cudnn_graphs
from fuseplan.fusion.work import split

ALLOWED = ["drops_nan", "nondeterministic", "tf32", "reduced_precision_reduction"]
ROUGH_BOUND = 0.01  # inputs are whole numbers, so a misread element costs a quarter or more


def convolutions(name, sides, taps, groups=1, stride=1):
    x = (4, 16, *(side * stride for side in sides))
    w, dy = (32, 16 // groups, *[taps] * len(sides)), (4, 32, *sides)
    how = {"padding": taps // 2, "groups": groups, "stride": stride}
    return {
        f"conv {name}": (lambda a, b: fp.conv(a, b, **how), x, w),
        f"dgrad {name}": (lambda a, b: fp.conv_dgrad(a, b, x, **how), dy, w),
        f"wgrad {name}": (lambda a, b: fp.conv_wgrad(a, b, w, **how), x, dy),
    }


IMAGES, ROWS, COLUMNS = (4, 8, 6, 10), (8, 16, 24), (8, 24, 32)
# Each is a function, and the shapes of its inputs.
CASES = {
    **convolutions("of points", (1, 1), 1),
    **convolutions("1x1", (6, 5), 1),
    **convolutions("3x3", (6, 5), 3),
    **convolutions("in groups", (6, 5), 3, groups=2),
    **convolutions("by channel", (6, 5), 3, groups=16),
    **convolutions("with a stride", (3, 5), 3, stride=2),
    **convolutions("of lines", (6,), 3),
    **convolutions("of volumes", (2, 3, 5), 3),
    "conv and add": (lambda x, w, z: fp.relu(fp.conv(x, w) + z), IMAGES, (8, 8, 1, 1), IMAGES),
    "max pool": (lambda x: fp.max_pool(x, 2), IMAGES),
    "avg pool": (lambda x: fp.avg_pool(x, 2), IMAGES),
    "avg pool of lines": (lambda x: fp.avg_pool(x, 2), ROWS),
    "avg pool backward": (lambda dy: fp.avg_pool_backward(dy, (4, 8, 12, 20), 2), IMAGES),
    "matmul": (fp.matmul, ROWS[1:], COLUMNS[1:]),
    "matmul of batches": (fp.matmul, ROWS, COLUMNS),
    "matmul and add": (lambda a, b, z: a @ b + z, ROWS[1:], COLUMNS[1:], (16, 32)),
    "matmul and bias": (lambda a, b, z: fp.relu(a @ b + z), ROWS[1:], COLUMNS[1:], (32,)),
    "sum of the first axis": (lambda x: fp.sum(x, 0), ROWS),
    "sum of the middle axis": (lambda x: fp.sum(x, 1), ROWS),
    "max of the last axis": (lambda x: fp.max(x, 2), ROWS),
    "sum of two axes": (lambda x: fp.sum(x, (0, 2)), ROWS),
    "pointwise": (lambda x, z: fp.relu(x + z), ROWS, ROWS),
}


def first_order(rank):
    return tuple(range(rank))


def last_order(rank):
    """Channels last, or for a matrix, column-major."""
    return (0, *range(2, rank), 1) if rank > 2 else tuple(reversed(range(rank)))


USUAL = (first_order, last_order)


def strides_of(shape, order, axis=None, change=None):
    """Dense, but for a change to one axis's stride, which the outer ones make room for."""
    strides, step = [0] * len(shape), 1
    for each in reversed(order):
        strides[each] = change(step) if each == axis else step
        step = abs(strides[each]) * shape[each]
    return tuple(strides)


def layouts(shape):
    """Each order of the axes, and the two usual ones with each axis spread, padded or reversed."""
    axes = range(len(shape))
    found = [strides_of(shape, order) for order in itertools.permutations(axes)]
    changes = (lambda step: 2 * step, lambda step: step + 1, lambda step: -step)
    for order, axis, change in itertools.product(USUAL, axes, changes):
        found.append(strides_of(shape, order(len(shape)), axis, change))
    return {tuple(np.compress(np.array(shape) > 1, each)): each for each in found}.values()


def graph_of(case, dtype, order, varied=None, strides=None):
    """The array called `varied` has these strides, and the others are dense in `order`."""
    (function, *shapes), graph = CASES[case], fp.Graph()

    def strides_for(name, shape):
        return strides if name == varied else strides_of(shape, order(len(shape)))

    inputs = [
        graph.input(name, shape, dtype, strides=strides_for(name, shape))
        for name, shape in zip("abc", shapes, strict=False)
    ]
    y = function(*inputs)
    graph.output("y", y, strides=strides_for("y", y.shape))
    return graph


def graphs_of(case, dtype, varied):
    """(strides, graph) for each layout of one array, among others in each usual order."""
    dense = graph_of(case, dtype, first_order)
    for strides in layouts((dense.inputs | dense.outputs)[varied].shape):
        for order in USUAL:
            yield strides, graph_of(case, dtype, order, varied, strides)


@pytest.mark.parametrize(
    "case, varied, orders",
    [
        ("conv 3x3", "a", {(0, 1, 2, 3), (0, 2, 3, 1)}),
        ("conv 3x3", "b", {(0, 1, 2, 3), (0, 2, 3, 1)}),
        ("max pool", "a", {(0, 1, 2, 3), (0, 2, 3, 1)}),
        ("avg pool backward", "y", {(0, 1, 2, 3), (0, 2, 3, 1)}),
        ("matmul of batches", "a", {(0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 0, 1)}),
    ],
)
def test_cudnn_is_offered_only_the_orders_that_it_can_read(case, varied, orders):
    offered = set()
    for strides, graph in graphs_of(case, "float32", varied):
        (task,) = split(graph).tasks
        if any(cudnn_graphs.graphs(task.alternatives[0].main)):
            offered.add(tuple(np.argsort(strides)[::-1]))
    assert offered == orders


def test_cudnn_is_offered_no_filter_with_gaps():
    graph = graph_of("conv 3x3", "float32", first_order, "b", (288, 9, 3, 1))
    (task,) = split(graph).tasks
    assert not any(cudnn_graphs.graphs(task.alternatives[0].main))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "case, varied",
    [(case, name) for case, (_, *shapes) in CASES.items() for name in "abc"[: len(shapes)] + "y"],
)
def test_a_library_is_right_or_declines_in_every_layout(gpu, case, varied, dtype):
    dense = graph_of(case, dtype, first_order)
    values = {
        name: normal(port.shape, dtype, seed).round()
        for seed, (name, port) in enumerate(dense.inputs.items())
    }
    expected = fp.reference(dense, values)["y"]

    runs, faults = 0, []
    for strides, graph in graphs_of(case, dtype, varied):
        found = filter(is_vendors, graph.candidates("cuda", allow=ALLOWED))
        for candidate in first_of_each_engine(found):
            bound = ROUGH_BOUND if "reduced_precision_reduction" in candidate.notes else 0
            runs += 1
            try:
                assert_within(run(candidate.build(), graph, values, "cuda")["y"], expected, bound)
            except (AssertionError, fp.DeviceError) as error:
                faults.append(f"{candidate.name} with strides {strides}: {error}")
    if not runs and dtype == "float64":
        pytest.skip("no library takes this in float64")
    assert not faults, "\n".join(faults)
    assert runs
