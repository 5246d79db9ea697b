"""What passes between the plan, an engine, the supervisor and its workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from img2shards.options.fetch import FetchOptions
from img2shards.options.images import ImageOptions
from img2shards.options.job import HashOptions, RunOptions, StorageOptions
from img2shards.records import Failure
from img2shards.store.job.record import Job
from img2shards.store.shard.open_shard import ShardResult, ShardTask


@dataclass(frozen=True)
class Brief:
    """All that a worker needs to know, apart from its shards."""

    url: str
    storage: StorageOptions
    job: Job
    images: ImageOptions
    hashes: HashOptions
    fetch: FetchOptions
    run: RunOptions
    hints: tuple[str, ...] = ()
    """URLs that gave a sample in an earlier run, by which to tell whether the network is up."""
    log_name: str = "run.log"


@dataclass(frozen=True)
class Assignment:
    task: ShardTask
    suspects: frozenset[int] = frozenset()
    """Rows that were being decoded when a worker died. They are decoded one at a time."""
    convicted: dict[int, Failure] = field(default_factory=dict)


@dataclass(frozen=True)
class UseThreads:
    count: int


@dataclass(frozen=True)
class Witnesses:
    """URLs that have answered in this run."""

    urls: tuple[str, ...]


@dataclass(frozen=True)
class WantsShard:
    pass


@dataclass(frozen=True)
class Beat:
    """What was fetched since the last beat, and how far each open shard is."""

    rows: int = 0
    saved: int = 0
    bytes: int = 0
    open_shards: dict[int, tuple[int, int]] = field(default_factory=dict)
    """Rows with an outcome, and samples among them."""


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class ShardError:
    """An unexpected error, which another attempt may not meet."""

    number: int
    text: str


Event = Beat | Notice | ShardResult
Report = Callable[[Event], None]
Engine = Callable[[Brief, Iterator[ShardTask], Report], None]
"""Commits every task's shard, or raises."""
