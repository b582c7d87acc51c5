"""Batch statistics in the epilogue: the host's side of summary.cuh."""

from fuseplan.engines import programs
from fuseplan.engines.contract import Config
from fuseplan.engines.cuda import costs
from fuseplan.engines.cuda.expressions import STORED_TYPES
from fuseplan.engines.cuda.reduce import short_step
from fuseplan.engines.cuda.source import Launch
from fuseplan.fusion.problems import Contraction
from fuseplan.runtime.steps import Address, Step

FEATURES = programs.FEATURES | {"statistics"}
LONGEST_SHARE = 2**17  # rows of one block; a warp adds up its own one after another


def offered(problem: Contraction, config: Config, splits: int, slowdown: float = 1) -> list[Config]:
    """A config, with the statistics if any are wanted and it can. So many blocks share a column."""
    if problem.statistics is None:
        return [config]
    is_staged = problem.n % 8 == 0 and problem.body.outputs[-1].run_alignment(-1) >= 16
    if not is_staged or problem.m > LONGEST_SHARE * splits:
        return []
    seconds = 1.05 * slowdown * config.seconds + 2 * costs.LAUNCH
    return [config._replace(seconds=seconds, workspace=problem.statistics.size(splits))]


def add_summary(launch: Launch, problem: Contraction, workspace: int) -> list[str]:
    """Returns the parts of the source that follow fragment.cuh."""
    if problem.statistics:
        launch.field("float*", "summaries", Address(workspace))
    stored = STORED_TYPES[problem.body.outputs[-1].dtype] if problem.statistics else "Empty"
    return [f"using Summarized = {stored};\n", "summary.cuh"]


def joins(problem: Contraction, splits: int, workspace: int) -> list[Step]:
    return [short_step(problem.statistics.join(splits, workspace))] if problem.statistics else []
