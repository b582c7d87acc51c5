"""How a contender is timed and checked. docs/performance.md explains the method."""

import statistics
import time

import torch

CALLS = 16  # in one CUDA graph, at least
ROTATED_BYTES = 200e6  # four times an H100's L2 cache
PEAK_OPERATIONS, PEAK_BYTES = 798e12, 3.0e12  # each second, as measured on an H100


def gpu_seconds(calls, replays=9, rest=0.02):
    """The median time of a call, from replays of a CUDA graph that rotates over the input sets."""
    calls = calls * -(-CALLS // len(calls))
    for call in calls[:3]:
        call()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # torch.cuda.graph would also collect garbage, which takes longer
    for call in calls:
        call()
    graph.capture_end()
    torch.cuda.synchronize()
    time.sleep(rest)  # each contender starts from a rested card
    times = []
    for _ in range(replays):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3 / len(calls))
    time.sleep(2 * sum(times) * len(calls))  # and a long run leaves it hot
    return statistics.median(times)


def wall_seconds(call, calls=6, rounds=5):
    """The same for plain calls on a GPU, in which the host's time counts too."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def host_seconds(contenders, rounds=15, turn=0.03, pause=0):
    """The median time of a call of each. They take turns, so that drift hits all alike. In a
    pause, the threads of the one before stop spinning."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(pause)
            call()
            count, start = 0, time.perf_counter()
            while count < 3 or time.perf_counter() - start < turn:
                call()
                count += 1
            times[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(each) for name, each in times.items()}


def alternating_seconds(contenders, rounds=41):
    """The same when every call follows another contender's, as layers of a model do."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def is_right(result, expected, roundings=1):
    """Element by element, against a wider result. Each rounding allows about two last places."""
    step = max(2 * torch.finfo(result.dtype).eps, 1e-13 if result.dtype is torch.float64 else 1e-4)
    allowed = roundings * step * (expected.abs() + expected.abs().mean())
    return bool(((result.reshape(expected.shape) - expected).abs() <= allowed).all())
