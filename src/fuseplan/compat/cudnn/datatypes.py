"""Between the frontend's data types and ours."""

from fuseplan.compat.cudnn.enums import Word, data_type
from fuseplan.compat.cudnn.errors import cudnnGraphNotSupportedError
from fuseplan.dtypes import DType, find_dtype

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
}
THEIRS = {dtype: word for word, dtype in OURS.items()}
# These can be declared, and are refused when the graph is validated.
NARROW_FLOATS: dict[str, Word] = {
    "float8_e4m3fn": data_type.FP8_E4M3,
    "float8_e5m2": data_type.FP8_E5M2,
    "float8_e8m0fnu": data_type.FP8_E8M0,
    "float4_e2m1fn_x2": data_type.FP4_E2M1,
}


def _torch_to_cudnn_data_type(given: object) -> Word | None:
    """None if there is no such type."""
    dtype = find_dtype(given)
    return THEIRS[dtype] if dtype else NARROW_FLOATS.get(str(given).removeprefix("torch."))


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
