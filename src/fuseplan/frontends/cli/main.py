"""The entry point. Exit status 1 means a wrong result or a failed device, and 2 bad input."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import fuseplan as fp
from fuseplan.frontends.cli import files, flags, problems, report
from fuseplan.frontends.cli.flags import UsageError
from fuseplan.planning.filters import Filters
from fuseplan.runtime import devices


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(flags.parse(arguments))
    except fp.Error as error:
        print(f"fuseplan: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1 if isinstance(error, fp.DeviceError) else 2
    except MemoryError:
        print("fuseplan: error: out of memory. Try a smaller problem.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run(options: Namespace) -> int:
    if options.command == "run":
        graph = fp.Graph.from_json(files.read_bytes(options.file))
        problem = files.stored_problem(options.file, graph, options.inputs)
        if options.outputs:
            files.is_safetensors(options.outputs)  # a bad name should fail before the work
    else:
        problem = getattr(problems, options.command)(options)

    try:
        _, device = devices.resolve(options.device)
    except fp.DeviceError as error:
        raise UsageError(f"--device: {error}") from None
    if options.list_engines:
        print(problem.graph.explain(options.device, **_filters(options)))
        return 0
    if device is None:
        raise UsageError(
            f"--device {options.device} is a target to plan for. To run, use cuda or cpu."
        )

    facts, outputs = report.measure(problem, _plan(problem.graph, options), device)
    if getattr(options, "outputs", None):
        files.write_arrays(options.outputs, outputs)
    if options.json:
        print(json.dumps(facts))
    else:
        report.show(facts)
    return 0 if facts["verified"] else 1


def _filters(options: Namespace) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(Filters)}


def _plan(graph: fp.Graph, options: Namespace) -> fp.Plan:
    found = graph.candidates(options.device, **_filters(options))
    index = options.engine_index or 0
    if index >= len(found):
        listed = ", ".join(f"{candidate.rank} {candidate.name}" for candidate in found)
        raise UsageError(
            f"-engine_index {index} is past the last of {len(found)} candidates: {listed}"
        )
    return found[index].build()
