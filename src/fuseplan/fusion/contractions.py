"""Writes matmul and the three convolutions as one kind of problem."""

import itertools
import math
from collections.abc import Sequence

from fuseplan.fusion import describe
from fuseplan.fusion.problems import (
    Access,
    Body,
    Contraction,
    Ends,
    Instruction,
    Problem,
    regroup,
)
from fuseplan.fusion.terms import tidy
from fuseplan.graph.node import Node
from fuseplan.graph.ops.contractions import CONV, MATMUL, WGRAD
from fuseplan.graph.ops.experts import GROUPED
from fuseplan.graph.windows import Window
from fuseplan.layout import ceil_div

SHORTEST_MATRIX = 128  # rows; with fewer, a 1x1 convolution's tiles are better off spanning images


def contractions(node: Node, a: Access, b: Access, body: Body) -> list[Problem]:
    """One problem; or for a strided data gradient, one for each phase of the stride."""
    if node.op is MATMUL:
        return [_simplified(_matmul(node, a, b, body))]
    groups, windows = node.attrs["groups"], node.attrs["windows"]
    left, right = (operand.shape for operand in node.inputs)

    def arranged(access: Access, shape: Sequence[int], first: int, last: int, split: int) -> Access:
        """Strides in the order (group, `first`, spatial..., `last`); groups divide axis `split`."""
        steps = access.strides
        group = steps[split] * (shape[split] // groups)
        return access.moved([group, steps[first], *steps[2:], steps[last]])

    if node.op is WGRAD:
        # The batch is summed over, and dy is the filter: stride and dilation trade places.
        turned = tuple(window.turned() for window in windows)
        a, b = arranged(a, left, 1, 0, split=1), arranged(b, right, 1, 0, split=1)
        body = body.remap(lambda access: arranged(access, node.shape, 1, 0, split=0))
        sizes = (left[1] // groups, right[1] // groups, left[0])
        return [_along_columns(_simplified(Contraction((groups,), *sizes, turned, a, b, body)))]

    a = arranged(a, left, 0, 1, split=1)
    b = arranged(b, right, *((0, 1) if node.op is CONV else (1, 0)), split=0)
    body = body.remap(lambda access: arranged(access, node.shape, 0, 1, split=1))
    sizes = (left[0], node.shape[1] // groups, left[1] // groups)
    problem = Contraction((groups,), *sizes, windows, a, b, body)
    return [_simplified(problem)] if node.op is CONV else _patchwise(problem) or _phases(problem)


def _matmul(node: Node, a: Access, b: Access, body: Body) -> Contraction:
    rank = len(node.shape)
    a, b = (access.moved((0,) * (rank - len(access.strides)) + access.strides) for access in (a, b))
    b = _transposed(b)
    *batch, rows, columns = node.shape
    return Contraction(tuple(batch), rows, columns, node.inputs[0].shape[-1], (), a, b, body)


def grouped(node: Node, a: Access, b: Access, ends: Access, body: Body) -> Contraction:
    (rows, depth), batch = node.inputs[0].shape, node.inputs[2].shape
    if node.op is GROUPED:
        a, b = a.moved([0, *a.strides]), _transposed(b)
        body = body.remap(lambda access: access.moved([0, *access.strides]))
        return Contraction(batch, rows, node.shape[1], depth, (), a, b, body, ends=Ends(ends, "m"))
    a, b = (_transposed(access.moved([0, *access.strides])) for access in (a, b))
    sizes = depth, node.shape[2], rows
    return _along_columns(Contraction(batch, *sizes, (), a, b, body, ends=Ends(ends, "k")))


def _transposed(access: Access) -> Access:
    return access.moved([*access.strides[:-2], access.strides[-1], access.strides[-2]])


def exchanged(matmul: Contraction) -> Contraction:
    """The same work, with M and N in each other's place."""
    constants = tuple(sorted("b" if name == "a" else "a" for name in matmul.constants))
    sizes = matmul._replace(images=matmul.columns, columns=matmul.images, constants=constants)
    return sizes._replace(a=matmul.b, b=matmul.a, body=matmul.body.remap(_transposed))


def _along_columns(problem: Contraction) -> Contraction:
    """A matmul whose result runs down its rows, with its operands exchanged."""
    *_, row, column = problem.body.outputs[0].strides
    return problem if problem.windows or row != 1 or column <= 1 else exchanged(problem)


def _patchwise(gradient: Contraction) -> list[Problem]:
    """The data gradient of windows that tile the image, as one matmul for each tap. The last
    axis's taps join the columns if they lie beside them, as in channels-last memory."""
    windows, a, b, body = gradient.windows, gradient.a, gradient.b, gradient.body
    is_tiling = all(w.size == w.count * w.taps and w[3:] == (w.taps, 1, 0) for w in windows)
    if not is_tiling or gradient.taps == 1:
        return []

    def by_taps(access: Access) -> Access:
        group, image, *spatial, column = access.strides
        positions = (w.stride * step for w, step in zip(windows, spatial, strict=True))
        return access.moved([group, *spatial, image, *positions, column])

    count, batch = len(windows), (*gradient.batch, *(w.taps for w in windows))
    a = a.moved([a.strides[0], *(0,) * count, *a.strides[1:]])
    group, column, *taps, channel = b.strides
    b = b.moved([group, *taps, column, *(0,) * count, channel])
    body, columns = body.remap(by_taps), gradient.columns
    steps = [(taps[-1], column), *((x.strides[count], x.strides[-1]) for x in body.accesses)]
    if all(tap == columns * step for tap, step in steps):
        batch, columns = (*batch[:-1], 1), columns * batch[-1]
    positions = tuple(Window(w.count, w.count, 1) for w in windows)
    sizes = gradient.images, columns, gradient.channels
    return [_simplified(Contraction(batch, *sizes, positions, a, b, body))]


def _phases(gradient: Contraction) -> list[Problem]:
    """A data gradient as forward convolutions over dy, the one with the most taps first.

    Elements that are a stride apart meet the same taps of the filter, in reverse order.
    """
    problems: list[Problem] = []
    for phases in itertools.product(*(range(min(w.stride, w.size)) for w in gradient.windows)):
        windows, b, body = [], gradient.b, gradient.body
        for axis, (w, phase) in enumerate(zip(gradient.windows, phases, strict=True), 2):
            taps = [t for t in range(w.taps) if (phase + w.before - t * w.dilation) % w.stride == 0]
            last, gap = max(taps, default=0), w.stride // math.gcd(w.stride, w.dilation)
            count = ceil_div(w.size - phase, w.stride)
            before = (last * w.dilation - phase - w.before) // w.stride
            windows.append(
                Window(w.count, count, len(taps), 1, gap * w.dilation // w.stride, before)
            )
            b = _sliced(b, axis, last, -gap)
            body = body.with_accesses([_sliced(x, axis, phase, w.stride) for x in body.accesses])
        problem = gradient._replace(windows=tuple(windows), b=b, body=body)
        problems.append(_simplified(problem) if problem.taps else _epilogue_alone(problem))
    return sorted(problems, key=lambda p: -p.k if isinstance(p, Contraction) else 0)


def _sliced(access: Access, axis: int, start: int, step: int) -> Access:
    strides = list(access.strides)
    strides[axis] *= step
    return access.moved(strides, by=start * access.strides[axis])


def _epilogue_alone(problem: Contraction) -> Problem:
    """A phase that no tap reaches: the sum is zero."""
    program = problem.body.program
    instructions = tuple(
        Instruction("number", step.dtype, value="0") if step.op == "accumulator" else step
        for step in program.instructions
    )
    body = problem.body._replace(program=program._replace(instructions=instructions))
    return describe.pointwise(problem.shape, body)


def _simplified(problem: Contraction) -> Contraction:
    """Collapse the batch, and turn a convolution that is really a matmul into one."""
    a, b = (tidy(*problem.operand(name)) for name in "ab")
    body = problem.body.remap(lambda access: tidy(access, problem.shape))
    problem = problem._replace(a=a, b=b, body=body)
    if not problem.windows and not problem.batch:
        return problem
    matmul = _as_matmul(problem)
    if matmul is not None:
        return matmul
    rank = len(problem.batch)
    accesses = [a, b, *body.accesses]
    (batch,), heads = regroup(problem.batch, accesses, range(rank))
    a, b, *rest = (
        old.moved(head.strides + old.strides[rank:])
        for head, old in zip(heads, accesses, strict=True)
    )
    return problem._replace(batch=batch, a=a, b=b, body=body.with_accesses(rest))


def _as_matmul(problem: Contraction) -> Contraction | None:
    windows, rank = problem.windows, len(problem.batch) + 1
    if any(w.is_padded or (w.taps > 1 and w.count > 1) for w in windows):
        return None
    spatial = list(zip(windows, problem.a.strides[rank:-1], strict=True))
    start = sum(-w.before * step for w, step in spatial)

    # Taps and channels must make one axis, in either order.
    sizes = (*(w.taps for w in windows), problem.channels)
    a_depth = problem.a.moved([*(w.dilation * step for w, step in spatial), problem.a.strides[-1]])
    b_depth = problem.b.moved(problem.b.strides[rank:])
    axes = describe.outermost_first(range(len(sizes)), b_depth)
    (depth,), (a_depth, b_depth) = regroup(sizes, [a_depth, b_depth], axes)
    if len(depth) > 1:
        return None

    # The innermost leading axis that b does not step along gives the rows; the rest are batch.
    lead = problem.shape[:-1]
    a = problem.a.moved([*problem.a.strides[:rank], *(w.stride * s for w, s in spatial)], by=start)
    b = problem.b.moved(problem.b.strides[: rank - 1] + (0,) * (len(windows) + 1))
    (batch,), (a, b, *rest) = regroup(lead, [a, b, *problem.body.accesses], range(len(lead)))
    if batch and not b.strides[-1]:
        rows, batch, b = batch[-1], batch[:-1], b.moved(b.strides[:-1])
    else:
        rows = 1
        a, *rest = (access.moved([*access.strides, 0]) for access in (a, *rest))
    if rows < min(problem.m, SHORTEST_MATRIX):
        return None

    a = a.moved(a.strides + (a_depth.strides or (0,)))
    b = b.moved([*b.strides, problem.b.strides[rank - 1], *(b_depth.strides or (0,))])
    pairs = zip(rest, problem.body.accesses, strict=True)
    body = problem.body.with_accesses(
        [new.moved(new.strides + old.strides[-1:]) for new, old in pairs]
    )
    return Contraction(batch, rows, problem.columns, math.prod(depth), (), a, b, body)
