"""The environment variables that fuseplan reads, and its logger."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path

from fuseplan.errors import Error, suggest

log = logging.getLogger("fuseplan")


def cache_dir() -> Path:
    """FUSEPLAN_CACHE_DIR, or the user's cache folder."""
    chosen = os.environ.get("FUSEPLAN_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("fuseplan")


def thread_count() -> int:
    """FUSEPLAN_NUM_THREADS, or the cores that affinity and the cgroup leave this process."""
    chosen = os.environ.get("FUSEPLAN_NUM_THREADS", "").strip()
    if not chosen:
        return _usable_cores()
    if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
        raise Error(f"FUSEPLAN_NUM_THREADS is {chosen!r}; set it to a number from 1 to 1024.")
    return int(chosen)


def _usable_cores() -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return min([cores, *_cgroup_limits(Path("/"))])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """The cores' worth of time that this process's cgroup, and each one above it, may use."""
    folders = {root / "sys/fs/cgroup", root / "sys/fs/cgroup/cpu"}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(name.lstrip("/"))
                top = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                folders |= {top / each for each in (own, *own.parents)}

    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # there is none, or its quota is "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def configure_logging() -> None:
    """Send the log to standard error at the level that FUSEPLAN_LOG names."""
    level = os.environ.get("FUSEPLAN_LOG", "").strip().upper()
    levels = ["DEBUG", "INFO", "WARNING", "ERROR"]
    if level in levels:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("fuseplan: %(message)s"))
        log.addHandler(handler)
        log.setLevel(level)
    elif level:
        log.warning("FUSEPLAN_LOG is %r, which is no level. %s", level, suggest(level, levels))
