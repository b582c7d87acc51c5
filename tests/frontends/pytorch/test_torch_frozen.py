"""With "freeze", a model's result follows its weights, however PyTorch changes them."""

import copy
import gc
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, fresh, plans  # noqa: F401
from torch import nn

import fuseplan as fp
import fuseplan.torch
from fuseplan.frontends.pytorch import frozen


def network(device):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).to(device).eval()


def step_of(optimizer, **options):
    def update(model, x):
        model(x).square().sum().backward()
        optimizer(model.parameters(), lr=0.1, **options).step()

    return update


def training_pass(model, x, wrap=lambda module: module):
    wrap(model.train())(x * 3 + 1)
    model.eval()


def load(model, x, mode=torch.no_grad, **options):
    state = network(x.device).state_dict()
    with mode():
        model.load_state_dict(state, **options)


def compiled_step(model, x):
    model(x).square().sum().backward()
    torch.compile(torch.optim.SGD(model.parameters(), 0.1).step, backend="aot_eager")()


def replace_data(model, x):
    for _ in range(2):  # the second may land where the weight was
        model[0].weight.data = model[0].weight.data + 1


def write_with_fuseplan(model, x):
    with torch.no_grad():
        fp.add(model[0].weight, 1.0, out=model[0].weight)


UPDATES = {
    "AdamW": step_of(torch.optim.AdamW),
    "AdamW, fused": step_of(torch.optim.AdamW, fused=True),
    "SGD, fused": step_of(torch.optim.SGD, fused=True),
    "RMSprop, foreach": step_of(torch.optim.RMSprop, foreach=True),
    "a compiled step": compiled_step,
    "a training pass": training_pass,
    "a compiled training pass": lambda model, x: training_pass(model, x, compiled),
    "load_state_dict": load,
    "load_state_dict, assigning": lambda model, x: load(model, x, assign=True),
    "load_state_dict, in inference mode": lambda model, x: load(model, x, torch.inference_mode),
    "new data": replace_data,
    "out=": write_with_fuseplan,
}


def assert_follows(forward, model, x):
    with torch.no_grad():
        torch.testing.assert_close(forward(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_is_noticed(device, update):
    model, x = network(device), torch.randn(2, 3, 6, 6, device=device)
    forward = compiled(model, freeze=True)
    for _ in range(2):
        assert_follows(forward, model, x)
        assert plans()[0].fusion.work.setup and len(plans()[0].kernels) == 1
        before = model(x)
        UPDATES[update](model, x)
        assert not torch.allclose(model(x), before)
    assert_follows(forward, model, x)


def test_a_model_made_in_inference_mode(device):
    with torch.inference_mode():
        model, x = network(device), torch.randn(2, 3, 6, 6, device=device)
        forward = compiled(model, freeze=True)
        for update in (load, training_pass, load):
            assert_follows(forward, model, x)
            update(model, x)
    assert "6 weight(s) are not frozen" in fuseplan.torch.report()


class OwnNorm(nn.Module):
    """It keeps no count of its training passes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("var", torch.ones(3))

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.var, training=self.training)


@pytest.mark.parametrize("make", [OwnNorm, lambda: nn.InstanceNorm2d(3, track_running_stats=True)])
def test_other_running_statistics(device, make):
    model, x = make().to(device).eval(), torch.randn(2, 3, 6, 6, device=device)
    forward = compiled(model, freeze=True)
    for _ in range(3):
        assert_follows(forward, model, x)
        training_pass(model, x)


def test_a_buffer_leads_to_its_count_of_training_passes():
    norm, own = nn.BatchNorm1d(3), OwnNorm()
    found = frozen.batch_counters([norm.running_var, own.var])
    assert found[id(norm.running_var)] is norm.num_batches_tracked and id(own.var) not in found


def test_another_models_optimizer_costs_no_new_plan():
    model, other, x = network("cpu"), network("cpu"), torch.randn(2, 3, 6, 6)
    forward = compiled(model, freeze=True)
    assert_follows(forward, model, x)
    (plan,) = plans()
    step_of(torch.optim.AdamW, fused=True)(other, x)
    assert_follows(forward, model, x)
    assert plans() == [plan]


def test_a_region_of_weights_alone(device):
    model, x = nn.Linear(3, 3).to(device), torch.randn(3, 3, device=device)

    def function(x):
        return torch.cumsum(model.weight * 2, 0) + x

    assert_follows(compiled(function, freeze=True), function, x)


@pytest.mark.parametrize("how", ["in place", "assigned", "another instance"])
def test_memory_stays_flat_over_many_updates(how):
    """Our copies of the weights are NumPy's, which tracemalloc sees. No collection is needed."""
    model, x = nn.Linear(512, 512), torch.randn(2, 512)
    forward = compiled(lambda model, x: model(x), freeze=True)
    with torch.no_grad():
        forward(model, x)
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(20):
                if how == "assigned":
                    model.weight = nn.Parameter(model.weight + 1)
                model = copy.deepcopy(model) if how == "another instance" else model
                model.weight.mul_(0.5)
                torch.testing.assert_close(forward(model, x), model(x), rtol=1e-4, atol=1e-4)
            grown = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
            gc.enable()
    assert 1 << 20 < grown < 6 << 20


def test_memory_stays_flat_over_many_lengths():
    model = nn.Linear(1024, 1024)
    forward = compiled(model, freeze=True)
    tracemalloc.start()
    try:
        with torch.no_grad():
            for length in range(2, 102):
                x = torch.randn(length, 1024)
                torch.testing.assert_close(forward(x), model(x), rtol=1e-4, atol=1e-4)
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert grown < 16 * model.weight.nbytes  # a few packings, and PyTorch's own compiler
