"""Quantizes a small language model's linear layers to int8 and to int4, and compares them."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuseplan as fp

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = {"int8": (1, None), "int4": (1, 32)}  # a scale for each row, or for each 32 weights
TEXT = (
    "The river rises in the mountains and flows north to the sea. For most of the year it is slow"
    " and shallow, but in spring the melting snow fills it, and it floods the fields on both sides."
    " The farmers do not mind, because the water leaves rich soil behind."
)


@fp.fuse
def quantize(weight, kind):
    values, scales = fp.quantize(weight, kind, BLOCKS[kind])
    return fp.pack(values, kind) if kind == "int4" else values, scales


@fp.fuse
def linear(x, stored, scales, kind):
    values = fp.unpack(stored, kind) if kind == "int4" else stored
    return x @ fp.dequantize(values, scales, BLOCKS[kind]).T  # which is never stored


def use(kind):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            weights = quantize(layer.weight, kind)
            layer.forward = lambda x, weights=weights: linear(x, *weights, kind)


def seconds_a_token():
    start = time.perf_counter()
    model(tokens[:, :1]).logits.argmax().item()
    return time.perf_counter() - start


device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device).eval()
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(device)

losses = {}
with torch.no_grad():
    for kind in ("float32", *BLOCKS):
        if kind in BLOCKS:
            use(kind)
        losses[kind] = model(tokens, labels=tokens).loss.item()
        speed = 1 / min(seconds_a_token() for _ in range(5))
        print(f"{kind:8} loss {losses[kind]:.3f}, {speed:.0f} tokens a second")
