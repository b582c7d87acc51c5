"""Times whole networks under torch.compile(backend="fuseplan"), beside eager and Inductor.

python benchmarks/networks.py [--device cpu] [--peers eager inductor] [names]

The weights are random. On a GPU the type is float16, and a call is replayed from a CUDA graph.
"""

import argparse
import copy
import functools
import time

import timing
import torch
import torch.nn.functional as F
from run import VENDORS
from torch import nn

import fuseplan.torch


def normed(channels, filters, taps, stride=1):
    conv = nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


class Bottleneck(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.narrow, self.mix = normed(channels, width, 1), normed(width, width, 3, stride)
        self.widen = normed(width, 4 * width, 1)
        is_same = channels == 4 * width
        self.shortcut = nn.Identity() if is_same else normed(channels, 4 * width, 1, stride)

    def forward(self, x):
        y = self.mix(self.narrow(x).relu_()).relu_()
        return self.widen(y).add_(self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, channels = normed(3, 64, 7, 2), nn.Sequential(), 64
        for width, count, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            for number in range(count):
                self.blocks.append(Bottleneck(channels, width, 1 if number else stride))
                channels = 4 * width
        self.head = nn.Linear(channels, 1000)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu_(), 3, 2, 1)
        return self.head(self.blocks(x).mean((2, 3)))


class Layer(nn.Module):
    def __init__(self, width=768):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        parts = (linear(x) for linear in (self.query, self.key, self.value))
        heads = [part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in parts]
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.first(x + self.out(mixed))
        return self.second(x + self.down(F.gelu(self.up(x))))


class BertBase(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(30522, 768), nn.LayerNorm(768)
        self.layers = nn.Sequential(*(Layer() for _ in range(12)))

    def forward(self, tokens):
        return self.layers(self.norm(self.embed(tokens)))


def pictures(batch):
    return torch.randn(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)


# Each network, its input, and whether it trains.
CASES = {
    "cpu": {
        "resnet-1": (ResNet50, lambda: pictures(1), False),
        "resnet-8": (ResNet50, lambda: pictures(8), False),
    },
    "cuda": {
        "resnet-64": (ResNet50, lambda: pictures(64).half(), False),
        "bert": (BertBase, lambda: torch.randint(30522, (32, 128)), False),
        "resnet-training": (ResNet50, lambda: pictures(64).half(), True),
    },
}
COMPILERS = {
    "fuseplan": lambda m: torch.compile(
        m, backend=fuseplan.torch.backend, options={"freeze": True, "exclude_engines": VENDORS}
    ),
    "inductor": lambda m: torch.compile(m, options={"freezing": True}),
    "eager": lambda m: m,
}


def step(model, x, trains):
    """A training step is the forward and the backward pass, without an optimizer."""
    with torch.set_grad_enabled(trains):
        y = model(x)
        if trains:
            model.zero_grad()
            y.float().logsumexp(1).mean().backward()
    return y.detach()


def measure(name, options):
    network, make_input, trains = CASES[options.device][name]
    dtype = torch.float16 if options.device == "cuda" else torch.float32
    model = network().to(options.device, dtype, memory_format=torch.channels_last).train(trains)
    x, calls = make_input().to(options.device), {}
    expected = step(copy.deepcopy(model).float(), x.float() if x.is_floating_point() else x, False)
    torch.compiler.reset()
    for who in ("fuseplan", *options.peers):
        calls[who] = functools.partial(step, COMPILERS[who](copy.deepcopy(model)), x, trains)
        start, y = time.perf_counter(), calls[who]()
        error = float((y - expected).abs().max() / expected.abs().max())
        print(f"{name}, {who}: first call {time.perf_counter() - start:.1f} s, error {error:.1e}")
        assert error < (0.2 if options.device == "cuda" else 1e-4)
    if options.device == "cuda":
        times = {who: timing.gpu_seconds([call]) for who, call in calls.items()}
    else:
        times = timing.host_seconds(calls)
    for who, seconds in times.items():
        print(f"  {who:9} {seconds * 1e3:8.2f} ms  {seconds / times['fuseplan']:.2f} of ours")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--device", choices=list(CASES), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--peers", nargs="*", choices=["eager", "inductor"], default=["eager"])
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        torch.backends.cudnn.benchmark = True
    for name in options.names or CASES[options.device]:
        measure(name, options)


if __name__ == "__main__":
    main()
