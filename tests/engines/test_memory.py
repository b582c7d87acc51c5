"""No kernel strays outside its arrays, and a long life leaves memory bounded."""

import subprocess
import sys

import pytest
from support import TESTS, python

RAGGED = [sys.executable, str(TESTS / "ragged.py")]


def output_of(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[:4000] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cpu_kernels_stay_between_guard_pages(dtype):
    left = output_of([*RAGGED, "cpu", dtype])
    assert dtype != "float32" or left == "not run:\n"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.slow
def test_cuda_kernels_pass_the_sanitizer(gpu, tool, dtype, needs):
    import torch

    sanitizer = [
        needs("compute-sanitizer", is_program=True),
        "--tool",
        tool,
        "--error-exitcode",
        "9",
    ]
    printed = output_of([*sanitizer, "--report-api-errors", "no", *RAGGED, "cuda", dtype])
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert "not run:\n" in printed or dtype != "float16" or not is_hopper


def test_a_kernel_loads_where_free_pages_lie_gigabytes_apart():
    script = """
        import ctypes, mmap, numpy as np, fuseplan as fp
        from fuseplan.runtime.cpu import compiler

        libc, link = ctypes.CDLL(None), compiler.link
        libc.mmap.restype = ctypes.c_void_p
        def reserve(size):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_size_t(0))

        def link_between_reservations(*arguments):
            far = [reserve(3 << 30) for _ in range(8)]
            for _ in range(1 << 20):  # fill the nearer holes
                if reserve(mmap.PAGESIZE) < min(far):
                    break
            for start in far:
                libc.munmap(ctypes.c_void_p(start + (1 << 21)), ctypes.c_size_t(mmap.PAGESIZE))
            return link(*arguments)

        compiler.link = link_between_reservations
        print(f"{fp.exp(np.ones(64, 'float32'))[0]:.4f}")
    """
    assert python(script) == "2.7183\n"


MEASURING = """
    import gc, resource
    import numpy as np, fuseplan as fp
    from fuseplan.planning.trials import on_device
    from fuseplan.runtime import devices

    device = devices.resolve({device!r})[1]
    def ones(*shape):
        return on_device({{"x": np.ones(shape, "float32")}}, device)["x"]

    def usage():
        gc.collect()
        host = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        if device.kind == "cpu":
            return np.array([host, 0, fp.stats().compiles])
        from cuda.bindings import driver as cu
        from fuseplan.runtime.cuda import driver, launcher, streams
        driver.finish(0)
        streams.release_finished()  # or the last call's result would wait for the next call
        pool = driver.check(cu.cuDeviceGetDefaultMemPool(0))
        key = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        held = int(driver.check(cu.cuMemPoolGetAttribute(pool, key)))
        return np.array([host, held, launcher._function.cache_info().currsize])

    layer, x = fp.fuse(lambda x, w: fp.softmax(x @ w)), ones(8, 8)
    def work(start, stop):
        for i in range(start, stop):
            layer({arguments})
    work(0, {count} // 2)
    before = usage()
    work({count} // 2, {count})
    print(*usage() - before)
"""


@pytest.mark.parametrize(
    "count, arguments",
    [(1_000_000, "x, x"), (10_000, "ones(65 + i // 25, 8), ones(8, 9 + i % 25)")],
    ids=["a million calls", "ten thousand shapes"],
)
def test_the_second_half_adds_no_memory(device, count, arguments):
    printed = python(MEASURING.format(device=device, count=count, arguments=arguments))
    host, on_gpu, kernels = map(int, printed.split())
    assert host < 8 << 20 and on_gpu <= 0 and kernels <= 8
