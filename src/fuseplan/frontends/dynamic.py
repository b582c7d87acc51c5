"""Plans for calls whose sizes keep changing, where no user has declared a `Dim`."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from fuseplan import layout
from fuseplan.dtypes import DType
from fuseplan.frontends.graph import Graph
from fuseplan.graph.calls import Tensor
from fuseplan.layout import Order, Shape, Strides
from fuseplan.planning.drafts import Draft
from fuseplan.planning.filters import Filters
from fuseplan.planning.loader import Loader
from fuseplan.planning.specializer import Specializer
from fuseplan.planning.vendors import Asking
from fuseplan.runtime import devices
from fuseplan.runtime.arrays.meta import ArrayMeta
from fuseplan.runtime.devices import Device
from fuseplan.runtime.executable import Executable
from fuseplan.symbolic import Sizes

LARGEST = 1 << 48  # that a size can be while it is a symbol

Extent = int | str  # a number, or the name of a size that varies


class Pattern(NamedTuple):
    """All that an input has in common with those of other sizes."""

    shape: tuple[Extent, ...]
    dtype: DType
    order: Order | None  # if it is dense
    strides: tuple[Extent, ...] | None  # if it is not
    alignment: int

    def declare(self, graph: Graph, name: str, sizes: Sizes) -> Tensor:
        def at(extents: Sequence[Extent]) -> list[int]:
            return [sizes[each] if isinstance(each, str) else each for each in extents]

        strides = None if self.strides is None else at(self.strides)
        shape, dtype = at(self.shape), self.dtype
        return graph.input(
            name, shape, dtype, layout=self.order, strides=strides, alignment=self.alignment
        )


def pattern_of(
    meta: ArrayMeta,
    alignment: int,
    axes: Sequence[str | None],
    steps: Sequence[str | None],
    sizes: dict[str, int],
) -> Pattern:
    """`axes` and `steps` name the sizes and strides that vary. Their values join `sizes`."""

    def named(names: Sequence[str | None], numbers: Sequence[int]) -> tuple[Extent, ...]:
        pairs = zip(names, numbers, strict=True)
        return tuple([name if name and sizes.setdefault(name, n) == n else n for name, n in pairs])

    shape, strides = meta.shape, meta.strides
    if not any(axes) and not any(steps):  # as with most, which are weights
        return Pattern(shape, meta.dtype, None, strides, alignment)
    if any(axes) and (order := _dense_order(shape, strides)):
        return Pattern(named(axes, shape), meta.dtype, order, None, alignment)
    steps = [name if step > 1 else None for name, step in zip(steps, strides, strict=True)]
    return Pattern(named(axes, shape), meta.dtype, None, named(steps, strides), alignment)


@functools.lru_cache(64)
def _dense_order(shape: Shape, strides: Strides) -> Order | None:
    """It is remembered, since the caches of a model's layers all grow alike."""
    order = layout.memory_order(shape, strides) or tuple(range(len(shape)))
    is_dense = layout.same_elements(shape, strides, layout.dense_strides(shape, order))
    return order if is_dense else None


class DynamicPlan:
    """It compiles a kernel when a size first needs it."""

    def __init__(
        self,
        trace: Callable[[Sizes], Graph],
        names: Sequence[str],
        device: Device,
        filters: Mapping[str, Hashable],
        is_exact: bool = False,
    ) -> None:
        target, maxima = devices.target_of(device), dict.fromkeys(names, LARGEST)
        parsed = Filters.parse(filters)
        self._specializer = Specializer(trace, maxima, target, parsed, Asking.FAVOURED, is_exact)
        self._loader, self._device = Loader(target), device

    def at(self, sizes: Sizes) -> tuple[Draft, Executable]:
        """A GraphError if the graph is not valid at these sizes."""
        draft = self._specializer.draft_at(sizes)
        return draft, self._loader.executable(draft, sizes, self._device)
