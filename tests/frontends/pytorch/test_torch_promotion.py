"""Under torch.compile, numbers and narrow types convert as they do in eager mode."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, fresh, left_to_pytorch  # noqa: F401
from torch.fx.experimental.proxy_tensor import make_fx

from fuseplan.frontends.pytorch import host_numbers
from fuseplan.frontends.pytorch.examples import examples

HALVES = [torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int32]
COMPARISONS = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge]


def assert_as_eager(function, *inputs, dynamic=None):
    """Exactly, and with no op left to PyTorch."""
    ours, theirs = compiled(function, dynamic)(*inputs), function(*inputs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert left_to_pytorch() <= {"scalar_tensor"}


@pytest.mark.parametrize("dtype", HALVES)
def test_a_number_beside_16_bits_is_rounded_where_the_op_has_a_step(device, dtype):
    def function(x, wide, count):
        others = (0.3, 257, 2049, wide, count)
        compared = [op(x, other) for op in COMPARISONS for other in others]
        return *compared, torch.fmod(x, 0.3), torch.remainder(x, 0.3), x[:3] // 0.3

    x = torch.tensor([0.3, 0.6, 0.9, 256, 2048, -0.3], dtype=dtype, device=device)
    count = torch.tensor([0, 1, 1, 257, 2049, 0], device=device)
    assert_as_eager(function, x, torch.tensor(0.3, device=device), count)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_16_bit_intermediate_is_rounded_where_the_op_has_a_step(device, dtype):
    def function(x, y):
        z = x * 3
        steps = z == y, z.floor(), z.ceil(), z.float().floor(), z == z.amax(), z > y.float()
        return *steps, (x * 2.0**-12 * 2.0**-14).bool(), torch.fmod(z, 2)

    x = torch.linspace(-9, 9, 500, device=device).to(dtype)
    assert_as_eager(function, x, x * 3)


@pytest.mark.parametrize("dtype", HALVES)
def test_the_gradient_of_a_16_bit_maximum_finds_its_element(device, dtype):
    def function(x):
        return (x * 3 + x).amax(1) + F.hardtanh(x * 3).sum(1) + (x * 3).clamp(-0.3, 0.3).sum(1)

    x = torch.randn(64, 50, device=device).to(dtype).requires_grad_()
    gradients = (torch.autograd.grad(f(x).sum(), x) for f in (compiled(function), function))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
def test_floats_become_the_same_integers_where_they_do_not_fit(device, dtype):
    edges = [2.0**bits + step for bits in (31, 63) for step in (-(2**39), -128, -1, -0.5, 0, 1)]
    x = torch.tensor([0, 0.9, 2.5, 1e30, math.inf, math.nan, *edges], dtype=torch.float64)
    assert_as_eager(lambda x: (x.int(), (x * 3).long()), torch.cat([x, -x]).to(device, dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_floats_become_integers_before_an_op_that_gives_those(device, dtype):
    def function(x):
        folds = (f(x, 1, dtype=dtype) for f in (torch.cumsum, torch.cumprod, torch.sum, torch.prod))
        return *folds, torch.empty_like(x, dtype=dtype).copy_(x[0])

    x = torch.tensor([[1.9, 2.9, -3.9, 4.5], [0.5, math.nan, 2, 1], [1, 1e30, 1, 1]], device=device)
    assert_as_eager(function, x)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_a_division_that_truncates(device, dtype):
    def function(x, y):
        return [torch.div(a, b, rounding_mode="trunc") for a, b in ((x, y), (x, -3), (7, y))]

    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, -7, -6, -1, 0, 1, 6, 7, limits.max], dtype=dtype, device=device)
    assert_as_eager(function, x[:, None], x[[0, 1, 2, 5, 6, 8]])


def test_numbers_that_are_made_on_the_cpu(device):
    def function(x):
        scale = torch.sqrt(torch.tensor(x.shape[-1], dtype=torch.float) * 2)
        return torch.where(x < 2, torch.tensor(7).type_as(x), x / scale.to(x.dtype)) * scale

    x = torch.arange(8.0, device=device, requires_grad=True)
    assert_as_eager(function, x)
    gradients = [torch.autograd.grad(f(x).sum(), x) for f in (compiled(function), function)]
    assert torch.equal(*gradients[0], *gradients[1]) and not left_to_pytorch()


def test_a_number_from_the_cpu_is_made_on_the_device_that_uses_it():
    """The meta device stands for a GPU, so that this runs without one."""
    trace = make_fx(lambda x: x / torch.full((), 64.0).sqrt(), tracing_mode="fake")
    module = trace(torch.empty(3, device="meta"))
    host_numbers.fold(module)
    (made,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.full.default)
    assert made.args == ([], 8.0)
    assert all(x.is_meta for node in module.graph.nodes for x in examples(node))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap(device, dtype):
    def function(x, big, zero):
        casts = big.to(dtype), x.to(torch.uint8), x.to(torch.int8), big.sum(dtype=dtype)
        sums = torch.add(zero, x, alpha=2), torch.sub(big, x, alpha=3), torch.rsub(x, 7, alpha=5)
        beside = x == big[1], x < big[1], x.maximum(big[1]), x // big[1], x % big[1], x + 300
        filled = (
            x.masked_fill(x > 5, -1),
            F.pad(x, (1, 1), value=7.9),
            torch.where(x > 5, x, big[1]),
        )
        return *casts, *sums, *beside, *filled, x.sum(dtype=dtype), x * x, x.sum(dtype=torch.bool)

    x = torch.tensor([3, 88, 200, -100], device=device).to(dtype)
    big = torch.tensor([3, 600 + 2**32, -129, 2**31], device=device)
    assert_as_eager(function, x, big, torch.zeros(4, device=device))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_a_narrow_product_wraps(dtype):
    x = torch.randint(0, 100, (5, 5), dtype=dtype)
    assert_as_eager(lambda x: (x @ x, torch.addmm(x, x, x, alpha=3), x @ x[0]), x)


def test_bool_with_alpha(device):
    a, b = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]], dtype=torch.bool, device=device)
    assert_as_eager(lambda a, b: (torch.add(a, b, alpha=-1), a + b, a * b, a + 1), a, b)


def test_a_default_float32_stays_so_beside_float64(device):
    count, u = torch.arange(1000, device=device), torch.ones(1000, device=device).double()
    assert_as_eager(lambda count, u: u + count * 0.1, count, u)


def test_what_truncates_in_pytorch_is_left_to_it():
    def function(x, counts):
        return x.sum(dtype=torch.int8), F.avg_pool2d(counts, 2), F.hardtanh(counts, -1.5, 2.5)

    inputs = torch.tensor([100.7, 100.9]), torch.arange(16).reshape(1, 1, 4, 4) + 2**40
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))


def test_integers_stay_integers_in_an_average_and_between_float_bounds():
    def function(x):
        pools = (
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, 2),
            F.avg_pool1d(x[0], 3, 1, 1),
        )
        return *pools, F.hardtanh(x % 9 - 4, -2.5, 1.5)

    assert_as_eager(function, torch.randint(-(2**58), 2**58, (2, 3, 7, 8)))
