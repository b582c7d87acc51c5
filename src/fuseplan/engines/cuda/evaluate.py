"""Generates `evaluate`, the fused program that every kernel calls.

A kernel hands it a *site*: the COUNT elements that one thread has in hand, which knows how to
`load` and `store` an operand there. A site that folds also offers `sweep` and `keep`. A sweep
visits *spots* of INNER elements, which know the `owner` of each among the site's.
"""

import functools
from collections.abc import Sequence

from fuseplan.dtypes import FLOAT16, DType
from fuseplan.engines import programs
from fuseplan.engines.cuda.expressions import STORED_TYPES, TYPES, Statements, literal
from fuseplan.engines.programs import Sweep, Sweeps
from fuseplan.fusion.problems import Program
from fuseplan.scalar import casts
from fuseplan.scalar.expr import Expr, variable

LONGEST_UNROLLED = 160  # lines; copying a longer formula for each element takes minutes to compile


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _function(signature: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{signature} {{", *_indented(lines), "}\n"])


class Loop:
    """Instructions computed for each of `count` elements. Other values come from `known`."""

    def __init__(
        self, program: Program, count: str, known: dict[int, Expr], owner: str = ""
    ) -> None:
        self.program, self.count, self.values = program, count, dict(known)
        self.first_lines = [f"[[maybe_unused]] const int owner = {owner};"] if owner else []
        self.before: list[str] = []
        self.code = Statements()
        self.after: list[str] = []
        self.goal: DType | None = None  # of its float32 instructions

    def compute(
        self, indices: Sequence[int], load: str = "site.load(p.in{0})", prefix: str = ""
    ) -> None:
        for index in indices:
            step = self.program.instructions[index]
            dtype = step.dtype.compute
            if step.op == "number":
                self.values[index] = programs.number(step)
                continue
            if step.op == "load":
                self.before.append(f"const auto in{step.value} = {load.format(step.value)};")
                name = f"in{step.value}[i]"
            elif step.op == "accumulator":
                name = f"accum[{step.value} * ACCUMULATORS_APART + i]" if step.value else "accum[i]"
            elif step.op == "scalar":
                word = variable(f"p.{prefix}scalar{step.value}", programs.word_type(step))
                name = self.code.value(casts.cast(word, step.dtype), "scalar")
            elif step.op == "gather":
                table, at = (self.code.value(self.values[arg]) for arg in step.args)
                pointer = f"reinterpret_cast<const {STORED_TYPES[step.dtype]}*>({table})"
                if step.value:
                    name = self.code.define(dtype, f"read_from<{step.value}>({pointer}, {at}, i)")
                else:
                    name = self.code.define(dtype, f"read_one({pointer} + {at})")
            elif step.op == "scatter":
                continue  # `store` takes its operands
            else:
                args = [self.values[arg] for arg in step.args]
                formula = programs.formula(step, args, self.program.approximate, self.goal)
                name = self.code.value(formula, step.op)
            self.values[index] = variable(name, dtype)

    def collect(self, array: str, index: int) -> None:
        """Keep an instruction's values in an array that outlives the loop."""
        value = self.values[index]
        self.before.append(f"Array<{TYPES[value.dtype]}, {self.count}> {array};")
        name = self.code.value(value)
        self.code.lines.append(f"{array}[i] = {name};")

    def store(self, outputs: Sequence[int], site: str = "site", sums: int = 0) -> None:
        """The program's last `sums` outputs are added to the site's sums instead."""
        for output in outputs:
            result = self.program.results[output]
            step, part = (
                self.program.instructions[result],
                output + sums - len(self.program.results),
            )
            if step.op != "scatter":
                self.collect(f"out{output}", result)
                call = f"store(p.out{output}" if part < 0 else f"add_to_sum({part}"
                self.after.append(f"{site}.{call}, out{output});")
                continue
            arrays = [f"{role}{output}" for role in ("out", "index", "is_kept")]
            for array, arg in zip(arrays, step.args, strict=True):
                self.collect(array, arg)
            call = f"template scatter<{str(step.value == 'max').lower()}>"
            self.after.append(f"{site}.{call}(p.out{output}, {', '.join(arrays)});")

    def lines(self) -> list[str]:
        if not self.code.lines:
            return self.before
        pragma = "UNROLL" if len(self.code.lines) <= LONGEST_UNROLLED else "ROLLED"
        head = f"{pragma} for (int i = 0; i < {self.count}; ++i) {{"
        body = _indented(self.first_lines + self.code.lines)
        return [*self.before, head, *body, "}", *self.after]


@functools.lru_cache(256)
def pointwise(program: Program) -> str:
    """For a program with no reduction. In a contraction, `accum` has the site's accumulators."""
    loop = Loop(program, "Site::COUNT", {})
    loop.compute(range(len(program.instructions)))
    loop.store(range(len(program.results)))
    return _function(
        "template <class Site, class Accum = float>\n"
        "DEV void evaluate(const Params& p, const Site& site, const Accum* accum = nullptr)",
        loop.lines(),
    )


@functools.lru_cache(256)
def epilogue(program: Program) -> str:
    """The same for fragment.cuh, which starts on the inputs early, through `fetch_inputs`."""
    loop = Loop(program, "Site::COUNT", {})
    loop.compute(range(len(program.instructions)), load="site.load(p.in{0}, fetched.in{0})")
    loop.store(range(len(program.results)))
    names = [f"in{step.value}" for step in program.instructions if step.op == "load"]
    fields = [f"decltype(fetch(p.{name})) {name};" for name in names]
    calls = ", ".join(f"fetch(p.{name})" for name in names)
    return _function(
        "template <class Fetch> DEV auto fetch_inputs(const Params& p, Fetch fetch)",
        ["struct Fetched {", *_indented(fields), "};", f"return Fetched{{{calls}}};"],
    ) + _function(
        "\ntemplate <class Site, class Accum, class Fetched>\n"
        "DEV void evaluate(const Params& p, const Site& site, const Accum* accum,"
        " Fetched& fetched)",
        loop.lines(),
    )


@functools.lru_cache(256)
def formulas(
    program: Program, names: tuple[str, ...], prefix: str, rough: tuple[str, ...] = ()
) -> str:
    """A function for each result, which gives its values at a site. Its operands have this prefix.
    The `rough` ones are rounded to 16 bits soon after."""
    functions = []
    for name, result in zip(names, program.results, strict=True):
        loop = Loop(program, "Site::COUNT", {})
        loop.goal = FLOAT16 if name in rough else None
        loop.compute(programs.needed(program, [result]), f"site.load(p.{prefix}in{{0}})", prefix)
        loop.collect("values", result)
        functions.append(formula(name, [*loop.lines(), "return values;"]))
    return "\n".join(functions)


def formula(name: str, lines: Sequence[str]) -> str:
    parameters = "const Params& p, const Site& site, const float* accum = nullptr"
    return _function(f"template <class Site>\nDEV auto {name}_at({parameters})", lines)


@functools.lru_cache(256)
def folding(program: Program, plan: Sweeps, sums: int = 0) -> str:
    """For a program with reductions: outer values, and a sweep between each two lots of them."""
    steps = program.instructions
    inner_loads = sorted(
        {steps[i].value for s in plan.sweeps for i in s.inner if steps[i].op == "load"}
    )
    lines = [f"const auto kept{number} = site.keep(p.in{number});" for number in inner_loads]
    known: dict[int, Expr] = {}
    element = "[owner]"
    for number, sweep in enumerate(plan.sweeps):
        outer = Loop(program, "Site::COUNT", known, owner="i")
        outer.compute(sweep.before)
        for index in sweep.before:
            known[index] = outer.values[index]
            if not known[index].is_constant:
                outer.collect(f"outer{index}", index)
                known[index] = variable(f"outer{index}{element}", known[index].dtype)
        lines += outer.lines()
        lines.append(
            f"const auto total{number} = site.template sweep<State{number}>("
            "[&](const auto& spot, auto& states) {"
        )
        lines += [*_indented(_sweep_body(program, sweep, known, sums)), "});"]
        for index in sweep.folds:
            state = programs.identity(program, index)
            field = variable(
                f"total{number}{element}.{_field(index, len(state) - 1)}", state[-1].dtype
            )
            known[index] = casts.wrap(field, steps[index].dtype)

    last = Loop(program, "Site::COUNT", known, owner="i")
    last.compute(plan.after)
    last.store(plan.stores)
    states = [_state(program, f"State{number}", s.folds) for number, s in enumerate(plan.sweeps)]
    signature = "template <class Site> DEV void evaluate(const Params& p, const Site& site)"
    return "\n".join([*states, _function(signature, lines + last.lines())])


def _field(index: int, part: int) -> str:
    return f"fold{index}_{part}"


def _sweep_body(program: Program, sweep: Sweep, known: dict[int, Expr], sums: int) -> list[str]:
    loop = Loop(program, "inner_of(decltype(&spot)())", known, owner="spot.owner(i)")
    loop.compute(sweep.inner, load="spot.load(p.in{0}, kept{0})")
    if factors := programs.summed_factors(program, sweep):
        a, b = (loop.code.value(loop.values[factor]) for factor in factors)
        total = f"states[owner].{_field(sweep.folds[0], 0)}"
        loop.code.lines.append(f"{total} = fma({a}, {b}, {total});")
    elif sweep.folds:
        args = [arg for index in sweep.folds for arg in program.instructions[index].args]
        names = [loop.code.value(loop.values[arg]) for arg in args]
        loop.code.lines.append(f"states[owner].merge({{{', '.join(names)}}});")
    loop.store(sweep.stores, site="spot", sums=sums)
    return loop.lines()


def _state(program: Program, name: str, folds: Sequence[int]) -> str:
    """A structure with the running state of each of a sweep's reductions."""
    fields, code = [f"static constexpr int FOLDS = {len(folds)};"], Statements()
    visits: list[str] = []
    for index in folds:
        start = programs.identity(program, index)
        names = [_field(index, part) for part in range(len(start))]
        pairs = list(zip(names, start, strict=True))
        fields += [f"{TYPES[first.dtype]} {field} = {literal(first)};" for field, first in pairs]
        visits += [f"visit({field}, other.{field});" for field in names]
        mine = [variable(field, first.dtype) for field, first in pairs]
        theirs = [variable(f"other.{field}", first.dtype) for field, first in pairs]
        merged = [code.value(part) for part in programs.combine(program, index, mine, theirs)]
        code.lines += [f"{field} = {value};" for field, value in zip(names, merged, strict=True)]
    merge = _function(f"DEV void merge(const {name}& other)", code.lines).splitlines()
    signature = f"template <class Visit> DEV void zip(const {name}& other, Visit visit)"
    methods = merge + _function(signature, visits).splitlines()
    return "\n".join([f"struct {name} {{", *_indented(fields + methods), "};\n"])
