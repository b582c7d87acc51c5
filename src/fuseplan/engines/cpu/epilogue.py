"""Ends a register tile: the program on each of its vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuseplan.engines.cpu.ir import Integer, Value, Variable
from fuseplan.engines.cpu.kernel import Kernel, Values

# A loop would cost as much as a program of a few such ops does.
LIGHT_OPS = frozenset(
    {"add", "subtract", "multiply", "maximum", "minimum", "clip", "relu", "relu6", "leaky_relu"}
)
LEAVES = frozenset({"accumulator", "load", "number", "reduce", "scalar"})
MOST_LIGHT_OPS = 8


class Spot(NamedTuple):
    """One vector of a tile."""

    row: Integer
    number: int  # within the row
    view: Kernel  # whose origin it is
    shared: Values  # with the vectors above and below it, such as a bias


def each_vector(
    kernel: Kernel,
    indices: Sequence[int],
    first: Sequence[Value],
    rows: Integer,
    count: Value | None,
    end: Callable[[Spot], None],
    vectors: int = 1,
) -> None:
    """Row by row, from the vector at `first` on; unrolled, if `rows` is known. `end` computes the
    instructions `indices`, and stores."""
    axis, operands = len(first) - 2, kernel.program_operands()
    # Several vectors a row leave no registers for what each shares.
    invariant = kernel.invariant([axis], indices) if vectors == 1 else []
    shared = kernel.compute_at(invariant, {}, first, count)
    starts = {name: Variable(x.moved(x.offset(first)).start) for name, x in operands.items()}

    def turn(row: Integer) -> None:
        here = {name: x._replace(start=starts[name].get()) for name, x in operands.items()}
        for number in range(vectors):
            moved = {
                name: x.moved(x.strides[axis + 1] * (number * kernel.lanes))
                for name, x in here.items()
            }
            end(Spot(row, number, kernel.viewing(moved), shared))
        for name, x in here.items():
            starts[name].set(x.moved(x.strides[axis]).start)

    if isinstance(rows, int):
        for number in range(rows):
            turn(number)
    else:
        with kernel.f.loop(0, rows) as row:
            turn(row)


def is_light(kernel: Kernel, indices: Sequence[int], axis: int) -> bool:
    """Whether to unroll. `axis` is the vectors': elements apart on it take an instruction each."""
    if any(x.spec.strides[axis] is None for x in kernel.program_operands().values()):
        return False
    steps = (kernel.program.instructions[index] for index in indices)
    ops = [step.op for step in steps if step.op not in LEAVES]
    return len(ops) <= MOST_LIGHT_OPS and LIGHT_OPS.issuperset(ops)
