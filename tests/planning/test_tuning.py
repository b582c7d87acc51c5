"""Samplers, find_top, tune=True and the caches."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from support import exact, normal, python, run, trace

import fuseplan as fp
from fuseplan.planning import bench, records
from fuseplan.runtime import binaries
from fuseplan.runtime.arrays import adapters


@pytest.fixture(autouse=True)
def empty_tuning_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(records.folder, "name", str(tmp_path / "tuning"))


def product(dtype="float32"):
    return trace(lambda a, b: fp.relu(a @ b), normal((70, 40), dtype), normal((40, 24), dtype, 1))


def assert_right(plan, graph, values, device):
    expected = (exact(values["x0"]) @ exact(values["x1"])).relu().numpy()
    np.testing.assert_allclose(run(plan, graph, values, device)["y0"], expected, atol=1e-4)


def prefer(monkeypatch, order):
    """Make the choices that are tried seem to take these times, in turn."""
    times = iter(order)
    monkeypatch.setattr("fuseplan.planning.tuning.sample", lambda *_: next(times, 9.0))


@pytest.mark.parametrize(
    "sampler, times, expected",
    [
        (fp.AverageSampler(3, 1), [], None),
        (fp.AverageSampler(3, 1), [0.9, 0.1, 0.2], None),
        (fp.AverageSampler(3, 1), [0.9, 0.1, 0.2, 0.6], 0.3),
        (fp.AverageSampler(trials=1, warmups=0), [0.5], 0.5),
        (fp.AverageSampler(5, 1, cutoff=1.0), [0.9, 0.5, 2.5], 1.5),
        (fp.AverageSampler(5, 2, cutoff=1.0), [0.9, 3.0], 3.0),
        (fp.AverageSampler(2, 0, cutoff=1.0), [1.0], None),
        (fp.MedianSampler(3, 1), [0.9, 0.1, 0.2, 0.6], 0.2),
    ],
)
def test_samplers(sampler, times, expected):
    assert sampler(times) == sampler(times) == pytest.approx(expected)


def test_a_sampler_needs_a_trial():
    with pytest.raises(fp.UnsupportedError, match="at least 1 trial"):
        fp.AverageSampler(trials=0)


def test_find_top_returns_the_fastest_with_their_ranks(device):
    graph, values = product()
    found, figures, asked = graph.candidates(device)[:4], [0.4, 0.1, 0.3, 0.2], []

    def sampler(times):
        asked.append(len(times))
        return figures[asked.count(2) - 1] if len(times) == 2 else None

    best = fp.find_top(found, 3, sampler=sampler)
    assert [(each.rank, each.seconds) for each in best] == [(1, 0.1), (3, 0.2), (2, 0.3)]
    assert asked == [1, 2] * 4
    assert_right(best[0].plan, graph, values, device)
    assert [0 < each.seconds < 1 for each in fp.find_top(found[:2], 5)] == [True, True]


@pytest.mark.quick
def test_the_fastest_wins_and_is_remembered(device, monkeypatch):
    graph, values = product()
    prefer(monkeypatch, [3.0, 2.0, 1.0])
    plan = graph.build(device, tune=True)
    assert plan.kernels[0].knobs == graph.candidates(device)[2].build().kernels[0].knobs
    assert_right(plan, graph, values, device)

    before = fp.stats().tunings
    assert product()[0].build(device, tune=True).kernels == plan.kernels
    assert fp.stats().tunings == before
    assert graph.build(device).kernels == graph.candidates(device)[0].build().kernels

    ((path, _),) = records.folder.entries()
    assert json.loads(path.read_text())["winner"] == graph.candidates(device)[2].name
    graph.build(device, tune=True, max_workspace=0)
    assert len(records.folder.entries()) == 2


@pytest.mark.parametrize("damage", [b"", b'{"winner": "cpu.gone"}', b"[1]", b"\xff{"])
def test_a_damaged_record_is_timed_again(damage):
    product()[0].build("cpu", tune=True)
    ((path, _),) = records.folder.entries()
    path.write_bytes(damage)
    product()[0].build("cpu", tune=True)
    assert json.loads(path.read_text())["winner"].startswith("cpu.gemm")


def test_equal_layers_are_timed_once():
    x = normal((32, 32))
    trace(lambda x, w: x @ w @ w @ w @ w, x, x)[0].build("cpu", tune=True)
    assert len(records.folder.entries()) == 1


def test_a_config_that_skips_cells_cannot_win(device, monkeypatch, caplog):
    graph, values = product()
    general = graph.candidates(device, heuristic="fallback")[0].name
    broken = next(c for c in graph.candidates(device) if c.name != general)
    load = bench.Bench.load

    def load_broken(self, choice):
        return (lambda stream=0: None) if choice.name == broken.name else load(self, choice)

    monkeypatch.setattr(bench.Bench, "load", load_broken)
    prefer(monkeypatch, [2.0] * broken.rank + [1.0])
    plan = graph.build(device, tune=True)
    assert plan.kernels != broken.build().kernels
    assert f"skipped {broken.name}: its result differs" in caplog.text
    assert fp.find_top([broken], 1) == []
    assert_right(plan, graph, values, device)


def test_steps_in_the_epilogue_do_not_fail_right_configs(device, caplog):
    a, b = normal((64, 2048), "float16"), normal((2048, 64), "float16")
    graph, _ = trace(lambda a, b: (a @ b > 0, fp.cast(a @ b, "int32"), 1 / (a @ b)), a, b)
    found = graph.candidates(device)[:6]
    assert len(fp.find_top(found, 6, fp.AverageSampler(1, 0))) == 6, caplog.text


def test_a_config_that_fails_to_compile_is_skipped(device, monkeypatch, caplog):
    graph, _ = product()
    bad = graph.candidates(device)[0].build().kernels[0].source
    fetch = binaries.binary

    def refusing(source, target, **options):
        if source == bad:
            raise fp.DeviceError("no registers left")
        return fetch(source, target, **options)

    monkeypatch.setattr(binaries, "binary", refusing)
    best = fp.find_top(graph.candidates(device)[:4], 4)
    assert 0 not in [each.rank for each in best] and "no registers left" in caplog.text


def test_tuning_survives_a_failed_allocation(device, monkeypatch, caplog):
    x, w = np.ones((2, 16, 32, 32), "float16"), np.ones((16, 16, 3, 3), "float16")
    graph, values = trace(lambda x, w: fp.conv(x, w, padding=1), x, w)
    filled, calls = adapters.filled, iter(range(10**6))

    def failing_once(size, byte, where):
        if next(calls) == 3:  # after the stopwatch's, the output's and the first config's
            raise MemoryError
        return filled(size, byte, where)

    monkeypatch.setattr(adapters, "filled", failing_once)
    y = run(graph.build(device, tune=True), graph, values, device)["y0"]
    assert (y[:, :, [0, 0, 1], [0, 1, 1]] == [64, 96, 144]).all()
    assert caplog.text.count("out of memory") == 1


def test_tuning_leaves_the_callers_arrays_alone(device):
    a = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device)
    c, identity = torch.ones_like(a), torch.eye(2, device=device)
    before = fp.stats().tunings
    fp.fuse(tune=True)(lambda c, a, b: c + a @ b)(c, a, identity, out=c)
    assert c.tolist() == [[2, 3], [4, 5]] and fp.stats().tunings > before + 1


def test_tuning_many_sizes_leaves_memory_bounded():
    program = """
        import resource, numpy as np, fuseplan as fp
        f, w = fp.fuse(tune=True)(lambda x, w: fp.conv(x, w, padding=1)), np.ones((4, 4, 3, 3), "f")
        for size in range(40, 240):
            assert f(np.ones((1, 4, size, 40), "f"), w)[0, 0, 1, 1] == 36
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    peaks = [int(line) for line in python(program).split()]
    assert peaks[-1] - peaks[20] < 40 << 10  # KiB


def test_determinism_asked_for_second(device):
    program = f"""
        import hashlib, numpy as np, fuseplan as fp
        from fuseplan.planning.trials import on_device
        from fuseplan.runtime import devices
        from fuseplan.runtime.arrays.adapters import to_numpy
        g = fp.Graph()
        x, dy = (g.input(name, (64, 4, 16, 16)) for name in ("x", "dy"))
        g.output("dw", fp.conv_wgrad(x, dy, (4, 4, 3, 3), padding=1))
        def call(plan, x, dy):
            arrays = on_device(dict(x=x, dy=dy), devices.resolve({device!r})[1])
            return to_numpy("dw", plan(arrays))
        x, dy = np.random.default_rng(0).standard_normal((2, 64, 4, 16, 16), "float32")
        if TUNES:
            tuned = g.build({device!r}, tune=True, allow=["nondeterministic"])
            dw = call(tuned, 0 * x + 0.1, 0 * x + 1)[:, :, [0, 0, 1], [0, 1, 1]]
            assert np.allclose(dw, [1440, 1536, 1638.4], rtol=2e-4)
        plan = g.build({device!r})
        print({{hashlib.sha256(call(plan, x, dy).tobytes()).hexdigest() for _ in range(20)}})
    """
    tuned = python(program.replace("TUNES", "True"), FUSEPLAN_NUM_THREADS="2")
    fresh = python(program.replace("TUNES", "False"), FUSEPLAN_NUM_THREADS="3")
    assert tuned == fresh and "," not in tuned


def test_a_target_cannot_be_timed():
    with pytest.raises(fp.DeviceError, match="timing needs a device"):
        product()[0].build("sm_90", tune=True)


def test_a_terminal_shows_progress(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    product()[0].build("cpu", tune=True)
    assert "fuseplan: tuning" in capsys.readouterr().err


# The caches on disk

BIASED = """
    import numpy as np, fuseplan as fp
    from fuseplan.planning.trials import on_device
    from fuseplan.runtime import devices
    from fuseplan.runtime.arrays.adapters import to_numpy
    values = dict(a=[[1, 2], [3, 4]], b=[[5, 6], [7, 8]], c=[[100], [200]])
    _, device = devices.resolve({device!r})
    arrays = on_device({{k: np.float32(v) for k, v in values.items()}}, device)
    y = fp.fuse(tune={tune})(lambda a, b, c: a @ b + c)(**arrays)
    assert to_numpy("y", y).tolist() == [[119, 122], [243, 250]]
    print(fp.stats().compiles, fp.stats().tunings)
"""


def test_a_second_process_neither_compiles_nor_times(device, tmp_path):
    program = BIASED.format(device=device, tune=True)
    assert "0" not in python(program, FUSEPLAN_CACHE_DIR=tmp_path).split()
    assert python(program, FUSEPLAN_CACHE_DIR=tmp_path).split() == ["0", "0"]


def test_eight_processes_share_one_cache(device, tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    def compiles(_=None):
        program = BIASED.format(device=device, tune=False)
        return int(python(program, FUSEPLAN_CACHE_DIR=tmp_path).split()[0])

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(compiles, range(8))) == 1
    for entry in tmp_path.glob("binaries/*.bin"):
        entry.write_bytes(entry.read_bytes()[:-100])
    assert (compiles(), compiles()) == (1, 0)
    for entry in tmp_path.glob("binaries/*.bin"):
        entry.unlink()
    assert compiles() == 1


def test_constants_keep_every_bit_on_disk(tmp_path):
    program = """
        import numpy as np, fuseplan as fp
        x = np.float32([1, 2])
        for c in (2, 3, 2 + 2**-22):
            assert fp.fuse(lambda x: x * c)(x).tolist() == [c, 2 * c]
        for c, expected in ((0.0, np.inf), (-0.0, -np.inf)):
            assert fp.fuse(lambda x: 1 / (x * c))(x)[0] == expected
        print(fp.stats().compiles, fp.stats().disk_hits)
    """
    runs = [python(program, FUSEPLAN_CACHE_DIR=tmp_path).split() for _ in range(2)]
    assert runs == [["5", "0"], ["0", "5"]]


def test_an_unwritable_cache_costs_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEPLAN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(records.folder, "name", "tuning")
    graph, values = trace(lambda a, b: fp.relu(a @ b), normal((5, 3)), normal((3, 7)))
    assert_right(graph.build("cpu", tune=True), graph, values, "cpu")
    before = fp.stats().tunings
    graph.build("cpu", tune=True)
    assert (fp.stats().tunings, caplog.text.count("cannot write to the cache")) == (before, 1)


def test_a_folder_forgets_its_least_recently_used_entries(monkeypatch):
    folder = records.folder
    monkeypatch.setattr(folder, "limit", 300)
    for age, key in enumerate(["aaaa", "bbbb", "cccc", "dddd"]):
        folder.write(key, bytes(100))
        os.utime(folder.path / f"{key}.json", (age, age))
    folder.read("aaaa")
    folder.write("0000", bytes(100))  # such a key prunes first
    assert {path.stem for path, _ in folder.entries()} == {"0000", "aaaa", "cccc", "dddd"}
