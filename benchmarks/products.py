"""Times FP8, narrow weights, gates and experts on the GPU, beside PyTorch's kernels.

python benchmarks/products.py --jobs 8
python benchmarks/products.py 'fp8*' 'int4 1x*'

Sizes are M x K x N. Narrow weights are set beside the same product in bfloat16, ours and eager's.
"""

import argparse
import fnmatch
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import attention
import jobs
import run
import timing
import torch
import torch.nn.functional as F

import fuseplan as fp

HALF, FP8, REDUCED = torch.bfloat16, torch.float8_e4m3fn, ("reduced_precision_reduction",)


class Product(NamedTuple):
    """`ours` takes the first of the `operands`, as many as it names. Each peer takes them all."""

    operands: Callable[[], tuple]
    ours: Callable
    peers: dict[str, Callable]
    allow: tuple[str, ...] = ()
    error: float = 0.01  # in norm, beside the first peer


def normal(*shape, scale=1.0, dtype=HALF):
    return (torch.randn(shape) * scale).to(dtype)


def fused(function, allow=()):
    return fp.fuse(function, exclude_engines=run.VENDORS, allow=allow)


def fp8(kind, m, k, n):
    blocks = {"row": ((1, None), (None, 1)), "block": ((1, 128), (128, 128))}.get(kind, (None,) * 2)
    shapes = {"row": ((m, 1), (1, n)), "block": ((m, k // 128), (k // 128, n // 128))}

    def operands():
        scales = [torch.rand(shape) + 0.5 for shape in shapes.get(kind, ((), ()))]
        scales = [x.T.contiguous().T if kind == "block" else x for x in scales]
        return normal(m, k, dtype=FP8), normal(n, k, dtype=FP8).T, *scales

    def ours(a, b, a_scales, b_scales):
        a, b = map(fp.dequantize, (a, b), (a_scales, b_scales), blocks)
        return (a @ b).astype("bfloat16")

    theirs = functools.partial(torch._scaled_mm, out_dtype=HALF, use_fast_accum=kind == "fast")
    return Product(operands, ours, {"eager": theirs}, REDUCED * (kind == "fast"))


def narrow_weights(bits, m, k, n):
    def widened(codes, scales):
        if bits == 8:
            return fp.dequantize(codes, scales, dtype="bfloat16")
        return fp.dequantize(fp.unpack(codes, "int4"), scales, (1, 128), dtype="bfloat16")

    widen, plain = fused(widened), fused(lambda x, w: x @ w.T)

    def operands():
        codes = torch.randint(-128, 128, (n, k * bits // 8), dtype=torch.int8)
        scales = normal(n, 1 if bits == 8 else k // 128, scale=0.01)
        return normal(m, k), codes, scales, widen(codes, scales)

    peers = {
        "eager": lambda x, *rest: x @ rest[-1].T,
        "bfloat16": lambda x, *rest: plain(x, rest[-1]),
    }
    return Product(operands, lambda x, codes, scales: x @ widened(codes, scales).T, peers)


def gate(m, k, n):
    return Product(
        lambda: (normal(m, k), normal(n, k, scale=0.02), normal(n, k, scale=0.02)),
        lambda x, a, b: fp.silu(x @ a.T) * (x @ b.T),
        {"eager": lambda x, a, b: F.silu(x @ a.T) * (x @ b.T)},
    )


def experts(groups, m, k, n):
    def operands():
        counts = torch.multinomial(torch.rand(groups) + 0.2, m, True).bincount(minlength=groups)
        return normal(m, k), normal(groups, n, k, scale=0.02).mT, counts.cumsum(0).int()

    peers = {"eager": lambda x, w, ends: torch._grouped_mm(x, w, offs=ends)}
    return Product(operands, lambda x, w, ends: fp.grouped_matmul(x, w, ends), peers)


def routed_gate(groups, m, k, n):
    """Four experts for each token, and both halves of the gate in one matrix."""
    plain = experts(groups, m, k, n)

    def operands():
        x, w, ends = plain.operands()
        return x[: m // 4], torch.randperm(m) // 4, w, ends

    def gated(silu, y):
        return silu(y[:, : n // 2]) * y[:, n // 2 :]

    def theirs(x, tokens, w, ends):
        return gated(F.silu, plain.peers["eager"](x[tokens], w, ends))

    def ours(x, tokens, w, ends):
        return gated(fp.silu, fp.grouped_matmul(x[tokens], w, ends))

    return Product(operands, ours, {"eager": theirs})


def fp8_attention(allow):
    plain = fused(lambda q, k, v: fp.attention(q, k, v))

    def operands():
        narrow = [x.to(FP8) for x in attention.GPU["flux"].operands("cuda")[1:]]
        return *narrow, torch.ones(()), *(x.to(HALF) for x in narrow)

    def ours(q, k, v, scale):
        return fp.attention(*(fp.dequantize(x, scale, dtype="bfloat16") for x in (q, k, v)))

    return Product(operands, ours, {"bfloat16": lambda *all: plain(*all[4:])}, allow, error=0.04)


def _named(kind, maker, *sizes):
    return {f"{kind} {'x'.join(map(str, each))}": functools.partial(maker, *each) for each in sizes}


CASES = {}
for _kind in ("tensor", "fast", "row", "block"):
    _sizes = (4096, 4096, 4096), (4096, 7168, 2048), (16, 4096, 14336)
    CASES |= _named(f"fp8 {_kind}", functools.partial(fp8, _kind), *_sizes)
for _bits in (4, 8):
    _sizes = [(m, 4096, 14336) for m in (1, 16, 64)]
    CASES |= _named(f"int{_bits}", functools.partial(narrow_weights, _bits), *_sizes)
CASES |= _named(
    "gate", gate, (4096, 4096, 14336), (4096, 2048, 8192), (1, 2048, 8192), (16, 4096, 14336)
)
CASES |= _named(
    "experts", experts, (128, 32768, 2048, 1536), (8, 8192, 4096, 14336), (128, 256, 2048, 1536)
)
CASES |= _named("routed", routed_gate, (32, 16384, 2048, 1536))
CASES["attention flux"] = functools.partial(fp8_attention, REDUCED)
CASES["scores flux"] = functools.partial(fp8_attention, ())


def prepared(options, name):
    torch.set_grad_enabled(False)
    jobs.use(options.device, options.threads)
    torch.manual_seed(0)
    case, sets = CASES[name](), []
    count = case.ours.__code__.co_argcount
    with torch.device("cuda"):
        while (
            len(sets) < 1
            or len(sets) * sum(x.nbytes for x in sets[0][:count]) < timing.ROTATED_BYTES
        ):
            sets.append(case.operands())
    ours = fused(case.ours, case.allow)
    sides = {"untuned": lambda *operands: ours(*operands[:count])} | case.peers
    result, expected, *_ = (side(*sets[0]).float() for side in sides.values())
    assert (result - expected).norm() <= case.error * expected.norm(), name
    assert (result - expected).abs().max() <= 8 * case.error * expected.abs().max(), name

    def measure():
        calls = {who: [functools.partial(side, *x) for x in sets] for who, side in sides.items()}
        row = {who: timing.gpu_seconds(each, replays=5) for who, each in calls.items()}
        print(run.line(name, row), flush=True)
        return row

    return measure


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns")
    jobs.add_arguments(parser)
    options = parser.parse_args()
    names = [name for name in CASES if any(fnmatch.fnmatch(name, x) for x in options.cases)]
    if options.device != "cuda" or not names:
        parser.error(f"it needs a GPU, and some of these cases: {', '.join(CASES)}")
    print(f"{run.hardware(options)}\nThe best peer's time over ours; then the times, in us.")
    ratios = defaultdict(list)
    for name, row in jobs.in_turns(
        functools.partial(prepared, options), names, options.jobs
    ).items():
        ratios[name.split()[0]].append(run.ratio(row))
    for kind, each in ratios.items():
        mean = statistics.geometric_mean(each)
        print(f"{kind}: geometric mean {mean:.2f}x, lowest {min(each):.2f}x")


if __name__ == "__main__":
    main()
