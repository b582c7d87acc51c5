"""The half of pygraph that describes a graph: its tensors and operations."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from typing import NoReturn, SupportsIndex, cast

from fuseplan.compat.cudnn import attention as attention
from fuseplan.compat.cudnn import attention_fp8 as attention_fp8
from fuseplan.compat.cudnn import buffers, contractions, enums
from fuseplan.compat.cudnn import experts as experts
from fuseplan.compat.cudnn import norms as norms
from fuseplan.compat.cudnn import pointwise as pointwise
from fuseplan.compat.cudnn import resampling as resampling
from fuseplan.compat.cudnn import rope as rope
from fuseplan.compat.cudnn import scaling as scaling
from fuseplan.compat.cudnn import views as views
from fuseplan.compat.cudnn.datatypes import THEIRS, _library_type
from fuseplan.compat.cudnn.description import Description
from fuseplan.compat.cudnn.enums import Word
from fuseplan.compat.cudnn.errors import cudnnGraphNotSupportedError, translated
from fuseplan.compat.cudnn.keywords import also_named
from fuseplan.compat.cudnn.operations import CALLBACK_OPERAND, DECLARED, Operation
from fuseplan.compat.cudnn.tensors import Tensor, integers
from fuseplan.dtypes import DTypeLike
from fuseplan.graph.node import Attrs
from fuseplan.layout import dense_strides
from fuseplan.runtime import devices
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array
from fuseplan.runtime.devices import CPU, Device

UNCOVERED = {
    "this form of attention": "sdpa_mxfp8 sdpa_mxfp8_backward scaled_dot_product_flash_attention"
    " scaled_dot_product_flash_attention_backward",
}
# The results that out_dims knows by other names.
SHORT_PORTS = {"INV_VARIANCE": "inv_var", "_sum_output": "sum", "_sq_sum_output": "sq_sum"}


class Builder:
    def __init__(self, description: Description) -> None:
        self._description = description
        self._device: Device | None = None  # of the arrays that tensors were made like
        self._templates: dict[int, tuple[Array, Tensor]] = {}  # arrays given as operands, by id
        self._callbacks: list[tuple[Operation, str, Callable[..., object]]] = []  # not yet called

    def tensor(
        self,
        dim: Iterable[SupportsIndex],
        stride: Iterable[SupportsIndex] | None = None,
        data_type: DTypeLike = None,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: Tensor | None = None,
        reordering_type: Word | None = None,
        name: str = "",
        uid: int | None = -1,
    ) -> Tensor:
        """Strides count elements, and are row-major by default."""
        dim = integers(dim)
        stride = integers(dense_strides(tuple(dim)) if stride is None else stride)
        found = Tensor(name, dim, stride, _library_type(data_type), is_virtual=bool(is_virtual))
        found.set_is_pass_by_value(is_pass_by_value).set_ragged_offset(ragged_offset)
        self._description.add(found.set_reordering_type(reordering_type))
        return found if uid in (None, -1) else found.set_uid(uid)

    @also_named(template="input")
    def tensor_like(self, input: Array, name: str = "", is_virtual: bool = False) -> Tensor:
        """Beside a GPU, one element in host memory is pass-by-value."""
        if isinstance(input, Tensor):
            copy = dataclasses.replace(input, name=name, uid_assigned=False, is_virtual=is_virtual)
            return self._description.add(copy)

        with translated("tensor_like"):
            form = buffers.read("the array", input).meta
        if form is None:
            raise TypeError("tensor_like takes an array or a tensor, not an address.")
        is_number = form.device == CPU and math.prod(form.shape) == 1
        self._device = self._device if is_number else form.device
        dtype = getattr(input, "dtype", None)
        word = _library_type(dtype) if dtype is not None else THEIRS[form.dtype]
        by_value = is_number and not devices.why_no_gpu()
        dim, stride = form.shape or [1], form.strides or [1]
        return self.tensor(dim, stride, word, is_virtual, by_value, name=name)

    def tensor_scalar(self, value: float, scalar_type: Word, name: str = "") -> Tensor:
        """A number that is stored in the graph, and needs no buffer."""
        if not isinstance(value, int | float):
            raise TypeError(f"tensor_scalar takes a number, got {value!r}.")
        dtype = (
            "float32" if isinstance(value, float) else "int32" if abs(value) < 2**31 else "int64"
        )
        found = self.tensor([1], [1], dtype, is_pass_by_value=True, name=name)
        found.value = value
        found.scalar_type = enums.checked(scalar_type, enums.scalar_type, "scalar_type")
        return found

    def _operand(self, given: object, name: str, may_be_number: bool = False) -> object:
        """An array stands for a tensor like it."""
        if isinstance(given, list | tuple):
            return [self._operand(x, f"{name}.{n}", may_be_number) for n, x in enumerate(given)]
        if may_be_number and isinstance(given, int | float):
            return given
        if isinstance(given, Tensor) and given.on_claim != self._description._claim:
            raise ValueError(f"{name}: {given.label} is another graph's. Use tensor_like on it.")
        if given is None or isinstance(given, Tensor):
            return given
        if adapters.framework_of(given) is None:
            raise TypeError(f"{name} takes a tensor, got {given!r:.60}.")
        if id(given) not in self._templates:
            self._templates[id(given)] = given, self.tensor_like(given, name)
        return self._templates[id(given)][1]

    def _record(self, kind: str, args: tuple[object, ...], kwargs: Attrs) -> Operation:
        declared, operations = DECLARED[kind], self._description.operations
        out_dims = _by_place(kwargs.pop("out_dims", None), declared.ports)
        if kind in contractions.CONVOLUTIONS:
            args, kwargs = contractions.with_two_paddings(args, kwargs)
        try:
            bound = declared.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{kind}: {error}") from None
        bound.apply_defaults()

        arguments = {
            k: list(v) if isinstance(v, list | tuple) else v for k, v in bound.arguments.items()
        }
        name = str(arguments.pop("name") or f"{kind}.{len(operations)}")
        compute = _library_type(arguments.pop("compute_data_type"))
        callbacks: Attrs = {}
        for place, (key, parameter) in enumerate(declared.signature.parameters.items()):
            note, port = str(parameter.annotation), place if place < len(args) else key
            if "Callback" in note:
                callbacks[key], arguments[key] = arguments[key], None
            elif key in declared.operands:
                if arguments[key] is None and parameter.default is not None:
                    raise TypeError(f"{kind}: {key} takes a tensor, got None.")
                arguments[key] = self._operand(arguments[key], f"{name}::{port}", "float" in note)
        given = [self._operand(arguments.pop(key), f"{name}::{key}") for key in declared.given]

        count = declared.count(arguments) if declared.count else len(declared.ports)
        present = range(count) if isinstance(count, int) else count
        names = (name + ("" if port[0] == "_" else "::") + port for port in declared.ports)
        results = [
            self._description.add(Tensor(each, is_virtual=True)) if place in present else None
            for place, each in enumerate(names)
        ]
        for place, result in enumerate(results):
            if result and place in out_dims:
                result.set_dim(out_dims[place])
        results += cast(list[Tensor | None], given)
        operations.append(Operation(kind, name, compute, arguments, results))
        self._callbacks += [(operations[-1], key, x) for key, x in callbacks.items() if x]
        return operations[-1]

    def _completed(self) -> Description:
        """Callbacks run only now. Their operations go before the one that took them."""
        operations = self._description.operations
        while self._callbacks:
            operation, key, callback = self._callbacks.pop(0)
            place, count = operations.index(operation), len(operations)
            (operand,) = self._record(CALLBACK_OPERAND, (), {"name": operation.name}).results
            result = callback(self, operand)
            if not isinstance(result, Tensor):
                raise TypeError(f"{operation.name}: {key} must give a tensor, got {result!r:.60}.")
            operation.arguments[key] = [operand, result]
            operations[place:] = operations[count:] + operations[place:count]
        return self._description

    def __repr__(self) -> str:
        return json.dumps(self._completed().to_json(), indent=1)


def _by_place(
    out_dims: Iterable[SupportsIndex] | dict[str, Iterable[SupportsIndex]] | None,
    ports: tuple[str, ...],
) -> dict[int, Iterable[SupportsIndex]]:
    """The dims of the first result, or a dict of them by the results' names."""
    if not isinstance(out_dims, dict):
        return {} if out_dims is None else {0: out_dims}
    places = {SHORT_PORTS.get(port, port).lower(): place for place, port in enumerate(ports)}
    places["out_0"] = 0
    if unknown := [port for port in out_dims if port.lower() not in places]:
        raise TypeError(f"out_dims has {unknown}, but the results are {list(places)}.")
    return {places[port.lower()]: dims for port, dims in out_dims.items()}


def _method(kind: str) -> Callable[..., object]:
    def method(
        self: Builder, *args: object, **kwargs: object
    ) -> Tensor | list[Tensor | None] | None:
        results = self._record(kind, args, kwargs).results[: len(DECLARED[kind].ports)]
        return results[0] if len(results) == 1 else list(results)

    method.__name__, method.__doc__ = kind, f"{kind}{DECLARED[kind].signature}"
    return method


def _refusal(feature: str) -> Callable[..., NoReturn]:
    def method(*args: object, **kwargs: object) -> NoReturn:
        raise cudnnGraphNotSupportedError.about(feature)

    return method


for _kind in DECLARED.keys() - {CALLBACK_OPERAND}:
    setattr(Builder, _kind, _method(_kind))
for _feature, _kinds in UNCOVERED.items():
    for _kind in _kinds.split():
        setattr(Builder, _kind, _refusal(f"{_feature} ({_kind})"))
