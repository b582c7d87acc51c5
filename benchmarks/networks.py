"""Times whole models under torch.compile(backend="fuseplan"), beside their peers and their floor.

python benchmarks/networks.py [names]            # on the GPU if there is one
python benchmarks/networks.py --memory-bound
"""

import argparse
import functools
import statistics
import time

import jobs
import models
import peers
import timing
import torch
from run import VENDORS

import fuseplan.torch

PEERS = {"cuda": ["eager", "inductor"], "cpu": ["eager", "onnx"]}


class First(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def compiled(who, network):
    freezes = network.loss is None
    if who == "ours":
        options = {"freeze": freezes, "exclude_engines": VENDORS}
        return torch.compile(network.model, backend="fuseplan", dynamic=False, options=options)
    if who == "inductor":
        options = {"freezing": freezes and not network.is_stateful}
        return torch.compile(network.model, dynamic=False, options=options)
    if who == "onnx":
        call = peers.onnx_call(First(network.model).eval(), *network.args)
        return lambda _: call()
    return network.model


def step(model, network):
    """Gives the first result. Training is under autocast, and has no optimizer."""
    trains, device = network.loss is not None, network.args[0].device.type
    with torch.set_grad_enabled(trains):
        with torch.autocast(device, torch.bfloat16, enabled=trains, cache_enabled=False):
            y = model(*network.args, **network.kwargs)
        y = y if torch.is_tensor(y) else y[0]
        if trains:
            network.model.zero_grad()
            network.loss(y).backward()
    return y.detach()


def checked(who, network, expected):
    """The call of one step, and a line on the first."""
    call, start = functools.partial(step, compiled(who, network), network), time.perf_counter()
    y = call()
    error = float((y.double() - expected).norm() / expected.norm())
    is_float32 = y.dtype is torch.float32 and y.is_cpu and network.loss is None
    assert network.is_stateful or error < (1e-4 if is_float32 else 0.1), (who, error)
    return call, f"  {who}: first call {time.perf_counter() - start:.1f} s, error {error:.1e}"


def suite_of(options):
    return models.MEMORY_BOUND if options.memory_bound else models.MODELS[options.device]


def prepared(options, name):
    """The function that gives the best peer's time over ours."""
    torch.set_grad_enabled(False)
    if options.device == "cuda":
        jobs.use_the_gpu()
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(options.device):
        network = suite_of(options)[name]()
    if isinstance(network.model, torch.nn.Module):
        network.model.train(network.loss is not None)
    expected = step(network.model, network).double()
    firsts = {who: checked(who, network, expected) for who in ("ours", *options.peers)}
    calls = {who: call for who, (call, _) in firsts.items()}

    def measure():
        print(name, *(line for _, line in firsts.values()), sep="\n")
        profile = fuseplan.torch.profile(calls["ours"])
        if options.device == "cuda":
            plain = {who: timing.wall_seconds(call) for who, call in calls.items()}
            print(f"  plain calls: {in_ms(plain)}")
            if network.loss:
                peaks = (f"{who} {peak_bytes(call) / 1e6:.0f}" for who, call in calls.items())
                print("  peak memory, in MB:", *peaks, sep="  ")
            times = {who: timing.gpu_seconds([call], replays=3) for who, call in calls.items()}
        else:
            times = timing.host_seconds(calls, rounds=options.rounds, pause=0.05)
        ratio = min(times[who] for who in options.peers) / times["ours"]
        floor = sum(each.floor for each in profile)
        print(f"  {ratio:.2f}x  {in_ms(times | {'floor': floor})}", flush=True)
        if options.profile:
            print(profile, flush=True)
        return ratio

    return measure


def peak_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()


def in_ms(times):
    return "  ".join(f"{who} {seconds * 1e3:.3f}" for who, seconds in times.items())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--device", choices=list(PEERS), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--memory-bound", action="store_true", help="those graphs, and no models")
    parser.add_argument("--peers", nargs="+", choices=["eager", "inductor", "onnx"])
    parser.add_argument("--rounds", type=int, default=25, help="of turns, on the CPU")
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    parser.add_argument("--at-once", action="store_true", help="compile each in its own process")
    options = parser.parse_args()
    options.peers = options.peers or PEERS["cuda" if options.memory_bound else options.device]
    suite = suite_of(options)
    if not set(options.names) <= set(suite):
        parser.error(f"the names are: {', '.join(suite)}")

    print("The best peer's time over ours; then the times, in ms.")
    names = options.names or list(suite)
    count = len(names) if options.at_once and options.device == "cuda" else 1
    ratios = jobs.in_turns(functools.partial(prepared, options), names, count).values()
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
