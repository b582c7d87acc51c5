"""The bounds in a mask_mod become attention's band, and the result stays the same."""

import numpy as np
import pytest
from attention_reference import check_backward, check_forward, operands
from support import trace

import fuseplan as fp
from fuseplan.graph.attention.nodes import Attending

# A mod; the left and right bounds; and whether a mask remains.
MODS = {
    "causal": (lambda b, h, i, j: i >= j, None, 0, False),
    "strict": (lambda b, h, i, j: j < i, None, 0, True),
    "sliding": (lambda b, h, i, j: (i >= j) & (i - j < 20), 19, 0, False),
    "tightest": (lambda b, h, i, j: (j + 9 > i) & (j <= 3 + i) & (i - 5 <= j), 5, 3, False),
    "off the diagonal": (lambda b, h, i, j: (i + 4 < j) & (j - i <= 30), 0, 30, True),
    "with more": (lambda b, h, i, j: (j <= i) & (j % 3 != h), None, 0, True),
    "either": (lambda b, h, i, j: (j <= i) | (j < 10), None, None, True),
    "no distance": (lambda b, h, i, j: (i + j < 70) & (j <= i + b) & (j < 50), None, None, True),
    "wrapping": (lambda b, h, i, j: j <= i + (2**31 - 30), None, None, True),
}


@pytest.mark.parametrize("name", MODS)
def test_the_band_of_a_mod(name):
    mod, left, right, has_mask = MODS[name]
    qkv = operands("float32", 2, 2, 1, 60, 75, 16)
    graph, _ = trace(lambda *qkv: fp.attention(*qkv, mask_mod=mod), *qkv)
    attending = Attending.of(graph.outputs["y0"].node)
    assert (*attending.band[:2], "keeps" in attending.formulas) == (left, right, has_mask)


@pytest.mark.parametrize("name", [name for name in MODS if name != "wrapping"])
def test_its_result(device, name):
    qkv = operands("bfloat16" if device == "cuda" else "float32", 2, 2, 1, 60, 75, 16)
    check_forward(device, qkv, mask_mod=lambda ops: MODS[name][0])


@pytest.mark.parametrize("causal", [True, "bottom_right"])
def test_beside_a_band_in_packed_sequences(device, causal):
    qkv = operands("bfloat16" if device == "cuda" else "float32", 1, 2, 1, 60, 75, 16)
    offsets = {"q_offsets": np.int32([0, 35, 60]), "kv_offsets": np.int32([0, 28, 75])}
    options = {"causal": causal, "window": (25, None), **offsets}
    check_backward(device, qkv, mask_mod=lambda ops: MODS["tightest"][0], **options)
