"""Every candidate of random graphs. `--graphs 2000` draws more; a test's number is its seed."""

import numpy as np
from random_graphs import Drawing, bound
from support import assert_within, candidates_of, run

import fuseplan as fp
from fuseplan.layout import is_dense


def make_some_constant(drawing):
    for name, port in drawing.graph.inputs.items():
        if is_dense(port.shape, port.strides) and drawing.chance(0.8):
            drawing.graph.hold(name, drawing.inputs.pop(name))


def test_every_candidate_matches(device, graph_seed):
    drawing = Drawing(graph_seed)
    if graph_seed % 3 == 0:
        make_some_constant(drawing)
    graph = fp.Graph.from_json(drawing.graph.to_json())
    assert graph.to_json() == drawing.graph.to_json()

    reference = fp.reference(graph, drawing.inputs)
    for name, value in drawing.expected.items():
        assert_within(
            reference[name].astype(np.float64), value.data.numpy(), bound(value), "reference"
        )

    for candidate in candidates_of(graph, device):
        results = run(candidate.build(), graph, drawing.inputs, device)
        for name, value in drawing.expected.items():
            assert_within(
                results[name], value.data.numpy(), bound(value), f"{candidate.name}, {name}"
            )
