"""Finds the gathers that pick whole vectors, as an embedding does.

Such a gather's `value` becomes the vector's width. Its position is then read as if it were
broadcast, so that all of a vector's elements have the index of the first, which is computed once.
"""

from collections.abc import Sequence

from fuseplan.engines import programs
from fuseplan.engines.programs import Mode
from fuseplan.fusion.problems import POSITION, Access, Body, Given
from fuseplan.layout import common_power_of_two


def in_vectors(body: Body, modes: Sequence[Mode], axis: int, width: int) -> tuple[Body, list[Mode]]:
    """For a kernel whose vectors start at multiples of `width` along an axis."""
    steps, modes = list(body.program.instructions), list(modes)
    if width == 1 or "gather" not in body.features:
        return body, modes
    found = {n: _index(body, n, axis, width) for n, step in enumerate(steps) if step.op == "gather"}
    indices = {number: index for number, index in found.items() if index}

    # The steps from a position to its gathers must serve nothing else.
    inside = {*indices, *(each for index in indices.values() for each in index)}
    needed = {arg for number, step in enumerate(steps) if number not in inside for arg in step.args}
    needed.update(body.program.results)
    needed.update(steps[index[-2]].args[1] for index in indices.values())
    shared = {index[-1] for index in indices.values() if not needed.isdisjoint(index)}
    for number, (*_, position) in indices.items():
        if position not in shared:
            steps[number] = steps[number]._replace(value=width)
            modes[steps[position].value] = Mode.BROADCAST
    return body._replace(program=body.program._replace(instructions=tuple(steps))), modes


def _index(body: Body, gather: int, axis: int, width: int) -> tuple[int, ...]:
    """The steps of min(max(position + row, low), high), from the last to the position; or none, if
    that is not aligned to vectors. See `index_terms`."""
    steps = body.program.instructions
    table, capped = steps[gather].args
    raised, high = steps[capped].args
    total, low = steps[raised].args
    position, row = steps[total].args
    if steps[position].op != "load" or steps[gather].dtype.size * width < 4:
        return ()
    start, memory = body.inputs[steps[position].value], body.scalars[steps[table].value]
    assert isinstance(memory, Access) and start.buffer == POSITION
    loads = (steps[n] for n in programs.needed(body.program, [row]) if steps[n].op == "load")
    if start.strides[axis] != 1 or any(body.inputs[load.value].strides[axis] for load in loads):
        return ()
    others = (*start.strides[:axis], *start.strides[axis:][1:])
    sizes = (start.offset, *others, *_pitches(body, row), _given(body, low), _given(body, high) + 1)
    is_aligned = memory.base_alignment >= min(16, width * memory.dtype.size)
    fits = is_aligned and common_power_of_two(width, *sizes) == width
    return (capped, raised, total, position) if fits else ()


def _pitches(body: Body, row: int) -> list[int]:
    """Of a sum of indices, each times its pitch."""
    step = body.program.instructions[row]
    if step.op == "add":
        return [pitch for part in step.args for pitch in _pitches(body, part)]
    return [_given(body, step.args[1])]


def _given(body: Body, number: int) -> int:
    scalar = body.scalars[body.program.instructions[number].value]
    assert isinstance(scalar, Given)
    return scalar.value
