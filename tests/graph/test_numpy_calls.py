"""NumPy code with one decorator gives what it gave without."""

import numpy as np
import pytest
import torch
from support import normal, trace

import fuseplan as fp

X, Y = normal((3, 4, 5), "float64"), normal((4, 5), "float64", seed=1)
SPECIAL = np.array([0.0, -0.0, 1.0, -2.5, 1e-9, 1000.0, 2.0**29, np.inf, -np.inf, np.nan])

# In each, x is X and y is Y.
CALLS = """
np.where(x > y, np.exp(x), np.maximum(x, 0.5)); np.float64(0.5) < x; np.float32(2) * x
np.sum(x, 1, None, keepdims=True); np.max(x, axis=(0, 2)); np.std(x, 1, ddof=1); x.var(-1)
np.argmax(x, 1); x.argmin(); np.count_nonzero(x > 0, 0); (x > 2).any(1); np.cumsum(x, 1)
np.add.reduce(x); np.multiply.accumulate(y, 1); np.subtract.outer(y, y[0])
np.sort(x, kind="stable"); np.matmul(x, y.T); np.pad(y[:1], 11, "reflect")
np.linalg.norm(x); np.linalg.norm(x, 1, 2); np.clip(x, -1, None); x.clip(max=0); np.round(x, 2)
np.dot(x, y.T); x[0].dot(x.swapaxes(1, 2)); np.tensordot(x, y); np.tensordot(x, y, ([1], [0]))
np.outer(y, y[0]); np.inner(x, y); np.trace(x, 1, 1, 2); np.diag(y); np.diag(y[0])
x.transpose(2, 0, 1); np.moveaxis(x, (0, 1), (-1, 0)); np.expand_dims(y, (0, -1)); x[:1].squeeze()
x.flatten() / x.size / len(x); np.stack([y, -y], -1); np.hstack([y, y]); np.vstack([y, y[0]])
np.concatenate([x, y], None); np.split(x, 2, 1)[1]; np.split(x, np.array([1, -1, 9]), 2)[2]
np.flip(x); np.flip(x, (0, 2)); np.roll(x, 7); np.roll(x, (1, -6), (0, 2)); np.roll(y, 1, (0, 1))
np.tile(y, 2); np.tile(y, (2, 1, 3)); np.repeat(x, 2, 1); np.repeat(y, 3); np.diff(x, 2, 1)
np.tril(x, -1); np.triu(x > 0, 1); np.tril(y[0]); np.diagonal(x, -1, 2, 0); np.diagonal(y, 9)
np.pad(y, 1, constant_values=2); np.pad(y, ((1, 2), (0, 3)), "edge"); np.pad(y, (3, 1), "wrap")
np.pad(y, 3, "reflect"); np.pad(y, 3, "symmetric"); np.pad(y, 11, "wrap")
np.pad(y, (9, 4), "symmetric"); np.take_along_axis(x, np.argsort(x, 1), 1); np.take(x, [2, 0], 1)
np.full_like(y, 3); np.tri(4, 5, 1, like=y) * y; np.eye(4, k=1, like=y); np.arange(1, 9, 2, like=y)
np.einsum("bij,kj->bik", x, y); np.einsum("...j,...j", x, y); np.einsum("ii", y[:, :4])
np.einsum("bii->ib", x[..., :4]); np.einsum("ij,kl->lijk", y, y); np.einsum("bij->j", x)
np.einsum("ij,bkj,kl,l->ib", y, x, y, y[0]); np.einsum("bij,ij->bi", x[:, :1], y[:, :1])
np.einsum("kj,Bij", y, x, optimize=True); np.einsum("i,i,", y[0], y[1], y[2, 0])
sum(x) * np.ones(5, like=y); np.einsum("ij,kj", y[:, :0], y[:, :0])
np.unstack(x, axis=1)[2]; np.einsum("b...,...->...b", x, y[0])
"""
UNARY = """
abs sign square reciprocal isinf isfinite exp2 log2 log10 sinh cosh arctanh trunc rint nan_to_num
"""


def assert_same(ours, theirs, label=""):
    assert (ours.shape, ours.dtype.kind) == (np.shape(theirs), np.asarray(theirs).dtype.kind), label
    np.testing.assert_allclose(ours, theirs, 1e-12, 1e-13, err_msg=label)


@pytest.mark.parametrize("line", CALLS.strip().splitlines(), ids=lambda line: line[:16])
def test_a_stored_graph_of_numpy_calls_agrees_with_numpy(line):
    function = eval(f"lambda x, y: ({line.replace(';', ',')},)")
    graph, values = trace(function, X, Y)
    found = fp.reference(fp.Graph.from_json(graph.to_json()), values).values()
    for call, ours, theirs in zip(line.split(";"), found, function(X, Y), strict=True):
        assert_same(ours, theirs, call)


@pytest.mark.filterwarnings("ignore")
def test_special_values(device):
    def every(x):
        pairs = [getattr(np, name)(x[:, None], x) for name in ("logaddexp", "fmax", "fmin")]
        return [getattr(np, name)(x) for name in UNARY.split()] + pairs

    found = [y.cpu().numpy() for y in fp.fuse(every)(torch.tensor(SPECIAL, device=device))]
    for number, (ours, theirs) in enumerate(zip(found, every(SPECIAL), strict=True)):
        assert_same(ours, theirs, str(number))
    assert (found[7][6], found[8][5]) == (29, 3)  # log2 and log10 of their bases' powers


def test_logarithms_of_sums(device):
    x = torch.tensor([[1000.0, 999, -1000], [-np.inf] * 3, [np.inf, 1, 2], [0, -np.inf, 0]])
    x = x.to(device)
    for ours, theirs in ((fp.logsumexp, torch.logsumexp), (fp.log_softmax, torch.log_softmax)):
        torch.testing.assert_close(ours(x, 1), theirs(x, 1), equal_nan=True)
    assert fp.logsumexp(x[:, :0], 1).tolist() == [-np.inf] * 4


def attention_block(x, weights, heads):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    q, k, v = (y.reshape(len(x), heads, -1) for y in np.split(x @ weights["qkv"], 3, axis=-1))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tril(np.ones_like(scores)), scores, -np.inf)
    chances = np.exp(scores - np.max(scores, -1, keepdims=True))
    chances /= chances.sum(-1, keepdims=True)
    return np.dot((chances @ v.swapaxes(0, 1)).transpose(1, 0, 2).reshape(x.shape), weights["out"])


def hinge_loss(scores, labels):
    right = scores[np.arange(len(labels)), labels]
    return np.mean(np.sum(np.maximum(0, scores - right[:, np.newaxis] + 1) ** 2, axis=1))


def heat_steps(u, rate):
    for _ in range(2):
        edged = np.pad(u, ((0, 0), (1, 1)), mode="edge")
        u += rate * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + edged[:, 2:] + edged[:, :-2] - 4 * u)
    return u


WEIGHTS = {"qkv": normal((8, 24), "float64"), "out": normal((8, 8), "float64")}


@pytest.mark.parametrize(
    "function, args",
    [
        (attention_block, (normal((6, 8), "float64"), WEIGHTS, 2)),
        (hinge_loss, (Y, np.array([4, 0, 0, 2]))),
        (heat_steps, (Y, 0.1)),
    ],
)
def test_existing_code_fuses_and_writes_to_no_argument(function, args):
    first = args[0].copy()
    ours = fp.fuse(function)(first, *args[1:])
    assert (first == args[0]).all()
    assert_same(ours, function(first, *args[1:]))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: np.fft.fft(x), r"np.fft.fft \(LINE\) cannot be fused"),
        (lambda x: np.arcsin(x), r"np.arcsin \(LINE\) cannot be fused"),
        (lambda x: np.asarray(x), r"np.asarray \(LINE\)"),
        (lambda x: np.sum(x, where=x > 0), r"np.sum \(LINE\).*'where'"),
        (lambda x: np.exp(x, out=x), r"np.exp \(LINE\).*cannot write"),
        (lambda x: np.ones(5) * x, r"np.multiply \(LINE\).*captured from outside"),
        (lambda x: np.linalg.norm(x, 2), "matrix norm"),
        (lambda x: np.split(x, 3), "no 3 equal parts"),
        (lambda x: np.einsum("ij,jk", x, x), "'j' of 'ij,jk' is both 5 and 4"),
        (lambda x: np.einsum("ij->k", x), "distinct letters of the operands"),
        (lambda x: np.pad(x, 1, "mean"), "mode must be one of"),
    ],
)
def test_what_does_not_fuse_is_named_with_its_line(function, message):
    line = f".*test_numpy_calls.py:{function.__code__.co_firstlineno}"
    with pytest.raises(fp.GraphError, match=message.replace("LINE", line)):
        fp.fuse(function)(Y)


def test_the_ops_follow_a_dim():
    def function(x):
        halves = np.split(np.tile(np.roll(x, 1, 0), (2, 1)), 2)
        return np.einsum("ij,kj->ik", np.tril(halves[1]), np.flip(x, 0)) / np.sqrt(x.shape[0])

    g = fp.Graph()
    g.output("y", function(g.input("x", (fp.Dim("rows", max=4), 5), "float64")))
    plan = fp.Graph.from_json(g.to_json()).build("cpu")
    for rows in (1, 3, 4):
        assert_same(plan(x=Y[:rows]), function(Y[:rows]))


def test_a_tensors_type_equals_numpys():
    layer = fp.fuse(lambda x: x + (x.dtype == np.float32) + 2 * (x.dtype != np.float64))
    assert layer(np.zeros(1, "float32")) == 3 and layer(np.zeros(1)) == 0
