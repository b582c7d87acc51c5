"""Products with narrow weights and with experts on the CPU, beside those in float32.

python benchmarks/narrow.py [rows ...]

Each contender goes round enough sets of weights that they come from memory, and not from a cache.
"""

import itertools
import sys

import timing
import torch

import fuseplan as fp

K = N = 4096
# The kind, a block of the (N, K) weights, and whether N is contiguous in memory.
WEIGHTS = {
    "int8 by rows": ("int8", (1, None), False),
    "int8 by 128": ("int8", (1, 128), False),
    "int4 by 128": ("int4", (1, 128), False),
    "int4 by 32": ("int4", (1, 32), False),
    "e4m3 by 128x128": ("float8_e4m3fn", (128, 128), False),
    "int8 as (K, N)": ("int8", (1, None), True),
    "int4 as (K, N)": ("int4", (1, 128), True),
}
EXPERTS = 64, 1024, 512  # groups, K and N


def in_turns(function, x, *weights):
    count = max(2, int(timing.ROTATED_BYTES // sum(each.nbytes for each in weights)))
    sets = itertools.cycle([[each.clone() for each in weights] for _ in range(count)])
    return lambda: function(x, *next(sets))


def narrow(x, w, kind, block, is_transposed):
    block = block[::-1] if is_transposed else block

    @fp.fuse
    def product(x, stored, scales):
        values = fp.unpack(stored, kind) if kind == "int4" else stored
        wide = fp.dequantize(values, scales, block)
        return x @ (wide if is_transposed else wide.T)

    values, scales = fp.quantize(w.T.contiguous() if is_transposed else w, kind, block)
    stored, wide = fp.pack(values, kind) if kind == "int4" else values, values.double()
    spread = scales.repeat_interleave(len(wide) // len(scales), 0)
    wide = wide * spread.repeat_interleave(wide.shape[1] // scales.shape[1], 1)
    assert timing.is_right(
        product(x, stored, scales), x.double() @ (wide if is_transposed else wide.T)
    )
    return in_turns(product, x, stored, scales)


def report(title, contenders, peers):
    seconds = timing.host_seconds(contenders, rounds=9, turn=0.02, pause=0.02)
    print(title)
    for name, own in seconds.items():
        print(f"  {name:16} {own * 1e3:8.2f} ms {min(map(seconds.get, peers)) / own:6.2f}x")


def measure(rows):
    x, w = torch.randn(rows, K), torch.randn(N, K)
    peers = {
        "eager": in_turns(torch.nn.functional.linear, x, w),
        "our float32": in_turns(fp.fuse(lambda x, w: x @ w.T), x, w),
    }
    ours = {name: narrow(x, w, *form) for name, form in WEIGHTS.items()}
    report(f"{rows} x {K} x {N}", peers | ours, peers)

    groups, k, n = EXPERTS
    x, w = torch.randn(8 * rows, k), torch.randn(groups, n, k).mT
    ends = torch.randint(groups, (len(x),)).bincount(minlength=groups).cumsum(0).int()
    assert timing.is_right(fp.grouped_matmul(x, w, ends), torch._grouped_mm(x, w, ends))
    contenders = {
        "eager": in_turns(torch._grouped_mm, x, w, ends),
        "ours": in_turns(fp.grouped_matmul, x, w, ends),
    }
    report(f"{len(x)} rows in {groups} groups x {k} x {n}", contenders, ["eager"])


if __name__ == "__main__":
    torch.manual_seed(0)
    for count in sys.argv[1:] or (1, 8, 256):
        measure(int(count))
