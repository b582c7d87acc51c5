"""The table of `Plan.profile`, for a compiled model."""

from collections.abc import Callable

from fuseplan.frontends.pytorch import region
from fuseplan.frontends.pytorch.frozen import Planned
from fuseplan.planning import profiles
from fuseplan.planning.loader import Loader
from fuseplan.planning.profiles import KernelTime, Profile
from fuseplan.runtime.arrays.meta import Pack
from fuseplan.runtime.devices import target_of
from fuseplan.runtime.executable import Call


def profile(model: Callable[..., object], /, *args: object, **kwargs: object) -> Profile:
    """Call a compiled model, or any function that calls some, once. Gives the time of each of our
    kernels that this ran, beside its floor, the largest first."""
    measured: dict[Call, Profile] = {}
    times: list[KernelTime] = []

    def observe(planned: Planned, inputs: Pack) -> None:
        call, draft, sizes = planned
        if call not in measured:
            device = inputs.metas.each[0].device
            measured[call] = profiles.measure(
                Loader(target_of(device)), draft, sizes, device, inputs
            )
        times.extend(measured[call])

    region.observers.append(observe)
    try:
        model(*args, **kwargs)
    finally:
        region.observers.remove(observe)
    return Profile(times)
