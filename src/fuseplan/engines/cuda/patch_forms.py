"""How the patch engines read a problem: as a 2-D convolution, or as its filter's gradient."""

import math
from typing import NamedTuple

from fuseplan.engines.cuda.expressions import STORED_TYPES
from fuseplan.engines.cuda.source import Launch
from fuseplan.engines.cuda.structs import Struct
from fuseplan.engines.programs import address_of
from fuseplan.fusion.problems import Access, Contraction
from fuseplan.graph.windows import Window
from fuseplan.layout import Shape, Strides, common_power_of_two, dense_strides, reach


class PatchForm(NamedTuple):
    """In the terms of the forward convolution."""

    problem: Contraction  # with one batch axis, the groups, and two windows
    is_gradient: bool
    images: int
    channels: int  # of each group
    windows: tuple[Window, ...]
    copies: dict[str, Strides]

    @property
    def groups(self) -> int:
        return self.problem.batch[0]

    @property
    def filters(self) -> int:
        """Of each group."""
        return self.problem.columns

    @property
    def columns(self) -> int:
        return self.groups * self.filters

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    def with_groups_as_columns(self) -> Contraction:
        """For the epilogue of a forward convolution."""
        axis = -1 if self.filters > 1 else 0
        body = self.problem.body.remap(lambda x: x.moved([*x.strides[1:-1], x.strides[axis]]))
        return self.problem._replace(batch=(), columns=self.columns, body=body)


def form_of(given: Contraction) -> PatchForm | str:
    if len(given.windows) not in (1, 2) or len(given.batch) > 1:
        return "it takes 1-D and 2-D convolutions only"
    problem, is_gradient = with_all_axes(given), given.k > given.m
    is_grouped = problem.batch[0] > 1
    images, copies = "ab" if is_gradient else "a", {}
    for name in images:
        access, shape = _as_image(*problem.operand(name), is_gradient)
        if is_grouped and not access.strides[0]:
            return "its groups share their input"
        if shape[0] * shape[-1] * access.dtype.size % 4:
            return "it takes an even number of 16-bit channels"
        if _vector_width(access, shape) * access.dtype.size < 4:
            copies[name] = _channels_last(given, name, is_gradient)
    if is_gradient:
        windows = tuple(window.turned() for window in problem.windows)
        return PatchForm(problem, True, problem.channels, problem.images, windows, copies)
    if is_grouped and problem.columns > 1:
        strides = (access.strides for access in problem.body.accesses)
        if any(steps[0] != problem.columns * steps[-1] for steps in strides):
            return "its groups' results do not lie side by side"
    return PatchForm(problem, False, problem.images, problem.channels, problem.windows, copies)


def with_all_axes(problem: Contraction) -> Contraction:
    """With one group if it has none, and an image of one row if it is 1-D."""
    rank, missing = len(problem.batch), 2 - len(problem.windows)

    def widened(access: Access) -> Access:
        head, tail = access.strides[: rank + 1], access.strides[rank + 1 :]
        return access.moved((0,) * (1 - rank) + head + (0,) * missing + tail)

    return problem._replace(
        batch=problem.batch or (1,),
        windows=(Window(1, 1, 1),) * missing + problem.windows,
        a=widened(problem.a),
        b=widened(problem.b),
        body=problem.body.remap(widened),
    )


def _as_image(access: Access, shape: Shape, is_gradient: bool) -> tuple[Access, Shape]:
    """Over (group, image, row, pixel, channel)."""
    order = (0, 4, 2, 3, 1) if is_gradient else range(5)
    return access.moved([access.strides[a] for a in order]), tuple(shape[a] for a in order)


def _vector_width(image: Access, shape: Shape) -> int:
    """0 if a pixel's channels do not make one run."""
    groups, channels = shape[0], shape[-1]
    group, *others, channel = image.strides
    if (channels > 1 and channel != 1) or (groups > 1 and group != channels):
        return 0
    aligned = min(16, image.base_alignment) // image.dtype.size
    return common_power_of_two(aligned, image.offset, groups * channels, *others)


def _channels_last(problem: Contraction, name: str, is_gradient: bool) -> Strides:
    rank, shape = len(problem.batch), problem.operand(name)[1]
    image, *spatial, channel = range(rank, len(shape))
    if is_gradient:
        image, channel = channel, image
    strides = dense_strides(shape, (image, *spatial, *range(rank), channel))
    return tuple(step if size > 1 else 0 for size, step in zip(shape, strides, strict=True))


def vector_width(form: PatchForm, name: str) -> int:
    """Of operand "a", or a gradient's "b", as it is read."""
    access, shape = _as_image(*form.problem.operand(name), form.is_gradient)
    if name in form.copies:
        return common_power_of_two(16 // access.dtype.size, shape[0] * shape[-1])
    return _vector_width(access, shape)


def add_operands(launch: Launch, form: PatchForm) -> None:
    """See images.cuh."""
    stored = STORED_TYPES[form.problem.a.dtype]
    for name, field in zip("ab", ("x", "dy" if form.is_gradient else "w"), strict=True):
        access, shape = form.problem.operand(name)
        launch.covers(*reach(shape, access.strides))
        base = [address_of(access)]
        if field == "w":
            type = f"Filter<{stored}>"
            launch.field(type, field, Struct(type, base=base, strides=access.strides))
            continue
        access, (groups, _, *sizes, channels) = _as_image(access, shape, form.is_gradient)
        type, sizes = f"Image<{stored}, {vector_width(form, name)}>", [*sizes, groups * channels]
        launch.field(type, field, Struct(type, base=base, strides=access.strides[1:4], sizes=sizes))
