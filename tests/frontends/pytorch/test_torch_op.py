"""Fused functions under PyTorch's transforms, beside the same functions in PyTorch."""

import collections
import dataclasses
import io
import math

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, fresh, left_to_pytorch, plans  # noqa: F401
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fuseplan as fp
import fuseplan.torch


@fp.fuse
def layer(x, w, gain=0.5):
    return fp.gelu(x @ w) * gain


def theirs(x, w, gain=0.5):
    return F.gelu(x @ w) * gain


def operands(device, rows=6, **options):
    return [(torch.randn(s, device=device) / 2).requires_grad_() for s in ((rows, 16), (16, 8))]


def with_gradients(f, *args):
    y = f(*args)
    return y, torch.autograd.grad((y.float() ** 2).sum(), args)


def loss(f):
    return lambda x, w: (f(x, w) ** 2).sum()


def slope(f):
    return lambda x, w: func.jvp(lambda x: f(x, w), (x,), (x * x,))[1]


def autocasting(f):
    def run(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return f(x, w)

    return run


def compiling(backend, transform=lambda f: f):
    return lambda f: torch.compile(
        lambda x, w: transform(f)(x.sin(), w) + 1, backend=backend, fullgraph=True
    )


TRANSFORMS = {
    "eager backend": compiling("eager"),
    "aot_eager": compiling("aot_eager"),
    "vmap": lambda f: lambda x, w: torch.vmap(f, (1, None))(x[None], w),
    "grad": lambda f: func.grad(loss(f), 1),
    "per example": lambda f: torch.vmap(func.grad(loss(f), 1), (0, None)),
    "jvp": slope,
    "jvp of jvp": lambda f: slope(slope(f)),
    "jacrev": lambda f: lambda x, w: func.jacrev(f)(x[0], w),
    "compiled vmap of grad": compiling(
        "aot_eager", lambda f: torch.vmap(func.grad(loss(f)), (0, None))
    ),
    "functionalize": func.functionalize,
    "autocast": autocasting,
    "compiled autocast": compiling("aot_eager", autocasting),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.quick
def test_a_transform_agrees_with_pytorch(device, name):
    arguments, close = operands(device), 5e-2 if "autocast" in name else 1e-4
    both = (with_gradients(TRANSFORMS[name](f), *arguments) for f in (layer, theirs))
    assert_close(*both, rtol=close, atol=close)


def test_dynamo_never_reads_the_imported_modules():
    """They may change while it does."""
    found = torch._dynamo.explain(lambda x, w: fp.relu(layer(x, w)))(*operands("cpu"))
    names = [guard.name for guard in found.out_guards]
    assert found.graph_count == 1 and names and not any(".modules" in name for name in names)


def test_inductor_takes_the_op(gpu):
    arguments = operands("cuda")
    assert_close(
        *(with_gradients(compiling("inductor")(f), *arguments) for f in (layer, theirs)),
        rtol=1e-4,
        atol=1e-4,
    )


def test_autocast_gives_pytorchs_types(device):
    def ours(x, w):
        return (
            x @ w,
            fp.softmax(x @ w),
            (x @ w).sum(),
            x @ w + w[0],
            x.astype("float64") @ w.astype("float64"),
        )

    def plain(x, w):
        return x @ w, (x @ w).softmax(-1), (x @ w).sum(), x @ w + w[0], x.double() @ w.double()

    x, w = operands(device)
    assert_close(autocasting(fp.fuse(ours))(x, w), autocasting(plain)(x, w), rtol=5e-2, atol=5e-2)
    with torch.autocast(device, torch.bfloat16):
        assert layer.plan(x, w)(x=x, w=w).dtype is torch.bfloat16


def test_our_backend_fuses_it_with_its_neighbours(device):
    x, w = operands(device)
    model = compiled(lambda x, w: (layer(x, w) + 1).tanh())
    with torch.no_grad():
        assert_close(model(x, w), (theirs(x, w) + 1).tanh())
    assert [len(plan.kernels) for plan in plans()] == [1]
    assert_close(
        with_gradients(model, x, w), with_gradients(lambda *a: (theirs(*a) + 1).tanh(), x, w)
    )
    assert not left_to_pytorch()


def test_a_function_with_options_keeps_its_own_plan():
    x, general = torch.randn(4), fp.fuse(heuristic="fallback")(lambda x: x * 3)
    assert_close(compiled(lambda x: general(x.sin()))(x), x.sin() * 3)
    assert left_to_pytorch() == {"fused"}


@pytest.mark.parametrize("backend", ["aot_eager", fuseplan.torch.backend])
def test_one_graph_serves_all_sizes(backend):
    @fp.fuse
    def pooled(x):
        rows = x[1:].reshape(x.shape[0] - 1, 2, -1) / x.shape[0] / math.sqrt(x.shape[1])
        return rows if x.shape[0] > 4 else -rows

    traced = []

    def counting(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    model = torch.compile(lambda x: pooled(x) * 2, backend=counting, fullgraph=True, dynamic=True)
    for rows in (5, 7, 12, 3, 4):
        x = torch.randn(rows, 16)
        assert_close(model(x), x[1:].view(-1, 2, 8) / rows / 2 * (1 if rows > 4 else -1))
    assert len(traced) == 2


Pair = collections.namedtuple("Pair", "low high")


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    @fp.fuse
    def step(self, state, change, axis):
        x = change(state["x"]) * self.factor
        return {"range": Pair(x.min(axis), x.max(axis)), "place": [None, fp.argmax(x)]}

    def forward(self, x, change):
        return self.step({"x": x}, change, axis=0), fp.cast(x, torch.float64)


def adding(shift):
    return lambda x: x + shift


def test_any_argument_and_result_pass_through_dynamo():
    x = torch.tensor([1.0, 5.0])
    run = torch.compile(
        lambda module, change: module(x, change), backend="aot_eager", fullgraph=True
    )
    first, second = Scaled(2), Scaled(3)
    for module, shift in ((first, 0), (second, 0), (second, 1)):
        found, wide = run(module, adding(shift))
        assert found["range"] == Pair(*((x + shift) * module.factor))
        assert (found["place"], wide.dtype) == ([None, 1], torch.float64)


def test_compiled_code_may_make_functions_and_pass_out():
    def step(x, y):
        fp.negative(fp.grad(cubes)(x), out=y)
        return fp.fuse(lambda x: x + 1)(y)

    x, y = torch.tensor([1.0, 2.0]), torch.empty(2)
    assert torch.compile(step, backend="aot_eager", fullgraph=True)(x, y).tolist() == [-2, -11]
    assert y.tolist() == [-3, -12]


def cubes(x):
    return (x**3).sum()


def test_a_float_that_keeps_changing_compiles_nothing_more():
    x, w = (x.detach() for x in operands("cpu"))
    model = torch.compile(lambda gain: layer(x, w, gain), backend="aot_eager", fullgraph=True)
    for step in range(12):  # beyond Dynamo's limit on graphs
        assert_close(model(step / 7), theirs(x, w, step / 7))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(16, 8))

    def forward(self, x):
        return fp.cumsum(layer(x, self.w), 0).sum(1)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_function(device, strict):
    model, file = Head().to(device), io.BytesIO()
    sizes = [{0: torch.export.Dim("batch")}]
    example = torch.randn(4, 16, device=device)
    torch.export.save(
        torch.export.export(model, (example,), dynamic_shapes=sizes, strict=strict), file
    )
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for rows in (1, 20):
        x = operands(device, rows)[0]
        assert_close(
            with_gradients(loaded, x),
            with_gradients(lambda x: theirs(x, model.w).cumsum(0).sum(1), x),
            rtol=1e-4,
            atol=1e-4,
        )


def test_opcheck(device):
    x = torch.randn(2, 4, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    function = fp.fuse(lambda x, gain: (fp.silu(x) * gain, fp.argmax(x, 1)))
    graph = make_fx(lambda x: function(x, 0.5), tracing_mode="symbolic")(x).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.fuseplan.fused.default)
    report = torch.library.opcheck(node.target, (node.args[0], [x.requires_grad_()], [0.5]))
    assert set(report.values()) == {"SUCCESS"}


def test_attention_is_not_run_again_in_a_compiled_backward_pass():
    qkv = [torch.randn(1, 2, 8, 16, requires_grad=True) for _ in range(3)]
    ours = with_gradients(compiled(lambda *qkv: fp.attention(*qkv, causal=True)), *qkv)
    plain = with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *qkv)
    assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    assert not any("attention" in kernel.nodes for kernel in plans()[-1].kernels)


@dataclasses.dataclass(frozen=True)
class Settings:
    factor: int = 1


def test_an_object_that_compiled_code_makes_ends_the_graph():
    scale, x = fp.fuse(lambda x, settings: x * settings.factor), torch.ones(2)
    assert torch.compile(lambda x: scale(x + 1, Settings(3)), backend="eager")(x).tolist() == [6, 6]


def test_operands_that_come_from_one_another_get_their_own_gradients(device):
    product, (x, _) = fp.fuse(lambda a, b, c: a * b * b + c), operands(device)
    ours = with_gradients(compiled(lambda x: product(x, x.sin(), x)), x)
    assert_close(ours, with_gradients(lambda x: x * x.sin() ** 2 + x, x))
