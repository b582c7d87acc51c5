"""`@operation` declares one of pygraph's methods: its parameters, results and meaning at once."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import fuseplan as fp
from fuseplan.compat.cudnn.enums import Word, data_type
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.dtypes import DType
from fuseplan.graph.node import Attrs
from fuseplan.layout import Shape, Strides, channels_last, dense_strides

# A parameter with one of these annotations takes a Tensor, and the function gets our tensor for it.
Computed: TypeAlias = fp.Tensor  # converted to the compute type
Stored: TypeAlias = fp.Tensor  # in its own type
# A function of the graph and a tensor. It is recorded as that tensor, and the one that it gave.
Callback: TypeAlias = Sequence[fp.Tensor]
CALLBACK_OPERAND = "_callback_operand"  # the kind of operation that makes the first
Results: TypeAlias = fp.Tensor | tuple[fp.Tensor, ...]


@dataclass(eq=False)
class Operation:
    """One call of a method."""

    kind: str
    name: str
    compute_data_type: Word
    arguments: Attrs
    results: list[Tensor | None]

    def operands(self) -> Iterator[Tensor]:
        for value in self.arguments.values():
            items = value if isinstance(value, list) else [value]
            yield from (item for item in items if isinstance(item, Tensor))


@dataclass
class Context:
    """What a declaration knows of the call that it lowers."""

    operation: Operation
    compute: DType
    reinterpret: Callable[
        [Tensor, Shape, Strides], fp.Tensor | None
    ]  # an input's memory, read anew
    producers: Mapping[Tensor, Operation]
    value: Callable[[Tensor], fp.Tensor]
    data_type: Callable[[Tensor], Word]

    def result_type(self, port: int) -> Word:
        result = self.operation.results[port]
        assert result is not None
        return self.data_type(result)

    def dims(self, port: int = 0) -> Shape:
        """Those that the program gave a result; () if it gave none."""
        result = self.operation.results[port]
        return tuple(result.dim) if result else ()

    def required_dims(self) -> Shape:
        if not self.dims():
            raise ValueError(f"{self.operation.name}: its result needs dims. Call set_dim on it.")
        return self.dims()


# The strides of a result that has none, from its shape.
Layout = Callable[[Operation, Shape], Strides]


def row_major(operation: Operation, shape: Shape) -> Strides:
    return dense_strides(shape)


def channels_innermost(operation: Operation, shape: Shape) -> Strides:
    return dense_strides(shape, channels_last(len(shape)))


def like_an_operand(operation: Operation, shape: Shape) -> Strides:
    """The first with these dims, gaps included."""
    alike = (x for x in operation.operands() if tuple(x.dim) == shape and all(x.stride))
    return next((tuple(x.stride) for x in alike), dense_strides(shape))


def by_falling_stride(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def in_order_of(strides: Sequence[int], shape: Shape) -> Strides:
    return dense_strides(shape, by_falling_stride(strides[: len(shape)]))


# The dims of a result whose operands are overridden, from its declared dims and from the call as
# declared and as overridden. None where those do not tell.
Resize = Callable[[Shape, Operation, Operation], Shape | None]

# If not all results exist: how many of the first ones do, or their places.
Count = Callable[[Attrs], int | list[int]]


@dataclass(frozen=True)
class Declaration:
    lower: Callable[..., Results]
    signature: inspect.Signature  # of the method
    operands: dict[str, bool]  # whether each is converted to the compute type
    ports: tuple[str, ...]  # the ends of its results' names
    given: tuple[str, ...]  # further results, which the program makes and passes in
    layout: Layout
    count: Count | None
    is_view: bool
    resizes: Mapping[str, Resize]  # for each port whose dims `lower` reads


DECLARED: dict[str, Declaration] = {}
_COMMON = {"compute_data_type": data_type.NOT_SET, "name": ""}


def operation(
    *ports: str,
    given: tuple[str, ...] = (),
    layout: Layout = like_an_operand,
    count: Count | None = None,
    is_view: bool = False,
    resizes: Mapping[str, Resize] | None = None,
    kind: str = "",
) -> Callable[[Callable[..., Results]], None]:
    """The function takes a Context, and then the method's parameters. The method ends with
    compute_data_type and name, unless the function gives them other places."""

    def register(lower: Callable[..., Results]) -> None:
        _, *parameters = inspect.signature(lower).parameters.values()
        taken = [parameter.name for parameter in parameters]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for name, default in _COMMON.items()
            if name not in taken
        ]
        notes = {parameter.name: str(parameter.annotation) for parameter in parameters}
        operands = {name: "Computed" in note for name, note in notes.items() if _is_tensor(note)}
        signature, name = inspect.Signature(parameters), kind or lower.__name__.strip("_")
        DECLARED[name] = Declaration(
            lower, signature, operands, ports, given, layout, count, is_view, resizes or {}
        )

    return register


def _is_tensor(annotation: str) -> bool:
    return any(alias in annotation for alias in ("Computed", "Stored", "Callback"))
