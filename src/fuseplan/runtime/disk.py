"""A bounded folder of cache entries that many processes can share."""

import contextlib
import errno
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from fuseplan import settings
from fuseplan.runtime.locks import setup_lock

LOCK_TIMEOUT = 120  # seconds; after that the work is simply done twice
LARGEST_FILE, LARGEST_STREAM = 32 << 30, 1 << 30
PRUNE_EVERY = 64  # writes, as the entries' own hashes decide

_warned: set[Path] = set()


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        total.update(len(data).to_bytes(8, "little"))
        total.update(data)
    return total.hexdigest()


def read_whole(path: Path) -> bytes:
    """A user's file. A pipe or a device tells no size beforehand, and may never end."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        limit = LARGEST_FILE if size else LARGEST_STREAM
        data = b"" if size > limit else file.read(size or limit + 1)
    if max(size, len(data)) > limit:
        raise OSError(errno.EFBIG, f"it is too large; the limit is {limit / 2**30:g} GiB")
    return data


def write_atomically(path: Path, data: bytes) -> None:
    """The file appears whole or not at all."""
    temporary = path.parent / f"{os.urandom(8).hex()}.part"
    try:
        with temporary.open("xb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def _flocked(path: Path) -> Iterator[None]:
    """The package filelock would do, but a fork while it is being imported hangs either side."""
    with setup_lock:
        import fcntl

    deadline = time.monotonic() + LOCK_TIMEOUT
    with path.open("ab") as file:
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough: a forked child has it open


class Folder:
    """Entries by key. Trouble with the disk costs a warning, never the run."""

    def __init__(self, name: str, suffix: str, limit: int) -> None:
        self.name = name
        self.suffix = suffix
        self.limit = limit  # bytes

    @property
    def path(self) -> Path:
        with setup_lock:  # it may import
            return settings.cache_dir() / self.name

    def read(self, key: str) -> bytes | None:
        path = self.path / (key + self.suffix)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # pruning goes by this time
        return data

    def write(self, key: str, data: bytes) -> bool:
        """Whether it worked."""
        if int(key[:4], 16) % PRUNE_EVERY == 0:
            self.prune(self.limit)
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self.path / (key + self.suffix), data)
        except OSError as error:
            self._warn(error)
            return False
        return True

    @contextlib.contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Keep other processes and threads from making the same entry meanwhile."""
        # Keys share a bounded set of lock files, which therefore never need deleting.
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                (self.path / "locks").mkdir(exist_ok=True)
                stack.enter_context(_flocked(self.path / "locks" / key[:3]))
            except (OSError, ImportError) as error:
                self._warn(error)
            yield

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """The most recently used first. What a killed writer left behind counts too."""
        found = []
        with contextlib.suppress(OSError):
            for path in self.path.iterdir():
                with contextlib.suppress(OSError):
                    if path.suffix in (self.suffix, ".part"):
                        found.append((path, path.stat()))
        return sorted(found, key=lambda entry: -entry[1].st_mtime)

    def prune(self, limit: int) -> None:
        total = 0
        for path, status in self.entries():
            total += max(status.st_size, 1)
            if total > limit:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _warn(self, error: Exception) -> None:
        if self.path.parent not in _warned:
            _warned.add(self.path.parent)
            settings.log.warning(
                "cannot write to the cache (%s), so later processes will compile again."
                " Point FUSEPLAN_CACHE_DIR at a writable folder.",
                error,
            )
