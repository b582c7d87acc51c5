"""Batch statistics in the epilogue: the host's side of summary.cuh."""

from fuseplan.engines.contract import Config
from fuseplan.engines.cuda import costs
from fuseplan.engines.cuda.reduce import short_step
from fuseplan.engines.cuda.source import STORED_TYPES, Launch
from fuseplan.fusion.problems import Contraction
from fuseplan.runtime.steps import Address, Step

LONGEST_SHARE = 2**17  # rows of one block; a warp adds up its own one after another


def variants(
    problem: Contraction, config: Config, pieces: int, slowdown: float = 1
) -> list[Config]:
    """A config, and the same with statistics if they are wanted. So many blocks share a column."""
    is_staged = problem.columns % 8 == 0 and problem.body.outputs[-1].run_alignment(-1) >= 16
    if not (problem.statistics and is_staged and problem.rows <= LONGEST_SHARE * pieces):
        return [config]
    whole = config._replace(
        knobs={**config.knobs, "statistics": 1},
        seconds=1.05 * slowdown * config.seconds + 2 * costs.LAUNCH,
        workspace=problem.statistics.size(pieces),
        is_whole=True,
    )
    return [config, whole]


def add_summary(launch: Launch, problem: Contraction, config: Config, workspace: int) -> list[str]:
    """Returns the parts of the source that follow fragment.cuh."""
    if config.is_whole:
        launch.field("float* summaries", [Address(workspace)])
    stored = STORED_TYPES[problem.body.outputs[-1].dtype] if config.is_whole else "Empty"
    return [f"using Summarized = {stored};\n", "summary.cuh"]


def joins(problem: Contraction, config: Config, pieces: int, workspace: int) -> list[Step]:
    if not (config.is_whole and problem.statistics):
        return []
    return [short_step(problem.statistics.join(pieces, workspace))]
