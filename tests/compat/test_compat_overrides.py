"""One cudnn-frontend plan at other shapes: the result is right, or the call says what it lacks."""

import pytest
import torch
import torch.nn.functional as F

import fuseplan.compat.cudnn as cudnn

MODES, PHASES = cudnn.reduction_mode, cudnn.norm_forward_phase
SAME = {"padding": [1, 1], "stride": [1, 1], "dilation": [1, 1]}


class Program:
    """Runs a description at one size. `shaped` has the virtual tensors that it gave dims."""

    def __init__(self, describe, size, device):
        self.graph = cudnn.pygraph(io_data_type=torch.float64, is_override_shape_enabled=True)
        self.device, self.pack, self.shaped = device, {}, []
        y, self.expected = describe(self, self.graph, size)
        self.result = torch.full(self.expected.shape, torch.nan, dtype=torch.float64, device=device)
        y.set_output(True).set_dim(self.result.shape).set_stride(self.result.stride())
        self.pack[y] = self.result
        self.graph.build()

    def normal(self, *shape):
        values = torch.randn(shape, dtype=torch.float64)
        tensor = self.graph.tensor(shape)
        self.pack[tensor] = values.to(self.device)
        return tensor, values

    def given_dims(self, tensor, *dims):
        self.shaped.append(tensor.set_dim(dims))
        return tensor

    def run_on(self, graph, tensors):
        """With the shapes that these tensors have here."""
        graph.execute(
            self.pack,
            override_uids=[x.get_uid() for x in tensors],
            override_shapes=[x.get_dim() for x in tensors],
            override_strides=[x.get_stride() for x in tensors],
        )
        torch.testing.assert_close(self.result.cpu(), self.expected, rtol=1e-12, atol=1e-12)


def product(p, g, n):
    (a, left), (b, right) = p.normal(n, 5 * n, 8), p.normal(1, 8, 3 * n)
    return g.relu(p.given_dims(g.matmul(a, b), n, 5 * n, 3 * n)), (left @ right).relu()


def centred_rows(p, g, n):
    x, values = p.normal(n, 3, 8 * n)
    mean = p.given_dims(g.reduction(x, MODES.AVG), n, 3, 1)
    return g.sub(x, mean), values - values.mean(2, keepdim=True)


def centred_batch(p, g, n):
    x, values = p.normal(n, 3, 8)
    mean = p.given_dims(g.reduction(x, MODES.AVG), 1, 3, 1)
    return g.sub(x, mean), values - values.mean((0, 2), keepdim=True)


def data_gradient(p, g, n, size=6):
    (dy, seeds), (w, weight) = p.normal(n, 4, size, size), p.normal(4, 3, 3, 3)
    dx = p.given_dims(g.conv_dgrad(dy, w, **SAME), n, 3, size, size)
    return g.relu(dx), F.conv_transpose2d(seeds, weight, padding=1).relu()


def data_gradient_by_size(p, g, n):
    return data_gradient(p, g, 2, 3 * n)


def filter_gradient(p, g, n, channels=2):
    (x, image), (dy, seeds) = p.normal(n, channels, 3 * n, 6), p.normal(n, 4, 3 * n, 6)
    dw = p.given_dims(g.conv_wgrad(x, dy, **SAME), 4, channels, 3, 3)
    expected = torch.nn.grad.conv2d_weight(image, (4, channels, 3, 3), seeds, padding=1)
    return g.reduction(dw, MODES.ADD), expected.sum(1, keepdim=True)


def filter_gradient_by_channels(p, g, n):
    return filter_gradient(p, g, 2, 2 * n)


def norm_gradient(p, g, n):
    (x, values), (scale, weight) = p.normal(n, 3, 8 * n), p.normal(1, 1, 8 * n)
    epsilon = g.tensor_scalar(0.5, cudnn.scalar_type.RUNTIME_PARAM)
    _, rstd = g.rmsnorm(PHASES.TRAINING, x, scale, None, epsilon)
    dx, dscale, _ = g.rmsnorm_backward(x, x, scale, rstd, has_dbias=True)
    leaves = [values.clone().requires_grad_(), weight.requires_grad_()]
    y = F.rms_norm(leaves[0], [8 * n], eps=0.5) * leaves[1]
    return g.add(dx, dscale), torch.add(*torch.autograd.grad(y, leaves, values))


def flattened(p, g, n):
    x, values = p.normal(n, 3, 8)
    rows = p.given_dims(g.reshape(x), n, 24)
    return g.reduction(rows, MODES.ADD), values.reshape(n, 24).sum(0, keepdim=True)


def flattened_after_a_convolution(p, g, n):
    (x, image), (w, weight) = p.normal(2, 3, 4, 4), p.normal(n, 3, 3, 3)
    rows = p.given_dims(g.reshape(g.conv_fprop(x, w, **SAME)), 2, 16 * n)
    return g.identity(rows), F.conv2d(image, weight, padding=1).movedim(1, 3).flatten(1)


def turned_by_its_dims(p, g, n):
    (x, column), (y, square) = p.normal(n + 1, 1), p.normal(n + 1, n + 1)
    return g.add(p.given_dims(g.neg(x), 1, n + 1), y), square - column.T


def beside_what_changes(p, g, n):
    (x, row), (y, rows) = p.normal(1, 8), p.normal(n, 8)
    repeated = p.given_dims(g.identity(x), 3, 8)
    return g.add(p.given_dims(g.reduction(repeated, MODES.ADD), 1, 8), y), 3 * row + rows


# With each, the declared sizes from which the dims of its virtual tensors cannot be told.
PROGRAMS = {
    product: (),
    centred_rows: (1,),
    centred_batch: (1,),
    data_gradient: (),
    data_gradient_by_size: (1, 2),
    filter_gradient: (),
    filter_gradient_by_channels: (1, 2),
    norm_gradient: (),
    flattened: (1, 2),
    flattened_after_a_convolution: (1, 2),
    turned_by_its_dims: (1, 2),
    beside_what_changes: (),
}


@pytest.mark.parametrize("declared, actual", [(1, 4), (2, 4), (2, 1)])
@pytest.mark.parametrize("describe", PROGRAMS)
def test_virtual_tensors_follow_or_must_be_overridden_too(device, describe, declared, actual):
    graph, call = Program(describe, declared, device).graph, Program(describe, actual, device)
    if declared in PROGRAMS[describe]:
        with pytest.raises(ValueError, match=r"Add \d+ to override_uids"):
            call.run_on(graph, call.pack)
        assert call.result.isnan().all()
    else:
        call.run_on(graph, call.pack)

    call.result.fill_(torch.nan)
    call.run_on(graph, [*call.pack, *call.shaped])


@pytest.mark.parametrize("mode", cudnn.reshape_mode)
def test_only_a_logical_reshape_follows_new_strides(device, mode):
    def describe(p, g, step):
        x, values = p.normal(2, 3, 8 * step)
        x.set_dim([2, 3, 8])
        rows = p.given_dims(g.reshape(x, reshape_mode=mode), 2, 24)
        return g.neg(rows), -values[..., :8].reshape(2, 24)

    graph, call = Program(describe, 1, device).graph, Program(describe, 2, device)
    if mode is cudnn.reshape_mode.LOGICAL:
        call.run_on(graph, call.pack)
    else:
        with pytest.raises(ValueError, match=r"strides \[48, 16, 1\].*override_uids"):
            call.run_on(graph, call.pack)


def test_an_output_that_is_not_overridden_keeps_its_dims(device):
    graph, call = Program(product, 2, device).graph, Program(product, 4, device)
    *inputs, y = call.pack
    with pytest.raises(ValueError, match=f"Add {y.get_uid()} to override_uids"):
        call.run_on(graph, inputs)
    assert call.result.isnan().all()

    graph, call = Program(flattened, 2, device).graph, Program(flattened, 4, device)
    *inputs, y = call.pack
    call.run_on(graph, inputs + call.shaped)
