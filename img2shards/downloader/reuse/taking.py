"""A worker's part: give a shard's rows their old samples, before the rest are fetched."""

import itertools
from collections import deque
from collections.abc import Container, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial

from img2shards.downloader.reuse.index import ReusingTask
from img2shards.downloader.reuse.judge import Judge
from img2shards.downloader.reuse.old_folder import OldFolder
from img2shards.downloader.worker.decoders import Decoders, Processor
from img2shards.downloader.worker.work import DownloadWork
from img2shards.errors import DamageError
from img2shards.execution.function import run_fault
from img2shards.folder.shard.open_shard import OpenShard, ShardResult
from img2shards.formats.builtin.parquet import GROUP_ROWS
from img2shards.formats.samples import Entry, StoredSample
from img2shards.records import Outcome, Row, Sample
from img2shards.storage.disk import storage_errors
from img2shards.threads import ordered_map

_BATCH = 8
_REMOTE_THREADS = 16

_Batch = tuple[int, list[tuple[Entry, list[Row]]]]
"""An old shard, and some of its samples in stored order, each with the rows that want it."""


class Reuser:
    def __init__(self, old: OldFolder, work: DownloadWork, process: Processor, decoders: Decoders) -> None:
        self._old, self._decoders = old, decoders
        self._judge = Judge(old, work.images, work.hashes, work.fetch, process)
        self._events: deque[str] = deque()

    def new_counts(self) -> Iterator[str]:
        """Name each of the heartbeat's counts once for every row that has added to it since the last call."""
        while self._events:
            yield self._events.popleft()

    def advance(self, shard: OpenShard, task: ReusingTask, crashed: Container[int]) -> list[Row] | ShardResult:
        """Like the shard's own `advance`, without the rows that the old folder settles. It blocks."""
        if isinstance(rows := shard.advance(), ShardResult):
            return rows
        wanted = [row for row in rows if row.index in task.found and row.index not in crashed]
        pending: deque[tuple[Row, Future[Outcome | Exception | None]]] = deque()
        for row, entry, stored in self._samples(task, wanted):
            judging = partial(self._judge.outcome, row, stored, entry.crc)
            pending.append((row, self._decoders.call(task.number, row.index, judging)))
            if len(pending) > 2 * self._decoders.threads:
                self._settle(shard, *pending.popleft())
        for row, judged in pending:
            self._settle(shard, row, judged)
        return shard.advance() if wanted else rows

    def _settle(self, shard: OpenShard, row: Row, judged: Future[Outcome | Exception | None]) -> None:
        if isinstance(outcome := judged.result(), Exception):
            raise run_fault(outcome, f"the old image of {row.url}", "--processes_count or --max_pixels")
        if outcome:
            shard.record(row.index, outcome)
            self._events.append("unfetched_rows")
        self._events.append("reused" if isinstance(outcome, Sample) else "not_reused")

    def _samples(self, task: ReusingTask, rows: list[Row]) -> Iterator[tuple[Row, Entry, StoredSample]]:
        places: dict[int, dict[Entry, list[Row]]] = {}
        for row in rows:
            number, entry = task.found[row.index]
            places.setdefault(number, {}).setdefault(entry, []).append(row)
        # Without byte ranges, reading one sample means reading its neighbours.
        size = _BATCH if self._old.job.format.has_ranges else GROUP_ROWS
        in_order = {number: sorted(wanted.items(), key=lambda each: each[0].row) for number, wanted in places.items()}
        batches = ((n, each[at : at + size]) for n, each in in_order.items() for at in range(0, len(each), size))
        with closing(ordered_map(self._read, batches, 1 if self._old.folder.root else _REMOTE_THREADS)) as read:
            yield from itertools.chain.from_iterable(read)

    def _read(self, batch: _Batch) -> list[tuple[Row, Entry, StoredSample]]:
        """What is missing or damaged comes as a sample with nothing in it."""
        (number, wanted), job = batch, self._old.job
        entries, found = [entry for entry, _ in wanted], {}
        with storage_errors(self._old.folder.name), suppress(DamageError, FileNotFoundError):
            stem, extension = job.naming.stem(number), job.setting("encode_format")
            for stored in filter(None, job.format.find(self._old.folder.storage, stem, entries, extension)):
                found[stored.key] = stored
        return [
            (row, entry, found.get(entry.key, StoredSample(entry.key, {}))) for entry, rows in wanted for row in rows
        ]
