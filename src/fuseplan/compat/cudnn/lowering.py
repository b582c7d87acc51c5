"""Writes a description as our graph, and infers the dims, strides and types that it lacks."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import fuseplan as fp
from fuseplan.compat.cudnn import nibbles, ragged, scaling, views
from fuseplan.compat.cudnn.datatypes import PACKED, THEIRS, dtype_of, first_set
from fuseplan.compat.cudnn.description import NOT_SET, Description
from fuseplan.compat.cudnn.enums import Word, data_type, tensor_reordering
from fuseplan.compat.cudnn.errors import DuplicateUid, cudnnGraphNotSupportedError, translated
from fuseplan.compat.cudnn.operations import DECLARED, Context, Operation
from fuseplan.compat.cudnn.overrides import Override, Overrides
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.dtypes import BOOL, E5M2, FLOAT64, DType
from fuseplan.layout import Shape, Strides, ceil_div, is_dense
from fuseplan.scalar.casts import NARROW_FLOATS

WIDER_THAN_FLOAT = (data_type.DOUBLE, data_type.INT32, data_type.INT64)


class Variant(NamedTuple):
    """How one call differs from what the graph declares. Tensors are named by uid."""

    overrides: tuple[Override, ...] = ()
    alignments: tuple[tuple[int, int], ...] = ()
    packed: tuple[int, ...] = ()  # the booleans that have one bit each
    extents: tuple[tuple[int, int], ...] = ()  # the elements in each ragged tensor's buffer


class Lowered:
    """It completes a copy of the description, so the program's later changes do not reach it.

    `tensors` has the one that stands behind each of the graph's inputs, outputs and scalars.
    """

    def __init__(
        self,
        declared: Description,
        variant: Variant | None = None,
        reshaped: Collection[int] = (),
    ) -> None:
        _check_uids(declared)
        self.description = description = declared.copy()
        self.graph = fp.Graph()
        self.tensors: dict[str, Tensor] = {}
        self._values: dict[Tensor, fp.Tensor] = {}
        self._producers = {y: op for op in description.operations for y in op.results if y}
        self._reshaped: set[int] = set()

        overrides, alignments, self._packed, extents = variant or Variant()
        self._alignments, self._extents = dict(alignments), dict(extents)
        self._overrides = (
            Overrides(overrides, description, declared, reshaped) if overrides else None
        )

        for operation in description.operations:
            with translated(operation.name):
                self._lower(operation)
        if not self.graph.outputs:
            raise ValueError("the graph has no output. Call set_output(True) on a result.")

    def varied(self, variant: Variant) -> "Lowered":
        return Lowered(self.description, variant, self._reshaped)

    def _lower(self, operation: Operation) -> None:
        declared, arguments = DECLARED[operation.kind], dict(operation.arguments)
        values = [self._value(tensor) for tensor in operation.operands()]
        compute = self._compute_type(operation, values)

        def operand(tensor: object, is_computed: bool) -> object:
            if isinstance(tensor, list):
                return [operand(item, is_computed) for item in tensor]
            if not isinstance(tensor, Tensor):
                return tensor
            return _cast(
                self._values[tensor], compute if is_computed and compute is not BOOL else None
            )

        arguments |= {key: operand(arguments[key], flag) for key, flag in declared.operands.items()}
        if self._overrides:
            self._overrides.prepare(operation)
        context = Context(
            operation, compute, self._reinterpret, self._producers, self._value, self._data_type
        )
        returned = declared.lower(context, **arguments)
        results = returned if isinstance(returned, tuple) else (returned,)
        for tensor, value in zip(operation.results, results, strict=False):
            if tensor:
                self._define(operation, tensor, value)

    def _compute_type(self, operation: Operation, values: list[fp.Tensor]) -> DType:
        widest = data_type.DOUBLE if FLOAT64 in [x.dtype for x in values] else data_type.FLOAT
        given = self.description
        default = given.io_data_type if given.io_data_type in WIDER_THAN_FLOAT else widest
        word = first_set(operation.compute_data_type, given.compute_data_type, default)
        return dtype_of(word, operation.name)

    def _data_type(self, tensor: Tensor) -> Word:
        given = self.description
        default = given.intermediate_data_type if tensor.is_virtual else NOT_SET
        return first_set(tensor.data_type, default, given.io_data_type)

    def _dtype(self, tensor: Tensor, natural: Word = NOT_SET) -> DType:
        tensor.data_type = first_set(self._data_type(tensor), natural)
        if tensor.is_virtual and tensor.is_pass_by_value:
            raise ValueError(f"{tensor.label} cannot be both virtual and pass-by-value.")
        if tensor.vector_count > 1:
            raise cudnnGraphNotSupportedError.about(f"the vectorized {tensor.label}")
        is_reordered = tensor.reordering_type is not tensor_reordering.NONE
        if is_reordered and not scaling.is_tiled(tensor, self.description.operations):
            raise cudnnGraphNotSupportedError.about(f"the reordered {tensor.label}")
        if tensor.data_type in PACKED and (tensor.ragged_offset or tensor.is_pass_by_value):
            raise cudnnGraphNotSupportedError.about(f"the ragged or by-value 4-bit {tensor.label}")
        return dtype_of(tensor.data_type, tensor.label)

    def _name(self, tensor: Tensor) -> str:
        name = f"{tensor.name}#{tensor.uid}"
        name += f"/{len(self.tensors)}" if name in self.tensors else ""
        self.tensors[name] = tensor
        return name

    def _alignment(self, tensor: Tensor, dtype: DType) -> int:
        return max(dtype.size, self._alignments.get(tensor.uid, math.gcd(16, tensor.alignment)))

    def _extent(self, tensor: Tensor) -> int:
        return self._extents.get(tensor.uid) or ragged.span(tensor)

    # Inputs

    def _value(self, tensor: Tensor) -> fp.Tensor:
        if tensor not in self._values:
            self._values[tensor] = self._input(tensor)
        return self._values[tensor]

    def _input(self, tensor: Tensor) -> fp.Tensor:
        shape, strides = tuple(tensor.dim), tuple(tensor.stride)
        dtype = self._dtype(tensor)
        if tensor.is_virtual:
            raise ValueError(f"{tensor.label} is virtual, but no operation of this graph makes it.")
        if not shape or len(shape) != len(strides):
            raise ValueError(f"{tensor.label} has dims {shape} and strides {strides}. Set both.")
        if tensor.value is not None:
            return fp.full(shape, tensor.value, FLOAT64 if dtype.is_float else dtype)
        if tensor.is_pass_by_value:
            if math.prod(shape) != 1:
                raise ValueError(f"{tensor.label} is pass-by-value, but has dims {shape}.")
            return fp.full(shape, self.graph.scalar(self._name(tensor), dtype), dtype)
        if tensor.ragged_offset:
            memory = self._declare(tensor, (self._extent(tensor),), (1,))
            return ragged.padded(memory, tensor, self._value(tensor.ragged_offset))
        if tensor.data_type in PACKED:
            return nibbles.unpacked(self._declare(tensor, *nibbles.in_bytes(tensor)), tensor)
        if tensor.uid not in self._packed:
            return self._declare(tensor, shape, strides)

        count = _bits(tensor)
        bytes_ = self.graph.input(self._name(tensor), (ceil_div(count, 8), 1), "uint8", alignment=1)
        flags = (bytes_ & _bit_values()) != 0
        return views.from_flat_memory(flags.reshape(-1)[:count], shape, strides)

    def _reinterpret(self, tensor: Tensor, shape: Shape, strides: Strides) -> fp.Tensor | None:
        is_plain = not (
            tensor.is_pass_by_value or tensor.ragged_offset or tensor.uid in self._packed
        )
        if tensor in self._producers or tensor.data_type in PACKED or not is_plain:
            return None
        return self._declare(tensor, shape, strides)

    def _declare(self, tensor: Tensor, shape: Shape, strides: Strides) -> fp.Tensor:
        dtype = self._dtype(tensor)
        aligned = self._alignment(tensor, dtype)
        return self.graph.input(
            self._name(tensor), shape, dtype, strides=strides, alignment=aligned
        )

    # Results

    def _define(self, operation: Operation, tensor: Tensor, value: fp.Tensor) -> None:
        declared = DECLARED[operation.kind]
        is_index = (*declared.ports, *declared.given)[operation.results.index(tensor)] == "Index"
        if is_index or (declared.is_view and tensor.is_virtual):
            tensor.data_type = first_set(tensor.data_type, THEIRS[value.dtype])
        dtype = self._dtype(tensor, THEIRS[value.dtype] if tensor.is_virtual else NOT_SET)

        if self._overrides:
            self._overrides.follow(operation, tensor, value.shape)
        tensor.dim = tensor.dim or list(value.shape)
        if tuple(tensor.dim) != value.shape:
            self._reshaped.add(tensor.uid)
        tensor.stride = tensor.stride or list(declared.layout(operation, tuple(tensor.dim)))

        # Their results are rounded to their types, even those that are never stored.
        value = _fitted(value, tensor, operation)
        if tensor.data_type in PACKED:
            value = nibbles.rounded(value, tensor)
        elif dtype is E5M2 and value.dtype is not E5M2:  # theirs saturates
            largest = NARROW_FLOATS[E5M2].largest
            value = fp.cast(fp.clip(_cast(value, value.dtype.compute), -largest, largest), dtype)
        else:
            value = fp.cast(value, dtype) if dtype.is_half else _cast(value, dtype)
        self._values[tensor] = value
        if not tensor.is_virtual:
            self._output(tensor, value)

    def _output(self, tensor: Tensor, value: fp.Tensor) -> None:
        name, aligned = self._name(tensor), self._alignment(tensor, self._dtype(tensor))
        if tensor.data_type in PACKED:
            memory, strides = nibbles.packed(value, tensor), nibbles.in_bytes(tensor)[1]
            return self.graph.output(name, memory, strides=strides, alignment=aligned)
        if tensor.reordering_type is not tensor_reordering.NONE:
            memory = scaling.tiled(value, self._producers[tensor])
            return self.graph.output(name, memory, alignment=aligned)
        if offsets := tensor.ragged_offset:
            memory = ragged.packed(value, tensor, self._value(offsets), self._extent(tensor))
            return self.graph.output(name, memory, alignment=aligned)
        if tensor.uid not in self._packed:
            return self.graph.output(name, value, strides=tensor.stride, alignment=aligned)
        flags = fp.pad(views.flat_in_memory(value, tensor.stride), (0, -_bits(tensor) % 8))
        bytes_ = fp.where(flags.reshape(-1, 8), _bit_values(), 0).sum(1)
        return self.graph.output(name, fp.cast(bytes_, "uint8"), alignment=1)


def _cast(value: fp.Tensor, dtype: DType | None) -> fp.Tensor:
    return value if dtype in (None, value.dtype) else fp.cast(value, dtype)


def _fitted(value: fp.Tensor, tensor: Tensor, operation: Operation) -> fp.Tensor:
    """The program's dims may add or drop axes of size 1, or broadcast a pointwise result."""
    shape = tuple(tensor.dim)
    if [n for n in shape if n != 1] == [n for n in value.shape if n != 1]:
        return value if shape == value.shape else value.reshape(shape)
    if DECLARED[operation.kind].ports == ("OUT_0",):
        return fp.broadcast_to(value, shape)
    raise ValueError(
        f"{operation.name}: {tensor.label} has dims {shape}, but it gives {value.shape}."
    )


def _bits(tensor: Tensor) -> int:
    if not is_dense(tuple(tensor.dim), tuple(tensor.stride)):
        raise ValueError(f"{tensor.label} has gaps, so its buffer needs one byte a value.")
    return math.prod(tensor.dim)


def _bit_values() -> fp.Tensor:
    return 2 ** fp.arange(8, dtype="int32")


def _check_uids(description: Description) -> None:
    counts = Counter(tensor.uid for tensor in description.tensors)
    for uid in (uid for uid, count in counts.items() if count > 1):
        names = [tensor.name for tensor in description.tensors if tensor.uid == uid]
        raise DuplicateUid(f"the tensors {names} all have uid {uid}. Give each its own.")
