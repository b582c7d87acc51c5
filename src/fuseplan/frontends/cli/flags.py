"""The command line's grammar. Each flag of a problem takes one dash or two."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import fuseplan
from fuseplan.dtypes import DType, find_dtype
from fuseplan.errors import Error, suggest
from fuseplan.graph.graph import CHANNELS_LAST_NAMES, ROW_MAJOR_NAMES

REDUCTIONS = (
    "sum",
    "mean",
    "prod",
    "max",
    "min",
    "var",
    "std",
    "norm",
    "any",
    "all",
    "argmax",
    "argmin",
)
GRAPHS = {
    "conv": {
        0: "ConvFwd",
        1: "ConvBwdFilter",
        2: "ConvBwdData",
        3: "ConvAddBiasRelu",
        4: "ConvBiasElu",
        5: "ConvBiasRelu6",
        6: "ConvBiasLeakyRelu",
        7: "ConvBn",
    },
    "matmul": {
        100: "MatMulBiasTanh",
        101: "MatMulBiasSigmoid",
        102: "MatMulBiasGeluExact",
        103: "MatMul",
    },
    "pool": {200: "AvgPoolFwd", 201: "AvgPoolBwd", 202: "MaxPoolFwd", 203: "MaxPoolBwd"},
}


class UsageError(Error):
    """A bad flag."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        return []  # no abbreviations: -bais must not be read as -b ais

    def flag(self, name: str, *others: str, **options: Any) -> None:
        spellings = [f"-{name}", f"--{name.replace('_', '-')}", f"--{name}", *others]
        self.add_argument(*dict.fromkeys(spellings), dest=name, **options)


def dims(text: str) -> tuple[int, ...]:
    entries = re.split(r"\s*[,x×]\s*|\s+", text.strip().strip("()[]").strip().rstrip(",").lower())
    if not all(re.fullmatch(r"-?[0-9]{1,18}", entry) for entry in entries):
        raise argparse.ArgumentTypeError(
            f"expected whole numbers such as 8,64,128,128; got {text!r}"
        )
    return tuple(map(int, entries))


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more; got {text!r}")
    return int(text)


def _dtype(text: str) -> DType:
    found = find_dtype({"0": "float32", "1": "float16"}.get(text.strip(), text))
    if found is None:
        known = ", ".join(DType)
        raise argparse.ArgumentTypeError(
            f"expected 0 (float32), 1 (float16) or one of {known}; got {text!r}"
        )
    return found


def _layout(text: str) -> str:
    word = text.strip().lower().replace("-", "_")
    if word not in ("0", "1", *ROW_MAJOR_NAMES, *CHANNELS_LAST_NAMES):
        raise argparse.ArgumentTypeError(f"expected 0 or nchw, or 1 or nhwc; got {text!r}")
    return "row_major" if word in ("0", *ROW_MAJOR_NAMES) else "channels_last"


def readable(graph: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "-", graph.replace("MatMul", "Matmul")).lower()


def _graph(command: str) -> Callable[[str], str]:
    graphs = GRAPHS[command]

    def choose(text: str) -> str:
        word = re.sub(r"[-_ ]", "", text.lower()).removesuffix("graph")
        for index, name in graphs.items():
            plain = name.lower()
            if text.strip() == str(index) or word in (
                plain,
                plain.removesuffix("exact").removesuffix("fwd"),
            ):
                return name
        raise argparse.ArgumentTypeError(
            f"{command} has no graph {text!r}; it has {_listed(command)}"
        )

    return choose


def _listed(command: str) -> str:
    return ", ".join(f"{index} {readable(name)}" for index, name in GRAPHS[command].items())


def _names(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _problem(
    commands: "argparse._SubParsersAction[Parser]", name: str, summary: str, dtype: str = "float16"
) -> Parser:
    parser: Parser = commands.add_parser(name, help=summary, description=summary)
    if name in GRAPHS:
        first = next(iter(GRAPHS[name].values()))
        parser.flag(
            "graph_index",
            "--graph",
            type=_graph(name),
            default=first,
            metavar="GRAPH",
            help=_listed(name),
        )
    parser.flag(
        "data_type",
        "--dtype",
        type=_dtype,
        default=dtype,
        metavar="TYPE",
        help=f"0 float32, 1 float16, or a type's name (default: {dtype})",
    )
    layout = "nhwc" if name in GRAPHS else "nchw"
    parser.flag(
        "data_format",
        "--layout",
        type=_layout,
        default=layout,
        metavar="LAYOUT",
        help=f"0 nchw, 1 nhwc (default: {layout})",
    )
    _dims(parser, "output", None, "checked against the inferred dims")
    _running(parser)
    return parser


def _dims(parser: Parser, name: str, default: str | None, meaning: str) -> None:
    summary = meaning if default is None else f"{meaning} (default: {default})"
    parser.flag(name, type=dims, default=default, metavar="DIMS", help=summary)


def _planning(parser: Parser) -> None:
    parser.flag("device", help="auto (default), cpu, cuda, cuda:N, or to build for: sm_90")
    parser.flag(
        "engine_index", type=_count, metavar="N", help="a ranked candidate, from 0 (the default)"
    )
    parser.flag(
        "list_engines",
        action="store_true",
        help="show the candidates, and why other engines are left out",
    )
    for name in ("allow", "require", "exclude"):
        parser.flag(
            name, type=_names, metavar="NOTES", help=f"notes to {name}, such as tf32 or tensor_core"
        )
    parser.flag("engines", type=_names, metavar="NAMES", help="use only these engines")
    parser.flag("exclude_engines", type=_names, metavar="NAMES", help="never use these")
    parser.flag("max_workspace", type=_count, metavar="BYTES")
    parser.flag("heuristic", help="default, or fallback for the general engines alone")


def _tuning(parser: Parser) -> None:
    parser.flag("tune", action="store_true", help="time the configs, and take the fastest")


def _file_commands(commands: "argparse._SubParsersAction[Parser]") -> None:
    either = "a graph's JSON, or a plan file"
    run = commands.add_parser("run", help="a graph or a plan from a file")
    run.add_argument("file", help=either)
    run.flag("inputs", metavar="FILE", help=".npz or .safetensors, by name (default: random data)")
    run.flag("outputs", metavar="FILE", help=".npz or .safetensors to write")
    run.flag("trust", action="store_true", help="run the machine code in a plan file")
    _running(run)

    build = commands.add_parser("build", help="compile a graph into a plan file")
    build.add_argument("file", help="a graph's JSON")
    build.flag("output", "-o", required=True, metavar="FILE", help="the plan file to write")
    _planning(build)
    _tuning(build)

    inspect = commands.add_parser("inspect", help="show the kernels of a graph or a plan")
    inspect.add_argument("file", help=either)
    inspect.flag("svg", nargs="?", const="-", metavar="FILE", help="draw it (default: to stdout)")
    _planning(inspect)


def _running(parser: Parser) -> None:
    _planning(parser)
    _tuning(parser)
    parser.flag("json", action="store_true", help="print one JSON object")
    parser.flag("profile", action="store_true", help="also time each kernel, beside its floor")


def _rejoined(words: Sequence[str]) -> list[str]:
    """A shell splits `8, 64` into two words."""
    joined: list[str] = []
    for word in words:
        if joined and re.search(r"[0-9],$", joined[-1]) and word[:1].isdigit():
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def grammar() -> tuple[Parser, dict[str, Parser]]:
    """The parser, and that of each command."""
    root = Parser(
        prog="fuseplan", description="Run a graph as fused kernels, check it and time it."
    )
    root.add_argument("--version", action="version", version=f"fuseplan {fuseplan.__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    conv = _problem(commands, "conv", "a convolution or its gradient, with a fused epilogue")
    _dims(conv, "input", "8,64,128,128", "N,C and 1 to 3 spatial sizes")
    _dims(conv, "filter", "32,64,3,3", "K,C/groups and the window")
    _dims(conv, "bias", None, "default: 1,K,1,1")
    for name in ("padding", "stride", "dilation"):
        _dims(conv, name, "1", "one number, or one for each spatial axis")
    conv.flag("groups", type=_count, default=1, metavar="N")

    matmul = _problem(commands, "matmul", "a matrix product, plain or with a fused epilogue")
    _dims(matmul, "a", "1,8,16", "batch...,M,K")
    _dims(matmul, "b", "1,16,32", "batch...,K,N")
    _dims(matmul, "bias", None, "default: 1,1,N")
    for name in ("transpose_a", "transpose_b"):
        matmul.flag(
            name,
            type=_count,
            choices=(0, 1),
            nargs="?",
            const=1,
            default=0,
            help="1 swaps the last two strides",
        )

    pool = _problem(commands, "pool", "average or max pooling, forward or backward")
    _dims(pool, "input", "8,64,128,128", "N,C and 1 to 3 spatial sizes")
    for name, default in (("window", "3"), ("stride", "2"), ("padding", "1")):
        _dims(pool, name, default, "one number, or one for each spatial axis")

    reduce = _problem(commands, "reduce", "a reduction over any axes", dtype="float32")
    _dims(reduce, "input", "256,256,256", "the array's dims")
    _dims(reduce, "axis", None, "default: all; write --axis=-1,-2 for several negative ones")
    reduce.flag("op", choices=REDUCTIONS, default="sum")

    _file_commands(commands)
    cache = commands.add_parser("cache", help="show or empty the caches")
    cache.add_argument("action", choices=("info", "clear"))
    commands.add_parser("doctor", help="check devices, compilers, libraries and the cache")
    return root, commands.choices


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    root, commands = grammar()
    options, extra = root.parse_known_args(
        _rejoined(sys.argv[1:] if arguments is None else arguments)
    )
    if extra:
        known = list(commands[options.command]._option_string_actions)
        raise UsageError(
            f"{options.command} does not take {extra[0]!r}. {suggest(extra[0], known)}"
        )
    return options
