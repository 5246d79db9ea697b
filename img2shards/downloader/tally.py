"""Count what a run has done, for its progress and its summary."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from img2shards.downloader.summary import Progress, Summary
from img2shards.execution.engine import Observer
from img2shards.execution.messages import Done, Event, Heartbeat
from img2shards.store.shard.marker import Marker
from img2shards.store.shard.open_shard import ShardResult

_LOG_SECONDS = 60.0


class DownloadObserver(Observer, Protocol):
    def progress(self, progress: Progress) -> None: ...


@dataclass
class Tally:
    observer: DownloadObserver
    log: logging.Logger
    total_rows: int | None = None
    """An estimate, until the list has been read to its end."""
    shards: int = 0
    rows: int = 0
    saved: int = 0
    size: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    written: dict[int, Marker] = field(default_factory=dict)
    damaged: list[int] = field(default_factory=list)
    recovered: int = 0
    lost: list[tuple[str, str]] = field(default_factory=list)
    altered: list[str] = field(default_factory=list)
    statuses: dict[str, Any] = field(default_factory=dict)
    """The last status of each worker that has given one."""
    _fetched: Counter[str] = field(default_factory=Counter)
    _open: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each open shard, its rows with an outcome and the samples among them."""
    _start: float = field(default_factory=time.monotonic)
    _logged: float = field(default_factory=time.monotonic)

    def count(self, marker: Marker) -> None:
        """Add a committed shard."""
        self.shards += 1
        self.rows += marker.count
        self.saved += marker.successes
        self.size += marker.size
        self.reasons.update(marker.reasons)

    def report(self, event: Event) -> None:
        match event:
            case Heartbeat(counts, shards, statuses):
                self._fetched.update(counts)
                self._open |= shards
                self.statuses |= statuses
            case Done(_, result, resumed):
                # What a lost attempt committed is this run's work too, and belongs in its closing check.
                self._commit(replace(result, written=True) if resumed else result)
        progress = self.progress()
        self.observer.progress(progress)
        if time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            self.log.info(f"{progress.rows:,} rows, {progress.saved:,} saved, {progress.shards:,} shards")

    def progress(self) -> Progress:
        rows = self.rows + sum(done for done, _ in self._open.values())
        return Progress(
            rows=rows,
            total_rows=self.total_rows and max(self.total_rows, rows),
            saved=self.saved + sum(saved for _, saved in self._open.values()),
            shards=self.shards,
            fetched_rows=self._fetched["rows"],
            fetched_images=self._fetched["saved"],
            fetched_bytes=self._fetched["bytes"],
            seconds=time.monotonic() - self._start,
            reasons=dict(self.reasons),
        )

    def summary(self, output_folder: str, *, complete: bool, min_success_rate: float = 0) -> Summary:
        too_few = self.rows > 0 and (self.saved == 0 or self.saved < min_success_rate * self.rows - 1e-9)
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
            seconds=time.monotonic() - self._start,
            complete=complete,
            exit_code=3 if too_few else 0,
        )

    def _commit(self, result: ShardResult) -> None:
        marker = result.marker
        self._open.pop(result.number, None)
        self.count(marker)
        self.damaged += [result.number] * result.damaged
        self.recovered += result.recovered
        self.lost += result.lost
        self.altered += result.altered
        if result.written:
            self.written[result.number] = marker
            self.log.info(f"Committed shard {result.number}: {marker.successes:,} of {marker.count:,} rows saved.")
