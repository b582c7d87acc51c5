"""Times attention beside PyTorch's fused kernels, and compares the errors against float64.

python benchmarks/attention.py                        # forward, on the GPU if there is one
python benchmarks/attention.py forward backward flex mma --jobs 12
python benchmarks/attention.py --cases 'llama*' vit
"""

import argparse
import fnmatch
import functools
import statistics
from typing import NamedTuple

import jobs
import run
import timing
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fuseplan as fp


class Case(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    causal: bool = False
    has_bias: bool = False  # which the batch shares
    dropout: float = 0

    def operands(self, device):
        """dy, q, k and v, with the length before the heads in memory, as projections give them;
        then the bias or the seed."""
        rows = [(self.queries, self.heads)] * 2 + [(self.keys, self.key_heads)] * 2
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        shapes = ((self.batch, *each, self.size) for each in rows)
        found = [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]
        if self.has_bias:
            found.append(found[0].new_empty(1, self.heads, self.queries, self.keys).normal_())
        return found + [torch.tensor([5], device=device)] * bool(self.dropout)

    def theirs(self, backend, dy, q, k, v, more=None):
        """y; or with dy, the three gradients."""
        with sdpa_kernel(backend), torch.set_grad_enabled(dy is not None):
            qkv = [x.detach().requires_grad_(dy is not None) for x in (q, k, v)]
            given = more if self.has_bias else None, self.dropout, self.causal
            y = F.scaled_dot_product_attention(*qkv, *given, enable_gqa=self.heads > self.key_heads)
            return (y,) if dy is None else torch.autograd.grad(y, qkv, dy)

    def ours(self, dy, q, k, v, more=None):
        given = {"causal": self.causal, "dropout": self.dropout}
        given["bias" if self.has_bias else "seed"] = more
        y, lse = fp.attention(q, k, v, return_lse=True, **given)
        return (y,) if dy is None else fp.attention_backward(dy, q, k, v, y, lse, **given)


GPU = {
    "bert": Case(32, 12, 12, 512, 512, 64),
    "vit": Case(64, 12, 12, 197, 197, 64),
    "whisper": Case(8, 20, 20, 1500, 1500, 64),
    "gpt2": Case(8, 12, 12, 1024, 1024, 64, True),
    "llama-2k": Case(4, 32, 8, 2048, 2048, 128, True),
    "llama-8k": Case(1, 32, 8, 8192, 8192, 128, True),
    "flux": Case(1, 24, 24, 4608, 4608, 128),
    "gemma": Case(2, 16, 8, 4096, 4096, 256, True),
    "sd-cross": Case(8, 10, 10, 4096, 77, 64),
    "dit-72": Case(32, 16, 16, 1024, 1024, 72),
    "swin": Case(1024, 6, 6, 49, 49, 32),
    "decode-1": Case(1, 32, 8, 1, 32768, 128),
    "decode-64": Case(64, 32, 8, 1, 2048, 128),
}
LONG = Case(4, 16, 16, 2048, 2048, 128)
EXTRAS = {
    "bert-bias": GPU["bert"]._replace(has_bias=True),
    "vit-bias": GPU["vit"]._replace(has_bias=True),
    "long-bias": LONG._replace(has_bias=True),
    "bert-dropout": GPU["bert"]._replace(dropout=0.1),
    "long-dropout": LONG._replace(dropout=0.1),
}
CPU = {name: GPU[name]._replace(batch=2) for name in ("bert", "vit", "gpt2")}
CPU["decode"] = Case(1, 32, 8, 1, 4096, 128)

DOCUMENTS = (300, 2100, 77, 1500, 900, 2015, 1000, 300)
FLEX = ("causal", "window-1024", "documents", "softcap", "alibi")
FLASH = {"flash": SDPBackend.FLASH_ATTENTION}
PEERS = {"cuda": {"cudnn": SDPBackend.CUDNN_ATTENTION} | FLASH, "cpu": FLASH}


def mods(name, ops, documents, slopes):
    """The same functions for either library."""
    masks = {
        "window-1024": lambda b, h, i, j: (i >= j) & (i - j < 1024),
        "documents": lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]),
    }
    scores = {
        "softcap": lambda score, b, h, i, j: 50 * ops.tanh(score / 50),
        "alibi": lambda score, b, h, i, j: score + slopes[h] * (j - i),
    }
    return scores.get(name), masks.get(name, lambda b, h, i, j: i >= j)


def agree(ours, theirs):
    """Both have rounded their probabilities, and a causal mask's first rows are the largest."""
    error, step = (ours.float() - theirs).abs(), max(torch.finfo(ours.dtype).eps, 1e-5)
    return (
        error.max() <= 4 * step * theirs.abs().max()
        and error.norm() <= step * theirs.float().norm()
    )


def flex(name):
    case = GPU["llama-8k"]
    documents = torch.repeat_interleave(torch.tensor(DOCUMENTS)).cuda()
    tables = documents, 2 ** -torch.linspace(0.25, 8, case.heads, device="cuda")
    score_mod, mask_mod = mods(name, torch, *tables)
    blocks = create_block_mask(mask_mod, None, None, case.queries, case.keys)
    given = {"score_mod": score_mod, "block_mask": blocks, "enable_gqa": True}
    _, *qkv = case.operands("cuda")

    @fp.fuse(exclude_engines=run.VENDORS)
    def ours(q, k, v, *tables):
        score_mod, mask_mod = mods(name, fp, *tables)
        return fp.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod)

    calls = {"untuned": functools.partial(ours, *qkv, *tables)}
    calls["flex"] = functools.partial(torch.compile(flex_attention, dynamic=False), *qkv, **given)
    assert agree(calls["untuned"](), calls["flex"]()), name
    return lambda: {who: timing.gpu_seconds([call], replays=5) for who, call in calls.items()}


def error_ratio(case, operands, ours, theirs):
    """Our largest error over the peer's, in the first group of heads."""
    group = case.heads // case.key_heads

    def first(x):
        return x if x is None else x[:1, : group if x.shape[1] == case.heads else 1].double()

    expected = case.theirs(SDPBackend.MATH, *map(first, operands))
    errors = [
        [(first(x) - y).abs().max() for x, y in zip(results, expected, strict=True)]
        for results in (ours, theirs)
    ]
    return max(float(a / b) for a, b in zip(*errors, strict=True))


def plain(kind, name, device):
    case, sets = (GPU if device == "cuda" else CPU)[name], []
    while not sets or (device == "cuda" and len(sets) * sum(x.nbytes for x in sets[0][1:]) < 1e8):
        dy, *qkv = case.operands(device)
        sets.append([dy if kind == "backward" else None, *qkv])
    barred = (*run.VENDORS, *["cuda.wgmma.attention"] * (kind == "mma"))
    sides = {"untuned": fp.fuse(case.ours, exclude_engines=barred)}
    for peer, backend in (FLASH if kind == "mma" else PEERS[device]).items():
        sides[peer] = functools.partial(case.theirs, backend)
    results = {who: side(*sets[0]) for who, side in sides.items()}
    ours, theirs = results["untuned"], results["flash"]
    assert all(map(agree, ours, theirs)), name

    def measure():
        calls = {who: [functools.partial(side, *x) for x in sets] for who, side in sides.items()}
        if device == "cpu":
            row = timing.host_seconds({who: each[0] for who, each in calls.items()}, pause=0.02)
        else:
            row = {who: timing.gpu_seconds(each, replays=5) for who, each in calls.items()}
        return row | {"error": error_ratio(case, sets[0], ours, theirs)}

    return measure


def extra(name, is_backward):
    """FlashAttention takes no bias. Results with dropout differ, and are not compared."""
    case = EXTRAS[name]
    dy, *rest = case.operands("cuda")
    operands = dy if is_backward else None, *rest
    peers = {"cudnn": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    sides = {"untuned": fp.fuse(case.ours, exclude_engines=run.VENDORS)}
    for peer, backend in (peers if case.has_bias else peers | FLASH).items():
        sides[peer] = functools.partial(case.theirs, backend)
    calls = {who: functools.partial(side, *operands) for who, side in sides.items()}
    results = {who: call() for who, call in calls.items()}
    assert case.dropout or all(map(agree, results["untuned"], results["efficient"])), name
    return lambda: {who: timing.gpu_seconds([call], replays=5) for who, call in calls.items()}


def prepared(options, label):
    torch.set_grad_enabled(False)
    jobs.use(options.device, options.threads)
    kind, name = label.split()
    if name in EXTRAS:
        measure = extra(name, is_backward=kind == "extra-backward")
    else:
        measure = flex(name) if kind == "flex" else plain(kind, name, options.device)

    def reported():
        row = measure()
        error = f"error {row.pop('error'):.2f}x" if "error" in row else ""
        print(run.line(label, row) + error, flush=True)
        torch.cuda.empty_cache()
        return row

    return reported


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    meaning = "forward; backward, with forward; flex; mma, which is forward without Hopper's engine"
    meaning += ";\nextra and extra-backward, with a bias or dropout"
    parser.add_argument("kinds", nargs="*", default=["forward"], help=meaning)
    parser.add_argument("--cases", nargs="*", default=["*"], help="names or patterns")
    jobs.add_arguments(parser)
    options = parser.parse_args()

    cases = GPU if options.device == "cuda" else CPU
    names = {"forward": cases, "backward": [name for name in cases if cases[name].queries > 1]}
    if options.device == "cuda":
        names |= {"flex": FLEX, "mma": cases, "extra": EXTRAS, "extra-backward": EXTRAS}
    if not set(options.kinds) <= set(names):
        parser.error(f"the kinds are: {', '.join(names)}")
    labels = [
        f"{kind} {name}"
        for kind in options.kinds
        for name in names[kind]
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.cases)
    ]
    print(f"{run.hardware(options)}\nThe best peer's time over ours; then the times, in us.")
    count = options.jobs if options.device == "cuda" else 1
    rows = jobs.in_turns(functools.partial(prepared, options), labels, count)
    for kind in options.kinds:
        if ratios := [run.ratio(row) for label, row in rows.items() if label.split()[0] == kind]:
            mean = statistics.geometric_mean(ratios)
            print(f"{kind}: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
