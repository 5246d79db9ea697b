"""Count what a run has done, for its progress and its summary."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol

from img2shards.downloader.summary import Bottleneck, Progress, Summary
from img2shards.downloader.worker.work import WorkerStatus
from img2shards.errors import DamageError, TemporaryError
from img2shards.execution.engine import Engine, Observer
from img2shards.execution.messages import Done, Event, Heartbeat
from img2shards.folder.locks import LiveProgress, write_progress
from img2shards.folder.shard.marker import Marker, Repeats
from img2shards.folder.shard.task import ShardResult
from img2shards.reasons import REASONS

_LOG_SECONDS = 60.0
_PUBLISH_SECONDS = 1.0
_RATE_WINDOW = 30
_FIRST_ROWS = 200
_FRESH_SECONDS = 5.0
_STANDSTILL_SECONDS = 2.0
_HALF_LIFE = 3.0
_FEWEST_STATUSES = 8
_MOST_BOTTLENECKS = 1000


class DownloadObserver(Observer, Protocol):
    def progress(self, progress: Progress) -> None: ...


class WorkerStatuses:
    """What the statuses of all workers show of the run."""

    def __init__(self) -> None:
        self.wants_host_sample = False
        self._latest: dict[str, tuple[float, WorkerStatus]] = {}
        self._overall: Counter[Bottleneck] = Counter()
        self._recent: dict[Bottleneck, float] = {}
        self._aged_at = self._working_at = time.monotonic()

    @property
    def now(self) -> Bottleneck | None:
        """What has limited the most workers in the last seconds."""
        return max(self._recent, key=self._recent.__getitem__, default=None)

    @property
    def overall(self) -> Bottleneck | None:
        """What has limited the run the longest, unless it was too short to tell."""
        return next((each for each, count in self._overall.most_common(1) if count >= _FEWEST_STATUSES), None)

    def update(self, statuses: Mapping[str, Sequence[Any]]) -> None:
        """Raises TemporaryError if every worker has nothing left but a wait that is longer than the patience."""
        now = time.monotonic()
        for worker, values in statuses.items():
            status = WorkerStatus(*values)
            self._latest[worker] = now, status
            self.wants_host_sample |= status.wants_host_sample
            if status.busy and not status.long_wait:
                self._working_at = now
            if status.bottleneck:
                bottleneck = Bottleneck(status.bottleneck, status.host)
                self._overall[bottleneck] += 1
                self._recent[bottleneck] = self._recent.get(bottleneck, 0) + 1
        if now - self._aged_at > 1:
            self._age(now)

    def _age(self, now: float) -> None:
        kept, self._aged_at = 0.5 ** ((now - self._aged_at) / _HALF_LIFE), now
        self._recent = {each: weight * kept for each, weight in self._recent.items() if weight * kept > 0.5}
        self._latest = {worker: said for worker, said in self._latest.items() if now - said[0] < _FRESH_SECONDS}
        if len(self._overall) > _MOST_BOTTLENECKS:
            self._overall = Counter(dict(self._overall.most_common(_MOST_BOTTLENECKS // 2)))
        busy = [status for _, status in self._latest.values() if status.busy]
        if busy and all(status.long_wait for status in busy) and now - self._working_at > _STANDSTILL_SECONDS:
            first = min(busy, key=lambda status: status.long_wait)
            until = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time.time() + first.long_wait))
            raise TemporaryError(
                f"{first.host} has asked us to stay away until {until}, and no other row can go on. No row is lost. "
                "Wait until then, or raise --outage_patience to have the run wait."
            )


@dataclass
class Tally:
    observer: DownloadObserver
    engine: Engine
    total_rows: int | None = None
    """An estimate, until the list has been read to its end."""
    shards: int = 0
    rows: int = 0
    saved: int = 0
    size: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    repeats: Repeats = field(default_factory=Repeats)
    written: dict[int, Marker] = field(default_factory=dict)
    damaged: list[int] = field(default_factory=list)
    recovered: int = 0
    withheld: int = 0
    lost: list[tuple[str, str]] = field(default_factory=list)
    short: dict[int, int] = field(default_factory=dict)
    altered: list[str] = field(default_factory=list)
    workers: WorkerStatuses = field(default_factory=WorkerStatuses)
    if_none_saved: str | None = None
    """Advice to give once, if the first rows bring no image."""
    planned: dict[int, int] = field(default_factory=dict)
    """The rows of each shard that has been handed out and is not committed yet."""
    _fetched: Counter[str] = field(default_factory=Counter)
    _open: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each open shard, its rows with an outcome and the samples among them."""
    _start: float = field(default_factory=time.monotonic)
    _logged: float = field(default_factory=time.monotonic)
    _published: float = 0.0
    _history: deque[tuple[float, Counter[str]]] = field(default_factory=lambda: deque(maxlen=_RATE_WINDOW))
    """What had been fetched at each of the last seconds, so that rates tell of the present."""

    def count(self, marker: Marker, times: int = 1) -> None:
        """Add a committed shard or, with -1, take it out again."""
        self.shards += times
        self.rows += times * marker.count
        self.saved += times * marker.successes
        self.size += times * marker.size
        self.reasons += Counter({reason: times * count for reason, count in marker.reasons.items()})
        self.repeats.add(marker, times)

    def report(self, event: Event) -> None:
        match event:
            case Heartbeat(counts, shards, statuses):
                self._fetched.update(counts)
                self._open |= shards
                self.workers.update(statuses)
            case Done(_, result, resumed):
                # What a lost attempt committed is this run's work too, and belongs in its closing check.
                self._commit(replace(result, written=True) if resumed else result)
        progress, now = self.progress(), time.monotonic()
        self.observer.progress(progress)
        if self.if_none_saved and not progress.saved and progress.rows >= min(_FIRST_ROWS, self.total_rows or math.inf):
            self.engine.notice(self.if_none_saved)
            self.if_none_saved = None
        if now - self._published > _PUBLISH_SECONDS:
            self._published = now
            self._history.append((now, self._fetched.copy()))
            live = LiveProgress(**{each.name: getattr(progress, each.name) for each in fields(LiveProgress)})
            write_progress(self.engine.folder, self.engine.options.rank, live)
        if now - self._logged > _LOG_SECONDS:
            self._logged = now
            limit = f", limited by {progress.limited_by}. {progress.remedy}" if progress.limited_by else ""
            self.engine.log.info(f"{progress.rows:,} rows, {progress.saved:,} saved, {progress.shards:,} shards{limit}")

    def progress(self) -> Progress:
        now, fetched, bottleneck = time.monotonic(), self._fetched, self.workers.now
        rows = self.rows + sum(done for done, _ in self._open.values())
        saved = self.saved + sum(saved for _, saved in self._open.values())
        then, before = self._history[0] if len(self._history) > 1 else (self._start, Counter[str]())
        rates = defaultdict(float, {name: count / max(now - then, 1e-6) for name, count in (fetched - before).items()})
        rates["rows"] += rates["unfetched_rows"]
        rows_left = (self.total_rows or 0) - rows
        return Progress(
            rows=rows,
            total_rows=self.total_rows and max(self.total_rows, rows),
            saved=saved,
            shards=self.shards,
            fetched_rows=fetched["rows"],
            fetched_images=fetched["saved"],
            fetched_bytes=fetched["bytes"],
            seconds=now - self._start,
            reasons=dict(self.reasons),
            images_per_second=rates["saved"] + rates["reused"],
            megabytes_per_second=rates["bytes"] / 1e6,
            success_rate=saved / rows if rows else 0,
            seconds_left=rows_left / rates["rows"] if rows_left > 0 and rates["rows"] else None,
            limited_by=bottleneck.name if bottleneck else None,
            remedy=bottleneck.remedy if bottleneck else None,
            bottleneck=bottleneck.kind if bottleneck else None,
            stored_bytes=self.size,
            fetched_reasons={name: count for name, count in fetched.items() if name in REASONS},
            cpu_seconds=fetched["cpu_microseconds"] / 1e6,
            reused=fetched["reused"],
        )

    def summary(self, output_folder: str, *, complete: bool, min_success_rate: float = 0) -> Summary:
        too_few = self.rows > 0 and (self.saved == 0 or self.saved < min_success_rate * self.rows - 1e-9)
        bottleneck = self.workers.overall
        return Summary(
            output_folder=output_folder,
            shards=self.shards,
            rows=self.rows,
            saved=self.saved,
            reasons=dict(self.reasons.most_common()),
            bytes=self.size,
            fetched_rows=self._fetched["rows"],
            fetched_images=self._fetched["saved"],
            shards_written=len(self.written),
            recovered=self.recovered,
            reused=self._fetched["reused"],
            not_reused=self._fetched["not_reused"],
            repeats=tuple(self.repeats.notices()),
            seconds=time.monotonic() - self._start,
            complete=complete,
            limited_by=bottleneck.name if bottleneck else None,
            remedy=bottleneck.remedy if bottleneck else None,
            exit_code=3 if too_few else 0,
        )

    def _commit(self, result: ShardResult) -> None:
        marker = result.marker
        if (planned := self.planned.pop(result.number, marker.count)) != marker.count:
            raise DamageError(
                f"Shard {result.number} of {self.engine.folder.name} has {marker.count:,} rows, not the {planned:,} "
                "that were planned. Run: img2shards verify --repair"
            )
        self._open.pop(result.number, None)
        self.count(marker)
        self.damaged += [result.number] * result.damaged
        self.recovered += result.recovered
        self.withheld += result.withheld
        self.lost += result.lost
        self.short |= {result.number: result.short} if result.short else {}
        self.altered += result.altered
        if result.written:
            self.written[result.number] = marker
            self.engine.log.info(
                f"Committed shard {result.number}: {marker.successes:,} of {marker.count:,} rows saved."
            )
