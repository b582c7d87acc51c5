"""ATen's products of FP8, of int8 and int4 weights and of groups, and the ops around them."""

import functools

import numpy as np
import torch

import fuseplan as fp
from fuseplan.dtypes import FLOAT32, INT32, INT64, as_dtype
from fuseplan.frontends.pytorch import internals
from fuseplan.frontends.pytorch.lowering import Lowerings, aten
from fuseplan.frontends.pytorch.promotion import Value, converted
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import fail
from fuseplan.layout import ceil_div

BLOCK = 128  # of FP8 values that share a scale
MOST_BINS = 1024
INT4_PANELS = (64, 32)  # rows that are packed together, with AVX-512 and with AVX2


def _scaled(x: Tensor, scales: Tensor) -> Tensor:
    """Their shape tells whether they are for the tensor, its rows, its columns or its blocks."""
    if scales.dtype is not FLOAT32:
        raise fail("its scales lie in the tiles of Blackwell's tensor cores.")
    if all(size == 1 for size in scales.shape):
        return fp.dequantize(x, scales)
    pairs = [*zip(x.shape, scales.shape, strict=True)]
    if all(count in (1, size) for size, count in pairs):
        return fp.dequantize(x, scales)
    if any(count not in (size, ceil_div(size, BLOCK)) for size, count in pairs):
        raise fail(f"scales of shape {scales.shape} are padded, or for other blocks than {BLOCK}.")
    return fp.dequantize(x, scales, [1 if count == size else BLOCK for size, count in pairs])


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_result is not None:
        raise fail("scale_result means something else on each device.")
    y = _scaled(a, scale_a) @ _scaled(b, scale_b)
    return fp.cast(y if bias is None else y + bias, as_dtype(out_dtype or a.dtype, "out_dtype"))


def _grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The operand with two axes is the one that the groups cut."""
    if bias is not None:
        raise fail("it takes no bias.")
    if offs is None:
        return fp.matmul(a, b, out_dtype)
    if a.ndim == b.ndim:
        return fp.grouped_matmul_wgrad(a.T, b, offs, out_dtype)
    if a.ndim == 2:
        return fp.grouped_matmul(a, b, offs, out_dtype)
    return fp.grouped_matmul(b.T, a.mT, offs, out_dtype).T


def _int8_mm(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return fp.matmul(x, fp.cast(w, x.dtype).T, FLOAT32) * scales


@functools.cache
def _int4_panel() -> int | None:
    """PyTorch's layout for the CPU depends on the processor, so it is read off an example. In the
    one that we take, a panel's first half of rows has the low halves of the bytes at each k."""
    with internals.without_modes():
        codes = torch.arange(128 * 32, dtype=torch.int32, device="cpu").reshape(128, 32) ** 2 % 251
        codes %= 16
        packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1).flatten().tolist()
        for panel in INT4_PANELS:
            low, high = codes.reshape(-1, 2, panel // 2, 32).mT.unbind(1)
            if (low + 16 * high).flatten().tolist() == packed:
                return panel
    return None


def _int4_mm(x: Tensor, w: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    panel, (n, k) = _int4_panel(), (w.shape[0], x.shape[1])
    if not panel or n % panel:
        raise fail("its weights are not packed in whole panels of a kind that we know.")
    # The columns stay in the order of the bytes until the end, so each panel is read as it lies.
    panels, half = n // panel, panel // 2
    codes = fp.unpack(w.reshape(panels, k // group, group, half, 1), "uint4")
    both = fp.cast(scales_and_zeros, FLOAT32).reshape(k // group, panels, 1, 2, half, 2)
    scales, zeros = (both[..., at].transpose((1, 0, 2, 4, 3)) for at in (0, 1))
    weights = (fp.cast(codes, FLOAT32) - 8) * scales + zeros
    y = fp.cast(x, FLOAT32) @ weights.reshape(panels, k, panel)
    return y.reshape(panels, x.shape[0], half, 2).transpose((1, 0, 3, 2)).reshape(x.shape[0], n)


def _shifted(x: Tensor, bits: Value, is_left: bool) -> Tensor:
    """As programs unpack their weights."""
    if type(bits) is not int or not 0 <= bits < x.dtype.bits - 1 or not x.dtype.is_integer:
        raise fail("it shifts only by a fixed number of bits, within the type's own.")
    return x * converted(2**bits, x.dtype) if is_left else x // 2**bits


def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """As routers count each expert's tokens. Every bin looks at every element."""
    if not min < max or bins > MOST_BINS or x.dtype not in (FLOAT32, INT32, INT64):
        raise fail(f"it takes a fixed range, up to {MOST_BINS} bins, and float32, int32 or int64.")
    x, low, high = x.reshape(-1), min, max
    if x.dtype.is_float:
        places = fp.floor((x - low) * bins / float(np.float32(high) - np.float32(low)))
    elif type(low) is not int or type(high) is not int:
        raise fail("integers need a range of integers.")
    else:
        places = (fp.cast(x, INT64) - low) * bins // (high - low)
    places = fp.where((x >= low) & (x <= high), fp.minimum(places, bins - 1), -1)
    return fp.sum(places == fp.arange(bins)[:, None], 1)


GROUPED: Lowerings = {
    aten._grouped_mm: _grouped_mm,
    # What transformers compiles its experts to, in any type but bfloat16.
    "transformers.grouped_mm_fallback": _grouped_mm,
    "transformers.grouped_mm_fallback_backward": lambda x, w, offs, dy: (
        fp.grouped_matmul(dy, w.mT, offs),
        fp.grouped_matmul_wgrad(x, dy, offs),
    ),
}
NARROW: Lowerings = {
    aten.histc: _histc,
    aten._scaled_mm: _scaled_mm,
    aten._int_mm: fp.matmul,
    aten._weight_int8pack_mm: _int8_mm,
    aten._weight_int4pack_mm_for_cpu: _int4_mm,
    **dict.fromkeys((aten.__lshift__, aten.bitwise_left_shift), lambda x, n: _shifted(x, n, True)),
    **dict.fromkeys(
        (aten.__rshift__, aten.bitwise_right_shift), lambda x, n: _shifted(x, n, False)
    ),
}
