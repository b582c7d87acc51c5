"""Ends a register tile: the program on one vector in each of several rows."""

from collections.abc import Callable, Sequence

from fuseplan.engines.cpu.ir import Integer, Value, Variable
from fuseplan.engines.cpu.kernel import Kernel, Values

# A loop would cost as much as a program of a few such ops does.
LIGHT_OPS = frozenset(
    {"add", "subtract", "multiply", "maximum", "minimum", "clip", "relu", "relu6", "leaky_relu"}
)
LEAVES = frozenset({"accumulator", "load", "number", "reduce", "scalar"})
MOST_LIGHT_OPS = 8

# Takes a row's number, a view whose origin is its vector, the values that all rows share, such as
# a bias, and the count of lanes.
Ending = Callable[[Integer, Kernel, Values, Value | None], None]


def end_rows(
    kernel: Kernel,
    indices: Sequence[int],
    first: Sequence[Value],
    rows: Value,
    count: Value | None,
    end: Ending,
    usual_rows: int = 0,
) -> None:
    """From the vector at `first` on. `end` computes the instructions `indices`, and stores. With
    `usual_rows`, so many whole vectors get code of their own."""

    def each(rows: Integer, count: Value | None) -> None:
        _each_row(kernel, indices, first, rows, count, end)

    is_whole = kernel.f.constant("true", "i1") if count is None else count >= kernel.lanes
    if usual_rows and _is_light(kernel, indices, len(first) - 1):
        is_usual = is_whole & rows.equals(usual_rows)
        kernel.f.either(is_usual, lambda: each(usual_rows, None), lambda: each(rows, count))
    elif usual_rows and count is not None:
        kernel.f.either(is_whole, lambda: each(rows, None), lambda: each(rows, count))
    else:
        each(rows, count)


def _each_row(
    kernel: Kernel,
    indices: Sequence[int],
    first: Sequence[Value],
    rows: Integer,
    count: Value | None,
    end: Ending,
) -> None:
    axis, operands = len(first) - 2, kernel.program_operands()
    shared = kernel.compute_at(_invariant(kernel, indices, axis), {}, first, count)
    starts = {name: Variable(x.moved(x.offset(first)).start) for name, x in operands.items()}

    def turn(row: Integer) -> None:
        here = {name: x._replace(start=starts[name].get()) for name, x in operands.items()}
        end(row, kernel.viewing(here), shared, count)
        for name, x in here.items():
            starts[name].set(x.moved(x.strides[axis]).start)

    if isinstance(rows, int):
        for number in range(rows):
            turn(number)
    else:
        with kernel.f.loop(0, rows) as row:
            turn(row)


def _invariant(kernel: Kernel, indices: Sequence[int], axis: int) -> list[int]:
    """Those instructions whose values stay the same along an axis."""
    found: list[int] = []
    for index in indices:
        step = kernel.program.instructions[index]
        if step.op == "load":
            stays = kernel.operands[f"in{step.value}"].spec.strides[axis] == 0
        else:
            stays = step.op not in ("accumulator", "scatter") and set(step.args) <= set(found)
        found += [index] if stays else []
    return found


def _is_light(kernel: Kernel, indices: Sequence[int], axis: int) -> bool:
    """`axis` is the vectors'. Elements that lie apart on it take an instruction each."""
    if any(x.spec.strides[axis] is None for x in kernel.program_operands().values()):
        return False
    steps = (kernel.program.instructions[index] for index in indices)
    ops = [step.op for step in steps if step.op not in LEAVES]
    return len(ops) <= MOST_LIGHT_OPS and LIGHT_OPS.issuperset(ops)
