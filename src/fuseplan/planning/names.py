"""Names a GPU kernel by its engine and its ops, as profilers show it: cuda_wgmma__matmul_add_gelu.

The name is part of the source, so it tells only of what the source depends on anyway. What a user
has called a node does not count.
"""

import functools
import re

from fuseplan.fusion.problems import Attention, Contraction, Problem, Program
from fuseplan.runtime.steps import Step, Target

MOST_OPS = 8
SILENT = ("retype", "scalar")  # they compute nothing


def named(step: Step, problem: Problem, target: Target, engine: str) -> Step:
    if target.kind != "cuda" or step.library:
        return step
    anchor = _anchor(problem) if step.purpose == engine else None
    source, entry = _renamed(step.source, step.purpose, anchor, problem.body.program)
    return step._replace(source=source, entry=entry)


def _anchor(problem: Problem) -> tuple[str, ...]:
    if isinstance(problem, Contraction):
        return ("conv" if problem.windows else "matmul",)
    return problem.results if isinstance(problem, Attention) else ()


@functools.lru_cache(1024)
def _renamed(
    source: str, purpose: str, anchor: tuple[str, ...] | None, program: Program
) -> tuple[str, str]:
    """`anchor` is None for a step that only helps the engine's own."""
    ops = dict.fromkeys(anchor or ())
    for step in program.instructions:
        if step.op == "reduce" and anchor is not None:
            ops[step.value] = None
        elif step.op not in SILENT and f";  // {step.op}\n" in source:  # a split may leave it out
            ops[step.op] = None
    words = [*ops][:MOST_OPS] + ["etc"] * (len(ops) > MOST_OPS)
    name = re.sub(r"\W", "_", f"{purpose}__{'_'.join(words) or 'copy'}", flags=re.ASCII)
    renamed, count = re.subn(r"\bvoid kernel\(", f"void {name}(", source)
    return (renamed, name) if count == 1 else (source, "kernel")
