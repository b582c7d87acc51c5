"""The frontend's enumerations, with its numbers."""

import enum
from typing import Any


class Word(enum.Enum):
    def __int__(self) -> int:
        return int(self.value)

    def __repr__(self) -> str:
        return str(self)


KINDS: dict[str, type[Word]] = {}


def _words(name: str, members: str, start: int = 0) -> Any:
    """A member named "-" only takes up its number. Type checkers cannot see the members."""
    numbered = [(word, n) for n, word in enumerate(members.split(), start) if word != "-"]
    KINDS[name] = Word(name, numbered, module=__name__)  # type: ignore[call-arg, assignment]
    return KINDS[name]


data_type = _words(
    "data_type",
    """NOT_SET FLOAT DOUBLE HALF INT8 INT32 INT8x4 UINT8 UINT8x4 INT8x32 BFLOAT16 INT64 BOOLEAN -
    FP8_E4M3 FP8_E5M2 FAST_FLOAT_FOR_FP8 FP8_E8M0 FP8_E5M3 FP4_E2M1 INT4""",
)
heur_mode = _words("heur_mode", "A B FALLBACK OPENSOURCE")
build_plan_policy = _words("build_plan_policy", "HEURISTICS_CHOICE ALL")
reduction_mode = _words(
    "reduction_mode", "NOT_SET ADD MUL MIN MAX AMAX AVG NORM1 NORM2 MUL_NO_ZEROS"
)
norm_forward_phase = _words("norm_forward_phase", "NOT_SET INFERENCE TRAINING")
scalar_type = _words("scalar_type", "RUNTIME_PARAM COMPILE_TIME_CONST")
reshape_mode = _words("reshape_mode", "VIEW_ONLY LOGICAL", 1)
convolution_mode = _words("convolution_mode", "CONVOLUTION CROSS_CORRELATION", 1)
tensor_reordering = _words("tensor_reordering", "NONE INT8x32 F16x16 F8_128x4")
moe_grouped_matmul_mode = _words("moe_grouped_matmul_mode", "NONE GATHER SCATTER COMBINE")
diagonal_alignment = _words("diagonal_alignment", "TOP_LEFT BOTTOM_RIGHT")
cuda_graph_retention = _words("cuda_graph_retention", "PER_GRAPH NONE")
attention_implementation = _words("attention_implementation", "AUTO COMPOSITE UNIFIED")
resample_mode = _words(
    "resample_mode", "AVGPOOL_EXCLUDE_PADDING AVGPOOL_INCLUDE_PADDING BILINEAR NEAREST MAXPOOL", 1
)
padding_mode = _words("padding_mode", "EDGE_VAL_PAD NEG_INF_PAD ZERO_PAD", 1)
numerical_note = _words(
    "numerical_note",
    """TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD
    WINOGRAD_TILE_4x4 WINOGRAD_TILE_6x6 WINOGRAD_TILE_13x13 STRICT_NAN_PROP""",
    1,
)
behavior_note = _words(
    "behavior_note",
    """RUNTIME_COMPILATION REQUIRES_FILTER_INT8x32_REORDER REQUIRES_BIAS_INT8x32_REORDER
    SUPPORTS_CUDA_GRAPH_NATIVE_API CUBLASLT_DEPENDENCY""",
    1,
)
knob_type = _words(
    "knob_type",
    """NOT_SET SWIZZLE TILE_SIZE EDGE MULTIPLY SPLIT_K_BUF TILEK STAGES REDUCTION_MODE SPLIT_K_SLC
    IDX_MODE SPECFILT KERNEL_CFG WORKSPACE TILE_CGA_M TILE_CGA_N BLOCK_SIZE OCCUPANCY
    ARRAY_SIZE_PER_THREAD SPLIT_COLS TILE_ROWS TILE_COLS LOAD_SIZE CTA_COUNT STREAM_K SPLIT_P_SLC
    TILE_M TILE_N WARP_SPEC_CFG SWAP_AB INPUT_TMA_ENABLE OUTPUT_TMA_ENABLE TILE_CGA""",
)


def checked(value: object, kind: type[Word], name: str) -> Word:
    if not isinstance(value, kind):
        raise TypeError(f"{name} takes a cudnn.{kind.__name__}, got {value!r}.")
    return value
