"""The backend's FP8, int8, int4 and grouped products."""

import pytest
import torch
from compiling import compiled, fresh, left_to_pytorch  # noqa: F401

E4M3 = torch.float8_e4m3fn


def small(*shape, dtype=torch.bfloat16, device="cpu"):
    """Their sums are exact, so every way to make them agrees."""
    return torch.randint(-2, 3, shape).to(dtype).to(device)


def powers(*shape, dtype=torch.float32, device="cpu"):
    return (2.0 ** torch.randint(-1, 2, shape)).to(dtype).to(device)


def assert_ours(function, *args, expected=None):
    found, expected = compiled(function)(*args), function(*args) if expected is None else expected
    torch.testing.assert_close(found, expected)
    assert not left_to_pytorch()


@pytest.mark.parametrize("kind", ["tensor", "row", "block"])
def test_scaled_mm(device, kind):
    a, b = small(32, 512, dtype=E4M3, device=device), small(256, 512, dtype=E4M3, device=device).T
    shapes = {"tensor": ((1, 1), (1, 1)), "row": ((1, 32), (256, 1)), "block": ((4, 32), (2, 4))}
    sa, sb = (powers(*shape, device=device).T for shape in shapes[kind])
    bias = None if kind == "block" else small(256, device=device)

    def wide(x, scales):
        for axis in (0, 1):
            scales = scales.repeat_interleave(x.shape[axis] // scales.shape[axis], axis)
        return x.double() * scales

    def product(a, b, sa, sb):
        return torch._scaled_mm(a, b, sa, sb, bias, out_dtype=torch.bfloat16)

    expected = wide(a, sa) @ wide(b, sb) + (0 if bias is None else bias)
    assert_ours(product, a, b, sa, sb, expected=expected.bfloat16())


def test_a_cast_to_fp8_overflows_as_this_pytorch_does(device):
    x = torch.tensor([1.0625, 464, 465, -1e9, float("inf")], device=device)
    found, expected = (f(x) for f in (compiled(lambda x: x.to(E4M3)), lambda x: x.to(E4M3)))
    torch.testing.assert_close(found.float(), expected.float(), equal_nan=True)
    assert not left_to_pytorch()


def test_grouped_mm_and_its_gradients(device):
    x, w = small(48, 16, device=device), small(3, 32, 16, device=device)
    ends, dy = (
        torch.tensor([16, 16, 48], dtype=torch.int32, device=device),
        small(48, 32, device=device),
    )
    x.requires_grad_(), w.requires_grad_()
    y = compiled(lambda x, w: torch._grouped_mm(x, w.mT, offs=ends))(x, w)
    expected = torch.cat([x[:16] @ w[0].T, x[16:] @ w[2].T])
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, w), dy) for each in (y, expected)))
    assert not left_to_pytorch()


def test_groups_of_columns(device):
    a, b = small(2, 16, 32, device=device), small(48, 32, device=device).T
    ends = torch.tensor([16, 48], dtype=torch.int32, device=device)
    expected = torch.cat([a[0] @ b[:, :16], a[1] @ b[:, 16:]], 1)
    assert_ours(lambda a, b: torch._grouped_mm(a, b, offs=ends), a, b, expected=expected)


def test_a_router_counts_its_tokens(device):
    experts = torch.randint(-1, 9, (200,), device=device)
    experts = experts.float() if device == "cpu" else experts.int()  # as transformers has them
    assert_ours(lambda x: torch.histc(x, 8, 0, 7), experts)


def test_int8_weights(device):
    def products(x, w, scales):
        return torch._weight_int8pack_mm(x, w, scales), torch._int_mm(w, w.T)

    x, w = small(2, 64, device=device), small(32, 64, dtype=torch.int8, device=device)
    scales, wide = powers(32, dtype=x.dtype, device=device), w.double()
    expected = (x.double() @ wide.T * scales).bfloat16(), (wide @ wide.T).int()
    assert_ours(products, x, w, scales, expected=expected)


def test_int4_weights_as_pytorch_packs_them_for_the_cpu():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("PyTorch packs them otherwise here")
    codes = torch.randint(0, 16, (128, 64), dtype=torch.int32)
    w = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    x, scales_and_zeros = small(3, 64, dtype=torch.float32), powers(2, 128, 2)
    product = torch.ops.aten._weight_int4pack_mm_for_cpu
    assert_ours(lambda x, w, each: product(x, w, 32, each), x, w, scales_and_zeros)


def test_int4_weights_that_are_unpacked_by_hand(device):
    def layer(x, w, scales):
        values = torch.stack([(w << 4) >> 4, w >> 4], -1).flatten(1)
        return x @ (values.float() * scales).T

    w = torch.randint(-128, 128, (24, 32), dtype=torch.int8, device=device)
    assert_ours(
        layer, small(1, 64, dtype=torch.float32, device=device), w, powers(24, 1, device=device)
    )
