"""What a GPU kernel is called."""

import pytest
import torch
from support import normal, trace

import fuseplan as fp


def layer(x, w):
    return fp.softmax(fp.gelu(x @ w + 1))


X, W = normal((256, 128), "float16"), normal((128, 256), "float16")


def test_a_name_has_the_engine_and_the_ops_and_no_node():
    pytest.importorskip("cuda.bindings")
    graph = trace(layer, X, W)[0]
    product, rows = graph.build("sm_90").steps
    assert product.entry == "cuda_wgmma__matmul_add_gelu"
    assert rows.entry.startswith("cuda_reduce__max_subtract_exp_sum")

    renamed = (
        graph.to_json()
        .replace('"name": "gelu"', '"name": "act"')
        .replace('"x": "gelu"', '"x": "act"')
    )
    before = fp.stats().compiles
    assert "act" in fp.Graph.from_json(renamed).build("sm_90").kernels[0].nodes
    assert fp.stats().compiles == before


@pytest.mark.quick
def test_a_profiler_shows_it(gpu):
    fused, args = fp.fuse(layer), [torch.tensor(x, device="cuda") for x in (X, W)]
    fused(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        fused(*args)
        torch.cuda.synchronize()
    names = {step.entry for step in fused.plan(*args).steps}
    assert "kernel" not in names and names <= {event.name for event in profiler.events()}
