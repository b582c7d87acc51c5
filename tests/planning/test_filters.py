"""Candidates, notes and filters. All of it is planning, so no GPU is needed."""

import math
import random

import pytest
from support import normal, trace

import fuseplan as fp


def convolution(dtype="float16", layout="channels_last"):
    g = fp.Graph()
    x = g.input("x", (8, 64, 32, 32), dtype, layout=layout)
    w = g.input("w", (32, 64, 3, 3), dtype, layout=layout)
    g.output("y", fp.elu(fp.conv(x, w, padding=1)))
    return g


def two_groups():
    x = normal((64, 2048), "float16")
    return trace(lambda a, b: fp.softmax(a @ b.T), x, x)[0]


def engines(found):
    return {candidate.name.split("_")[0] for candidate in found}


@pytest.mark.parametrize("target", ["cpu", "sm_75", "sm_90"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_asking_compiles_nothing(target, dtype):
    before, graph = fp.stats(), convolution(dtype)
    assert graph.check_support(target) is None
    assert graph.check_support(target, max_workspace=0) is None
    assert [c.rank for c in graph.candidates(target)][:3] == [0, 1, 2]
    assert "kernel 0: conv, elu" in graph.explain(target)
    assert fp.stats() == before


def test_each_later_candidate_changes_one_group():
    first, *others = (c.name.split(" + ") for c in two_groups().candidates("sm_90"))
    assert len(first) == 2 and len(others) > 4
    assert all(sum(a != b for a, b in zip(first, other, strict=True)) == 1 for other in others)


@pytest.mark.parametrize(
    "filters, expected",
    [
        ({}, {"cuda.halo", "cuda.wgmma", "cuda.grouped", "cuda.mma", "cuda.simt"}),
        ({"require": ["tensor_core"]}, {"cuda.halo", "cuda.wgmma", "cuda.grouped", "cuda.mma"}),
        ({"exclude": ["tensor_core"]}, {"cuda.simt"}),
        ({"heuristic": "fallback"}, {"cuda.simt"}),
        ({"engines": ["cuda.halo", "cuda.simt"]}, {"cuda.halo", "cuda.simt"}),
        (
            {"engines": "cuda", "exclude_engines": ["cuda.halo", "cuda.mma"]},
            {"cuda.wgmma", "cuda.grouped", "cuda.simt"},
        ),
    ],
)
def test_filters_choose_engines(filters, expected):
    assert engines(convolution().candidates("sm_90", **filters)) == expected


def test_tf32_is_barred_unless_allowed_or_required():
    def with_tf32(**filters):
        return {"tf32" in c.notes for c in convolution("float32").candidates("sm_90", **filters)}

    assert with_tf32() == {False}
    assert with_tf32(allow=["tf32"]) == {False, True}
    assert with_tf32(require=["tf32"]) == {True}


def test_requiring_tensor_cores_leaves_other_groups_free():
    assert "cuda.reduce" in two_groups().candidates("sm_90", require=["tensor_core"])[0].name


def test_the_workspace_limit_bounds_the_whole_plan():
    sizes = sorted({c.workspace_size for c in two_groups().candidates("sm_90")})
    assert sizes[0] == 64 * 64 * 2 and len(sizes) > 1
    limited = two_groups().candidates("sm_90", max_workspace=sizes[0])
    assert {c.workspace_size for c in limited} == {sizes[0]}
    with pytest.raises(fp.UnsupportedError, match="max_workspace=8191 is less than the 8192"):
        two_groups().check_support("sm_90", max_workspace=sizes[0] - 1)


def test_notes_are_true_of_the_kernel():
    pytest.importorskip("cuda.bindings")
    found = convolution("float32").candidates("sm_90", allow=["tf32"])
    for candidate in {c.name.split("_")[0]: c for c in found}.values():
        plan = candidate.build()
        assert plan.notes == candidate.notes
        assert ("mma.sync" in plan.kernels[0].source or "wgmma." in plan.kernels[0].source) == (
            {"tensor_core", "tf32"} <= plan.notes
        )


@pytest.mark.parametrize(
    "target, filters, message",
    [
        ("cpu", {"require": ["tensor_core"]}, r"cpu.gemm: require=\['tensor_core'\]"),
        ("sm_80", {"engines": ["cuda.wgmma"]}, "cuda.wgmma: it needs sm_90"),
        ("sm_90", {"exclude_engines": ["cuda"]}, r"exclude_engines=\['cuda'\] names it"),
        ("sm_90", {"exclude": ["runtime_compilation"]}, "bars its note 'runtime_compilation'"),
        ("sm_90", {"require": ["tensorcore"]}, "Did you mean 'tensor_core'"),
        ("sm_90", {"engines": ["cuda.wgma"]}, "Did you mean 'cuda.wgmma'"),
        ("sm_90", {"max_workspce": 0}, "Did you mean 'max_workspace'"),
        ("sm_90", {"max_workspace": -1}, "0 or more"),
    ],
)
def test_the_error_names_the_filter(target, filters, message):
    for method in (fp.Graph.check_support, fp.Graph.candidates, fp.Graph.build):
        with pytest.raises(fp.UnsupportedError, match=message):
            method(convolution(), target, **filters)


def test_explain_lists_every_candidate_and_why_others_are_out():
    graph = convolution()
    text = graph.explain("sm_80", exclude_engines=["cuda.simt"])
    assert all(c.name in text for c in graph.candidates("sm_80", exclude_engines=["cuda.simt"]))
    assert "left out, cuda.halo: it needs sm_90" in text
    assert "left out, cuda.simt: exclude_engines" in text


@pytest.mark.parametrize(
    "target, dtype", [("cpu", "float32"), ("sm_90", "float16"), ("sm_90", "float32")]
)
@pytest.mark.parametrize("k, n", [(768, 3072), (256, 512), (64, 128), (1024, 1024), (3072, 768)])
@pytest.mark.parametrize("turned", [False, True])
def test_a_thousand_row_counts_need_few_binaries(target, dtype, k, n, turned):
    sources = set()
    for m in (*range(1, 20), *range(20, 1001, 7), 64, 128, 256, 512, 768):
        g = fp.Graph()
        x, w = g.input("x", (m, k), dtype), g.input("w", (n, k) if turned else (k, n), dtype)
        g.output("y", fp.gelu(x @ (w.T if turned else w) + g.input("b", (n,), dtype)))
        planner = g._planner(target, {})
        sources |= set(planner.draft(planner.best()).sources)
    assert len(sources) <= 8


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "cpu"])
@pytest.mark.parametrize("seed", range(40))
def test_workspace_stays_within_a_problems_own_tensors(target, seed):
    numbers = random.Random(seed)
    n, side = numbers.choice([1, 8, 64]), numbers.choice([7, 28, 112])
    groups, taps = numbers.choice([1, 1, 4, 48]), numbers.choice([1, 3, 7])
    c, k = (groups * numbers.choice([1, 3, 8, 64]) for _ in "ck")
    geometry = {"stride": numbers.choice([1, 2]), "padding": taps // 2, "groups": groups}
    shapes = {"x": (n, c, side, side), "w": (k, c // groups, taps, taps)}
    shapes["y"] = (n, k, *[-(-side // geometry["stride"])] * 2)
    passes = {
        "y": lambda x, w: fp.conv(x, w, **geometry),
        "x": lambda w, y: fp.conv_dgrad(y, w, shapes["x"], **geometry),
        "w": lambda x, y: fp.conv_wgrad(x, y, shapes["w"], **geometry),
    }
    for result, function in passes.items():
        g = fp.Graph()
        given = (name for name in shapes if name != result)
        operands = {name: g.input(name, shapes[name], "bfloat16", layout="nhwc") for name in given}
        g.output(result, function(**operands))
        own = 2 * sum(map(math.prod, shapes.values()))
        assert g.candidates(target)[0].workspace_size <= max(own, 1 << 16), (result, shapes)
