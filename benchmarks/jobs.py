"""Compiling takes longer than measuring. So all jobs prepare at once, and then take turns."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch


def in_turns(prepare, names, jobs=1):
    """What each case measures, by name. `prepare(name)` gives the function that measures."""
    count = min(jobs, len(names))
    if count <= 1:
        return {name: prepare(name)() for name in names}
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared = manager.Barrier(count), manager.Lock()
        started = [pool.submit(_job, prepare, names[i::count], *shared) for i in range(count)]
        found = {name: result for job in started for name, result in job.result().items()}
    return {name: found[name] for name in names}


def _job(prepare, names, ready, turn):
    try:
        measures = {name: prepare(name) for name in names}
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        ready.wait()
    with turn:
        results = {name: measure() for name, measure in measures.items()}
        torch.cuda.empty_cache()
    return results


def add_arguments(parser):
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--threads", type=int, default=2, help="for every side, on the CPU")
    parser.add_argument("--jobs", type=int, default=1, help="processes that prepare a GPU's cases")


def use(device, threads):
    if device == "cuda":
        return use_the_gpu()
    os.environ["FUSEPLAN_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


def use_the_gpu():
    if torch.cuda.current_stream() == torch.cuda.default_stream():  # which cannot be captured
        torch.cuda.set_stream(torch.cuda.Stream())
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
