"""How much of this machine a run may use: cores, threads, open files and memory."""

import ctypes
import math
import mmap
import os
import re
import resource
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_M_ARENA_MAX, _PR_SET_PDEATHSIG = -8, 1
_PIECE_BYTES, _SPARE_BYTES = 16 << 20, 48 << 20
_BYTES_PER_PROCESS = 100_000_000
"""What a worker takes before it holds anything: Python, pyarrow, Pillow and aiohttp."""

MOST_PIXELS = 100_000_000

_BYTES_PER_CONNECTION = 64_000
_BYTES_PER_PIXEL = 8
_MOST_FILES = 16_384
_NO_MEMORY = re.compile(
    "MemoryError|out of memory|cannot allocate memory|memory allocation .*failed|bad_alloc|failed to map segment"
    "|cannot map zero-fill|can't start new thread|failed to launch worker thread|pthread_create failed",
    re.IGNORECASE,
)


def _quota(folder: Path) -> float:
    with suppress(OSError, ValueError):
        quota, period = (folder / "cpu.max").read_text().split()
        return int(quota) / int(period)
    with suppress(OSError, ValueError):
        microseconds = int((folder / "cpu.cfs_quota_us").read_text())
        if microseconds > 0:
            return microseconds / int((folder / "cpu.cfs_period_us").read_text())
    return math.inf


def _memory_limit(folder: Path) -> float:
    for name in ("memory.max", "memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            return int((folder / name).read_text())
    return math.inf


def _groups(controller: str, cgroups: Path, membership: Path) -> set[Path]:
    """The folders of our control group and those above it, in either version of cgroups."""
    folders = {cgroups, cgroups / controller}
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers == "" or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                folders |= {cgroups / (controller if controllers else "") / part for part in (group, *group.parents)}
    return folders


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores that we may run on, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, *map(_quota, _groups("cpu", cgroups, membership)))))


def usable_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The bytes that the machine has, within a container's limit."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(installed, *map(_memory_limit, _groups("memory", cgroups, membership))))


def affordable_workers(max_memory: int | None) -> int:
    return max(1, _machine_budget(max_memory) // (_BYTES_PER_PROCESS * 3 // 2))


def _machine_budget(max_memory: int | None) -> int:
    return max_memory or usable_memory() * 3 // 4


@dataclass(frozen=True)
class MemoryBudget:
    """One worker's. Each part has a ceiling past which more memory brings no more speed."""

    bodies: int
    """Bytes of bodies that are arriving or wait for the CPU. The rest go to disk."""
    connections: int
    rows: int
    """Bytes of the open shards' rows."""
    pixels: int
    """Being decoded at once."""

    @classmethod
    def of(cls, max_memory: int | None, workers: int) -> "MemoryBudget":
        spare = max(16_000_000, _machine_budget(max_memory) // workers - _BYTES_PER_PROCESS)
        return cls(
            bodies=min(24_000_000, spare // 8),
            connections=spare // 4 // _BYTES_PER_CONNECTION,
            rows=min(96_000_000, spare // 4),
            pixels=min(MOST_PIXELS, spare // 2 // _BYTES_PER_PIXEL),
        )


def raise_file_limit() -> int:
    """As far as a worker could use and the system allows. Gives the new limit."""
    soft, hard = (
        _MOST_FILES if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    with suppress(ValueError, OSError):
        if soft < _MOST_FILES:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(_MOST_FILES, hard), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
            return min(_MOST_FILES, hard)
    return min(_MOST_FILES, soft)


def has_memory_ulimit() -> bool:
    """Only under such a limit do allocations fail. Otherwise the kernel kills a process that takes too much."""
    return any(
        resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    )


def save_address_space() -> None:
    """For a process of our own. A ulimit counts what is only reserved: by default, over 70 MB for each thread."""
    if sys.platform == "linux" and has_memory_ulimit():
        with suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        threading.stack_size(2 << 20)
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _has_room(size: int) -> bool:
    """No page is touched. It asks in pieces, since the kernel refuses one mapping that is larger than the machine."""
    try:
        return bool([mmap.mmap(-1, _PIECE_BYTES, mmap.MAP_PRIVATE) for _ in range(size // _PIECE_BYTES + 1)])
    except OSError:
        return False


def require_memory(size: int) -> None:
    """Raise MemoryError unless the process may take so many more bytes, and a few to spare."""
    if not _has_room(size):
        raise MemoryError


def tells_of_no_memory(text: str) -> bool:
    """Whether an error's text, or a process's last words, are some library's way of saying that memory ran out."""
    return bool(_NO_MEMORY.search(text))


def lacks_memory(error: BaseException) -> bool:
    """Whether an unexpected error comes of that. With no room left, any may stem from a failed import."""
    told = isinstance(error, MemoryError) or tells_of_no_memory(f"{error} {error.__cause__!r}")
    return told or not _has_room(_SPARE_BYTES)


class _WithoutPandas:
    """An import hook. A None in sys.modules would not do: pyarrow takes it for the module."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("img2shards keeps pandas out of its processes", name=name)


def keep_arrow_small() -> None:
    """For a process of our own, before it imports pyarrow, which loads pandas if it can and has no switch for that."""
    sys.meta_path.insert(0, _WithoutPandas())
    # Its own allocator keeps tens of megabytes that nothing else can use.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # It loads numpy too, whose OpenBLAS would start a spinning thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


T = TypeVar("T")
R = TypeVar("R")


def reading_threads(*, remote: bool) -> int:
    """For many small reads. A remote one is mostly waiting, and a local one gains nothing from a thread."""
    return 32 if remote else 1


def ordered_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Like `map`, on several threads. Closing it waits for the calls that have begun, so no thread outlives it."""
    if threads == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    # The garbage collector clears this before it closes an abandoned map. It may do so on any thread and under any
    # lock, even the one that joining a thread takes, so then nothing is waited for.
    reachable = weakref.ref(pending, lambda _: None)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=reachable() is not None, cancel_futures=True)
