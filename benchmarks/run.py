"""Times fuseplan beside its peers, and prints the ratios.

python benchmarks/run.py                          # every case, on the GPU if there is one
python benchmarks/run.py seed-conv-elu 'bert*' --peers cudnn
"""

import argparse
import fnmatch
import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cases
import peers
import timing
import torch

import fuseplan as fp


def graph_of(case, inputs):
    graph = fp.Graph()
    graph.output("y", case.ours(**{name: graph.input_like(name, x) for name, x in inputs.items()}))
    return graph


def expected_of(case, inputs):
    wide = torch.float32 if case.dtype.itemsize == 2 else torch.float64
    return case.eager(
        **{name: x.to(wide) if x.is_floating_point() else x for name, x in inputs.items()}
    )


def check(plan, case, inputs, y, expected):
    plan.execute(inputs | {"y": y.fill_(torch.nan)})
    if not timing.is_right(y, expected, 64 if "tf32" in plan.notes else 1):
        raise SystemExit(f"wrong result from {plan.explain()}")


def on_gpu(case, options):
    sets = [case.inputs("cuda")]
    expected = expected_of(case, sets[0])
    found = graph_of(case, sets[0]).candidates("cuda", allow=case.allow)[: options.candidates]
    with ThreadPoolExecutor() as pool:
        plans = list(pool.map(lambda candidate: candidate.build(), found))
    outputs = [plans[0](sets[0])]
    size = sum(x.nbytes for x in (*sets[0].values(), *outputs))
    for _ in range(min(timing.CALLS - 1, int(timing.ROTATED_BYTES // size))):
        sets.append(case.inputs("cuda"))
        outputs.append(torch.empty_like(outputs[0]))

    times = {}
    for candidate, plan in zip(found, plans, strict=True):
        check(plan, case, sets[0], outputs[0], expected)
        runs = [plan.bind(inputs | {"y": y}) for inputs, y in zip(sets, outputs, strict=True)]
        times[candidate.name] = timing.gpu_seconds(runs)
    peak = timing.PEAK_OPERATIONS if case.dtype is torch.float16 else float("inf")
    row = {
        "floor": max(case.operations / peak, size / timing.PEAK_BYTES),
        "ours": times[found[0].name],
        "ours best": min(times.values()),
        "candidates": times,
    }
    return row | {name: peers.PEERS[name](case, sets, outputs, expected) for name in options.peers}


def on_cpu(case, options):
    """Both sides are called as a user would, and allocate their results."""
    inputs = case.inputs("cpu")
    plan = graph_of(case, inputs).build("cpu")
    check(plan, case, inputs, plan(inputs), expected_of(case, inputs))
    contenders = {"ours": fp.fuse(case.ours), "eager": case.eager}
    if "compiled" in options.peers:
        contenders["compiled"] = torch.compile(case.eager, mode="max-autotune", dynamic=False)
    return timing.host_seconds(
        {name: functools.partial(f, *inputs.values()) for name, f in contenders.items()}
    )


def line(name, row, columns, peer_names):
    cells = [f"{row[c] * 1e6:10.1f}" if row.get(c) else " " * 10 for c in columns]
    ratios = [f"{row[p] / row['ours']:9.2f}x" if row.get(p) else " " * 10 for p in peer_names]
    return f"{name:20}" + "".join(cells + ratios)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=list(peers.PEERS), help="default: eager, and cudnn on a GPU"
    )
    parser.add_argument("--threads", type=int, default=2, help="for both sides, on the CPU")
    parser.add_argument("--candidates", type=int, default=1, help="of ours to time on the GPU")
    parser.add_argument("--json", type=Path, help="also write every time here, in seconds")
    options = parser.parse_args()

    if options.device == "cuda":
        options.peers = ["cudnn", "eager"] if options.peers is None else options.peers
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        suite, measure, columns = cases.GPU, on_gpu, ["floor", "ours", "ours best"]
        print(torch.cuda.get_device_name(), "cuDNN", torch.backends.cudnn.version(), end=" ")
    else:
        options.peers = ["eager", *{"compiled"}.intersection(options.peers or ())]
        os.environ["FUSEPLAN_NUM_THREADS"] = str(options.threads)
        torch.set_num_threads(options.threads)
        suite, measure, columns = cases.CPU, on_cpu, ["ours"]
    chosen = [name for name in suite if any(fnmatch.fnmatch(name, p) for p in options.cases)]
    if not chosen:
        parser.error(f"no case matches; there are: {', '.join(suite)}")

    print(f"PyTorch {torch.__version__}. Times in us; each ratio is the peer's time over ours.")
    print(
        " " * 20 + "".join(f"{title:>10}" for title in [*columns, *options.peers, *options.peers])
    )
    rows = {}
    with torch.no_grad():
        for name in chosen:
            rows[name] = measure(suite[name], options)
            print(line(name, rows[name], columns + options.peers, options.peers), flush=True)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
