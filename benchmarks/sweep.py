"""Ordinary layers of real networks, in the types and layouts that people use, to find cliffs."""

import itertools

import torch
from cases import conv, matmul

# Channels, size, filters, window, stride.
RESNET = [
    (3, 224, 64, 7, 2),
    (64, 56, 64, 3, 1),
    (64, 56, 256, 1, 1),
    (256, 56, 64, 1, 1),
    (256, 56, 512, 1, 2),
    (128, 28, 128, 3, 1),
    (512, 28, 128, 1, 1),
    (256, 28, 256, 3, 2),
    (256, 14, 256, 3, 1),
    (256, 14, 1024, 1, 1),
    (512, 7, 512, 3, 1),
    (2048, 7, 512, 1, 1),
]
MOBILENET = [(3, 224, 32, 3, 2), (16, 112, 96, 1, 1), (144, 56, 24, 1, 1), (960, 7, 160, 1, 1)]
DEPTHWISE = [(32, 112, 3, 1), (96, 112, 3, 2), (384, 14, 3, 1), (240, 28, 5, 1), (96, 56, 7, 1)]
UNET = [(1, 256, 64, 3, 1), (128, 256, 64, 3, 1), (320, 64, 320, 3, 1), (1280, 16, 1280, 3, 1)]
VOLUMES = [(1, 64, 32, 3, 1), (32, 64, 32, 3, 1), (64, 32, 128, 3, 2), (256, 8, 256, 3, 1)]
SIGNALS = [(80, 3000, 512, 3, 1), (512, 3000, 512, 3, 2), (1, 32000, 512, 10, 5)]

# Depth, columns, activation.
BERT = [(768, 2304, None), (768, 3072, "gelu"), (3072, 768, None)]
LLAMA = [(4096, 4096, None), (4096, 11008, "silu"), (11008, 4096, None)]
VOCABULARY = (768, 50257, None)


def cases(device):
    """On the CPU the types are float32, and the batches smaller."""
    on_gpu = device == "cuda"
    half, brain = (torch.float16, torch.bfloat16) if on_gpu else (torch.float32, torch.float32)
    many, few = (32, 4) if on_gpu else (4, 1)
    found = {}

    def add_conv(family, n, layer, layout, dtype, **options):
        c, size, k, taps, stride = layer
        name = f"{family}-{n}x{c}x{size}-{k}-w{taps}s{stride}-{layout}"
        options |= {"dtype": dtype, "channels_last": layout == "nhwc"}
        found[name] = conv(n, c, size, k, taps, "relu", stride, **options)

    styles = [(many, "nhwc", brain), (1, "nhwc", half), (many, "nchw", half)]
    for n, layout, dtype in styles:
        for family, layers in (("resnet", RESNET), ("mobilenet", MOBILENET)):
            for layer in layers:
                add_conv(family, n, layer, layout, dtype)
        for c, size, taps, stride in DEPTHWISE:
            add_conv("depthwise", n, (c, size, c, taps, stride), layout, dtype, groups=c)
    for layout, dtype in (("nhwc", brain), ("nchw", half)):
        add_conv("resnext", many, (256, 28, 256, 3, 1), layout, dtype, groups=32)
        add_conv("vit", many, (3, 224, 768, 16, 16), layout, dtype)
        for layer in UNET:
            add_conv("unet", few, layer, layout, dtype)
        for layer in VOLUMES:
            add_conv("volume", 1, layer, layout, dtype, rank=3)
    for n, layer in itertools.product({1, 2 * few}, SIGNALS):
        add_conv("signal", n, layer, "nchw", half, rank=1)

    def add_matmul(family, m, layer, row_major, dtype):
        k, n, activation = layer
        name = f"{family}-{m}x{k}x{n}-{'kn' if row_major else 'nk'}"
        found[name] = matmul(m, k, n, activation, row_major, dtype=dtype)

    tokens = (1, 8, 32, 77, 128, 512, 2048, 8192) if on_gpu else (1, 8, 77, 512)
    for m in tokens:
        for layer in BERT:
            add_matmul("bert", m, layer, False, half)
        for layer in LLAMA if on_gpu else LLAMA[:1]:
            add_matmul("llama", m, layer, False, brain)
    for m in (1, 197, 1024) if on_gpu else (1, 197):
        for layer in (*BERT, VOCABULARY):
            add_matmul("gpt", m, layer, True, half)
        add_matmul("gpt", m, VOCABULARY, False, half)
    return found
