"""How the threads of cuda.reduce cover a problem."""

from typing import NamedTuple

from fuseplan.engines import programs
from fuseplan.engines.cuda.source import widest_vector
from fuseplan.fusion.problems import POSITION, Access, Body, Reduction
from fuseplan.layout import ceil_div, common_power_of_two, next_power_of_two, round_up
from fuseplan.runtime.steps import Target

THREADS = 256
IN_FLIGHT = 4  # vectors that a thread loads at once
MOST_KEPT = 32  # elements of a row that one thread holds in registers, for each operand
MOST_SHARED = 48 << 10
BUSY_THREADS = 1024  # on each multiprocessor: enough loads in flight to fill the memory bus
SHORTEST_RAGGED = 1024  # elements of a row
# With column sums: the threads of a multiprocessor, and the values that each then has room for.
SUMMING_THREADS, MOST_HELD = 512, 80


class Shape(NamedTuple):
    """See reduce.cuh."""

    width: int
    rows: int  # in vectors, if those lie across rows
    length: int  # in vectors, if those lie along rows
    lanes: int
    threads: int
    chunks: int
    in_flight: int = 0  # if not the usual number
    cluster: int = 1
    lead: int | None = None  # if rows are no whole vectors: the input that is read in aligned ones


def span_of(length: int, splits: int) -> int:
    """Long splits are whole rounds of a block's loads, so that each starts on a cache line."""
    span = ceil_div(length, splits)
    return round_up(span, THREADS * IN_FLIGHT) if span > THREADS * IN_FLIGHT else span


def vector_axis(problem: Reduction) -> int:
    return len(problem.kept) - 1 + (len(problem.reduced) if problem.along_rows else 0)


def stored_body(problem: Reduction) -> Body:
    """Without the outputs that are summed."""
    body = problem.body
    return body._replace(outputs=body.outputs[: -problem.sums.parts]) if problem.sums else body


def state_bytes(problem: Reduction) -> int:
    """No less than the largest State that is generated."""
    steps = problem.body.program.instructions
    return sum(8 * len(step.args) for step in steps if step.op == "reduce")


def plain_shape(problem: Reduction) -> Shape:
    """The same at any size: a warp along each row, or eight lanes across rows."""
    axis = vector_axis(problem)
    width = common_power_of_two(
        widest_vector(stored_body(problem), axis), (problem.kept + problem.reduced)[axis]
    )
    if problem.along_rows:
        length = problem.length // width
        return Shape(width, problem.rows, length, lanes=32, threads=THREADS, chunks=0)
    lanes = 8 if THREADS * width * state_bytes(problem) <= MOST_SHARED else 1
    return Shape(width, problem.rows // width, problem.length, lanes, THREADS, chunks=0)


def lies_like(first: Access, other: Access) -> bool:
    is_alike = (first.strides, first.dtype.size) == (other.strides, other.dtype.size)
    return is_alike and other.base_alignment >= 16 and (first.offset - other.offset) % 8 == 0


def _widest_shape(problem: Reduction) -> Shape:
    """Long rows of any length take whole vectors, if all that is large is misaligned alike."""
    plain, body = plain_shape(problem), problem.body
    width = widest_vector(body, -1)
    is_one_run = problem.along_rows and len(problem.reduced) == 1 and not problem.sums
    if not is_one_run or plain.width == width or problem.length < SHORTEST_RAGGED:
        return plain
    large = [
        x for x in body.accesses if x.buffer != POSITION and x.strides[-1] and any(x.strides[:-1])
    ]
    if not large or large[0] not in body.inputs or programs.can_split(programs.row_sweeps(problem)):
        return plain
    if large[0].strides[-1] != 1 or not all(lies_like(large[0], x) for x in large):
        return plain
    return plain._replace(
        width=width, length=problem.length // width, lead=body.inputs.index(large[0])
    )


def shape_of(problem: Reduction, splits: int, target: Target) -> Shape:
    plain = _widest_shape(problem)
    width, rows, length = plain[:3]
    wanted = BUSY_THREADS * target.cores

    if not problem.along_rows:
        wanted *= 2 if width == 1 else 1  # narrow loads need more threads to fill the bus
        # A row of threads spans at least 128 bytes. The rest of a block shares out the length.
        most = THREADS // min(next_power_of_two(rows // splits), 32 if width == 1 else 8)
        lanes = min(
            most, next_power_of_two(wanted // rows), next_power_of_two(length // splits // 8)
        )
        is_light = len(problem.body.inputs) == 1 and width * state_bytes(problem) <= 32
        if is_light and splits == 1 and 4 <= lanes <= 16 and length >= 256:
            # Several waves of short blocks end more evenly than one wave of long ones.
            return plain._replace(lanes=32, threads=2 * THREADS, in_flight=2 * IN_FLIGHT)
        return plain if plain.lanes == 1 else plain._replace(lanes=lanes)

    span = ceil_div(length, splits)
    # Four vectors a lane keep enough loads in flight; few rows need more lanes to fill the GPU.
    lanes = next_power_of_two(ceil_div(span, 4 if rows * span >= 4 * wanted else 1))
    sweeps = len(programs.row_sweeps(problem).sweeps)
    lanes = min(lanes, THREADS if sweeps == 1 and (splits > 1 or rows >= target.cores) else 1024)
    chunks = next_power_of_two(ceil_div(span, lanes))
    if lanes == 1024 and chunks * width > MOST_KEPT // 2:  # so many threads get few registers each
        lanes, chunks = (512, 2 * chunks) if 2 * chunks * width <= MOST_KEPT else (1024, 0)
    stays = sweeps > 1 and chunks * width <= MOST_KEPT
    return plain._replace(lanes=lanes, threads=max(lanes, THREADS), chunks=chunks if stays else 0)


def clustered(problem: Reduction, cluster: int, lanes: int) -> Shape:
    plain = _widest_shape(problem)
    chunks = next_power_of_two(ceil_div(plain.length, cluster * lanes))
    chunks = chunks if chunks * plain.width <= MOST_KEPT else 0
    return plain._replace(lanes=lanes, threads=lanes, chunks=chunks, cluster=cluster)


def summing_shape(problem: Reduction) -> Shape | None:
    """Each thread keeps its share of a row, and the sums of those columns."""
    assert problem.sums is not None
    plain = plain_shape(problem)
    held = problem.sums.parts + sum(
        x.strides[-1] != 0 and any(x.strides[:-1]) for x in problem.body.inputs
    )
    most = max(1, min(4, MOST_HELD // (held * plain.width)))
    lanes = next_power_of_two(ceil_div(plain.length, most))
    if lanes > SUMMING_THREADS:
        return None
    chunks = int(ceil_div(plain.length, lanes))
    return plain._replace(lanes=lanes, threads=max(lanes, THREADS), chunks=chunks)
