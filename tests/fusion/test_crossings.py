"""Norms and windows whose large arrays have different innermost axes."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_within, candidates_of, channels_last, exact, normal, run, trace

import fuseplan as fp

SHAPE = (3, 136, 26, 27)
AS_GIVEN = {"row_major": lambda x: x, "channels_last": channels_last}
CASES = {  # ours, PyTorch's, and the layouts of x, of z and of the results
    "stores across rows": (
        lambda x, z: fp.softmax(x + z, 1),
        lambda x, z: (x + z).softmax(1),
        ("channels_last", "channels_last", "row_major"),
    ),
    "loads across rows": (
        lambda x, z: fp.softmax(x + z, 1),
        lambda x, z: (x + z).softmax(1),
        ("channels_last", "row_major", "channels_last"),
    ),
    "both, with a result for each row": (
        lambda x, z: (fp.softmax(x + z, 1), (x + z).max(1)),
        lambda x, z: ((x + z).softmax(1), (x + z).amax(1)),
        ("channels_last", "row_major", "row_major"),
    ),
    "down columns": (
        lambda x, z: fp.softmax(x * z, 0),
        lambda x, z: (x * z).softmax(0),
        ("row_major", "row_major", "channels_last"),
    ),
    "pool with indices": (
        lambda x, z: fp.max_pool(x + z, 3, 1, 1, return_indices=True),
        lambda x, z: F.max_pool2d(x + z, 3, 1, 1, return_indices=True),
        ("channels_last", "channels_last", "row_major"),
    ),
    "pool to channels-last": (
        lambda x, z: fp.avg_pool(x, (2, 3), 1, (0, 1)) * z[:, :, 1:],
        lambda x, z: F.avg_pool2d(x, (2, 3), 1, (0, 1)) * z[:, :, 1:],
        ("row_major", "row_major", "channels_last"),
    ),
    "pool's gradient": (
        lambda x, z: fp.avg_pool_backward(x, (3, 136, 52, 54), 2),
        lambda x, z: F.interpolate(x, scale_factor=2) / 4,
        ("channels_last", "channels_last", "row_major"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_form_with_copies_is_right(device, case):
    ours, theirs, (*given, wanted) = CASES[case]
    # Sums of quarters are exact, so ties fall alike.
    arrays = [AS_GIVEN[x]((normal(SHAPE, seed=n) * 4).round() / 4) for n, x in enumerate(given)]
    graph, values = fp.Graph(), dict(zip("xz", arrays, strict=True))
    results = ours(*(graph.input_like(name, x) for name, x in values.items()))
    for n, y in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{n}", y, layout=wanted if y.ndim == 4 else None)
    expected = theirs(*map(exact, arrays))
    expected = [expected] if torch.is_tensor(expected) else expected

    found = [x for x in candidates_of(graph, device) if "transposed=1" in x.name]
    assert found
    outputs = run(found[0].build(), graph, values, device)
    for result, right in zip(outputs.values(), expected, strict=True):
        assert_within(result, right.numpy(), 2e-6)


@pytest.mark.parametrize(("layout", "is_copied"), [("row_major", True), ("channels_last", False)])
def test_a_gpu_copies_only_what_crosses(layout, is_copied):
    x = channels_last(normal((16, 512, 28, 28), "float16"))
    graph, _ = trace(lambda x: fp.softmax(x, 1), x, layout=layout)
    assert ("transposed=1" in graph.candidates("sm_90")[0].name) == is_copied
    assert "transposed=1" not in graph.candidates("cpu")[0].name
