"""Chooses by timing: each group's configs for `tune=True`, or whole candidates for `find_top`."""

import contextlib
import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from fuseplan import settings
from fuseplan.engines.contract import Vendor, vendors_for
from fuseplan.errors import DeviceError, UnsupportedError
from fuseplan.fusion.problems import Pointwise
from fuseplan.planning import finals, records, trials
from fuseplan.planning.bench import Bench, general_choice
from fuseplan.planning.candidates import Candidate
from fuseplan.planning.choices import Choice
from fuseplan.planning.plan import Plan
from fuseplan.planning.planner import Planner
from fuseplan.planning.samplers import AverageSampler, MedianSampler, Sampler, sample
from fuseplan.planning.vendors import Asking
from fuseplan.runtime import stats
from fuseplan.runtime.binaries import binary
from fuseplan.runtime.devices import Device

MOST_TRIED = 12  # of a group's configs, besides the first of each engine
MOST_OF_A_VENDOR = {True: 24, False: 3}  # by whether they come compiled
HOPELESS = 3  # times the best estimate or time
FAILURES = (DeviceError, MemoryError)  # to compile, allocate or launch

T = TypeVar("T")


class Timed(NamedTuple):
    plan: Plan
    rank: int  # by the heuristic
    seconds: float
    name: str


def tune(planner: Planner) -> list[Choice]:
    """The fastest right choice of each group. Results are cached, and equal groups share one."""
    device, chosen = _device(planner), planner.best()
    keys = {
        task: records.Key(planner, task, device)
        for task in range(len(chosen))
        if _has_rivals(planner, task)
    }
    unknown = {key.digest: task for task, key in keys.items() if not key.winner()}
    if unknown:
        tried = {task: contenders(planner, task) for task in unknown.values()}
        _compile((planner, t, c) for t in tried for c in (general_choice(planner, t), *tried[t]))
        watch = trials.Stopwatch(device)
        for task in _with_progress(list(tried), "tuning"):
            with keys[task].locked():  # processes that tune at once come to one choice
                if not keys[task].winner():
                    keys[task].record(_contest(planner, task, tried[task], device, watch))
    for task, key in keys.items():
        chosen[task] = key.winner() or chosen[task]
    return chosen


def _has_rivals(planner: Planner, task: int) -> bool:
    """No library moves memory faster than our pointwise kernel does."""
    is_pointwise = isinstance(planner.work.tasks[task].alternatives[0].main, Pointwise)
    has_vendors = bool(vendors_for(planner.target.kind)) and not is_pointwise
    return has_vendors or len(planner.rankings[task].choices) > 1


def contenders(planner: Planner, task: int) -> list[Choice]:
    """The choices that are worth timing."""
    ranked = planner.rank(task, planner.filters, Asking.ALL).choices
    theirs = [choice for choice in ranked if isinstance(choice.parts[0].engine, Vendor)]
    ours = [choice for choice in ranked if not isinstance(choice.parts[0].engine, Vendor)]
    hopeful = [choice for choice in ours if choice.seconds <= HOPELESS * ours[0].seconds]
    firsts = {choice.parts[0].engine: choice for choice in reversed(hopeful)}
    tried = [c for i, c in enumerate(hopeful) if i < MOST_TRIED or firsts[c.parts[0].engine] is c]

    counts: Counter[tuple[str, bool]] = Counter()
    for choice in theirs:
        engine, config = choice.parts[0][:2]
        counts[engine.name, config.is_steady] += 1
        if counts[engine.name, config.is_steady] <= MOST_OF_A_VENDOR[config.is_steady]:
            tried.append(choice)
    return tried


def _contest(
    planner: Planner, task: int, tried: Sequence[Choice], device: Device, watch: trials.Stopwatch
) -> dict[str, float]:
    """Times by name, the winner first. Empty if there is no room to try any."""
    if len(tried) == 1:
        return {tried[0].name: math.inf}
    times: dict[str, float] = {}
    with _skipping("tuning of " + ", ".join(planner.work.tasks[task].nodes)):
        bench = Bench(planner, task, device)
        for choice in tried:
            with _skipping(choice.name):
                sampler = MedianSampler(9, 0, HOPELESS * min(times.values(), default=1))
                times[choice.name] = _time(bench.load(choice), sampler, watch)
        final = _finals(planner, task, device, finals.finalists(tried, times), times)
        times |= final
        timed = [choice for choice in tried if choice.name in times]
        timed.sort(key=lambda choice: (choice.name not in final, times[choice.name]))
        for place, choice in enumerate(timed):
            if _is_right(bench, choice):
                return {each.name: times[each.name] for each in timed[place:]}
        # Never hand back a choice that has just been found wrong.
        general = planner.rankings[task].find(general_choice(planner, task).name)
        if timed and general is None:
            raise UnsupportedError(
                f"none of {list(times)} gives the result of a general engine, and the filters bar"
                " that. Relax them, and please report this."
            )
        return {general.name: math.inf} if timed and general else {}
    return {}


def _finals(
    planner: Planner, task: int, device: Device, best: Sequence[Choice], times: dict[str, float]
) -> dict[str, float]:
    final: dict[str, float] = {}
    if device.kind == "cuda" and len(best) > 1:
        with _skipping("the final timings"):
            track = finals.Track(planner, task, device, min(times.values()))
            for choice in (choice for choice in best if "graph_capture" in choice.notes):
                with _skipping(choice.name):
                    final[choice.name] = track.seconds(choice)
    return final if len(final) == len(best) else {}


def find_top(
    candidates: Iterable[Candidate], n: int = 1, sampler: Sampler | None = None
) -> list[Timed]:
    """The fastest `n` of these candidates, the fastest first, timed on private buffers.

    One that fails, or whose results differ from a general engine's, is logged and left out.
    """
    listed = list(candidates)
    if not all(isinstance(each, Candidate) for each in listed):
        raise UnsupportedError("find_top takes candidates, as Graph.candidates returns them.")
    if not hasattr(n, "__index__") or n < 0:
        raise UnsupportedError(f"find_top: n must be a whole number, 0 or more; got {n!r}.")
    devices = {each._planner: _device(each._planner) for each in listed}
    _compile((each._planner, *pair) for each in listed for pair in enumerate(each._chosen))
    watch_on = functools.cache(trials.Stopwatch)
    arrays_for = functools.lru_cache(1)(lambda p: trials.private_arrays(p.graph, devices[p]))
    timed = []
    for each in _with_progress(listed, "timing"):
        with _skipping(each.name):
            plan, watch = each.build(), watch_on(devices[each._planner])
            run = plan._for_trials().bind(arrays_for(each._planner))
            seconds = _time(run, sampler or AverageSampler(), watch)
            timed.append((Timed(plan, each.rank, seconds, each.name), each))

    verdicts: dict[tuple[Planner, int, str], bool] = {}  # candidates share most of their choices

    def is_right(planner: Planner, task: int, choice: Choice) -> bool:
        key = (planner, task, choice.name)
        if key not in verdicts:
            verdicts[key] = False
            with _skipping(choice.name):
                verdicts[key] = _is_right(Bench(planner, task, devices[planner]), choice)
        return verdicts[key]

    best: list[Timed] = []
    for result, each in sorted(timed, key=lambda pair: pair[0].seconds):
        if len(best) < n and all(
            is_right(each._planner, *pair) for pair in enumerate(each._chosen)
        ):
            best.append(result)
    return best


def _device(planner: Planner) -> Device:
    if planner.device is None:
        raise DeviceError(
            f"timing needs a device, and {planner.target.arch} is only a target. Use 'cuda'."
        )
    return planner.device


def _time(run: Callable[..., None], sampler: Sampler, watch: trials.Stopwatch) -> float:
    stats.count("tunings")
    watch.seconds(run)  # the first run loads code and touches pages
    return sample(sampler, lambda: watch.seconds(run))


def _is_right(bench: Bench, choice: Choice) -> bool:
    with _skipping(choice.name):
        if bench.matches(choice):
            return True
        settings.log.warning("skipped %s: its result differs from a general engine's", choice.name)
    return False


@contextlib.contextmanager
def _skipping(what: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        settings.log.warning("skipped %s: %s", what, str(error) or "out of memory")


def _compile(wanted: Iterable[tuple[Planner, int, Choice]]) -> None:
    """Fill the cache, in parallel. A failure shows again when its choice is tried."""
    from concurrent.futures import ThreadPoolExecutor

    distinct = {(planner, task, choice.name): choice for planner, task, choice in wanted}
    jobs = {
        (source, planner.target): None
        for (planner, task, _), choice in distinct.items()
        for source in planner.sources(task, choice)
    }
    pool = ThreadPoolExecutor(settings.thread_count())
    try:
        for future in _with_progress([pool.submit(binary, *job) for job in jobs], "compiling"):
            future.exception()
    finally:
        pool.shutdown(cancel_futures=True)


def _with_progress(items: Sequence[T], title: str) -> Iterable[T]:
    if not (sys.stderr and sys.stderr.isatty()):
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, f"fuseplan: {title}", console=Console(stderr=True), transient=True)
