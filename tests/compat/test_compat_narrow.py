"""FP8 and 4-bit tensors, block scaling, experts and rope, against their definitions."""

import ml_dtypes
import numpy as np
import pytest
import torch

from fuseplan.compat import cudnn

TYPES, MODES, E4M3 = cudnn.data_type, cudnn.moe_grouped_matmul_mode, torch.float8_e4m3fn
TILED = cudnn.tensor_reordering.F8_128x4


class Program:
    def __init__(self, device):
        self.graph = cudnn.pygraph("narrow", TYPES.FLOAT, TYPES.FLOAT, TYPES.FLOAT)
        self.device, self.pack = device, {}
        torch.manual_seed(0)

    def given(self, values, **declared):
        declared = {
            "dim": values.shape,
            "stride": values.stride(),
            "data_type": values.dtype,
        } | declared
        tensor = self.graph.tensor(**declared)
        self.pack[tensor] = values.to(self.device)
        return tensor

    def scalar(self, value):
        return self.given(torch.full((1, 1, 1, 1), value))

    def run(self, *outputs):
        """Each output comes with its data type, and comes back as flat bytes."""
        for tensor, data_type in outputs:
            tensor.set_output(True).set_data_type(data_type)
            self.pack[tensor] = torch.full((1 << 16,), 255, dtype=torch.uint8, device=self.device)
        self.graph.build([cudnn.heur_mode.A])
        restored = cudnn.pygraph()
        restored.deserialize(self.graph.serialize())
        restored.execute({tensor.get_uid(): array for tensor, array in self.pack.items()})
        return [self.pack[tensor].cpu() for tensor, _ in outputs]

    def check(self, *outputs, error=1e-5):
        """Each output comes with what is expected."""
        found = self.run(*((tensor, TYPES.FLOAT) for tensor, _ in outputs))
        for memory, (tensor, expected) in zip(found, outputs, strict=True):
            values = memory.view(torch.float32).as_strided(tensor.get_dim(), tensor.get_stride())
            expected = expected.detach().float().reshape(values.shape)
            torch.testing.assert_close(values, expected, rtol=0, atol=error * expected.abs().max())


def small(*shape):
    return torch.randint(-3, 4, shape).float()


def tiled(scales):
    """Of one matrix of bytes."""
    tiles = [-(-n // side) for n, side in zip(scales.shape, (128, 4), strict=True)]
    memory = torch.zeros(tiles[0] * tiles[1] * 512, dtype=torch.uint8)
    r, c = torch.arange(len(scales))[:, None], torch.arange(scales.shape[1])
    memory[(r // 128 * tiles[1] + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    return memory


def test_an_fp8_matmul_with_its_amax_saturates(device):
    p = Program(device)
    a, b = small(1, 16, 32), small(1, 16, 32).mT
    y = p.graph.mul(
        p.graph.matmul(p.given(a.to(E4M3)), p.given(b.to(E4M3))),
        p.given(torch.tensor([[[2048.0]]])),
    )
    amax = p.graph.reduction(y, cudnn.reduction_mode.AMAX).set_dim([1, 1, 1])
    found, largest = p.run((p.graph.identity(y), TYPES.FP8_E5M2), (amax, TYPES.FLOAT))
    expected = (a @ b * 2048).clamp(-57344, 57344).to(torch.float8_e5m2)
    assert torch.equal(found[:256].view(expected.dtype).float(), expected.float().flatten())
    assert largest[:4].view(torch.float32) == (a @ b * 2048).abs().max() > 57344


def test_a_matmul_of_fp4_with_tiled_scales(device):
    p, operands, wide = Program(device), [], []
    for rows, is_b in ((130, False), (24, True)):
        codes = torch.randint(0, 16, (rows, 96), dtype=torch.uint8)
        scales = (2.0 ** torch.randint(-1, 2, (rows, 6))).to(E4M3)
        values = torch.from_numpy(codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float32))
        wide.append(values * scales.float().repeat_interleave(16, 1))

        def declared(rows, columns, is_b=is_b):
            like = torch.empty(1, rows, columns)
            like = like.mT if is_b else like
            return {"dim": like.shape, "stride": like.stride()}

        x = p.given(
            codes[:, ::2] | codes[:, 1::2] << 4, data_type=TYPES.FP4_E2M1, **declared(rows, 96)
        )
        padded = declared(-(-rows // 128) * 128, 8)
        s = p.given(
            tiled(scales.view(torch.uint8)), data_type=E4M3, reordering_type=TILED, **padded
        )
        operands.append(p.graph.block_scale_dequantize(x, s, [16, 1] if is_b else [1, 16]))
    p.check((p.graph.matmul(*operands), wide[0] @ wide[1].T))


@pytest.mark.parametrize("data_type, largest", [(TYPES.FP8_E4M3, 448), (TYPES.FP4_E2M1, 6)])
def test_block_scale_quantize(device, data_type, largest):
    p = Program(device)
    x = torch.randn(1, 40, 160)
    y, s = p.graph.block_scale_quantize(p.given(x), 32)
    values, scales = p.run((y, data_type), (s.set_reordering_type(TILED), TYPES.FP8_E8M0))

    blocks = x.reshape(40, 5, 32)
    exponents = (blocks.abs().amax(2) / largest).log2().ceil()
    assert s.get_dim() == [1, 40, 5] and (scales[1024:] == 255).all()
    assert torch.equal(scales[:1024], tiled((exponents + 127).to(torch.uint8)))
    narrow = ml_dtypes.float8_e4m3fn if largest == 448 else ml_dtypes.float4_e2m1fn
    codes = (blocks / 2 ** exponents[..., None]).flatten().numpy().astype(narrow).view(np.uint8)
    codes = codes if largest == 448 else codes[::2] | codes[1::2] << 4
    assert values[: len(codes)].tolist() == codes.tolist() and values[len(codes)] == 255


@pytest.mark.parametrize("mode", [MODES.NONE, MODES.GATHER, MODES.SCATTER, MODES.COMBINE])
def test_moe_grouped_matmul(device, mode):
    p = Program(device)
    x, w, scores = small(1, 12, 16), small(2, 8, 16).mT, small(1, 6, 2)
    places, experts = torch.randperm(12), torch.tensor([0] * 5 + [0] * 3 + [1] * 4)
    offsets = [0, 5, 5, 8, 12][: 4 + (mode is MODES.GATHER)]  # of two batches
    index, ks, offsets = (
        p.given(torch.as_tensor(each, dtype=torch.int32).reshape(shape))
        for each, shape in (
            (places // 2, (1, 12, 1)),
            (places % 2, (1, 12, 1)),
            (offsets, (-1, 1, 1)),
        )
    )
    routing = {"mode": mode, "top_k": 2, "top_k_scores": p.given(scores)}
    y = p.graph.moe_grouped_matmul(p.given(x), p.given(w), offsets, index, ks, **routing)

    expected = ((x[0, places // 2] if mode is MODES.GATHER else x[0])[:, None] @ w[experts])[:, 0]
    if mode in (MODES.SCATTER, MODES.COMBINE):
        expected = expected[places.argsort()]
    if mode is MODES.COMBINE:
        expected = (expected.reshape(6, 2, 8) * scores[0, :, :, None]).sum(1)
    p.check((y, expected))


def test_moe_grouped_matmul_bwd(device):
    p = Program(device)
    x, dy, offsets = small(1, 12, 16), small(1, 12, 8), torch.tensor([1, 5, 5]).int()
    dw = p.graph.moe_grouped_matmul_bwd(p.given(dy), p.given(x), p.given(offsets.reshape(3, 1, 1)))
    parts = (slice(1, 5), slice(0), slice(5, 12))
    p.check((dw, torch.stack([x[0, rows].T @ dy[0, rows] for rows in parts])))
    assert dw.get_stride() == [128, 1, 16]


def test_rope_and_its_transpose(device):
    p = Program(device)
    x, freqs = torch.randn(2, 5, 3, 16).transpose(1, 2).requires_grad_(), torch.randn(7, 1, 1, 8)
    turned = torch.complex(x[..., 8:12], x[..., 12:]) * torch.exp(1j * freqs[:5, 0, 0, :4])
    y, given = torch.cat([x[..., :8], turned.real, turned.imag], 3) / 2, p.given(x.detach())
    ours, back = (f(given, p.given(freqs), 0.5, 8) for f in (p.graph.rope, p.graph.rope_backward))
    p.check((ours, y), (back, torch.autograd.grad(y, x, x)[0]))
    assert ours.get_stride() == [*x.stride()]


def test_sdpa_fp8_and_its_backward(device):
    p, descales = Program(device), {"q": 0.5, "k": 0.25, "v": 2.0, "dO": 0.125, "o": 1 / 16}
    narrow = {
        name: torch.randn(2, 2 if name in "kv" else 4, 40, 16).to(E4M3)
        for name in ("q", "k", "v", "dO")
    }
    q, k, v, dy = (x.double().mul(descales[name]).requires_grad_() for name, x in narrow.items())
    products = q @ k.repeat_interleave(2, 1).mT
    scores = (products * 0.75).masked_fill(torch.ones(40, 40).triu(1).bool(), -torch.inf)
    y, lse = scores.softmax(3) @ v.repeat_interleave(2, 1), scores.logsumexp(3, True)
    options = {"attn_scale": 0.75, "use_causal_mask": True}

    operands = [p.given(narrow[name]) for name in "qkv"]
    factors = map(p.scalar, (0.5, 0.25, 2.0, 1 / 64, 64.0, 16.0))
    o, none, amax_s, amax_o = p.graph.sdpa_fp8(*operands, *factors, generate_stats=False, **options)
    assert none is None
    p.check((o, y * 16), (amax_s, torch.ones(())), (amax_o, y.abs().max()), error=1e-2)

    p = Program(device)
    operands = [
        *(narrow[name] for name in "qkv"),
        y.detach().float() * 16,
        narrow["dO"],
        lse.detach().float(),
    ]
    factors = map(
        p.scalar, (0.5, 0.25, 2.0, 1 / 16, 0.125, 1 / 64, 1 / 8, 64.0, 2.0, 3.0, 4.0, 8.0)
    )
    found = p.graph.sdpa_fp8_backward(*map(p.given, operands), *factors, **options)
    gradients = torch.autograd.grad(y, (q, k, v, products), dy)
    expected = [x * scale for x, scale in zip(gradients, (2, 3, 4), strict=False)]
    expected += [x.abs().max() for x in gradients]
    p.check(*zip(found, expected, strict=True), error=2e-2)


@pytest.mark.parametrize(
    "describe, error, words",
    [
        (lambda g, x: g.block_scale_dequantize(x, x, [1, 4]), ValueError, "need scales of shape"),
        (
            lambda g, x: g.relu(x.set_reordering_type(TILED)),
            cudnn.cudnnGraphNotSupportedError,
            "reordered",
        ),
        (
            lambda g, x: g.relu(g.tensor([3, 3], None, TYPES.FP4_E2M1)),
            ValueError,
            "two values a byte",
        ),
        (lambda g, x: g.rope(x, x), ValueError, r"\[B, H, S, D\]"),
        (lambda g, x: g.moe_grouped_matmul(x, g.tensor([3, 8, 8]), x), ValueError, "32 offsets"),
    ],
)
def test_errors(describe, error, words):
    g = Program("cpu").graph
    with pytest.raises(error, match=words):
        describe(g, g.tensor([1, 4, 8])).set_output(True)
        g.validate()
