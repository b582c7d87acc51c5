"""Launches on arrays that the stream of the call's own framework does not look after."""

from collections.abc import Callable, Sequence

from fuseplan.runtime.arrays.meta import ArrayMeta, Framework
from fuseplan.runtime.devices import Device


def is_needed(framework: Framework, metas: Sequence[ArrayMeta]) -> bool:
    """Whether a GPU call has arrays of several frameworks, or of one with no current stream."""
    return not framework.has_streams or any(meta.framework is not framework for meta in metas)


def launch(
    queue: Callable[[], None],
    device: Device,
    stream: int,
    is_chosen: bool,
    metas: Sequence[ArrayMeta],
    used: object,
) -> None:
    """Call `queue` in order with each array's stream, and keep foreign arrays until it has run.

    A caller who has chosen the stream has seen to the frameworks' current ones.
    """
    from fuseplan.runtime.cuda import streams

    frameworks = {meta.framework for meta in metas}
    others = [meta.stream for meta in metas if meta.stream is not None]
    if not is_chosen:
        others += [each.current_stream(device) for each in frameworks if each.has_streams]
    with streams.ordered(device.ordinal, stream, others):
        queue()
    if not all(each.has_streams for each in frameworks):
        streams.keep_until_done(device.ordinal, stream, used)
