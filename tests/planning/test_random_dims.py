"""Random graphs with Dims agree with the static ones. `--dim-graphs 2000` draws more."""

import numpy as np
import pytest
from random_dims import Program
from support import EPSILON, assert_within, normal, run

import fuseplan as fp
from fuseplan import symbolic
from fuseplan.graph import resize
from fuseplan.planning.launches import concrete_launches

ROUNDINGS = {"float16": 8, "bfloat16": 8, "float32": 200, "float64": 200}  # with those of sums


def static_graph(program, sizes):
    try:
        return program.graph(sizes)
    except fp.GraphError:
        return None


def test_results_are_those_of_the_static_graph(device, dims_seed):
    program = Program(dims_seed)
    graph = fp.Graph.from_json(program.graph().to_json())
    plan = graph.build(device)
    compiles = fp.stats().compiles
    for _ in range(5):
        sizes = program.sizes()
        static = static_graph(program, sizes)
        if static is None:
            continue
        inputs = {k: normal(x.shape, program.dtype, len(k)) for k, x in static.inputs.items()}
        # Outputs keep the layout that they were declared with, even where an axis shrinks to 1.
        results = run(plan, resize.resized(graph, sizes), inputs, device)
        for name, expected in fp.reference(static, inputs).items():
            described = symbolic.evaluated(graph.outputs[name].node.shape, sizes)
            assert described == expected.shape
            expected = expected.astype(np.float64)
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            bound = largest * ROUNDINGS[program.dtype] * EPSILON[program.dtype]
            assert_within(results[name], expected, bound, f"{name} at {sizes}")
    assert fp.stats().compiles == compiles


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_symbolic_launches_are_those_of_the_very_sizes(target, dims_seed):
    """Of every choice, so also of a GPU's engines on a machine that has none."""
    program = Program(dims_seed)
    specializer = program.graph()._planner(target, {}).specializer
    for sizes in [program.sizes() for _ in range(4)]:
        variant = specializer.variant_at(sizes)
        assert variant or not static_graph(program, sizes)
        for members in variant.members if variant else ():
            task = variant.fusion.work.tasks[members.tasks[0]]
            alternatives = symbolic.evaluated(task.alternatives, sizes)
            for choice in members.family.ranking(sizes, sizes).choices:
                found = members.family.launches(choice, sizes)
                alternative = alternatives[choice.alternative]
                wanted = concrete_launches(alternative, choice, specializer.target)
                assert symbolic.evaluated(found.steps, sizes) == wanted.steps, choice.name
                assert found.scratch_at(sizes) == wanted.scratch
