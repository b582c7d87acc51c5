"""The entry point. Exit status 1 means a wrong result or a failed device, and 2 bad input."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import fuseplan as fp
from fuseplan.frontends.cli import files, flags, problems, report, upkeep
from fuseplan.frontends.cli.flags import UsageError
from fuseplan.planning import files as plan_files
from fuseplan.planning import trials, views
from fuseplan.planning.buckets import ShapeBuckets
from fuseplan.planning.candidates import Candidate
from fuseplan.planning.filters import Filters
from fuseplan.runtime import devices
from fuseplan.runtime.devices import Device


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = flags.parse(arguments)
        return COMMANDS.get(options.command, _run_problem)(options) or 0
    except fp.Error as error:
        first, *details = (" ".join(line.split()) for line in str(error).split("\n"))
        print(f"fuseplan: error: {first} {'; '.join(details)}".rstrip(), file=sys.stderr)
        return 1 if isinstance(error, fp.DeviceError) else 2
    except MemoryError:
        print("fuseplan: error: out of memory. Try a smaller problem.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run_problem(options: Namespace) -> int:
    problem = getattr(problems, options.command)(options)
    if options.list_engines:
        return _list_engines(problem.graph, options)
    device = _device_to_run_on(options.device)
    return _report(problem, _plan(problem.graph, options), device, options)


def _run_file(options: Namespace) -> int:
    data = files.read_bytes(options.file)
    if options.outputs:
        files.is_safetensors(options.outputs)  # a bad name should fail before the work
    if _is_plan(data, options):
        named = options.device and str(_device_to_run_on(options.device))
        plan = fp.Plan.from_bytes(data, options.trust, named)
        problem = files.stored_problem(options.file, plan._graph, options.inputs)
        return _report(problem, plan, plan._buckets.planner.device or devices.CPU, options)
    graph = fp.Graph.from_json(data)
    problem = files.stored_problem(options.file, graph, options.inputs)
    if options.list_engines:
        return _list_engines(graph, options)
    device = _device_to_run_on(options.device)
    return _report(problem, _plan(graph, options), device, options)


def _build(options: Namespace) -> int:
    graph = fp.Graph.from_json(files.read_bytes(options.file))
    if options.list_engines:
        return _list_engines(graph, options)
    plan = _plan(graph, options)
    plan.save(options.output)
    print(plan.explain())
    return 0


def _inspect(options: Namespace) -> int:
    """Nothing is compiled or run."""
    data = files.read_bytes(options.file)
    if _is_plan(data, options):
        stored = plan_files.unpack(data)
        buckets = stored.replanned(
            _known(options.device) if options.device else stored.own_target()
        )
    else:
        graph = fp.Graph.from_json(data)
        if options.list_engines:
            return _list_engines(graph, options)
        chosen = _candidate(graph, options)
        buckets = ShapeBuckets(chosen._planner, chosen._chosen)
    if options.svg == "-":
        print(views.picture(buckets))
        return 0
    if options.svg:
        files.write_bytes(options.svg, views.picture(buckets).encode())
    print(views.interface(buckets.planner.graph))
    print(views.text(buckets))
    return 0


COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "run": _run_file,
    "build": _build,
    "inspect": _inspect,
    "cache": lambda options: upkeep.cache(options.action),
    "doctor": lambda options: upkeep.doctor(),
}


def _is_plan(data: bytes, options: Namespace) -> bool:
    if not data.startswith(plan_files.MAGIC):
        return False
    for name in (*_filters(options), "engine_index", "tune", "list_engines"):
        given = getattr(options, name, None)
        if given is not None and given is not False:
            raise UsageError(
                f"{options.file} is a plan, whose choices are made. --{name.replace('_', '-')} is"
                " for a graph's JSON."
            )
    return True


def _report(problem: problems.Problem, plan: fp.Plan, device: Device, options: Namespace) -> int:
    facts, outputs = report.measure(problem, plan, device)
    if getattr(options, "outputs", None):
        files.write_arrays(options.outputs, outputs)
    profile = plan.profile(trials.on_device(problem.values(), device)) if options.profile else None
    if options.json:
        print(json.dumps(facts if profile is None else facts | report.profile_facts(profile)))
    else:
        report.show(facts, profile)
    return 0 if facts["verified"] else 1


def _known(name: str | None) -> str:
    try:
        devices.resolve(name or "auto")
    except fp.DeviceError as error:
        raise UsageError(f"--device: {error}") from None
    return name or "auto"


def _device_to_run_on(name: str | None) -> Device:
    _, device = devices.resolve(_known(name))
    if device is None:
        raise UsageError(f"--device {name} is a target to plan for. To run, use cuda or cpu.")
    return device


def _filters(options: Namespace) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(Filters)}


def _list_engines(graph: fp.Graph, options: Namespace) -> int:
    device = _known(options.device)
    print(graph.explain(device, **_filters(options)))
    if getattr(options, "tune", False):
        found = graph.candidates(device, **_filters(options))
        print("measured, the fastest first:")
        for timed in fp.find_top(found, len(found), fp.MedianSampler()):
            print(f"  {timed.rank:3}  {timed.name}  ({timed.seconds * 1e6:.1f} us)")
    return 0


def _candidate(graph: fp.Graph, options: Namespace) -> Candidate:
    found = graph.candidates(_known(options.device), **_filters(options))
    index = options.engine_index or 0
    if index >= len(found):
        listed = ", ".join(f"{candidate.rank} {candidate.name}" for candidate in found)
        raise UsageError(
            f"-engine_index {index} is past the last of {len(found)} candidates: {listed}"
        )
    return found[index]


def _plan(graph: fp.Graph, options: Namespace) -> fp.Plan:
    if options.engine_index is None and not options.tune:
        return graph.build(_known(options.device), **_filters(options))
    if not options.tune:
        return _candidate(graph, options).build()
    if options.engine_index is not None:
        raise UsageError("--tune and -engine_index both choose the engine. Give one.")
    return graph.build(str(_device_to_run_on(options.device)), tune=True, **_filters(options))
