"""Fused functions under JAX's transforms, beside the same functions in jax.numpy."""

import numpy as np
import pytest
from support import normal, python

import fuseplan as fp

pytestmark = pytest.mark.quick


@fp.fuse
def layer(x, w, gain):
    return fp.gelu(x @ w) * gain


@pytest.fixture
def jax(needs, device):
    jax = needs("jax")
    with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
        yield jax


def theirs(x, w, gain):
    import jax

    return jax.nn.gelu(x @ w, approximate=False) * gain


def assert_agree(jax, ours, expected, tolerance=2e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype, a.devices()) == (b.shape, b.dtype, b.devices())
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)


def loss(f):
    return lambda x, w: (f(x, w, 0.5) ** 2).sum()


def scanned(jax, f):
    def step(w, x):
        y = f(x, w, 0.5)
        return w + y.mean() / 8, y

    return lambda x, w: jax.lax.scan(step, w, jax.numpy.stack([x, -x, x / 2]))


TRANSFORMS = {
    "jit": lambda jax, f: jax.jit(lambda x, w: f(x + 1, w, 0.5) - 1),
    "a traced float": lambda jax, f: (
        lambda x, w: jax.jit(jax.grad(lambda gain: f(x, w, gain).sum()))(0.5)
    ),
    "grad": lambda jax, f: jax.value_and_grad(loss(f), (0, 1)),
    "vmap": lambda jax, f: lambda x, w: jax.vmap(f, (1, None, None))(x[None], w, 0.5),
    "per example": lambda jax, f: jax.jit(jax.vmap(jax.grad(loss(f), 1), (0, None))),
    "grad of vmap": lambda jax, f: jax.jit(
        jax.grad(lambda x, w: jax.vmap(loss(f), (None, 1))(x, w[..., None]).sum(), 1)
    ),
    "scan": scanned,
    "grad of scan": lambda jax, f: jax.grad(lambda x, w: scanned(jax, f)(x, w)[1].sum(), 1),
    "jvp": lambda jax, f: lambda x, w: jax.jvp(lambda x: f(x, w, 0.5), (x,), (x * x,)),
    "hessian": lambda jax, f: jax.jit(lambda x, w: jax.hessian(loss(f))(x[0], w)),
    "checkpoint": lambda jax, f: jax.jit(jax.grad(jax.checkpoint(loss(f)), (0, 1))),
    "constants alone": lambda jax, f: lambda x, w: jax.jit(lambda: f(x, w, 0.5) + 1)(),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_agrees_with_jax(jax, name):
    x, w = (jax.numpy.asarray(normal(shape, scale=0.5)) for shape in ((6, 16), (16, 8)))
    assert_agree(jax, *(TRANSFORMS[name](jax, f)(x, w) for f in (layer, theirs)))


def test_a_call_is_one_custom_call_and_nothing_else(jax):
    x, w = (jax.numpy.asarray(normal(s, "bfloat16", scale=0.2)) for s in ((256, 64), (64, 128)))
    compiled = jax.jit(lambda x, w: layer(x, w, 0.5)).lower(x, w).compile()
    text = compiled.as_text()
    assert text.count('custom_call_target="fuseplan"') == text.count("custom_call_target") == 1
    assert " copy(" not in text
    expected = theirs(x.astype("float32"), w.astype("float32"), 0.5).astype(x.dtype)
    assert_agree(jax, compiled(x, w), expected, 1e-2)


def test_nested_results_keep_jaxs_types(jax):
    @fp.fuse
    def step(state, rate):
        x = state["x"]
        return {"best": (fp.argmax(x, 1), None), "total": x.sum() * rate, "none": x[:0]}

    x = jax.numpy.asarray(np.arange(8).reshape(2, 4) % 3, "bfloat16")
    expected = {"best": (x.argmax(1), None), "total": x.sum() * 0.5, "none": x[:0]}
    assert_agree(jax, jax.jit(step)({"x": x}, 0.5), expected)


def test_attention_keeps_its_forward_pass_for_the_gradient(jax, device):
    dtype, tolerance = ("float32", 2e-5) if device == "cpu" else ("float16", 2e-2)
    qkv = [jax.numpy.asarray(normal((2, 1, 2, 24, 64), dtype, seed, 0.5)) for seed in range(3)]

    def plain(*qkv):
        turned = (x.swapaxes(1, 2).astype("float32") for x in qkv)
        return jax.nn.dot_product_attention(*turned, is_causal=True).swapaxes(1, 2).astype(dtype)

    def gradients(f):
        return jax.jit(jax.grad(lambda qkv: (jax.vmap(f)(*qkv) ** 2).sum()))(qkv)

    ours = gradients(lambda *qkv: fp.attention(*qkv, causal=True))
    assert_agree(jax, ours, gradients(plain), tolerance)


def test_an_update_is_in_place_only_where_xla_allows_it(jax):
    write = fp.fuse(lambda cache, place, row: cache.at[place].set(row))
    cache, row = jax.numpy.zeros((4, 8)), jax.numpy.ones(8)
    function = jax.jit(lambda cache: (write(cache, jax.numpy.int32(2), row), cache + 2))
    assert "output_operand_alias" in function.lower(cache).as_text()
    assert_agree(jax, function(cache), (cache.at[2].set(row), cache + 2))
    assert not cache.any()


def test_an_index_out_of_range_is_reported(jax, device):
    take, table = jax.jit(fp.take), jax.numpy.arange(5.0)
    if device == "cpu":
        with pytest.raises(Exception, match=r"index 7 is out of range for the size 5.*take"):
            take(table, np.array([1, 7])).block_until_ready()
    else:
        take(table, np.array([1, 7])).block_until_ready()
        with pytest.raises(fp.IndexRangeError, match="index 7"):
            fp.check_indices()
    assert take(table, np.array([1, -1])).tolist() == [1, 4]


def test_what_cannot_be_traced_is_refused(jax):
    x = jax.numpy.ones(2)
    with pytest.raises(fp.BindError, match="immutable"):
        jax.jit(lambda x: fp.relu(x, out=x))(x)
    with pytest.raises(fp.BindError, match="complex64"):
        jax.jit(fp.relu)(x * 1j)
    with pytest.raises(fp.BindError, match="outside jit"):
        jax.jit(lambda y: fp.fuse(fp.relu).plan(x)(x=y))(x)


def test_each_shard_of_a_mesh_runs_the_call():
    program = """
        import jax, numpy as np, fuseplan as fp
        from jax.sharding import PartitionSpec as P
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "rows")
        x, w = np.arange(8.0).reshape(4, 2) / 8, np.array([1.0, -2.0])
        for f in (fp.fuse(lambda x, w: fp.tanh(x @ w)), lambda x, w: jax.numpy.tanh(x @ w)):
            sharded = jax.shard_map(f, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
            print(*jax.jit(jax.grad(lambda w: sharded(x, w).sum()))(w))
    """
    printed = python(program, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2, JAX_ENABLE_X64=1)
    np.testing.assert_allclose(*np.loadtxt(printed.splitlines()), 1e-12)
