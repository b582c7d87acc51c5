"""Constants are copied, folded and packed once."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_within,
    candidates_of,
    channels_last,
    exact,
    first_of_each_engine,
    normal,
    rounding,
    run,
)

import fuseplan as fp


def with_constants(function, x, *constants):
    g = fp.Graph()
    tensors = [g.constant(f"c{i}", constant) for i, constant in enumerate(constants)]
    results = function(g.input_like("x", x), *tensors)
    for i, result in enumerate(results if isinstance(results, tuple) else [results]):
        g.output(f"y{i}", result)
    return g


def test_a_constant_is_copied_when_it_is_declared(device):
    x, c = np.float32([1, 2]), np.float32([10, 20])
    graph = with_constants(fp.add, x, c)
    c[:] = 0
    assert run(graph.build(device), graph, {"x": x}, device)["y0"].tolist() == [11, 22]
    with pytest.raises(fp.BindError, match="'c0' is not among"):
        graph.build("cpu")(x=x, c0=c)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_work_on_constants_leaves_the_kernel(device, dtype):
    def ours(x, w, gain, variance):
        y = fp.conv(x, w * gain.reshape(-1, 1, 1, 1), padding=1)
        return y * fp.rsqrt(fp.exp(variance) + 1).reshape(-1, 1, 1)

    x, w = normal((2, 16, 9, 9), dtype), normal((24, 16, 3, 3), dtype, scale=0.1)
    gain, variance = np.full(24, 0.5, dtype), normal((24,), dtype)
    graph = with_constants(ours, x, w, gain, variance)
    factor = (exact(variance).exp() + 1).rsqrt()[:, None, None]
    expected = F.conv2d(exact(x), exact(w) / 2, padding=1) * factor
    for candidate in first_of_each_engine(candidates_of(graph, device)):
        plan = candidate.build()
        (kernel,) = plan.kernels
        assert kernel.nodes == ("conv", "multiply_2") and "folded once: exp" in plan.explain()
        y = run(plan, graph, {"x": x}, device)["y0"]
        assert_within(y, expected, rounding(expected, dtype) + 1e-5, candidate.name)


def test_what_is_folded_stays_wide(device):
    x, c = np.float16([1024, 2048]), np.float16([2**-14, 3 * 2**-14])
    graph = with_constants(lambda x, c: x * x * (c * c), x, c)
    assert run(graph.build(device), graph, {"x": x}, device)["y0"].tolist() == [2**-8, 9 * 2**-6]


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int8"])
@pytest.mark.parametrize(
    "a, b", [((9, 37), (37, 5)), ((3, 70, 1300), (1300, 130)), ((2, 3, 9, 16), (3, 16, 64))]
)
def test_packed_weights(device, dtype, a, b):
    x, w = (np.rint(normal(shape, scale=3)).astype(normal((), dtype).dtype) for shape in (a, b))
    graph, expected = with_constants(fp.matmul, x, w), exact(x).double() @ exact(w).double()
    found = graph.candidates(device)
    for candidate in found if device == "cpu" and a[0] == 3 else first_of_each_engine(found):
        y = run(candidate.build(), graph, {"x": x}, device)["y0"]
        assert_within(y, expected, rounding(expected, dtype), candidate.name)


@pytest.mark.parametrize("groups", [1, 2, 16])
def test_packed_filters_of_a_strided_gradient(device, groups):
    dy, w = normal((2, 16, 5, 5), "float16"), normal((16, 16 // groups, 3, 3), "float16")
    graph = with_constants(lambda dy, w: fp.conv_transpose(dy, w, 2, groups=groups), dy, w)
    expected = F.conv_transpose2d(exact(dy), exact(w), stride=2, groups=groups)
    for candidate in first_of_each_engine(candidates_of(graph, device)):
        y = run(candidate.build(), graph, {"x": dy}, device)["y0"]
        assert_within(y, expected, rounding(expected, "float16") + 1e-4, candidate.name)


def test_winograd_transforms_constant_filters_once():
    x, w = normal((1, 16, 6, 6)), normal((70, 16, 3, 3))
    graph = with_constants(fp.conv, channels_last(x), w)
    plan = graph.build("cpu", require=["winograd"], max_workspace=0)
    assert len(plan.steps) == 1
    assert_within(run(plan, graph, {"x": x}, "cpu")["y0"], F.conv2d(exact(x), exact(w)), 1e-4)


def test_packing_costs_a_call_no_step_and_no_workspace():
    g = fp.Graph()
    x = g.input("x", (8, 64, 32, 32), "float16", layout="channels_last")
    g.output("y", fp.conv(x, g.constant("w", normal((64, 64, 3, 3), "float16"))))
    for target in ("cpu", "sm_90"):
        planner = g._planner(
            target, {"max_workspace": 0, "exclude_engines": ["cuda.mma", "cuda.simt"]}
        )
        draft = planner.draft(planner.best())
        assert (len(draft.steps), {step.purpose for step in draft.setup}) == (1, {"packing"})


def test_a_product_of_constants_one_of_which_is_an_output(device):
    def layer(x, a, b):
        doubled = 2 * a
        return doubled, x + doubled @ b

    x, a, b = np.ones((3, 4, 4), "float32")
    g = with_constants(layer, x, a, b)
    found = run(g.build(device), g, {"x": x}, device)
    assert (found["y0"] == 2).all() and (found["y1"] == 9).all()


def test_constants_among_inputs_outputs_and_scalars(device):
    def ours(x, c):
        unit = c / fp.norm(c, axis=0)
        return x @ unit, unit * 2, fp.concatenate([c * 3, x]) + 1, (c @ c) * x, fp.exp(c) * k[0]

    g, x, c = fp.Graph(), normal((4, 4)), normal((4, 4), seed=1)
    k = [g.scalar("k")]
    for i, result in enumerate(ours(g.input_like("x", x), g.constant("c", c))):
        g.output(f"y{i}", result)
    plan, unit = g.build(device), exact(c) / exact(c).norm(dim=0)
    for given, factor in ((x, 2.0), (-x, 3.0)):
        a, b = exact(given), exact(c)
        expected = a @ unit, unit * 2, torch.cat([b * 3, a]) + 1, (b @ b) * a, b.exp() * factor
        results = run(plan, g, {"x": given, "k": factor}, device).values()
        for result, values in zip(results, expected, strict=True):
            assert_within(result, values, 1e-5)


def test_the_sizes_of_a_plan_share_its_packed_weights(device):
    g, w = fp.Graph(), normal((20, 12))
    g.output("y", g.input("x", (fp.Dim("n", 30), 20)) @ (g.constant("w", w) * 2))
    plan, calls = g.build(device, tune=True), []
    for n in range(1, 31):
        x = torch.from_numpy(normal((n, 20)))
        assert_within(plan(x=x.to(device)).cpu().numpy(), x.double() @ exact(w) * 2, 1e-4)
        calls.append(plan._read({"x": x.to(device)}, plan._allocating)[0])
    programs = [call._executable.program for call in calls]
    assert len({each.address for program in programs for each in program._held}) <= 3


def test_a_constant_that_several_kernels_write(device):
    a, b, x = normal((2, 3)), normal((5, 3)), normal((7, 3))
    g = fp.Graph()
    whole = fp.concatenate([g.constant("a", a) * 2, g.constant("b", b) + 3])
    g.output("y", whole * g.input_like("x", x))
    for plan in (g.build(device), g.build(device)):
        expected = np.concatenate([a * 2, b + 3]) * x
        assert_within(run(plan, g, {"x": x}, device)["y"], expected, 1e-6)
