"""PyTorch tensors that are not plain memory, and what autograd and tracers must learn of a call."""

import pytest
import torch
from support import trace
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import fuseplan as fp
from fuseplan.compat import cudnn

triple = fp.fuse(lambda x: x * 3)


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


NOT_MEMORY = {
    "a wrapper subclass": lambda x: TwoTensor(x, x.clone()),
    "a view of one": lambda x: TwoTensor(x.repeat(2), x.repeat(2))[4:],
    "a fake tensor": lambda x: FakeTensorMode().from_tensor(x),
    "a zero tensor": lambda x: torch._efficientzerotensor(4, device=x.device),
    "a view of a zero tensor": lambda x: torch._efficientzerotensor(1 << 20, device=x.device)[-4:],
    "a freed storage": freed,
    "a functional tensor": torch._to_functional_tensor,
    "a sparse tensor": lambda x: x.to_sparse(),
    "a nested tensor": lambda x: torch.nested.nested_tensor([x, x[1:]], layout=torch.jagged),
    "a meta tensor": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("kind", NOT_MEMORY)
def test_a_tensor_without_plain_memory_is_refused_on_every_path(device, kind):
    x = torch.ones(4, device=device)
    odd, plan = NOT_MEMORY[kind](x), trace(fp.relu, x)[0].build(device)
    y = torch.empty_like(x)
    for _ in range(3):  # so that the plan expects a repeat
        plan.execute({"x0": x, "y0": y})
    calls = [lambda: triple(x, out=odd)]
    if kind in ("a fake tensor", "a meta tensor"):
        assert (triple(odd).shape, triple(odd).device) == (x.shape, odd.device)
    else:
        calls += [lambda: fp.relu(odd), lambda: triple(odd)]
    calls += [lambda: plan(x0=odd), lambda: plan.execute({"x0": odd, "y0": y})]
    for call in (*calls, lambda: plan.bind({"x0": x, "y0": odd})):
        with pytest.raises(fp.BindError):
            call()
    with pytest.raises(fp.GraphError):
        fp.Graph().constant("c", odd)


def test_a_subclass_with_plain_memory_runs(device):
    class Tagged(torch.Tensor):
        pass

    assert triple(torch.ones(2, device=device).as_subclass(Tagged)).tolist() == [3, 3]


def test_gradients_that_are_only_a_flag(device):
    x = torch.ones(2, device=device, requires_grad=True)
    assert torch.autograd.grad(torch.sgn(triple(x)).sum(), x)[0].tolist() == [0, 0]
    negated = torch.complex(x, x).detach().conj().imag
    assert torch.autograd.grad(triple(x), x, negated)[0].tolist() == [-3, -3]


def writers(device):
    """Each way to double an array in place."""
    b = torch.ones(1, 1, 4, device=device)
    plan = trace(lambda b: b + b, b)[0].build(device)
    types = dict.fromkeys(["io_data_type", "compute_data_type"], cudnn.data_type.FLOAT)
    graph = cudnn.pygraph(**types)
    tensor = graph.tensor_like(b)
    doubled = graph.add(tensor, tensor).set_output(True)
    graph.build([cudnn.heur_mode.A])
    return b, {
        "out=": lambda: fp.add(b, b, out=b),
        "execute": lambda: plan.execute({"x0": b, "y0": b}),
        "bind": plan.bind({"x0": b, "y0": b}),
        "cudnn": lambda: graph.execute({tensor: b, doubled: b}, None),
    }


@pytest.mark.parametrize("path", ["out=", "execute", "bind", "cudnn"])
def test_autograd_notices_that_we_overwrote_a_saved_tensor(device, path):
    w, (b, write) = torch.ones(4, device=device, requires_grad=True), writers(device)
    for turn in range(1, 5):  # a repeated call takes a shorter way
        y = (w * b).sum()
        write[path]()
        assert (b == 2**turn).all()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()


def test_an_inference_tensor_can_be_an_output(device):
    with torch.inference_mode():
        x = torch.ones(2, device=device)
        assert triple(x, out=x).tolist() == [3, 3]


def test_a_tangent_is_never_dropped():
    x = torch.ones(2)
    with forward_ad.dual_level():
        assert triple(x).tolist() == [3, 3]
        assert forward_ad.unpack_dual(triple(forward_ad.make_dual(x, 2 * x)))[1].tolist() == [6, 6]
        with pytest.raises(fp.BindError, match="forward-mode tangent"):
            triple.plan(x)(x=forward_ad.make_dual(x, x))


TRACERS = {
    "jit": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx, before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx, fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_that_would_leave_us_out_is_refused(tracer):
    x = torch.ones(2)
    plan = trace(fp.relu, x)[0].build("cpu")
    with pytest.raises(fp.BindError):
        TRACERS[tracer](lambda x: plan(x0=x), x)
    for function in (lambda x: triple(x), lambda x: triple(x, out=torch.empty_like(x))):
        if tracer == "jit":
            with pytest.raises(fp.BindError):
                TRACERS[tracer](function, x)
        else:
            assert TRACERS[tracer](function, x)(2 * x).tolist() == [6, 6]


@pytest.mark.filterwarnings("ignore")
def test_results_that_would_have_no_memory_are_refused():
    x = torch.ones(2)
    plan = triple.plan(x)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(fp.BindError):
        plan(x=x)
    with pytest.raises(fp.BindError):
        torch.func.functionalize(lambda y: y + plan(x=x))(x)


def test_a_mode_that_only_watches_is_no_obstacle():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False), torch.device("cpu"):
        assert triple(torch.ones(2)).tolist() == [3, 3]
