"""What the two engines for weights of 4 or 8 bits share. See narrow_weights.cuh."""

from abc import abstractmethod

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import epilogue, evaluate
from fuseplan.engines.cuda.expressions import STORED_TYPES
from fuseplan.engines.cuda.narrow_forms import NarrowForm, Weights, form_of
from fuseplan.engines.cuda.source import NOTES, Launch
from fuseplan.engines.programs import Mode
from fuseplan.fusion.contractions import exchanged
from fuseplan.fusion.problems import Contraction, Problem
from fuseplan.layout import common_power_of_two
from fuseplan.runtime.steps import Step, Target

LONGEST_SPAN, SHORTEST_SPAN = 128, 32  # of K
TOKENS = (8, 16, 32, 64)
# For one weight.
INSTRUCTIONS = {Weights.PLAIN: 2.2, Weights.SCALED: 2.4, Weights.AFFINE: 2.6, Weights.FORMULA: 7}


class NarrowEngine(Engine):
    """Its own methods get a problem whose `b` is the weights, so that M counts the tokens."""

    device, notes = "cuda", NOTES | epilogue.TENSOR_CORE
    features, is_symbolic = programs.FEATURES | {"prologues"}, True

    @abstractmethod
    def own_configs(
        self, problem: Contraction, form: NarrowForm, target: Target
    ) -> list[Config] | str: ...

    @abstractmethod
    def own_steps(
        self, problem: Contraction, form: NarrowForm, config: Config, target: Target, workspace: int
    ) -> list[Step]: ...

    def configs(self, given: Problem, target: Target) -> list[Config] | str:
        if not isinstance(given, Contraction) or len(given.prologues) != 1 or given.batch:
            return "it takes a matrix of narrow weights only"
        if not given.a.dtype.is_half:
            return f"it takes float16 and bfloat16, not {given.a.dtype}"
        problem, form = _with_weights_as_b(given), form_of(given.prologues[0])
        if isinstance(form, str):
            return form
        if span(form) < SHORTEST_SPAN:
            return f"it takes K, and groups along it, in multiples of {SHORTEST_SPAN}"
        sides = (problem.a, problem.m), (form.codes, problem.n)
        if any(x.run_alignment(-1) < 16 or x.strides[0] < (rows > 1) for x, rows in sides):
            return "it takes rows along K that are aligned to 16 bytes"
        if problem.k > epilogue.LONGEST_SUM:
            return f"it adds at most {epilogue.LONGEST_SUM:,} products in one accumulator"
        return self.own_configs(problem, form, target)

    def steps(self, given: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(given, Contraction)
        form = form_of(given.prologues[0])
        assert isinstance(form, NarrowForm)
        return self.own_steps(_with_weights_as_b(given), form, config, target, workspace)


def _with_weights_as_b(problem: Contraction) -> Contraction:
    return problem if problem.prologue(problem.b) else exchanged(problem)


def span(form: NarrowForm) -> int:
    return common_power_of_two(LONGEST_SPAN, form.group)


def token_counts(problem: Contraction, fewest: int) -> list[int]:
    """Of a tile: enough for all, if one can be, and half as many."""
    counts = [count for count in TOKENS if count >= fewest]
    return [count for count in counts if count == fewest or count < 2 * problem.m][-2:]


def add_weights(launch: Launch, problem: Contraction, form: NarrowForm) -> tuple[str, ...]:
    """Returns the parts of the source that follow its Params."""
    launch.constants |= {
        "CODE": form.decoder.code,
        "FLIP": form.decoder.flip,
        "HIGH_FIRST": form.decoder.is_high_first,
        "WEIGHTS": form.weights,
        "SPAN": span(form),
        "ROW_AXES": len(form.n_axes),
        "K_AXES": len(form.k_axes),
    }
    launch.numbers(weight_rows=problem.n, k=problem.k)
    launch.divisors(row_axes=form.n_axes, k_axes=form.k_axes, group=form.group)
    modes = [Mode.STRIDED] * len(form.formulas.inputs)
    launch.operands(form.formulas, form.n_axes + form.k_axes, modes, prefix="weights_")
    return (
        f"using Stored = {STORED_TYPES[problem.a.dtype]};",
        evaluate.formulas(form.formulas.program, ("weight", "offset"), "weights_"),
        "narrow_weights.cuh",
    )
