"""Between the frontend's data types and ours."""

from fuseplan.compat.cudnn.enums import Word, data_type
from fuseplan.compat.cudnn.errors import cudnnGraphNotSupportedError
from fuseplan.dtypes import DType, find_dtype
from fuseplan.graph.ops.packing import find_kind

OURS: dict[Word, DType] = {
    data_type.FLOAT: DType.FLOAT32,
    data_type.DOUBLE: DType.FLOAT64,
    data_type.HALF: DType.FLOAT16,
    data_type.BFLOAT16: DType.BFLOAT16,
    data_type.INT8: DType.INT8,
    data_type.UINT8: DType.UINT8,
    data_type.INT32: DType.INT32,
    data_type.INT64: DType.INT64,
    data_type.BOOLEAN: DType.BOOL,
    data_type.FP8_E4M3: DType.FLOAT8_E4M3FN,
    data_type.FP8_E5M2: DType.FLOAT8_E5M2,
    data_type.FP8_E8M0: DType.FLOAT8_E8M0FNU,
}
THEIRS = {dtype: word for word, dtype in OURS.items()}
PACKED: dict[Word, str] = {data_type.FP4_E2M1: "float4_e2m1fn", data_type.INT4: "int4"}
OURS |= dict.fromkeys(PACKED, DType.UINT8)  # as they lie in memory
OURS[data_type.FAST_FLOAT_FOR_FP8] = DType.FLOAT32


def _torch_to_cudnn_data_type(given: object) -> Word | None:
    """None if there is no such type."""
    if dtype := find_dtype(given):
        return THEIRS.get(dtype)
    return next((word for word, kind in PACKED.items() if kind == find_kind(given)), None)


def _library_type(given: object) -> Word:
    """A data_type, from one or from any framework's dtype."""
    if given is None or isinstance(given, data_type):
        word: Word = given or data_type.NOT_SET
        return word
    found = _torch_to_cudnn_data_type(given)
    if found is None:
        raise TypeError(f"expected a cudnn.data_type or a framework's dtype, got {given!r}.")
    return found


def first_set(*words: Word) -> Word:
    return next((word for word in words if word is not data_type.NOT_SET), data_type.NOT_SET)


def dtype_of(word: Word, where: str) -> DType:
    if word is data_type.NOT_SET:
        raise ValueError(f"{where} has no data type. Set its own, or the graph's io_data_type.")
    if word not in OURS:
        raise cudnnGraphNotSupportedError.about(f"the data type {word.name} (of {where})")
    return OURS[word]
