"""Times a GPU's best few choices again, as they would run in a network.

One run on a rested card flatters a kernel that draws much power, or leaves much to be written back,
and it hides how well a launch overlaps the next. So each finalist runs many times in a row, on
enough sets of arrays that the L2 cache holds none of them.
"""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from fuseplan.planning.bench import Bench
from fuseplan.planning.choices import Choice
from fuseplan.planning.planner import Planner
from fuseplan.runtime.devices import Device

CLOSE = 1.5  # times the fastest single run
MOST_OF_A_FAMILY = 5
MOST_CALLS = 16  # in a row, and so sets of arrays
LONGEST_ROW = 4e-3  # seconds
REPLAYS = 5
REST = 0.005  # seconds; each finalist starts from a card that is not throttled


def finalists(tried: Sequence[Choice], times: Mapping[str, float]) -> list[Choice]:
    """The fastest few of each family, and the first that it had offered."""

    def family(choice: Choice) -> str:
        return choice.name.split(".")[0]

    close = [c for c in tried if c.name in times and times[c.name] <= CLOSE * min(times.values())]
    firsts = {family(choice): choice for choice in reversed(close)}
    found, counts = [], Counter[str]()
    for choice in sorted(close, key=lambda choice: times[choice.name]):
        counts[family(choice)] += 1
        if counts[family(choice)] <= MOST_OF_A_FAMILY or firsts[family(choice)] is choice:
            found.append(choice)
    return found


class Track:
    def __init__(self, planner: Planner, task: int, device: Device, seconds: float) -> None:
        """`seconds` is about the time of one run."""
        from fuseplan.runtime.cuda import driver

        self._ordinal = device.ordinal
        self._calls = max(2, min(MOST_CALLS, int(LONGEST_ROW / seconds)))
        self._benches = [Bench(planner, task, device, is_exact=False)]
        wanted = 4 * driver.attribute(device.ordinal, "L2_CACHE_SIZE") // self._benches[0].size
        more = range(min(wanted, self._calls - 1))
        self._benches += [Bench(planner, task, device, is_exact=False) for _ in more]

    def seconds(self, choice: Choice) -> float:
        from fuseplan.runtime.cuda import driver, graphs

        runs = [bench.load(choice) for bench in self._benches]

        def row(stream: int) -> None:
            for run in itertools.islice(itertools.cycle(runs), self._calls):
                run(stream)

        graph = graphs.CudaGraph(self._ordinal, row)
        driver.finish(self._ordinal)
        time.sleep(REST)
        marks = []
        for _ in range(REPLAYS + 1):
            graph.replay(0)
            marks.append(driver.Event(self._ordinal, timed=True).record(0))
        spans = [after.seconds_since(before) for before, after in itertools.pairwise(marks)]
        return statistics.median(spans) / self._calls
