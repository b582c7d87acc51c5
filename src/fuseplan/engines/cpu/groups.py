"""The stretch that one group of a grouped product takes. See `Ends`."""

import math

from fuseplan.engines.cpu.expressions import stored_type
from fuseplan.engines.cpu.ir import Value, Variable
from fuseplan.engines.cpu.kernel import Kernel, Launch
from fuseplan.fusion.problems import Contraction


def add_ends(launch: Launch, problem: Contraction) -> None:
    if problem.ends:
        launch.operand("ends", problem.ends.access)
        launch.numbers(groups=problem.batch)


def matrices(problem: Contraction) -> int:
    """That tasks are made for. The rows past the last end count as one more group."""
    return math.prod(problem.batch) + bool(problem.ends and problem.ends.axis == "m")


def is_past_last(kernel: Kernel, group: Value) -> Value:
    return group.equals(kernel.number("groups"))


def stretch(kernel: Kernel, group: Value, size: Value) -> tuple[Value, Value]:
    """Its beginning and its end, in order and within `size`, whatever the array holds."""
    f, ends = kernel.f, kernel.operands["ends"]
    begin, end = Variable(f.constant(0)), Variable(f.constant(0))
    with f.loop(0, f.min(group + 1, kernel.number("groups"))) as earlier:
        given = f.load(stored_type(ends.spec.dtype), ends.pointer(ends.offset([earlier])))
        begin.set(end.get())
        end.set(f.max(end.get(), f.min(f.convert("sext", given, "i64"), size)))
    is_rest = is_past_last(kernel, group)
    return f.select(is_rest, end.get(), begin.get()), f.select(is_rest, size, end.get())
