"""What a worker may use of memory and open files, and the names of what can run short."""

import contextlib
import resource
from dataclasses import dataclass

from img2shards.errors import TemporaryError
from img2shards.machine import usable_memory

_BYTES_PER_PROCESS = 100_000_000
"""What a worker takes before it holds anything: Python, pyarrow, Pillow and aiohttp."""

MOST_PIXELS = 100_000_000

_BYTES_PER_CONNECTION = 64_000
_BYTES_PER_PIXEL = 8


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


_WANTED = 16_384
_OWN = 24
"""For the resolver, probes and the files that the workers share."""
_MOST_IDLE = 256


def raise_file_limit() -> int:
    """As far as a worker could use and the system allows. Gives the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= _WANTED:
        return _WANTED
    with contextlib.suppress(ValueError, OSError):
        raised = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        return raised
    return soft


class Descriptors:
    def __init__(self, reserved: int, patience: float) -> None:
        room = raise_file_limit() - reserved - _OWN
        self.plenty = room >= 4 * _MOST_IDLE
        self._most = max(1, room * 3 // 4)
        self.max_idle = max(1, min(_MOST_IDLE, room - self._most))
        self._limit = float(self._most)
        self._patience = patience
        self._short_since: float | None = None
        self._not_before = 0.0

    def allowed(self, now: float) -> int:
        """For requests and for bodies on disk."""
        return int(self._limit) if now >= self._not_before else 0

    def sufficed(self) -> None:
        self._short_since = None
        if self._limit < self._most:
            self._limit = min(self._most, self._limit + 0.02)

    def ran_short(self, in_use: int, now: float) -> None:
        self._limit = max(1.0, min(self._limit, in_use * 0.9))
        self._not_before = now + 0.05
        if self._short_since is None:
            self._short_since = now
        elif not in_use and now - self._short_since > self._patience:
            raise TemporaryError(
                "This machine has run out of open files or memory for connections. "
                "Raise `ulimit -n` or lower --processes_count."
            )


_REMEDIES = {
    "cpu": ("the CPU", "Add cores or machines, or do less to each image, as with --skip_reencode True."),
    "link": ("the link", "More requests bring no more bytes. Use a faster link, or more machines."),
    "host": (
        "the host {host}",
        "It gets as much as it takes. Shuffle the list, so that other hosts' rows run beside it.",
    ),
    "dns": ("DNS", "Name faster resolvers with --dns_servers."),
    "router": ("dropped connections", "A router, firewall or resolver drops them past some count. Raise its limit."),
    "disk": ("the disk", "Put --output_folder or --work_dir on a faster or emptier one."),
    "memory": ("memory", "Raise --max_memory, or lower --processes_count."),
    "files": ("the limit on open files", "Raise `ulimit -n`."),
    "connections": ("the most connections for one process", "Raise --processes_count."),
    "slow_replies": ("the last, slow replies", "Lower --timeout or --retries to give them up sooner."),
    "outage": ("a network that does not answer", "Check the connection, DNS and proxy settings."),
    "thread_count": ("--thread_count", "Leave it out, and the number is found by itself."),
    "max_per_host": ("--max_per_host", "Raise it, if the hosts allow that."),
    "max_requests_per_second": ("--max_requests_per_second", "Raise it, if the hosts allow that."),
    "max_bandwidth": ("--max_bandwidth", "Raise it, if the link has more to spare."),
}


@dataclass(frozen=True)
class Bottleneck:
    kind: str
    host: str = ""

    @property
    def name(self) -> str:
        return _REMEDIES[self.kind][0].format(host=self.host)

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.kind][1]
