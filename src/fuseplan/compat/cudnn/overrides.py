"""Carries one call's overridden shapes through to the tensors that it does not name."""

from collections.abc import Collection, Sequence

from fuseplan.compat.cudnn.description import Description
from fuseplan.compat.cudnn.operations import DECLARED, Operation, by_falling_stride
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.layout import Shape, Strides, dense_strides, memory_order

Override = tuple[int, Shape, Strides]  # for a uid


class Overrides:
    """Changes `description`, a copy of `declared`, as its operations are lowered in turn.

    A buffer's tensor changes only if it is named. A virtual one follows its operands, unless the
    program's dims for it could mean several things at the new sizes.
    """

    def __init__(
        self,
        overrides: Sequence[Override],
        description: Description,
        declared: Description,
        reshaped: Collection[int],
    ) -> None:
        """`reshaped` has the uids of the results whose dims are not what their operations give."""
        self._declared = dict(zip(description.operations, declared.operations, strict=True))
        self._named, self._reshaped = {uid for uid, _, _ in overrides}, reshaped
        by_uid = {tensor.uid: tensor for tensor in description.tensors}
        if unknown := self._named - by_uid.keys():
            raise ValueError(
                f"override_uids has {sorted(unknown)}, which no tensor of the graph has."
            )
        for uid, shape, strides in overrides:
            by_uid[uid].dim, by_uid[uid].stride = list(shape), list(strides)

    def prepare(self, operation: Operation) -> None:
        """Resize the results whose dims tell the operation what to do."""
        declaration = DECLARED[operation.kind]
        for port, tensor in zip(declaration.ports, operation.results, strict=False):
            resize = declaration.resizes.get(port)
            if resize and tensor and tensor.is_virtual and self._is_stale(operation, tensor):
                shape = resize(tuple(tensor.dim), self._declared[operation], operation)
                if shape is None:
                    raise _unknown_dims(operation, tensor)
                _resize(operation, tensor, shape)

    def follow(self, operation: Operation, tensor: Tensor, shape: Shape) -> None:
        """Give a result the shape that its operation has given."""
        if not self._is_stale(operation, tensor):
            return
        if tensor.uid in self._reshaped:
            raise _unknown_dims(operation, tensor)
        if tensor.is_virtual:
            _resize(operation, tensor, shape)
        elif tuple(tensor.dim) != shape:
            raise _unknown_dims(operation, tensor)

    def _is_stale(self, operation: Operation, tensor: Tensor) -> bool:
        pairs = zip(self._declared[operation].operands(), operation.operands(), strict=True)
        has_changed = any((old.dim, old.stride) != (new.dim, new.stride) for old, new in pairs)
        return has_changed and tensor.uid not in self._named


def _resize(operation: Operation, tensor: Tensor, shape: Shape) -> None:
    """It keeps its order of axes. A view's strides are inferred again, as they may have gaps."""
    dims, strides = tuple(tensor.dim), tuple(tensor.stride)
    tensor.dim, tensor.stride = list(shape), []
    if len(dims) == len(strides) == len(shape) and not DECLARED[operation.kind].is_view:
        order = memory_order(dims, strides) or by_falling_stride(strides)
        tensor.stride = list(dense_strides(shape, order))


def _unknown_dims(operation: Operation, tensor: Tensor) -> ValueError:
    operands = ", ".join(f"{x.dim} with strides {x.stride}" for x in operation.operands())
    return ValueError(
        f"{operation.name}: its operands are now {operands}, but {tensor.label} was declared with"
        f" dims {tensor.dim}. Add {tensor.uid} to override_uids, with this call's dims and strides."
    )
