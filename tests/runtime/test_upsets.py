"""Interrupts, kills, full disks and missing parts leave the process and the cache usable."""

import os
import re
import signal
import subprocess
import sys

import pytest
from support import python

import fuseplan as fp
from fuseplan import settings

PRELUDE = """
    import os, signal, threading, time
    import numpy as np, fuseplan as fp

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

    def product(size, device="cpu", **options):
        g = fp.Graph()
        x = g.input("x", (size, size))
        g.output("y", fp.relu(x @ x))
        return g.build(device, **options)

    def is_right(plan, size):
        return bool((plan(x=np.ones((size, size), "float32")) == size).all())
"""


def in_process(program, cache):
    return python(PRELUDE + program, FUSEPLAN_CACHE_DIR=cache).split()


@pytest.mark.parametrize("work", ["product(96)", "product(96, tune=True)", "product(96, 'sm_80')"])
def test_ctrl_c_at_any_moment_of_a_build(work, tmp_path):
    """Each attempt is interrupted a little later, until one gets through."""
    if "sm_80" in work:
        pytest.importorskip("cuda.bindings")
    program = f"""
    product(8, heuristic="fallback", device="{"sm_80" if "sm_80" in work else "cpu"}")  # imports
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    for attempt in range(200):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0002 * 1.3**attempt)
            {work}
            signal.setitimer(signal.ITIMER_REAL, 0)
            break
        except KeyboardInterrupt:
            pass
    other = threading.Thread(target=lambda: print(is_right(product(96, tune=True), 96)))
    other.start(), other.join()
    print(attempt > 2)
    """
    assert in_process(program, tmp_path) == ["True", "True"]
    again = "\n    print(is_right(product(96, tune=True), 96), fp.stats().tunings)"
    assert in_process(again, tmp_path) == ["True", "0"]


def test_ctrl_c_during_a_long_kernel(tmp_path):
    program = """
    plan, x = product(2048), np.ones((2048, 2048), "float32")
    threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        while True:
            plan(x=x)
    except KeyboardInterrupt:
        print(is_right(plan, 2048))
    """
    assert in_process(program, tmp_path) == ["True"]


def test_a_process_killed_while_writing_loses_only_its_own_entry(tmp_path):
    assert in_process("\n    print(is_right(product(8), 8))", tmp_path) == ["True"]
    dying = """
    os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    fp.exp(np.ones(3))
    """
    command = [sys.executable, "-c", "if True:" + PRELUDE + dying]
    done = subprocess.run(command, env=os.environ | {"FUSEPLAN_CACHE_DIR": str(tmp_path)})
    assert done.returncode == -signal.SIGKILL and list(tmp_path.glob("binaries/*.part"))

    after = """
    print(is_right(product(8), 8), fp.stats().compiles, fp.exp(np.zeros(3))[0], fp.stats().compiles)
    """
    assert in_process(after, tmp_path) == ["True", "0", "1.0", "1"]


def test_a_full_disk_loses_nothing(tmp_path):
    program = f"""
    import resource
    path = {str(tmp_path / "kept.plan")!r}
    product(8).save(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # writes now fail part of the way
    plan = product(96, tune=True)
    try:
        plan.save(path)
    except fp.PlanFileError:
        print(is_right(plan, 96), is_right(fp.load(path), 8))
    """
    assert in_process(program, tmp_path) == ["True", "True"]
    assert not list(tmp_path.rglob("*.part"))


def test_threads_follow_the_affinity():
    program = """
        import os
        os.environ.pop("FUSEPLAN_NUM_THREADS", None)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import threading, numpy as np, fuseplan as fp
        fp.matmul(np.ones((256, 256)), np.ones((256, 256)))
        print(threading.active_count())
    """
    assert python(program) == "1\n"


@pytest.mark.parametrize(
    "files, cores",
    [
        ({"cpu.max": "max 100000"}, []),
        ({"cpu.max": "250000 100000"}, [3]),
        ({"jobs/cpu.max": "400000 100000", "jobs/mine/cpu.max": "max 100000"}, [4]),
        ({"cpu/old/cpu.cfs_quota_us": "50000", "cpu/old/cpu.cfs_period_us": "100000"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_threads_follow_the_cgroup(files, cores, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "3:cpu,cpuacct:/old\n0::/jobs/mine"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(settings._cgroup_limits(tmp_path)) == cores


BROKEN = {
    "no extra": ("sys.modules['cuda'] = None", "pip install '.[cu13]'"),
    "no driver": ("cu.cuInit = lambda flags: 1 / 0", "no NVIDIA driver was found. Install one"),
    "an old driver": (
        "cu.cuInit, cu.cuDriverGetVersion = lambda flags: (0,), lambda: (0, 11080)",
        "supports CUDA 11, but",
    ),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_missing_part_gives_one_message_with_the_remedy(case):
    pytest.importorskip("cuda.bindings")
    breakage, remedy = BROKEN[case]
    program = f"""
        import contextlib, sys
        {"" if case == "no extra" else "from cuda.bindings import driver as cu"}
        {breakage}
        from fuseplan.frontends.cli.main import main
        with contextlib.redirect_stderr(sys.stdout):
            print(main(["matmul", "--device", "cuda"]))
        print(main(["matmul", "--json"]))
    """
    message, status, facts, fallback = python(program).splitlines()
    assert remedy in message and (status, fallback) == ("2", "0") and '"device": "cpu"' in facts


@pytest.mark.parametrize("cuda, extra", [("'12.8'", "cu12"), ("'13.0'", "cu13"), ("None", None)])
def test_a_remedy_names_the_extra_that_fits_pytorch(cuda, extra, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise AssertionError('it was imported')")
    (tmp_path / "torch/version.py").write_text(f"cuda = {cuda}")
    program = "from fuseplan import extras; print(extras.remedy('vendors-'))"
    named = re.findall(r"vendors-(cu1\d)", python(program, PYTHONPATH=tmp_path))
    assert named == ([extra] if extra else ["cu13", "cu12"])


def test_doctor_blames_the_driver_and_not_the_libraries_that_are_there():
    pytest.importorskip("nvmath")
    program = """
        from cuda.bindings import driver as cu
        from nvmath.bindings import cublasLt
        cu.cuInit = cublasLt.get_version = lambda *_: 1 / 0
        from fuseplan.frontends.cli.main import main
        main(["doctor"])
    """
    (line,) = (line for line in python(program).splitlines() if line.startswith("cublaslt"))
    assert "no NVIDIA driver" in line and "pip install" not in line


def test_a_compiler_that_is_too_old_for_the_gpu_names_the_one_that_is_needed(monkeypatch):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 90, 100, 120]))
    g = fp.Graph()
    g.output("y", g.input("x", (4,)) * 0.103)
    with pytest.raises(fp.DeviceError, match=r"sm_103, which needs 12\.9\. Run: pip install"):
        g.build("sm_103")


def test_tuning_needs_no_more_than_a_driver_for_cuda_12_0(gpu, monkeypatch):
    from fuseplan.runtime.cuda import driver, graphs

    monkeypatch.delattr(driver.cu, "cuStreamBeginCaptureToGraph")
    monkeypatch.setattr(driver, "version", lambda: 12000)
    g, before = fp.Graph(), fp.stats().tunings
    g.output("y", g.input("a", (120, 328), "float16") @ g.input("b", (328, 200), "float16"))
    assert g.build("cuda", tune=True, engines=["cuda"]).kernels and fp.stats().tunings > before
    with pytest.raises(fp.DeviceError, match="545 or later"), graphs.capturing(0, 0, False):
        pass


def test_kernels_do_not_depend_on_what_else_has_used_nvrtc(tmp_path):
    """cuDNN gives this option, which stays set."""
    pytest.importorskip("cuda.bindings")
    program = """
        import fuseplan as fp
        from cuda.bindings import nvrtc
        from fuseplan.runtime import devices
        from fuseplan.runtime.cuda import compiler

        g = fp.Graph()
        x = g.input("x", (8, 64, 56, 56), "float16", layout="channels_last")
        g.output("y", fp.max_pool(x, 3, 2, return_indices=True)[1])
        (kernel,) = g.build("sm_90").kernels
        target = devices.resolve("sm_90")[0]
        before = compiler.compile_source(kernel.source, target)
        _, program = nvrtc.nvrtcCreateProgram(b"__global__ void f() {}", b"f.cu", 0, [], [])
        options = [b"-Xnvvm", b"-Xopt", b"-Xnvvm", b"-alias-set-saturation-threshold=0"]
        nvrtc.nvrtcCompileProgram(program, len(options), options)
        print(compiler.compile_source(kernel.source, target) == before)
    """
    assert python(program, FUSEPLAN_CACHE_DIR=str(tmp_path)).strip() == "True"
