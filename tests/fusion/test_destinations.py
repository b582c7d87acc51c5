"""What is written in parts, or through another shape, is stored once, and in its place."""

import random

import numpy as np
import pytest
from support import check_exactly, iota, trace

import fuseplan as fp


def small(*shape, dtype="float32"):
    return (iota(*shape) % 5 - 2).astype(dtype)


def stores(function, *arrays):
    """The count of each kernel's."""
    best = trace(function, *arrays)[0].candidates("sm_90")[0]
    return [len(task.alternatives[-1].main.body.outputs) for task in best._planner.work.tasks]


def test_nested_concatenations_are_written_in_place(device):
    def nested(library, x, a, b):
        return library.concatenate([library.concatenate([x @ a, x @ b], 1), x @ a.T], 1)

    arrays = small(9, 16), small(16, 16), small(16, 24)
    check_exactly(device, lambda *xs: nested(fp, *xs), arrays, nested(np, *arrays), kernels=3)


def test_a_partial_rotation_takes_a_kernel_for_each_width(device):
    def rotated(library, x, sines):
        turned = library.concatenate([-x[..., 4:8], x[..., :4]], -1) * sines
        return library.concatenate([x[..., :8] + turned, x[..., 8:]], -1).astype("float16")

    arrays = small(3, 7, 32, dtype="float16"), small(7, 8)
    check_exactly(device, lambda *xs: rotated(fp, *xs), arrays, rotated(np, *arrays), kernels=2)


@pytest.mark.parametrize("cut", [3, 4])
def test_work_on_a_concatenation_may_overwrite_its_other_operand(cut):
    a, x = small(5, 8), small(5, 8) * 3
    expected = np.roll(a, -cut, 1) + x
    fp.fuse(lambda a, x: fp.concatenate([a[:, cut:], a[:, :cut]], 1) + x)(a, x, out=x)
    np.testing.assert_array_equal(x, expected)


def test_a_concatenation_lies_as_its_views_need(device):
    def joined(library, a, b, w):
        rows = library.concatenate([a + 1, b * 2], -1).transpose(0, 2, 1, 3).reshape(10, 48)
        return rows @ w

    arrays = small(2, 3, 5, 8), small(2, 3, 5, 8), small(48, 8)
    check_exactly(device, lambda *xs: joined(fp, *xs), arrays, joined(np, *arrays), kernels=2)


def test_heads_are_merged_into_their_concatenation(device):
    def merged(library, p, *values):
        parts = [(p @ v).transpose(0, 2, 1, 3).reshape(2, 5, 24) for v in values]
        return library.concatenate(parts, -1).reshape(10, 48)

    arrays = small(2, 3, 5, 7), small(2, 3, 7, 8), -small(2, 3, 7, 8)
    check_exactly(device, lambda *xs: merged(fp, *xs), arrays, merged(np, *arrays), kernels=2)


def test_a_result_is_read_back_in_the_place_of_its_rounding():
    def logits(x, w):
        y = x @ w
        return y, fp.cast(fp.cast(y, "float16"), "float32").max(1)

    assert stores(logits, small(64, 64, dtype="float16"), small(64, 512, dtype="float16")) == [1, 1]


def test_a_residual_that_is_a_result_is_not_summed_again():
    def layer(x, h, w):
        y = x + h @ w
        return y, fp.mean(y * y, 1)

    half = small(64, 64, dtype="float16")
    assert stores(layer, small(64, 64), half, half) == [1, 1]


def test_what_two_branches_scale_is_stored_before_them(device):
    def unrotated(library, x, w, cos, sin):
        y = (x @ w).reshape(-1, 4, 16)
        first = (y * sin).astype("float16")
        return library.concatenate([first[..., 8:], -first[..., :8]], -1) + (y * cos).astype(
            "float16"
        )

    arrays = small(64, 8, dtype="float16"), small(8, 64, dtype="float16"), *small(2, 64, 1, 16)
    check_exactly(device, lambda *xs: unrotated(fp, *xs), arrays, unrotated(np, *arrays))
    assert stores(lambda *xs: unrotated(fp, *xs), *arrays)[0] == 1


def test_casts_of_weights_do_not_part_a_gate():
    def gate(x, *weights):
        a, b = (fp.cast(w, "float16") for w in weights)
        first = fp.silu(x @ a)
        return a, b, first * (x @ b)

    assert len(stores(gate, small(256, 64, dtype="float16"), small(64, 128), small(64, 128))) == 2


def assembled(library, seed, x, w):
    """Random steps, all exact. Gives the last value, and some earlier ones."""
    draw, values = random.Random(seed), [x]

    def part(shape, depth):
        alike = [each for each in values if each.shape == shape]
        kind = draw.choice(["known", "joined", "turned", "merged", "scaled", "product"])
        axis = draw.randrange(3)
        if depth == 0 or kind == "known":
            return draw.choice(alike) if alike else x[tuple(slice(n) for n in shape)] + 1
        if kind == "joined":
            cuts = sorted(draw.choices(range(shape[axis] + 1), k=draw.choice([1, 1, 2])))
            sizes = np.diff([0, *cuts, shape[axis]]).tolist()
            parts = [part((*shape[:axis], n, *shape[axis + 1 :]), depth - 1) for n in sizes]
            y = library.concatenate(parts, axis)
        elif kind == "turned":
            y = part(shape[::-1], depth - 1).transpose(2, 1, 0)
        elif kind == "merged":
            y = part(shape, depth - 1).transpose(1, 0, 2).reshape(shape)
        elif kind == "scaled":
            y = -part(shape, depth - 1).astype("float64").astype("float32") + part(shape, 0)
        else:
            y = part(shape, depth - 1) @ w[: shape[2], : shape[2]]
        values.append(y)
        return y

    last = library.concatenate([part((4, 6, 8), 4), part((4, 6, 8), 3)], draw.randrange(3))
    return last.transpose(1, 0, 2).reshape(-1, 8), *draw.choices(values, k=draw.randrange(3))


@pytest.mark.parametrize("seed", range(24))
def test_random_assemblies(device, seed):
    arrays = small(8, 8, 8), small(8, 8) % 2
    expected = assembled(np, seed, *arrays)
    check_exactly(device, lambda *xs: assembled(fp, seed, *xs), arrays, expected)
