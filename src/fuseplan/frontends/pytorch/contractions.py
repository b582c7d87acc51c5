"""ATen's matmuls and convolutions. See `lowering`."""

import fuseplan as fp
from fuseplan.frontends.pytorch.lowering import Lowerings, Sizes, aten
from fuseplan.frontends.pytorch.pointwise import scaled
from fuseplan.frontends.pytorch.promotion import Value
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute
from fuseplan.graph.normalization import per_channel


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Value = 1, alpha: Value = 1) -> Tensor:
    product = scaled(a @ b, alpha)
    return product if beta == 0 else product + scaled(bias, beta)


def _convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    if transposed:
        y = fp.conv_transpose(x, w, stride, padding, dilation, groups, None, output_padding)
    else:
        y = fp.conv(x, w, stride, padding, dilation, groups)
    return y if bias is None else y + per_channel(bias, y)


def _convolution_backward(
    dy: Tensor, x: Tensor, w: Tensor, bias_sizes: object, *rest: Attribute
) -> tuple[Tensor, ...]:
    stride, padding, dilation, transposed, _, groups, _ = rest
    geometry, dbias = (stride, padding, dilation, groups), dy.sum([0, *range(2, dy.ndim)])
    if transposed:
        return fp.conv(dy, w, *geometry), fp.conv_wgrad(dy, x, w.shape, *geometry), dbias
    return fp.conv_dgrad(dy, w, x.shape, *geometry), fp.conv_wgrad(x, dy, w.shape, *geometry), dbias


CONVOLUTIONS: Lowerings = {
    aten.convolution: _convolution,
    aten.convolution_backward: _convolution_backward,
}
MATMULS: Lowerings = {
    aten.mm: fp.matmul,
    aten.bmm: fp.matmul,
    aten.mv: fp.matmul,
    aten.addmm: _addmm,
    aten.baddbmm: _addmm,
}
