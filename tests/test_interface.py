"""Programs written against a release must keep working, so its interface is pinned here.

fixtures/interface.txt may gain lines, and a line may gain optional parameters at its end. To write
it anew: python tests/test_interface.py
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import fuseplan as fp
import fuseplan.torch
from fuseplan.compat import cudnn
from fuseplan.compat.cudnn.operations import DECLARED
from fuseplan.engines.contract import NOTES
from fuseplan.frontends.cli import flags
from fuseplan.planning.candidates import Candidate
from fuseplan.planning.drafts import Kernel
from fuseplan.planning.filters import Filters
from fuseplan.planning.profiles import KernelTime
from fuseplan.planning.tuning import Timed

PINNED = Path(__file__).parent / "fixtures" / "interface.txt"
MADE_BY_USERS = {"Graph", "Dim", "AverageSampler", "MedianSampler", "pygraph"}
# Members that the stages share among themselves. The manual names none of them.
INTERNAL = {
    *(
        "exists",
        "largest",
        "varies_with",
        "call_names",
        "hold",
        "overwrite",
        "rewritten",
        "snapshot",
        "call",
        "node",
    ),
    *("port", "facts", "label", "on_claim", "value", "vector_count", "about"),
}


def without_types(signature):
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(plain))


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("fuseplan")]
    names = {name for base in ours for name in (*vars(base), *getattr(base, "__annotations__", ()))}
    special = {"__call__"} | ({"__init__"} if kind.__name__ in MADE_BY_USERS else set())
    return sorted(name for name in names - INTERNAL if name[0] != "_" or name in special)


def described(name, thing):
    if isinstance(thing, enum.EnumType):
        yield from (f"{name}.{member.name}" for member in thing)
    elif isinstance(thing, type):
        yield f"{name}: {thing.__base__.__name__ if issubclass(thing, Exception) else 'class'}"
        for member in members(thing):
            yield from described(f"{name}.{member}", getattr(thing, member, None))
    elif inspect.isroutine(thing):
        declared = DECLARED.get(name.removeprefix("cudnn.pygraph."))
        yield name + without_types(declared.signature if declared else inspect.signature(thing))
    else:
        yield name


def interface():
    for name in dir(fp):
        if not name.startswith("_") and not inspect.ismodule(getattr(fp, name)):
            yield from described(f"fp.{name}", getattr(fp, name))
    for kind in (Candidate, Kernel, KernelTime, Timed, type(fp.stats())):
        yield from described(kind.__name__, kind)
    for module, prefix in ((fuseplan.torch, "fuseplan.torch"), (cudnn, "cudnn")):
        for name in module.__all__:
            yield from described(f"{prefix}.{name}", getattr(module, name))

    yield from (f"filter {field.name}" for field in dataclasses.fields(Filters))
    yield from (f"note {note}" for note in NOTES)
    for command, parser in flags.grammar()[1].items():
        for action in parser._actions:
            spellings = " ".join(action.option_strings) or action.dest
            yield f"fuseplan {command} {spellings} = {action.default}"
        yield from (
            f"fuseplan {command} graph {pair}" for pair in flags.GRAPHS.get(command, {}).items()
        )


def test_the_interface_is_as_it_was_released():
    pinned, now = set(PINNED.read_text().splitlines()), set(interface())
    assert not pinned - now, "these are gone or have changed, which breaks programs"
    assert not now - pinned, "these are new: pin them, if they are meant to stay for good"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
