"""Times fuseplan beside its peers, and prints the ratios.

python benchmarks/run.py                          # the suite, on the GPU if there is one
python benchmarks/run.py conv3x3-128-elu 'bert*' --peers cudnn
python benchmarks/run.py --sweep --json sweep.json
python benchmarks/run.py --layers --jobs 12         # or --held-out
"""

import argparse
import contextlib
import fnmatch
import functools
import json
import platform
import re
import statistics
from pathlib import Path

import cases
import jobs
import layers
import peers
import sweep
import timing
import torch

import fuseplan as fp
from fuseplan.planning import tuning

OURS = ("untuned", "tuned", "winograd")
VENDORS = ("cudnn", "cublaslt", "cub")
SWEEPS = {
    "sweep": "many ordinary layers, untuned",
    "layers": "real networks' layers and gradients, untuned",
    "held-out": "the same from other networks, to which nothing is fitted",
}
PEERS_NOTES = ("reduced_precision_reduction", "nondeterministic", "drops_nan", "winograd", "fft")


def graph_of(case, inputs):
    graph = fp.Graph()
    graph.output("y", case.ours(**{name: graph.input_like(name, x) for name, x in inputs.items()}))
    return graph


def expected_of(case, inputs):
    wide = torch.float32 if case.dtype.itemsize == 2 else torch.float64
    arrays = {name: x.to(wide) if x.is_floating_point() else x for name, x in inputs.items()}
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        return (case.reference or case.eager)(**arrays)


def check(plan, inputs, y, expected):
    plan.execute(inputs | {"y": y.fill_(torch.nan)})
    roundings = peers.PEER_ROUNDINGS if "reduced_precision_reduction" in plan.notes else 1
    if not timing.is_right(y, expected, 64 if "tf32" in plan.notes else roundings):
        raise SystemExit(f"wrong result from {plan.explain()}")


def compile_contenders(graph, filters):
    """Ahead of tuning, which has to wait for a quiet GPU."""
    found = graph.candidates("cuda", **filters)
    names = {choice.name for choice in tuning.contenders(found[0]._planner, 0)}
    for candidate in (candidate for candidate in found if candidate.name in names):
        with contextlib.suppress(fp.DeviceError):  # tuning will report it
            candidate.build()


def on_gpu(case, options):
    """Prepares, and returns the function that measures."""
    sets = [case.inputs("cuda")]
    graph = graph_of(case, sets[0])
    filters = {"allow": case.allow, "exclude_engines": VENDORS}
    untuned = graph.build("cuda", **filters)
    tunes = options.vendors or options.tune or not options.sweep
    if options.vendors:
        filters = {"allow": (*case.allow, *PEERS_NOTES)}
    if tunes:
        compile_contenders(graph, filters)
    outputs = [untuned(sets[0])]
    size = sum(x.nbytes for x in (*sets[0].values(), *outputs))
    for _ in range(min(timing.CALLS - 1, int(timing.ROTATED_BYTES // size))):
        sets.append(case.inputs("cuda"))
        outputs.append(torch.empty_like(outputs[0]))
    others = {name: peers.GPU[name](case, sets, outputs) for name in options.peers}

    def measure():
        expected, plans = expected_of(case, sets[0]), {"untuned": untuned}
        if tunes:
            plans["tuned"] = graph.build("cuda", tune=True, **filters)
        peak = timing.PEAK_OPERATIONS if case.dtype.itemsize == 2 else torch.inf
        row = {"floor": max(case.operations / peak, size / timing.PEAK_BYTES)}
        for name, plan in plans.items():
            check(plan, sets[0], outputs[0], expected)
            runs = [plan.bind(inputs | {"y": y}) for inputs, y in zip(sets, outputs, strict=True)]
            row[name] = timing.gpu_seconds(runs)
        row |= {name: peer(expected) for name, peer in others.items() if peer}
        return row | ({"winner": plans["tuned"].kernels[0].engine} if options.vendors else {})

    return measure


def on_cpu(case, options):
    """Every side is called as a user would, and allocates its result."""
    inputs = case.inputs("cpu")
    graph, expected = graph_of(case, inputs), expected_of(case, inputs)
    forms = {"untuned": []}
    if not options.sweep and "winograd" in graph.candidates("cpu", allow=["winograd"])[0].notes:
        forms["winograd"] = ["winograd"]
    contenders = {}
    for name, allow in forms.items():
        plan = graph.build("cpu", allow=allow)
        check(plan, inputs, plan(inputs), expected)
        contenders[name] = functools.partial(fp.fuse(case.ours, allow=allow), *inputs.values())
    for name in options.peers:
        if call := peers.CPU[name](case, inputs):
            assert timing.is_right(call(), expected, peers.PEER_ROUNDINGS), name
            contenders[name] = call
    if options.alternate:
        return functools.partial(timing.alternating_seconds, contenders)
    return functools.partial(timing.host_seconds, contenders, rounds=7 if options.sweep else 25)


@functools.cache
def suite_of(kind, device):
    if kind in layers.FILES:
        return layers.cases(kind, device)
    if kind:
        return sweep.cases(device)
    return cases.GPU if device == "cuda" else cases.CPU


def prepared(options, name):
    torch.set_grad_enabled(False)
    jobs.use(options.device, options.threads)
    case = suite_of(options.sweep, options.device)[name]
    measure = (on_gpu if options.device == "cuda" else on_cpu)(case, options)

    def reported():
        row = measure()
        print(line(name, row), flush=True)
        torch.cuda.empty_cache()
        return row

    return reported


def ratio(row):
    """The best peer's time over ours, tuned if it was."""
    theirs = [seconds for name, seconds in row.items() if name not in (*OURS, "floor", "winner")]
    return min(theirs, default=torch.nan) / row.get("tuned", row["untuned"])


def line(name, row):
    times = "  ".join(f"{who} {row[who] * 1e6:.1f}" for who in row if who != "winner")
    return f"{name:40} {ratio(row):5.2f}x  {times}  {row.get('winner', '')}"


def hardware(options):
    if options.device == "cuda":
        return f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{model[1] if model else platform.processor()}, {vectors}, {options.threads} threads"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns")
    jobs.add_arguments(parser)
    for name, meaning in SWEEPS.items():
        parser.add_argument(
            f"--{name}", dest="sweep", action="store_const", const=name, help=meaning
        )
    parser.add_argument("--tune", action="store_true", help="the GPU's sweeps too")
    parser.add_argument("--vendors", action="store_true", help="tune with their engines too")
    parser.add_argument("--peers", nargs="*", help="default: eager, and cudnn for the GPU's suite")
    parser.add_argument("--alternate", action="store_true", help="on the CPU, after every call")
    parser.add_argument("--json", type=Path, help="also write the times here, for report.py")
    options = parser.parse_args()

    known = peers.GPU if options.device == "cuda" else peers.CPU
    if options.peers is None and options.sweep in layers.FILES and "bare" in known:
        options.peers = ["bare"]
    if options.peers is None:
        has_cudnn = "cudnn" in known and (options.vendors or not options.sweep)
        options.peers = ["cudnn", "eager"] if has_cudnn else ["eager"]
    suite = suite_of(options.sweep, options.device)
    names = [name for name in suite if any(fnmatch.fnmatch(name, p) for p in options.cases)]
    if not names or not set(options.peers) <= set(known):
        parser.error(f"the cases are: {', '.join(suite)}\nand the peers: {', '.join(known)}")

    machine = f"{hardware(options)}, PyTorch {torch.__version__}"
    print(f"{machine}\nThe best peer's time over ours; then the times, in us.", flush=True)
    count = options.jobs if options.device == "cuda" else 1
    rows = jobs.in_turns(functools.partial(prepared, options), names, count)
    ratios = [ratio(row) for row in rows.values()]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")
    print(f"{sum(each < 0.9 for each in ratios)} of {len(ratios)} are below 0.9x")
    if options.json:
        results = {
            "device": options.device,
            "sweep": options.sweep,
            "vendors": options.vendors,
            "machine": machine,
            "rows": rows,
        }
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
