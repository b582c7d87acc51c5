"""Kernels run in order with other streams, and what they use outlives them."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch
from support import trace

import fuseplan as fp
from fuseplan.runtime.arrays import dlpack

pytestmark = pytest.mark.quick

SIZE = 1 << 16
add = fp.fuse(lambda a, b: a + b)


def full(value, device="cuda"):
    return torch.full((SIZE,), float(value), device=device)


def stall(stream=None):
    """Keeps a stream busy for about a third of a second."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(600_000_000)


@pytest.fixture
def side(gpu):
    """A stream that does not wait for the default one. The first use of a kernel would wait for
    the device, so those that the tests need are used now."""
    full(0).copy_(full(1)).zero_().add(1).abs().max().item()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    yield torch.cuda.Stream()
    torch.cuda.synchronize()


class OnStream:
    """An array with the CUDA array interface alone, whose producer works on this stream."""

    def __init__(self, tensor, stream):
        self.tensor = tensor
        handle = stream and stream.cuda_stream
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | {"stream": handle}


def adder(path, a, b, y):
    """A call that has run once, and so compiles nothing."""
    plan = trace(lambda a, b: a + b, full(0), full(0))[0].build("cuda")
    arrays = {"x0": a, "x1": b, "y0": y}
    calls = {"out=": lambda: add(a, b, out=y), "execute": lambda: plan.execute(arrays)}
    call = calls.get(path) or plan.bind(arrays)
    call()
    torch.cuda.synchronize()
    return call


PATHS = pytest.mark.parametrize("path", ["out=", "execute", "bind"])


@PATHS
def test_an_arrays_own_stream_waits_for_our_kernel(side, path):
    x, y, seen = full(1), full(0), full(0)
    call = adder(path, *(OnStream(each, side) for each in (x, x, y)))
    y.zero_()
    torch.cuda.synchronize()
    stall()
    call()
    with torch.cuda.stream(side):
        x.fill_(7)  # an input may be overwritten, too
        seen.copy_(y)
    torch.cuda.synchronize()
    assert (seen == 2).all() and (y == 2).all()


@PATHS
@pytest.mark.parametrize("first", ["foreign", "cupy"])
def test_each_frameworks_current_stream_counts(side, path, first, needs):
    a, b, y, seen = full(1), full(0), full(0), full(0)
    lead = OnStream(a, None) if first == "foreign" else needs("cupy").asarray(a)
    call = adder(path, lead, b, y)
    with torch.cuda.stream(side):
        stall()
        b.fill_(5)
        call()
        seen.copy_(y)
    torch.cuda.synchronize()
    assert (seen == 6).all()


def test_arrays_of_two_frameworks_can_be_captured(side, needs):
    a, b, y = full(1), full(0), full(0)
    call = adder("execute", a, needs("cupy").asarray(b), y)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        call()
    b.fill_(4)
    recorded.replay()
    assert (y == 5).all()


def plan_that_adds(value):
    g = fp.Graph()
    g.output("y", g.input("x", (SIZE,)) + g.constant("c", np.full(SIZE, value, "float32")))
    return g.build("cuda")


def test_constants_outlive_a_plan_whose_call_is_queued(side):
    x, plans = full(0), [plan_that_adds(9), plan_that_adds(1)]
    with torch.cuda.stream(side):
        plans[1](x=x)
        stall()
        y = plans.pop()(x=x)
    other = plan_that_adds(7)
    torch.cuda.synchronize()
    assert (y == 1).all() and (other(x=x) == 7).all()


def test_constants_live_as_long_as_a_graph_that_captured_them(side):
    x, plan = full(0), plan_that_adds(1)
    memory = weakref.ref(plan._executable().program._held[0])
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        y = plan(x=x)
    del plan
    others = [plan_that_adds(7) for _ in range(4)]
    recorded.replay()
    assert (y == 1).all() and memory() is not None

    del recorded
    for _ in range(100):  # the driver tells of a graph's end a little later
        others.append(memory() and plan_that_adds(7))
    assert memory() is None


def test_a_plan_can_be_dropped_during_a_capture(side):
    x, dropped, plan = full(0), plan_that_adds(9), plan_that_adds(1)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        del dropped
        y = plan(x=x)
    recorded.replay()
    assert (y == 1).all()


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_dropped_bound_calls_workspace_is_not_reused_under_its_kernel(side, framework, needs):
    module = needs(framework)
    options = {"device": "cuda"} if framework == "torch" else {"dtype": "float32"}
    x, y = module.ones(1 << 22, **options), module.zeros((), **options)
    plan = trace(fp.sum, x)[0].build("cuda")
    run = plan.bind({"x0": x, "y0": y})
    run(side)
    module.zeros(plan.workspace_size // 4, **options)
    torch.cuda.synchronize()
    stall(side)
    run(side)
    del run
    fresh = [module.zeros(plan.workspace_size // 4, **options) for _ in range(64)]
    assert not side.query(), "dropping it waited for the device"
    torch.cuda.synchronize()
    assert not any(each.any() for each in fresh) and y == 1 << 22


class Temporary:
    """A producer that makes its array only to export it."""

    def __init__(self, value, device):
        self._value, self._device, self.exported = value, device, []

    def __dlpack_device__(self):
        return full(0, self._device).__dlpack_device__()

    def __dlpack__(self, **options):
        tensor = full(self._value, self._device)
        self.exported.append(weakref.ref(tensor.untyped_storage()))
        return tensor.__dlpack__(**options)


@pytest.mark.parametrize("path", ["fused", "call", "execute", "bind", "constant"])
def test_a_capsule_outlives_the_kernel_and_no_more(device, path):
    a, b, y = Temporary(1, device), Temporary(10, device), full(0, device)
    plan = trace(lambda a, b: a + b, y, y)[0].build(device)
    if path == "constant":
        g = fp.Graph()
        g.output("y", g.constant("a", a) + g.constant("b", b))
        y = g.build(device)()
    elif path in ("fused", "call"):
        y = add(a, b) if path == "fused" else plan(x0=a, x1=b)
    elif path == "execute":
        plan.execute({"x0": a, "x1": b, "y0": y})
    else:
        run = plan.bind({"x0": a, "x1": b, "y0": y})
        full(100, device), full(100, device), run()
        del run
    assert (torch.from_dlpack(y) == 11).all()

    if device == "cuda":  # a later call lets go
        fp.negative(OnStream(full(0), None))
    gc.collect()
    assert not any(storage() for storage in a.exported + b.exported)


def test_a_capsule_outlives_a_kernel_that_is_queued_on_another_stream(side):
    plan, y = trace(lambda a, b: a + b, full(0), full(0))[0].build("cuda"), full(0)
    for is_timed in (False, True):
        if is_timed:
            stall(side)
        plan.execute({"x0": full(1), "x1": Temporary(10, "cuda"), "y0": y}, stream=side)
        [full(100) for _ in range(4)]
        torch.cuda.synchronize()
    assert (y == 11).all()


def test_a_later_major_version_of_dlpack_is_refused():
    class Later:
        __dlpack_device__ = np.ones(2).__dlpack_device__

        def __dlpack__(self, **options):
            capsule = np.ones(2).__dlpack__(max_version=(1, 0))
            address = dlpack.pointer_in(capsule, b"dltensor_versioned")
            ctypes.c_uint32.from_address(address).value = 2
            return capsule

    with pytest.raises(fp.BindError, match="version 2"):
        fp.negative(Later())


def test_our_gpu_array_exports_as_it_is_asked(gpu):
    y = fp.negative(OnStream(full(-3), None))
    shared, copied = torch.from_dlpack(y), torch.from_dlpack(y.__dlpack__(copy=True))
    host = np.from_dlpack(y, device="cpu")
    assert shared.data_ptr() == y.address != copied.data_ptr()
    shared.zero_()
    assert (copied == 3).all() and (host == 3).all()

    capsule = y.__dlpack__(max_version=(1, 0), copy=True)
    assert dlpack.contents(capsule)[1] == dlpack.COPIED
    for options in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 7)}):
        with pytest.raises(BufferError, match="cannot be exported"):
            y.__dlpack__(**options)


def long_plan(scale):
    """More kernels than it takes for a plan to replay a CUDA graph, and the same in PyTorch."""

    def layers(x, w, by):
        for _ in range(14):
            x = (x @ w) * by
        return x

    w = torch.eye(64, device="cuda", dtype=torch.float16).roll(1, 0)
    g = fp.Graph()
    x = g.input("x", (128, 64), "float16")
    g.output("y", layers(x, g.constant("w", w), g.scalar("by") if scale is None else scale))
    return g.build("cuda"), lambda x, by=scale: layers(x, w, by)


def test_a_long_plan_replays_a_graph_for_each_set_of_addresses_and_scalars(side, monkeypatch):
    from fuseplan.runtime.cuda import graphs

    replays, replay = [], graphs.CudaGraph.replay
    monkeypatch.setattr(graphs.CudaGraph, "replay", lambda *args: replays.append(replay(*args)))
    plan, expected = long_plan(None)
    arrays = [torch.empty(2, 128, 64, device="cuda", dtype=torch.float16) for _ in range(6)]
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda")
    for (x, y), by in [(pair, by) for pair in arrays for by in (1.0, 0.5) for _ in range(50)]:
        x.random_(0, 100), y.fill_(torch.nan)
        plan.execute({"x": x, "y": y, "by": by}, workspace)
        assert torch.equal(y, expected(x, by))
    assert len(replays) > 400


def test_a_replay_keeps_its_place_in_the_stream_and_never_waits(side):
    plan, expected = long_plan(1.0)
    x, y = torch.zeros(2, 128, 64, device="cuda", dtype=torch.float16)
    run = plan.bind({"x": x, "y": y})
    with torch.cuda.stream(side):
        run(), x.add_(0), expected(x), side.synchronize()
        stall(side)
        for _ in range(10):
            x.add_(1), run()
        assert not side.query()
        assert torch.equal(y, expected(x)) and y[0, 0] == 10
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            run()
        x.add_(1), graph.replay()
        assert y[0, 0] == 11
