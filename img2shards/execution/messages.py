"""What passes between the caller of the engine, the supervisor and its worker processes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Task:
    """The work on one shard."""

    number: int
    payload: Any = None
    """Whatever a worker needs besides the number. It must pickle."""
    rows: int = 1
    """How many rows the work goes through, where that is known. A cluster sizes its batches by it."""
    size: int = 0
    """The payload's bytes, by which the tasks that wait are bounded."""


@dataclass(frozen=True)
class Crash:
    """The end of a worker that was busy with rows of a shard."""

    rows: frozenset[int]
    alone: bool
    """The worker was busy with one row and no other, in any shard."""
    status: int | None
    """As `Popen.returncode` gives it."""
    stalled: bool
    """The supervisor killed it, because it was frozen or stuck on a row."""


@dataclass(frozen=True)
class Assignment:
    """Gives a worker a shard, with the crashes that earlier attempts at it ended in."""

    task: Task
    crashes: tuple[Crash, ...] = ()


@dataclass(frozen=True)
class CoreShare:
    """Tells a worker how many cores are its own. Those of idle workers go to the busy ones."""

    cores: int


@dataclass(frozen=True)
class WantsShard:
    """A worker has room for one more shard. It gets its first without asking."""


@dataclass
class Heartbeat:
    """A worker's sign of life, with its progress. All that it holds must survive JSON."""

    counts: Counter[str] = field(default_factory=Counter)
    """What was done since the last heartbeat."""
    shards: dict[int, Any] = field(default_factory=dict)
    """How far each open shard is."""
    statuses: dict[str, Any] = field(default_factory=dict)
    """One small value from each worker that gave one, by the worker's host and process id."""

    def add(self, later: "Heartbeat") -> None:
        self.counts.update(later.counts)
        self.shards |= later.shards
        self.statuses |= later.statuses


@dataclass(frozen=True)
class Notice:
    """A sentence for the user and the log."""

    text: str


@dataclass(frozen=True)
class Done:
    """A shard's result."""

    number: int
    value: Any
    resumed: bool = False
    """A cluster's task that was lost had begun the shard, and may even have finished it."""


@dataclass(frozen=True)
class ShardError:
    """A worker gives a shard back after an unexpected error, which another attempt may not meet."""

    number: int
    text: str


Event = Heartbeat | Notice | Done
Report = Callable[[Event], None]
