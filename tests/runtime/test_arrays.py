"""Each framework's arrays in, the same kind out; streams, threads and processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import FLOATS, channels_last, iota, normal, numpy_type, trace

import fuseplan as fp


@fp.fuse
def layer(x, w, k):
    return fp.relu(x @ w @ w) * k


X, W = iota(4, 8) % 3 - 1, np.eye(8, dtype="float32") * 2
EXPECTED = (np.maximum(X, 0) * 2).tolist()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("dtype", FLOATS)
def test_numpy(dtype):
    y = layer(X.astype(numpy_type(dtype)), W.astype(numpy_type(dtype)), 0.5)
    assert (type(y), y.dtype, y.astype(float).tolist()) == (np.ndarray, numpy_type(dtype), EXPECTED)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.quick
def test_pytorch(device, dtype):
    x, w = (torch.tensor(a, dtype=getattr(torch, dtype), device=device) for a in (X, W))
    y = layer(x, w, 0.5)
    assert (y.dtype, y.device, y.tolist()) == (x.dtype, x.device, EXPECTED)


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.quick
def test_jax(device, dtype, needs):
    jax = needs("jax")
    where = jax.devices(device)[0]
    x, w = (jax.device_put(a.astype(numpy_type(dtype)), where) for a in (X, W))
    y = layer(x, w, 0.5)
    assert isinstance(y, jax.Array)
    assert (y.dtype, y.devices(), (y + 0).tolist(), fp.sum(y).item()) == (
        x.dtype,
        {where},
        EXPECTED,
        np.sum(EXPECTED),
    )

    graph, values = trace(fp.negative, x.reshape(2, 2, 8), layout="channels_last")
    assert graph.build(device)(values).tolist() == (-X).reshape(2, 2, 8).tolist()
    with pytest.raises(fp.BindError, match="immutable"):
        layer(x, w, 0.5, out=y)
    with pytest.raises(fp.BindError, match="x64"):
        fp.argmax(x)


@pytest.mark.quick
def test_cupy(gpu, needs):
    cupy = needs("cupy")
    x, w = cupy.asarray(X), cupy.asarray(W)
    with cupy.cuda.Stream(non_blocking=True):
        cupy.cuda.Device().synchronize()
        y = layer(x, w, 0.5)
        assert (type(y), y.tolist()) == (cupy.ndarray, EXPECTED)
    backwards = x[:, ::-1]
    assert fp.negative(backwards).tolist() == (-X[:, ::-1]).tolist()
    assert cupy.asarray(fp.negative(OnlyDLPack(backwards))).tolist() == (-X[:, ::-1]).tolist()

    graph, values = trace(lambda x, w: x @ w @ w, x, w)
    stream = cupy.cuda.Stream()
    graph.build("cuda").execute(values | {"y0": y}, stream=stream)
    stream.synchronize()
    assert y.tolist() == (4 * X).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.quick
def test_dlpack(device, dtype):
    x, w = (OnlyDLPack(torch.tensor(a, dtype=dtype, device=device)) for a in (X, W))
    y = layer(x, w, 0.5)
    assert (y.astype(float) if device == "cpu" else torch.from_dlpack(y)).tolist() == EXPECTED


def test_cuda_array_interface(gpu):
    x, w = (OnlyInterface(torch.tensor(a, device="cuda")) for a in (X, W))
    assert torch.as_tensor(layer(x, w, 0.5), device="cuda").tolist() == EXPECTED


def test_channels_last_in_and_out(device):
    x = torch.from_numpy(channels_last(normal((2, 8, 5, 5)))).to(device)
    assert fp.conv(x, x[:, :, :3, :3], padding=1).is_contiguous(memory_format=torch.channels_last)


def test_constants_are_copied_when_declared(device):
    graph, weights = fp.Graph(), W.copy()
    graph.output("y", graph.input_like("x", X) @ graph.constant("w", weights))
    weights[:] = 0
    assert graph.build(device)(x=torch.tensor(X, device=device)).tolist() == (2 * X).tolist()


def test_a_bound_plan_sees_new_contents(device):
    x, y = torch.ones(8, 8, device=device), torch.empty(8, 8, device=device)
    run = (
        trace(lambda x, k: x @ x @ x * k, x, 0.0)[0]
        .build(device)
        .bind({"x0": x, "x1": 0.5, "y0": y})
    )
    for value in (1, 2):
        x.fill_(value)
        run()
        assert (y == 32 * value**3).all()


@pytest.mark.quick
def test_work_follows_the_current_stream(gpu):
    function, x = fp.fuse(lambda x: fp.relu(2 * x)), torch.zeros(1 << 20, device="cuda")
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(3)
        y = function(x)
        assert not torch.cuda.current_stream().query(), "the call waited for the device"
        assert (y == 6).all()


@pytest.mark.quick
def test_a_plan_can_be_captured_in_a_cuda_graph(gpu):
    x, w = (torch.tensor(a, dtype=torch.float16, device="cuda") for a in (0 * X, W))
    layer(x, w, 0.5)
    recorded = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recorded):
        y = layer(x, w, 0.5)
    x.copy_(torch.tensor(X))
    recorded.replay()
    assert y.tolist() == EXPECTED


def test_threads_share_a_plan(device):
    dtype = torch.float16 if device == "cuda" else torch.float32
    ones = torch.ones(256, 64, dtype=dtype, device=device)
    inputs = [torch.full((64, 256), i, dtype=dtype, device=device) for i in range(8)]
    plan = trace(fp.matmul, inputs[0], ones)[0].build(device)
    outputs = torch.zeros(8, 200, 64, 64, dtype=dtype, device=device)
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in inputs]
    views = [list(each) for each in outputs]

    def work(i):
        for y in views[i]:
            plan.execute({"x0": inputs[i], "x1": ones, "y0": y}, stream=streams[i])

    synchronize = getattr(torch, device).synchronize
    synchronize()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    synchronize()
    assert all((outputs[i] == 256 * i).all() for i in range(8))


def python(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    "first", ["", "import torch; torch.set_num_threads(3); torch.ones(999, 999).sum()"]
)
def test_fork_after_running_and_while_compiling(first):
    script = f"""
{first}
import os, threading, numpy as np, fuseplan as fp
ones = np.ones((256, 256), "float32")
assert (fp.matmul(ones, ones) == 256).all()
def compile_many():
    for i in range(20):
        fp.fuse(lambda x: x * (os.getpid() + i))(ones)
compiling = threading.Thread(target=compile_many)
compiling.start()
for i in range(5):
    if (child := os.fork()) == 0:
        product = fp.fuse(lambda x: x @ x + i)(ones)
        os._exit(0 if (product == 256 + i).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
compiling.join()
print("done")
"""
    assert python(script, FUSEPLAN_NUM_THREADS="3") == "done"


def test_fork_while_another_thread_is_planning():
    script = """
import os, signal, sys, threading, fuseplan as fp
def plan():
    g = fp.Graph()
    x = g.input("x", (8, 8))
    g.output("y", fp.softmax(x @ x))
    g.build("cpu")
def pause(frame, event, argument):
    if frame.f_code.co_name == "_ties" and not begun.is_set():
        begun.set()
        forked.wait(5)
plan()
begun, forked = threading.Event(), threading.Event()
threading.setprofile(pause)
threading.Thread(target=plan).start()
assert begun.wait(20)
if (child := os.fork()) == 0:
    signal.alarm(20)
    plan()
    os._exit(0)
forked.set()
print(os.waitpid(child, 0)[1])
"""
    assert python(script) == "0"


@pytest.mark.parametrize("module", ["llvmlite", "platformdirs", "fuseplan.engines.cpu"])
def test_fork_while_another_thread_is_importing(module, tmp_path):
    script = f"""
import os, signal, sys, threading, numpy as np, fuseplan as fp
begun, forked = threading.Event(), threading.Event()
def pause(event, args):
    if event == "import" and {module!r} in sys.modules and not begun.is_set():
        begun.set()
        forked.wait(5)
sys.addaudithook(pause)
threading.Thread(target=lambda: fp.exp(np.ones(2))).start()
assert begun.wait(20)
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(0 if fp.negative(np.ones(2))[0] == -1 else 1)
forked.set()
print(os.waitpid(child, 0)[1])
"""
    assert python(script, FUSEPLAN_CACHE_DIR="", XDG_CACHE_HOME=str(tmp_path)) == "0"


def test_a_forked_child_is_told_that_it_has_no_gpu(gpu):
    script = """
import os, fuseplan as fp
graph = fp.Graph()
graph.output("y", fp.arange(4))
plan = graph.build("cuda")
if os.fork() == 0:
    try:
        plan()
    except fp.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "spawn" in python(script)


@pytest.mark.parametrize("callers", [1, 3])
@pytest.mark.parametrize("first", ["", "import torch; torch.set_num_threads(5)"])
def test_the_pool_runs_each_task_once_and_each_step_in_turn(first, callers):
    script = f"""
{first}
import ctypes, threading, time
from concurrent.futures import ThreadPoolExecutor
from fuseplan.runtime import native, table
from fuseplan.runtime.cpu.pool import shared_pool
COUNTS, users, threads = [1, *range(1, 40), 1001, 1, 2], dict(), set()

def call(_):
    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    def kernel(step, task, scratch):
        users[scratch] = threading.get_ident()
        time.sleep(0)
        ran.append((step, task, users[scratch] == threading.get_ident()))
        threads.add(threading.get_ident())
    ran, records = [], [table.Record(table.Slots(0)) for _ in COUNTS]
    for step, (record, tasks) in enumerate(zip(records, COUNTS)):
        job = record.add([ctypes.cast(kernel, ctypes.c_void_p).value, step, tasks])
        record.call(native.library()["run"], table.STREAM, job)
    assert table.runner(table.of(records))(b"", ctypes.addressof(shared_pool().caller(True))) == 0
    assert ran == sorted(ran, key=lambda each: each[0])
    assert sorted(ran) == [(n, i, True) for n, tasks in enumerate(COUNTS) for i in range(tasks)]

with ThreadPoolExecutor({callers}) as pool:
    list(pool.map(call, range(9)))
print(len(threads) > {callers})
"""
    assert python(script, FUSEPLAN_NUM_THREADS="5") == "True"


def test_bits_do_not_depend_on_the_thread_count():
    script = """
import hashlib, numpy as np, fuseplan as fp
x = np.random.default_rng(0).standard_normal((700, 1500), "float32")
results = [fp.matmul(x, x.T), fp.sum(x), fp.sum(x, axis=0), fp.softmax(x, axis=0)]
results.append(fp.sum(x.reshape(-1, 100), axis=0))
print(hashlib.sha256(b"".join(y.tobytes() for y in results)).hexdigest())
"""
    assert len({python(script, FUSEPLAN_NUM_THREADS=threads) for threads in ("1", "2", "7")}) == 1


def test_importing_loads_no_framework_compiler_or_driver():
    loaded = python("import sys, fuseplan; print(*sys.modules)").split()
    assert not {"torch", "jax", "cupy", "cuda", "llvmlite", "rich"} & set(loaded)


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_call_in_a_loop_still_notices_each_change(gpu, framework, needs):
    """From its third time, such a call is recognized, and skips the usual checks."""
    wrap = needs("cupy").from_dlpack if framework == "cupy" else lambda x: x
    x, y, other = (torch.full((4, 4), value, device="cuda") for value in (1.0, 0.0, 5.0))
    graph = fp.Graph()
    graph.output("y", graph.input_like("x", x) * 2)
    plan = graph.build("cuda")

    def repeat_then(**changes):
        for _ in range(4):
            plan.execute({"x": wrap(x), "y": wrap(y)})
        assert (y == 2).all()
        plan.execute({name: wrap(a) for name, a in ({"x": x, "y": y} | changes).items()})

    for wrong in ({"x": x.T}, {"x": x[:2]}, {"x": x.view(torch.int32)}, {"z": x}):
        with pytest.raises(fp.BindError):
            repeat_then(**wrong)
    repeat_then(x=other)
    assert (y == 10).all()
    repeat_then()
    plan.execute({"y": wrap(x), "x": wrap(y)})
    assert (x == 4).all()
