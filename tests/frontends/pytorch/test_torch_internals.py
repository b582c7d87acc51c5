"""PyTorch's private names: they are where we expect them, and few files know them."""

import ast
from pathlib import Path

import pytest
import torch

import fuseplan
from fuseplan.frontends.pytorch import internals

aten = torch.ops.aten
PACKAGE = Path(fuseplan.__file__).parent
MAY_KNOW = {"frontends/pytorch/internals.py", "runtime/arrays/torch_internals.py"}
# The pool looks for OpenMP in the library of this module, and reads no name of it.
EXCUSED = {("runtime/cpu/pool.py", "torch._C")}
MEMBERS = {*dir(torch.Tensor), *dir(aten.add.Tensor), *dir(torch.autograd.forward_ad)}


def test_a_write_raises_the_version():
    x = torch.zeros(2)
    before = internals.version_of(x)
    assert internals.version_of(x.add_(1)) > before


def test_an_op_in_place_is_mutating():
    graph = torch.fx.Graph()
    assert internals.is_mutating(graph.call_function(aten.relu_.default))
    assert not internals.is_mutating(graph.call_function(aten.relu.default))


def test_the_suggested_format_follows_the_strides():
    x = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert internals.suggest_memory_format(x) is torch.channels_last


def test_a_wrapper_subclass_is_told_from_a_tensor():
    nested = torch.nested.nested_tensor([torch.zeros(2), torch.zeros(3)], layout=torch.jagged)
    assert internals.is_traceable_wrapper_subclass(nested)
    assert not internals.is_traceable_wrapper_subclass(torch.zeros(2))


def test_a_compilation_shows_what_the_backend_reads():
    seen = {}

    def noted(x):
        seen["is_functionalized"] = seen.get("is_functionalized") or internals.is_functionalized(x)
        return x

    def compiler(module, inputs):
        metadata = internals.forward_metadata()
        seen.update({x: getattr(metadata, x) for x in internals.ForwardMetadata.__annotations__})
        seen["ops"] = {node.target for node in module.graph.nodes}
        return module

    def backend(module, inputs):
        for node in module.graph.find_nodes(op="call_function", target=torch.relu):
            node.target = noted
        module.recompile()
        decompositions = internals.get_decompositions([aten.mish])
        run = internals.aot_autograd(fw_compiler=compiler, decompositions=decompositions)
        return run(module, inputs)

    linear = torch.nn.Linear(2, 2)
    compiled = torch.compile(lambda x: aten.mish(torch.relu(linear(x))), backend=backend)
    with torch.no_grad():
        compiled(torch.zeros(1, 2))

    assert seen["is_functionalized"]
    assert not internals.is_functionalized(torch.zeros(2))
    assert aten.mish.default not in seen["ops"]
    assert len(seen["static_input_indices"]) == 2
    assert (seen["mutated_inp_runtime_indices"], seen["num_forward"]) == ([], 1)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def dotted_names(tree):
    """Those that are imported, those of attributes, and any that a string may hold."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def private_names(source):
    for name in dotted_names(ast.parse(source)):
        *owners, last = name.split(".")
        if not is_private(last) and not any(map(is_private, owners)):
            continue
        if "aten" in owners or owners == ["self"]:
            continue
        if owners[:1] == ["torch"] or (is_private(last) and last in MEMBERS):
            yield name


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "torch._C._is_tracing()",
        "node.target._schema",
        "getattr(x, '_version')",
    ],
)
def test_the_search_finds_a_private_name(source):
    assert list(private_names(source))


def test_no_other_file_uses_a_private_name():
    files = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}
    found = {
        (file, name)
        for file in files.keys() - MAY_KNOW
        for name in private_names(files[file].read_text())
    }
    assert not found - EXCUSED
