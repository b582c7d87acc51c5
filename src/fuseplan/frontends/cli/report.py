"""Runs a problem, checks it against the reference, times it, and tells the result."""

import math
import statistics
import time
from typing import TypedDict

import fuseplan as fp
from fuseplan.dtypes import FLOAT16, NumPyArray
from fuseplan.frontends.cli.problems import Problem
from fuseplan.graph.graph import Port
from fuseplan.graph.node import ancestors
from fuseplan.planning import trials
from fuseplan.planning.profiles import Profile
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.devices import Device

TIMING_SECONDS = 0.2


class PortFacts(TypedDict):
    dims: list[int]
    strides: list[int]
    dtype: str


class Facts(TypedDict):
    """The report of a run, as its JSON has it."""

    graph_name: str
    device: str
    inputs: dict[str, PortFacts]
    outputs: dict[str, PortFacts]
    output_dims: list[int]
    output_strides: list[int]
    engine: str
    knobs: list[dict[str, int]]
    kernels: int
    steps: int
    workspace_size: int
    max_error: float | None
    verified: bool
    time_ms: float
    gflops: float | None
    gbytes_per_second: float


def measure(problem: Problem, plan: fp.Plan, device: Device) -> tuple[Facts, dict[str, NumPyArray]]:
    """The facts to report, and the outputs."""
    graph, inputs = problem.graph, problem.values()
    blank = {
        name: trials.poisoned(p.shape, p.strides, p.dtype) for name, p in graph.outputs.items()
    }
    arrays = trials.on_device(inputs | blank, device)
    run = plan.bind(arrays)
    run()
    outputs = {name: adapters.to_numpy(name, arrays[name]).copy() for name in blank}

    expected = fp.reference(graph, inputs)
    differences = [
        trials.compare(outputs[name], expected[name], _tolerance(port, plan))
        for name, port in graph.outputs.items()
    ]
    error = max(
        (d.largest for d in differences), key=lambda gap: math.inf if math.isnan(gap) else gap
    )

    watch, deadline = trials.Stopwatch(device), time.monotonic() + TIMING_SECONDS
    times: list[float] = []
    while len(times) < 3 or (len(times) < 200 and time.monotonic() < deadline):
        times.append(watch.seconds(run))
    seconds = max(statistics.median(times), 1e-9)
    ports = [*graph.inputs.values(), *graph.outputs.values()]
    first = next(iter(graph.outputs.values()))
    facts: Facts = {
        "graph_name": problem.name,
        "device": str(device),
        "inputs": {name: _described(port) for name, port in graph.inputs.items()},
        "outputs": {name: _described(port) for name, port in graph.outputs.items()},
        "output_dims": list(first.shape),
        "output_strides": list(first.strides),
        "engine": " + ".join(kernel.engine for kernel in plan.kernels),
        "knobs": [dict(kernel.knobs) for kernel in plan.kernels],
        "kernels": len(plan.kernels),
        "steps": len(plan.steps),
        "workspace_size": plan.workspace_size,
        "max_error": error if math.isfinite(error) else None,
        "verified": all(difference.agrees for difference in differences),
        "time_ms": seconds * 1e3,
        "gflops": problem.operations / seconds / 1e9 if problem.operations else None,
        "gbytes_per_second": sum(math.prod(p.shape) * p.dtype.size for p in ports) / seconds / 1e9,
    }
    return facts, outputs


def _tolerance(port: Port, plan: fp.Plan) -> float:
    """That of the narrowest float on the way to an output. Each further kernel may round again."""
    if not port.dtype.is_float:
        return 0
    types = {node.dtype for node in ancestors([port.node]) if node.inputs and node.dtype.is_float}
    types |= {port.dtype, FLOAT16} if "tf32" in plan.notes else {port.dtype}
    truncates = "tf32" in plan.notes and any(step.library for step in plan.steps)
    roundings = max(1, len(plan.kernels)) * (4 if truncates else 1)  # cuDNN's TF32 does not round
    return max(trials.TOLERANCES[dtype] for dtype in types) * roundings


def _described(port: Port) -> PortFacts:
    return {"dims": list(port.shape), "strides": list(port.strides), "dtype": str(port.dtype)}


def profile_facts(profile: Profile) -> dict[str, object]:
    rows = [
        {
            "engine": kernel.engine,
            "nodes": kernel.nodes,
            "time_ms": seconds * 1e3,
            "floor_ms": floor * 1e3,
        }
        for kernel, seconds, floor in profile
    ]
    return {"profile": rows}


def show(facts: Facts, profile: Profile | None) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("tensor", "dims", "strides", "type", box=None, padding=(0, 2, 0, 0))
    for name, tensor in (facts["inputs"] | facts["outputs"]).items():
        dims, strides = (",".join(map(str, each)) for each in (tensor["dims"], tensor["strides"]))
        table.add_row(name, dims, strides, tensor["dtype"])
    knobs = " + ".join(
        " ".join(f"{k}={v}" for k, v in each.items()) for each in facts["knobs"] if each
    )
    rates = [f"{facts['gflops']:,.1f} GFLOP/s"] if facts["gflops"] else []
    rates.append(f"{facts['gbytes_per_second']:,.1f} GB/s")
    error = "not finite" if facts["max_error"] is None else f"{facts['max_error']:.2e} at most"

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"{facts['graph_name']} on {facts['device']}", style="bold")
    console.print(table)
    console.print(f"engine   {facts['engine']} {knobs}".rstrip())
    console.print(f"kernels  {facts['kernels']}, with {facts['workspace_size']} bytes of workspace")
    console.print(
        f"error    {error} against the reference: {'verified' if facts['verified'] else 'WRONG'}"
    )
    console.print(f"time     {facts['time_ms']:.4g} ms, {', '.join(rates)}")
    if profile is not None:
        console.print(f"\n{profile}")
