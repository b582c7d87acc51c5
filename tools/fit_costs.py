"""Fits the CUDA engines' rates to the measured times of their candidates.

python tools/fit_costs.py record times.jsonl --jobs 12   # on a quiet GPU
python tools/fit_costs.py fit times.jsonl                # anywhere; it rewrites rates.json
python tools/fit_costs.py regret times.jsonl             # of the rates as they are

Regret is the time of the first-ranked candidate over that of the fastest. The held-out layers are
recorded and reported, and never fitted to. Recording checks each candidate's result too.
"""

import argparse
import collections
import functools
import json
import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

import fuseplan as fp
from fuseplan.engines.cuda import costs
from fuseplan.fusion.problems import Contraction
from fuseplan.planning.ranking import with_m_rounded

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))

import cases
import jobs
import layers
import sweep
import timing
from run import VENDORS, expected_of

HELD_OUT = "held-out"
SUITES = {name: layers.cases(name, "cuda") for name in layers.FILES}
SUITES |= {"sweep": sweep.cases("cuda"), "suite": cases.GPU}
REACH = 2.5  # a candidate that is estimated to be slower than the first by more is not timed


def candidates_of(case, device):
    """Empty unless the case is one contraction."""
    graph, inputs = fp.Graph(), case.inputs("meta")
    tensors = {
        name: graph.input(name, tuple(x.shape), x.dtype, strides=x.stride())
        for name, x in inputs.items()
    }
    graph.output("y", case.ours(**tensors))
    found = graph.candidates(device, allow=case.allow, exclude_engines=VENDORS)
    tasks = found[0]._planner.work.tasks
    is_contraction = len(tasks) == 1 and isinstance(tasks[0].alternatives[0].main, Contraction)
    return found if is_contraction else []


def contenders(found, count):
    """The best two of each engine, and then the best of each kind of tile before any second."""
    seen, ordered = collections.Counter(), []
    for candidate in found:
        choice = candidate._chosen[0]
        part = choice.parts[0]
        kind = tuple((k, v > 1 if k == "pieces" else v) for k, v in part.config.knobs.items())
        kind = part.engine.name, tuple(pair for pair in kind if pair[0] != "columns")
        reach = REACH if seen[part.engine.name] else REACH**2
        if choice.seconds <= reach * found[0]._chosen[0].seconds:
            ordered.append((seen[part.engine.name] > 1, seen[kind], candidate.rank))
        seen.update([kind, part.engine.name])
    return [found[rank] for *_, rank in sorted(ordered)[:count]]


def measure(case, plans):
    """Seconds by the candidate's name, or None where its result is wrong."""
    sets = [case.inputs("cuda")]
    outputs = [next(iter(plans.values()))(sets[0])]
    size = sum(x.nbytes for x in (*sets[0].values(), *outputs))
    for _ in range(min(timing.CALLS - 1, int(timing.ROTATED_BYTES // size))):
        sets.append(case.inputs("cuda"))
        outputs.append(torch.empty_like(outputs[0]))
    expected, times = expected_of(case, sets[0]), {}
    for name, plan in plans.items():
        plan.execute(sets[0] | {"y": outputs[0].fill_(torch.nan)})
        times[name] = None
        if timing.is_right(outputs[0], expected, 64 if "tf32" in plan.notes else 1):
            runs = [plan.bind(inputs | {"y": y}) for inputs, y in zip(sets, outputs, strict=True)]
            times[name] = timing.gpu_seconds(runs, replays=3, rest=0)
    return times


def prepared(options, known, key):
    jobs.use_the_gpu()
    torch.set_grad_enabled(False)
    suite, name = key
    case = SUITES[suite][name]
    found = contenders(candidates_of(case, "cuda"), options.candidates)
    plans = {each.name: each.build() for each in found if each.name not in known[key]}
    if not plans:
        return dict
    expected_of(case, case.inputs("cuda"))  # its libraries load now, and not in this job's turn

    def write():
        times = measure(case, plans)
        with options.times.open("a") as file:
            print(json.dumps({"suite": suite, "case": name, "times": times}), file=file)
        for wrong in (each for each, seconds in times.items() if seconds is None):
            print(f"wrong result: {name}, {wrong}", flush=True)

    return write


def read(path):
    """The file has a line for each case, or several. Later ones add to the earlier."""
    found = collections.defaultdict(dict)
    for row in map(json.loads, path.read_text().splitlines()):
        found[row["suite"], row["case"]] |= {k: v for k, v in row["times"].items() if v}
    return found


def record(options):
    """Candidates that the file has already are left out."""
    options.times.touch()
    keys = [(suite, name) for suite in options.suites for name in SUITES[suite]]
    jobs.in_turns(functools.partial(prepared, options, read(options.times)), keys, options.jobs)


class Sample:
    """A candidate that was timed, whose estimate can be made again with other rates."""

    def __init__(self, candidate, seconds):
        choice, planner = candidate._chosen[0], candidate._planner
        alternative = planner.work.tasks[0].alternatives[choice.alternative]
        self.name, self.seconds, self.target = choice.name, seconds, planner.target
        self.parts = list(zip(choice.parts, map(with_m_rounded, alternative.problems), strict=True))
        self.engines = {part.engine.name for part in choice.parts}

    def estimate(self):
        total = 0
        for part, problem in self.parts:
            knobs = part.config.knobs
            configs = part.engine.configs_like(problem, self.target, knobs)
            alike = (each for each in configs if each.knobs.items() <= knobs.items())
            config = max(alike, key=lambda each: len(each.knobs))
            total += config.seconds + part.seconds - part.config.seconds  # with its copies
        return total


def samples_by_case(path):
    found = {}
    for (suite, name), times in read(path).items():
        listed = candidates_of(SUITES[suite][name], "sm_90")
        samples = [Sample(each, times[each.name]) for each in listed if each.name in times]
        if samples:
            found[suite, name] = samples
    return found


def fit(by_case):
    """Least squares in logarithms. An error that a case's candidates share costs little, as does
    one in a candidate that neither is nor seems fast. Rates that no time bears on stay."""
    groups = [samples for (suite, _), samples in by_case.items() if suite != HELD_OUT]
    samples = [sample for group in groups for sample in group]
    case_of = np.repeat(range(len(groups)), [len(group) for group in groups])
    measured = np.log([sample.seconds for sample in samples])

    def closeness(times):
        fastest = np.full(len(groups), np.inf)
        np.minimum.at(fastest, case_of, times)
        return (fastest[case_of] / times) ** 3

    weights = np.maximum(closeness(np.exp(measured)), closeness([x.estimate() for x in samples]))
    names = [(owner, name) for owner, rates in costs.RATES.items() for name in vars(rates)]
    start = np.log([getattr(costs.RATES[owner], name) for owner, name in names])

    def estimates(logs, among=samples):
        for (owner, name), value in zip(names, np.exp(logs), strict=True):
            setattr(costs.RATES[owner], name, float(value))
        return np.log([sample.estimate() for sample in among])

    def weighed(errors):
        shared = np.bincount(case_of, weights * errors) / np.bincount(case_of, weights)
        return weights * (errors - 0.7 * shared[case_of])

    def residuals(logs):
        return np.concatenate([weighed(estimates(logs) - measured), 0.04 * (logs - start)])

    def jacobian(logs):
        base, columns = estimates(logs), []
        for (owner, _), step in zip(names, 0.02 * np.eye(len(names)), strict=True):
            moved = [i for i, sample in enumerate(samples) if owner.split()[0] in sample.engines]
            slopes = np.zeros(len(samples))
            slopes[moved] = (
                estimates(logs + step, [samples[i] for i in moved]) - base[moved]
            ) / 0.02
            columns.append(weighed(slopes))
        return np.vstack([np.transpose(columns), 0.04 * np.eye(len(names))])

    best = least_squares(residuals, start, jacobian, loss="soft_l1", f_scale=0.08, max_nfev=12)
    estimates(best.x)
    rounded = {
        owner: {name: float(f"{value:.3g}") for name, value in vars(rates).items()}
        for owner, rates in costs.RATES.items()
    }
    costs.RATES_FILE.write_text(json.dumps(rounded, indent=1) + "\n")


def report(by_case):
    regrets = collections.defaultdict(dict)
    for (suite, name), samples in by_case.items():
        first, fastest = min(samples, key=Sample.estimate), min(x.seconds for x in samples)
        regrets[suite][name] = first.seconds / fastest
    for suite, each in regrets.items():
        worst, mean = max(each, key=each.get), statistics.geometric_mean(each.values())
        print(f"{suite}: regret {mean:.3f} over {len(each)}, at most {each[worst]:.2f} ({worst})")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["record", "fit", "regret"])
    parser.add_argument("times", type=Path)
    parser.add_argument("--suites", nargs="*", choices=SUITES, default=list(SUITES))
    parser.add_argument("--candidates", type=int, default=16, help="the most to time of a case")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile")
    options = parser.parse_args()
    if options.command == "record":
        record(options)
        return
    by_case = samples_by_case(options.times)
    if options.command == "fit":
        fit(by_case)
    report(by_case)


if __name__ == "__main__":
    main()
