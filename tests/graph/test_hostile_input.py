"""Whatever comes in, only our own exceptions come out, and names stay text."""

import copy
import hashlib
import json
import random
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from random_graphs import Drawing
from support import TESTS, check_exactly

import fuseplan as fp
from fuseplan.frontends.cli import flags
from fuseplan.frontends.cli.main import main
from fuseplan.graph import decode
from fuseplan.graph.calls import Registry
from fuseplan.planning import files
from fuseplan.planning.launches import concrete_launches
from fuseplan.runtime import disk

FIXTURES = TESTS / "fixtures"
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 255, 10**6, 2**31, 2**62, 2**64, -(2**63), 10**400),
    *(
        0.5,
        -0.0,
        1e308,
        "",
        "x",
        "x0",
        "y:",
        "1:2",
        "...",
        "float16",
        "bool",
        "nhwc",
        "\ud800",
        "\0",
    ),
    *([], [[]], [0], [1, 1], [-1, 2], [[1, 2], [3]], [2**40] * 3, [1] * 20, ["x0"], [None], {}),
    *({"float": "nan"}, {"dim": "n", "max": 5}, {"dim": "n", "max": 2**61}, {"dim": 1, "max": 0}),
    *(
        {"size_of": "x0", "axis": 0},
        {"//": [1, 0]},
        {"slice": [0, None, 0]},
        {"slice": ["a", 1, 1]},
    ),
]


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(data, numbers):
    data = copy.deepcopy(data)
    for _ in range(numbers.choice([1, 1, 2, 3])):
        found = list(places(data))
        (holder, key), (other, its) = numbers.choices(found, k=2)
        change = numbers.random()
        if change < 0.1 and len(found) > 9:
            del holder[key]
        elif change < 0.2:
            holder[key] = copy.deepcopy(other[its])
        elif key == "op":
            holder[key] = numbers.choice(sorted(Registry.ops))
        else:
            holder[key] = copy.deepcopy(numbers.choice(ODD_VALUES))
    return data


def survives(what, function):
    try:
        function()
    except fp.Error:
        return 0
    except Exception as error:
        raise AssertionError(f"{error!r} from {what!r:.3000}") from error
    return 1


def test_fuzzing_the_graph_reader(graph_seed):
    original, numbers = json.loads(Drawing(graph_seed).graph.to_json()), random.Random(graph_seed)

    def plan(text):
        graph = fp.Graph.from_json(text)
        fp.Graph.from_json(graph.to_json())
        planner = graph._planner(numbers.choice(["cpu", "sm_90"]), {})
        planner.draft(planner.best())

    assert survives("the original", lambda: plan(json.dumps(original)))
    for _ in range(40):
        text = json.dumps(mutated(original, numbers))
        survives(text, lambda text=text: plan(text))


@pytest.mark.parametrize("name", ["cpu-1.plan", "sm_90-1.plan"])
def test_fuzzing_the_plan_reader(name):
    """With a right checksum, so that the damage gets past it."""
    data, numbers = (FIXTURES / name).read_bytes(), random.Random(0)
    length = files.HEAD.unpack_from(data)[2]
    index = json.loads(data[files.HEAD.size :][:length])
    blobs = data[files.HEAD.size + length : -files.CHECKSUM_BYTES]

    def read(text):
        body = files.HEAD.pack(files.MAGIC, files.VERSION, len(text)) + text + blobs
        stored = files.unpack(body + hashlib.sha256(body).digest())
        stored.binaries_for(stored.replanned(numbers.choice(["cpu", stored.own_target()])))

    texts = [json.dumps(mutated(index, numbers)).encode() for _ in range(400)]
    assert 0 < sum(survives(text, lambda text=text: read(text)) for text in texts) < len(texts)


def test_fuzzing_the_flags(capsys):
    names = "input filter bias stride padding dilation groups window a b axis op output graph_index"
    names += " data_type data_format transpose_a allow engines max_workspace heuristic engine_index"
    values = ["0", "1", "2", "-1", "3,3", "2,4,6,6", "4x4x3x3", "2,0,4", "9" * 18, "9" * 5000, ""]
    values += [
        "1e3",
        "²",
        "٣",
        "nhwc",
        "half",
        "int8",
        "bool",
        "tf32",
        "cpu",
        "--",
        "\0",
        "1,,2",
        "202",
    ]
    numbers, statuses = random.Random(0), set()
    for _ in range(1500):
        words = [numbers.choice([*flags.GRAPHS, "reduce"]), "--list-engines", "--device", "sm_90"]
        for name in numbers.sample(names.split(), numbers.choice([1, 1, 2, 3])):
            words += [f"-{name}", numbers.choice(values)]
        survives(words, lambda words=words: statuses.add(main(words)))
        assert capsys.readouterr().err.count("\n") <= 1
    assert statuses == {0, 2}


NAMES = ['*/ #error "x"\n', "../../x", "<script>&</script>", "%s{0}\\", "\ud800\0", "é" * 3000]


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_names_stay_text(target, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEPLAN_CACHE_DIR", str(tmp_path / "cache"))

    def plan_named(x, k, op, y, dim):
        inputs = {x: {"shape": [{"dim": dim, "max": 2}, 4]}, k: {"scalar": True}}
        ops = [{"name": op, "op": "multiply", "inputs": [x, k]}]
        return fp.Graph.from_ops(inputs, ops, {y: op}).build(target)

    plain = plan_named(*"xkoyd")
    for turn in range(len(NAMES)):
        odd = plan_named(*(NAMES * 2)[turn : turn + 5])
        assert [step.source for step in odd.steps] == [step.source for step in plain.steps]
        picture = ElementTree.fromstring(odd._repr_svg_())
        assert {element.tag.split("}")[1] for element in picture.iter()} <= {
            *("svg", "g", "rect", "text", "title", "path")
        }
        odd.save(tmp_path / "odd.plan")
        assert files.unpack((tmp_path / "odd.plan").read_bytes()).graph.inputs.keys() == {
            NAMES[turn]
        }
    assert {path.name for path in tmp_path.iterdir()} <= {"cache", "odd.plan"}


# Limits


def test_past_a_limit_the_message_says_so(tmp_path, monkeypatch, capsys):
    g = fp.Graph()
    x = g.input("x", (1, 1, 1, 1))
    refusals = {
        "limit is 16": lambda: g.input("many", (1,) * 17),
        "nested more than 48": lambda: fp.Graph.from_ops(
            {"x": {"shape": json.loads("[" * 60 + "]" * 60)}}, [], {}
        ),
        "not valid JSON": lambda: fp.Graph.from_json("[" * 10**6),
        "limit is 100,000": lambda: fp.Graph.from_ops({}, [{}] * 100_001, {}),
        "limit is 65,536": lambda: fp.conv_dgrad(x, x, (1, 1, 999, 999), stride=999),
    }
    for words, refused in refusals.items():
        with pytest.raises(fp.GraphError, match=words):
            refused()

    for _ in range(100_001):
        x = -x
    g.output("y", x)
    with pytest.raises(fp.GraphError, match="limit is 100,000"):
        g.check_support("cpu")

    with (tmp_path / "huge").open("wb") as file:  # it has no blocks on the disk
        file.truncate(disk.LARGEST_FILE + 1)
    with pytest.raises(fp.PlanFileError, match="limit is 32 GiB"):
        fp.load(tmp_path / "huge")
    monkeypatch.setattr(decode, "LONGEST_TEXT", 10)
    with pytest.raises(fp.GraphError, match="limit is"):
        fp.Graph.from_json(" " * 11)
    assert main(["run", "/dev/zero"]) == 2 and "limit is" in capsys.readouterr().err


def chain(x, w, count):
    for _ in range(count // 2):
        x = fp.tanh(x) + 1
    return [x]


def layers(x, w, count):
    for _ in range(count // 4):
        x = fp.layer_norm(x + fp.relu(x @ w))
    return [x]


def running_total(x, w, count):
    total = x[0]
    for step in range(count // 3):
        total = total + x[step % 8] * step
    return [total]


SHAPES = {
    "a chain": chain,
    "layers": layers,
    "a running total": running_total,
    "many outputs": lambda x, w, count: [x * step for step in range(count)],
    "one value for all outputs": lambda x, w, count: [fp.relu(x @ w)] * count,
    "a long concatenation": lambda x, w, count: [fp.concatenate([x] * count)],
    "views of views": lambda x, w, count: [fp.exp(deepened(x, count))],
}


def deepened(x, count):
    for _ in range(count):
        x = x.T
    return x


@pytest.mark.parametrize("shape", SHAPES)
def test_planning_grows_linearly_and_kernels_stay_small(shape):
    """It counts calls of functions, which no other process can disturb as it could a time."""

    def effort(count):
        g = fp.Graph()
        for place, y in enumerate(SHAPES[shape](g.input("x", (8, 8)), g.input("w", (8, 8)), count)):
            g.output(f"y{place}", y)
        concrete_launches.cache_clear()  # or the smaller would find the larger's first kernels
        calls = iter(range(10**12))
        sys.setprofile(lambda *event: next(calls))
        try:
            planner = fp.Graph.from_json(g.to_json())._planner("sm_90", {})
            steps = planner.draft(planner.best()).steps
        finally:
            sys.setprofile(None)
        assert max(len(step.arguments) for step in steps) < 4000  # a launch takes 32 KB
        return next(calls)

    assert effort(5000) < 12 * effort(500)


def test_the_largest_kernels_compile_and_are_right(device):
    def weighted(x):
        return sum(x[step] * step for step in range(300)), fp.concatenate([x[1]] * 300)

    x = np.arange(300 * 5, dtype="float64").reshape(300, 5)
    check_exactly(device, weighted, (x,), (np.arange(300) @ x, np.tile(x[1], 300)))


# Sloppy forms


def facts(capsys, *words):
    assert main([*map(str, words), "--device", "cpu", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    return {key: found[key] for key in ("inputs", "outputs", "engine", "max_error")}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_graph_files_as_editors_write_them(encoding, tmp_path, capsys):
    clean = FIXTURES / "graph-1.json"
    text = clean.read_text().replace("\n", "\r\n").replace('"float16"', '" FP16"')
    (tmp_path / "g.json").write_bytes(text.encode(encoding))
    assert facts(capsys, "run", tmp_path / "g.json") == facts(capsys, "run", clean)


def test_a_graph_file_in_a_legacy_encoding_is_named_as_that(tmp_path, capsys):
    (tmp_path / "g.json").write_bytes('{"inputs": {"größe": {"shape": [1]}}}'.encode("latin-1"))
    assert main(["run", str(tmp_path / "g.json")]) == 2
    assert "Save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    "dims, dtype, layout",
    [("2x8x6x6", "FP16", "NHWC"), ("2, 8, 6, 6", "half", "channels-last"), ("(2 8 6 6)", "1", "1")],
)
def test_flags_as_people_write_them(dims, dtype, layout, capsys):
    clean = facts(capsys, "pool", "-input", "2,8,6,6", "--dtype", "float16", "--layout", "nhwc")
    assert facts(capsys, "pool", "-input", dims, "--dtype", dtype, "--layout", layout) == clean


def test_dims_that_the_shell_has_split(capsys):
    clean = facts(capsys, "pool", "-input", "2,8,6,6")
    assert facts(capsys, "pool", "-input", "2,", "8,", "6,", "6") == clean


def test_dims_as_text_in_a_graph_file():
    with pytest.raises(fp.GraphError, match=r"shape.*a list of whole numbers"):
        fp.Graph.from_ops({"x": {"shape": "8x64"}}, [], {"y": "x"})
