"""What planning, compiling, loading and calling cost on the host.

python benchmarks/latency.py [--device cpu] [names of measurements]

Each measurement runs in a process of its own, with an empty cache. `generation` and `exported`
download models, and run only if they are named.
"""

import argparse
import functools
import importlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
import numpy as np
import peers
import timing
import torch
from run import graph_of

import fuseplan as fp

TYPES = {"cpu": torch.float32, "cuda": torch.float16}
FRONTENDS = {"ours": "fuseplan.compat.cudnn", "cudnn": "cudnn"}


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def suite_of(device):
    return cases.GPU if device == "cuda" else cases.CPU


def start_device(device):
    """Load the compiler and the driver, with a kernel that no measurement uses."""
    fp.negative(torch.ones(1 << 20, device=device))


def again(name, device):
    """Run a measurement in a new process that shares this one's cache."""
    subprocess.run([sys.executable, __file__, name, "--device", device, "--here"], check=True)


def support(device):
    def ours(dtype="float16"):
        g = fp.Graph()
        x = g.input("x", (8, 64, 128, 128), dtype, layout="channels_last")
        w = g.input("w", (32, 64, 3, 3), dtype, layout="channels_last")
        g.output("y", fp.elu(fp.conv(x, w, padding=1) + g.input("b", (1, 32, 1, 1), dtype)))
        g.check_support(device)

    ours("float64")
    contenders = {"ours": ours}
    if device == "cuda":
        case = cases.GPU["conv3x3-128-elu"]
        inputs = case.inputs(device)
        views = peers.cudnn_views(case.cudnn, inputs, case.eager(**inputs))
        contenders["cudnn"] = lambda: peers.cudnn_graph(case.cudnn, views)
    report("from an empty graph through check_support", timing.host_seconds(contenders))
    print(f"  {fp.stats().compiles} compiles")


def shapes(device):
    for k, n in ((768, 3072), (256, 512)):
        layer = fp.fuse(lambda x, w, b: fp.gelu(x @ w.T + b))
        x, w, b = cases.matmul(1000, k, n, "gelu", dtype=TYPES[device]).inputs(device).values()
        first, extra = fp.stats().compiles, []
        for m in range(1, 1001):
            before, call = fp.stats().compiles, functools.partial(layer, x[:m], w, b)
            new, known = seconds(call), seconds(call)
            if fp.stats().compiles == before:
                extra.append(new - known)
        compiles, cost = fp.stats().compiles - first, statistics.median(extra) * 1e3
        print(f"M = 1 to 1000, K {k}, N {n}: {compiles} compiles; a new shape costs {cost:.2f} ms")


def dims(device):
    def built(rows):
        g = fp.Graph()
        t = g.input("x", (rows, 32), TYPES[device])
        for layer in range(60):
            t = fp.relu(t @ g.constant(f"w{layer}", torch.eye(32, dtype=TYPES[device])))
        g.output("y", t)
        return g.build(device)

    rows = fp.Dim("rows", max=512)
    plan, x = built(rows), torch.ones(512, 32, dtype=TYPES[device], device=device)
    calls = [functools.partial(plan, x=x[:n]) for n in range(70, 100)]
    cost = statistics.median(seconds(call) - seconds(call) for call in calls)
    print(f"a new size of a plan of 60 kernels costs {cost * 1e3:.2f} ms")
    builds = {"a Dim": lambda: built(rows), "static": lambda: built(512)}
    times = {name: statistics.median(map(seconds, [each] * 5)) for name, each in builds.items()}
    report("building that plan again", times)


def generation(device):
    import transformers

    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.arange(500, 512, device=device)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    forwards = {"ours": torch.compile(model.forward, backend="fuseplan"), "eager": model.forward}

    def generate(count):
        model.generate(prompt[None], min_new_tokens=count, max_new_tokens=count, do_sample=False)

    times = {}
    for who, model.forward in forwards.items():
        generate(5), generate(5)
        times[who] = seconds(lambda: generate(64)) / 64
    report("a token of SmolLM2-135M, at lengths that are new", times)


FROM_A_FILE = """
import sys, numpy as np, fuseplan as fp
path, device = sys.argv[1:]
xp = np if device == "cpu" else __import__("cupy")
plan, arrays = fp.load(path, trust=True), np.load(path + ".npz")
found = plan({name: xp.asarray(arrays[name]) for name in arrays if name != "eager"})
error = abs((found[0] if type(found) is tuple else found) - xp.asarray(arrays["eager"])).max()
print(f"{error:.1e} from eager, {fp.stats().compiles} compiles, torch: {'torch' in sys.modules}")
"""


def exported(device):
    import transformers

    import fuseplan.torch

    def text(rows, length):
        mask = torch.arange(length) < torch.arange(length, length - rows, -1)[:, None]
        return {"input_ids": torch.randint(999, 9999, mask.shape), "attention_mask": mask.long()}

    def images(rows, _):
        return {"pixel_values": torch.randn(rows, 3, 224, 224)}

    batch, length = fp.Dim("batch", max=32), fp.Dim("length", max=256)
    models = {
        "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", text, {0: batch, 1: length}),
        "microsoft/resnet-50": ("AutoModelForImageClassification", images, {0: batch}),
    }
    path = os.path.join(os.environ["FUSEPLAN_CACHE_DIR"], "model.plan")
    for name, (kind, inputs, dims) in models.items():
        model = getattr(transformers, kind).from_pretrained(name).eval()
        start, example = time.perf_counter(), inputs(2, 16)
        graph = fuseplan.torch.export(model, (), dict.fromkeys(example, dims), example)
        graph.build(device).save(path)
        print(f"{name}: exported and built in {time.perf_counter() - start:.0f} s")
        for sizes in ((1, 12), (3, 57)):
            given = inputs(*sizes)
            with torch.no_grad():
                np.savez(path, eager=model(**given)[0], **given)
            command = [sys.executable, "-c", FROM_A_FILE, path, device]
            empty = os.environ | {"FUSEPLAN_CACHE_DIR": path + ".empty"}
            took = seconds(functools.partial(subprocess.run, command, env=empty, check=True))
            print(f"  a batch of {sizes[0]}, from a process's start to its end: {took:.2f} s")


def batch_case(device):
    return cases.conv(256, 64, 14, 64, 3, "relu", dtype=TYPES[device])


def saved(device):
    case, g = batch_case(device), fp.Graph()
    x, w, b = case.inputs(device).values()
    x = g.input("x", (fp.Dim("batch", max=256), *x.shape[1:]), x.dtype, layout="channels_last")
    g.output("y", case.ours(x, g.constant("w", w), g.constant("b", b)))
    path = Path(os.environ["FUSEPLAN_CACHE_DIR"], "batches.plan")
    took = seconds(lambda: g.build(device).save(path))
    print(f"a plan for batches 1 to 256: built in {took:.1f} s, {fp.stats().compiles} compiles")
    os.environ |= {"PLAN": str(path), "FUSEPLAN_CACHE_DIR": str(path.with_name("empty"))}
    again("loaded", device)


def loaded(device):
    x, plan = batch_case(device).inputs(device)["x"], fp.load(os.environ["PLAN"], trust=True)
    whole = plan(x=x).double()
    assert all(timing.is_right(plan(x=x[:n]), whole[:n]) for n in range(1, 257))
    print(f"  loaded in a new process and run at every batch: {fp.stats().compiles} compiles")


def suite_graphs(device):
    names = ("conv3x3-128-elu", "bert-gelu", "r50-3x3-28", "sum-all", "layer-norm")
    suite = suite_of(device)
    return {name: graph_of(suite[name], suite[name].inputs(device)) for name in names}


def first_build(device):
    start_device(device)
    for name, graph in suite_graphs(device).items():
        print(f"first build of {name}: {seconds(functools.partial(graph.build, device)):.2f} s")


def tuning(device):
    start_device(device)
    for name, graph in suite_graphs(device).items():
        took = seconds(functools.partial(graph.build, device, tune=True))
        print(f"tuning {name}: {took:.2f} s")
    again("second_process", device)


def second_process(device):
    start_device(device)
    for name, graph in suite_graphs(device).items():
        took = seconds(functools.partial(graph.build, device, tune=True))
        print(f"  {name}, tuned, in a second process: {took * 1e3:.1f} ms")
    print(f"  {fp.stats().compiles} compiles, {fp.stats().tunings} timings")


def calls(device):
    case = cases.matmul(8, 16, 32, "gelu", dtype=TYPES[device])
    inputs = case.inputs(device)
    plan = graph_of(case, inputs).build(device)
    arrays = inputs | {"y": plan(inputs)}
    ours = {"execute": functools.partial(plan.execute, arrays), "bound": plan.bind(arrays)}
    if device == "cuda":
        ours["cudnn"] = frontend_call("cudnn", case)
    report("one call of a plan", timing.host_seconds(ours))
    pair = {"@fuse": fp.fuse(case.ours), "eager": case.eager}
    pair = {name: functools.partial(call, *inputs.values()) for name, call in pair.items()}
    report("one call of a function", timing.host_seconds(pair))


def hosts(device):
    """A call's share of a chain, in which the host's time hides behind the device's; and one call
    that is waited for."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    size, links = (2048, 256) if device == "cuda" else (256, 32)
    layer, where = fp.fuse(lambda x, w, b: fp.gelu(x @ w + b)), jax.devices(device)[0]
    shapes = (size, size), (size, size), (size,)
    tensors = [(torch.randn(s) / size**0.5).to(device, TYPES[device]) for s in shapes]
    arrays = [jax.device_put(x.cpu().numpy(), where) for x in tensors]

    def chain(x, w, b):
        for _ in range(links):
            x = layer(x, w, b)
        return x

    def in_pytorch(function):
        y = function(*tensors)
        if device == "cuda":
            torch.cuda.synchronize()
        return y

    def in_jax(function):
        return function(*arrays).block_until_ready()

    for title, function, count in (("in a chain", chain, links), ("waited for", layer, 1)):
        contenders = {
            "jax.jit": functools.partial(in_jax, jax.jit(function)),
            "PyTorch": functools.partial(in_pytorch, function),
        }
        assert np.array_equal(contenders["jax.jit"](), contenders["PyTorch"]().cpu())
        times = timing.host_seconds(contenders, pause=0.02)
        report(f"gelu(x @ w + b) of {size}, {title}", {k: t / count for k, t in times.items()})


def frontend_views(case):
    inputs = case.inputs("cuda")
    return peers.cudnn_views(case.cudnn, inputs, case.eager(**inputs))


def frontend_graph(package, case, views, **settings):
    graph, tensors = peers.cudnn_graph(case.cudnn, views, package, **settings)
    graph.build_plans()
    return graph, tensors


def frontend_call(package, case, count=1):
    """An `execute` of cudnn-frontend's interface, on `count` sets of buffers in turn."""
    sets = [frontend_views(case) for _ in range(count)]
    graph, tensors = frontend_graph(package, case, sets[0])
    packs = itertools.cycle([{tensors[name]: x for name, x in each.items()} for each in sets])
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")
    handle = peers.cudnn_handle(package)
    return lambda: graph.execute(next(packs), workspace, handle)


def frontend(device):
    if device != "cuda":
        return
    case = cases.matmul(8, 16, 32, "gelu")
    for count in (1, 2):
        contenders = {name: frontend_call(each, case, count) for name, each in FRONTENDS.items()}
        report(
            f"a pygraph's execute, on {count} set(s) of buffers", timing.host_seconds(contenders)
        )

    medians = {}
    for name, package in FRONTENDS.items():
        cache, times = importlib.import_module(package).create_kernel_cache(), []
        for size in range(64, 512, 24):
            case = cases.matmul(size, 128, size, "gelu")
            build = functools.partial(frontend_graph, package, case, frontend_views(case))
            times.append(seconds(functools.partial(build, kernel_cache=cache)))
        medians[name] = statistics.median(times[1:])
        print(f"{name}: the slowest shape after the first took {max(times[1:]) * 1e3:.1f} ms")
    report("describing and building a new shape, with a kernel cache", medians)


def importing(device):
    program = "import numpy, time; t = time.time(); import fuseplan; print(time.time() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)]
    print(f"import fuseplan, after NumPy: {statistics.median(times) * 1e3:.0f} ms")


def report(title, times):
    """The last contender is the peer."""
    *_, (peer, theirs) = times.items()
    print(f"{title}:")
    for name, each in times.items():
        print(f"  {name:8} {each * 1e6:9.1f} us  {each / theirs:6.3f} of {peer}")


MEASUREMENTS = (
    support,
    shapes,
    dims,
    saved,
    first_build,
    tuning,
    calls,
    hosts,
    frontend,
    importing,
)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=[f.__name__ for f in MEASUREMENTS])
    parser.add_argument(
        "--device", choices=list(TYPES), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--here", action="store_true", help="use this process and its cache")
    options = parser.parse_args()
    for name in options.names:
        if options.here:
            globals()[name](options.device)
            continue
        with tempfile.TemporaryDirectory() as os.environ["FUSEPLAN_CACHE_DIR"]:
            again(name, options.device)


if __name__ == "__main__":
    main()
