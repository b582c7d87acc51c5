"""A traced function as text, which a framework can keep in its own graphs and files.

It is the stored form's list of ops, with no shapes: a size that varies is read from a tensor. The
transforms that a framework asks for are noted beside the ops, and applied when those are called.
"""

import functools
import itertools
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar

from fuseplan.graph import batching, decode, encode, gradients
from fuseplan.graph.attention.saved import reading, with_saved
from fuseplan.graph.calls import Tensor
from fuseplan.graph.graph import call_names
from fuseplan.graph.node import Attribute
from fuseplan.graph.ops.conversion import cast
from fuseplan.lazy import cached_property

Flat: TypeAlias = Callable[[list[Tensor]], Sequence[Tensor]]
Flags: TypeAlias = Sequence[bool]
T = TypeVar("T")


@dataclass(frozen=True)
class OpList:
    text: str

    @classmethod
    def of(
        cls,
        inputs: Sequence[Tensor],
        scalars: Sequence[Tensor],
        results: Sequence[Tensor],
        options: Mapping[str, Attribute],
    ) -> Self:
        """From a trace, with the options of `Graph.build`."""
        names = call_names(results)
        data = {
            "version": encode.VERSION,
            "inputs": [x.node.attrs["name"] for x in (*inputs, *scalars)],
            "ops": [encode.entry(call, names) for call in names],
            "outputs": [encode.plain(result, names) for result in results],
            "options": options,
            "transforms": [],
        }
        return cls(json.dumps(data, allow_nan=False, default=_plain))

    @cached_property
    def _data(self) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(self.text)
        decode.check_version(data["version"])
        return data

    @property
    def options(self) -> dict[str, Attribute]:
        return dict(self._data["options"])

    @property
    def ops(self) -> list[str]:
        return [entry["op"] for entry in self._data["ops"]]

    @property
    def transforms(self) -> list[list[Attribute]]:
        """Each is a name and its parameters, the innermost first."""
        return list(self._data["transforms"])

    def __repr__(self) -> str:
        names = [name for name, *_ in reversed(self.transforms)]
        return " of ".join([*names, " ".join(dict.fromkeys(self.ops)) or "identity"])

    def __call__(self, inputs: Sequence[Tensor], scalars: Sequence[object]) -> list[Tensor]:
        def function(tensors: list[Tensor]) -> Sequence[Tensor]:
            given = dict(zip(self._data["inputs"], (*tensors, *scalars), strict=True))
            wires = decode.wired(given, self._data["ops"])
            return [wires.find(name) for name in self._data["outputs"]]

        transformed: Flat = function
        for name, *parameters in self.transforms:
            transformed = functools.partial(TRANSFORMS[name], transformed, *parameters)
        return list(transformed(list(inputs)))

    def with_transforms(self, *transforms: Sequence[Attribute]) -> "OpList":
        return OpList(json.dumps(self._data | {"transforms": transforms}))

    def then(self, name: str, *parameters: Attribute) -> "OpList":
        """With one more of `TRANSFORMS`."""
        return self.with_transforms(*self.transforms, (name, *parameters))

    def saving(self, results: Sequence[Tensor]) -> "OpList":
        """With what backward should not compute again as further results, given a trace's."""
        _, places = with_saved(results)
        return self.then("saving", places) if places else self

    @property
    def saved(self) -> list[int]:
        """The places of the results that its derivatives take, after its inputs."""
        match self.transforms:
            case [*_, ["saving", places]]:
                return list(places)
        return []

    def derivative(self, name: str, *flags: Flags) -> "OpList":
        """Its "gradient" or its "tangent"."""
        return self.with_transforms(
            *self.transforms[: -1 if self.saved else None], (name, len(self.saved), *flags)
        )

    def transposed(self, wanted: Flags, seeded: Flags) -> "tuple[OpList, int] | None":
        """If this is a tangent: the gradient that is its transpose in the wanted inputs, and the
        number of first inputs that the two share."""
        match self.transforms:
            case [*earlier, ["tangent", saved, moving, moved]]:
                count = len(moving) + saved
                if not any(wanted[:count]):
                    pairs = (wanted[count:], moving), (seeded, moved)
                    flags = ([*map(bool, spread(*pair))] for pair in pairs)
                    return self.with_transforms(*earlier, ("gradient", saved, *flags)), count
        return None


def _plain(option: Attribute) -> Hashable:
    return option.__index__() if hasattr(option, "__index__") else tuple(sorted(option))


def pulled_back(
    function: Flat, saved: int, wanted: Flags, seeded: Flags, tensors: list[Tensor]
) -> list[Tensor]:
    """The wanted inputs' gradients. It takes the inputs, the saved results and the seeds."""
    count = len(wanted)
    inputs, kept, seeds = tensors[:count], tensors[count : count + saved], tensors[count + saved :]
    inputs, results, places = _traced(function, inputs, wanted, saved)
    found = gradients.gradient(
        [*itertools.compress(results, seeded)], seeds, [*itertools.compress(inputs, wanted)]
    )
    return reading(found, [results[place] for place in places], kept)


def spread(items: Sequence[T], flags: Flags) -> list[T | None]:
    """The items where the flags are set, and None elsewhere."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def _pushed_forward(
    function: Flat, saved: int, moving: Flags, moved: Flags, tensors: list[Tensor]
) -> Sequence[Tensor]:
    """The moved results' tangents. It takes the inputs, the saved results and the tangents."""
    inputs, tangents = tensors[: len(moving)], tensors[len(moving) + saved :]
    inputs, results, _ = _traced(function, inputs, moving, saved)
    results, inputs = [*itertools.compress(results, moved)], [*itertools.compress(inputs, moving)]
    return gradients.tangents(results, inputs, tangents)


def _traced(
    function: Flat, inputs: Sequence[Tensor], active: Flags, saved: int
) -> tuple[list[Tensor], list[Tensor], list[int]]:
    # In a larger graph, one input may be another, or be computed from it.
    are_apart = len({x.node for x in inputs if not x.node.inputs}) == len(inputs)
    pairs = zip(inputs, active, strict=True)
    variables = [gradients.variable(x) if is_so and not are_apart else x for x, is_so in pairs]
    results = list(function(variables))
    return variables, *(with_saved(results) if saved else (results, []))


def _narrowed(function: Flat, types: Mapping[str, str], inputs: list[Tensor]) -> list[Tensor]:
    return [cast(y, types[y.dtype]) if y.dtype in types else y for y in function(inputs)]


# Each takes a function, its own parameters, and the tensors of the call.
TRANSFORMS: dict[str, Callable[..., Sequence[Tensor]]] = {
    "gradient": pulled_back,
    "tangent": _pushed_forward,
    "vmap": lambda function, is_batched, inputs: batching.vmapped(function, inputs, is_batched),
    "saving": lambda function, places, inputs: with_saved(function(inputs))[0],
    "cast": _narrowed,
}
