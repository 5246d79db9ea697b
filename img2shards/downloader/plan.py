"""Which shards of a list still need work. The list is streamed, and files whose shards are all done are not read."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from img2shards.downloader.tally import Tally
from img2shards.errors import ListError
from img2shards.execution.engine import Engine
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.growth import check_digests, check_rows, shards_of
from img2shards.folder.job.record import Job, Segment, update_job
from img2shards.folder.job.sharding import ShardRows, list_stamps, split_list
from img2shards.folder.names import FOLDER_INDEXES
from img2shards.folder.shard.rows import has_digest
from img2shards.folder.shard.task import ShardTask, another_list
from img2shards.lists import UrlList
from img2shards.reasons import UNANSWERED

_SAVE_SECONDS = 30.0


class _Committed(NamedTuple):
    digest: str
    stamp: str | None
    finished: bool
    """It needs no work: it is not damaged, some row got a reply, and no retry of it was interrupted."""
    damaged: bool
    unanswered: bool


def _extent(segment: Segment) -> object:
    return segment.limit, [(entry.fingerprint, entry.start, entry.stop) for entry in segment.files]


class DownloadPlan:
    """Making one only reads the folder, and raises MismatchError if its shards are not the list's."""

    def __init__(self, engine: Engine, job: Job, segments: Sequence[Segment], url_list: UrlList, tally: Tally) -> None:
        self._engine, self._folder, self._job, self._segments = engine, engine.folder, job, segments
        self._list, self._tally, self._is_ours = url_list, tally, engine.options.owns
        self._interrupted, self._writing = False, threading.Lock()
        self._rows_per_shard: int = job.setting("number_sample_per_shard")
        self._committed: dict[int, _Committed] = {}
        self._stale_indexes = True
        self.shard_with_samples: int | None = None
        if job.clearing is None:
            self._read_markers()
        # If the list may have changed since any shard was committed, compare them before anything is fetched.
        if any(segment.list_rules != url_list.rules for segment in segments):
            check_rows(self._folder, job, segments, url_list)
        else:
            stamps = set(list_stamps(url_list)) - {None}
            doubtful = {shard: each.digest for shard, each in self._committed.items() if each.stamp not in stamps}
            check_digests(self._folder, job, segments, url_list, doubtful)

    def tasks(self) -> Iterator[ShardTask]:
        # Now, so that a run that is killed has left retry its network settings.
        self._save()
        try:
            yield from self._tasks()
        except ListError:
            self._save(broken=True)
            raise

    def _tasks(self) -> Iterator[ShardTask]:
        saved_at, own_rows = time.monotonic(), self._tally.rows
        for part in split_list(self._list, self._segments, self._rows_per_shard, self._has_work):
            committed = self._committed.get(part.shard)
            if committed and not self._list.rereadable and not has_digest(part.rows, committed.digest):
                raise another_list(self._folder, self._job.naming.stem(part.shard))
            if committed is None or not committed.finished:
                own_rows += part.rows.num_rows
                yield self._task(part, committed)
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                self._save()
                saved_at = time.monotonic()
        self._tally.total_rows = own_rows
        if beyond := self._committed.keys() - set(shards_of(self._segments, self._committed)):
            raise another_list(self._folder, self._job.naming.stem(min(beyond)))
        self._save()

    def _save(self, *, broken: bool = False) -> None:
        """Note in job.json what has been learnt of the list."""

        def note(job: Job) -> None:
            for stored, ours in zip(job.segments, self._job.segments, strict=False):
                # Another rank may have been started on a list that has grown since.
                if any(ours is each for each in self._segments) and _extent(stored) == _extent(ours):
                    for theirs, entry in zip(stored.files, ours.files, strict=True):
                        theirs.rows = theirs.rows if entry.rows is None else entry.rows
                    if ours.shard_count is not None:
                        stored.shard_count = ours.shard_count
                    stored.source, stored.broken = ours.source, broken and stored.shard_count is None
            job.remembered, job.base_directory = self._job.remembered, self._job.base_directory

        self._write(lambda: update_job(self._folder, note))

    def _write(self, change: Callable[[], object]) -> None:
        with self._writing:
            if not self._interrupted:
                change()

    def interrupt(self) -> None:
        """End the plan from another thread. Nothing is written after this returns."""
        with self._writing:
            self._interrupted = True
        self._list.close()

    def _has_work(self, shards: range) -> bool:
        """A pipe's rows are checked against the markers as they come."""
        return any(
            not (self._list.rereadable and shard in self._committed and self._committed[shard].finished)
            for shard in filter(self._is_ours, shards)
        )

    def _task(self, part: ShardRows, committed: _Committed | None) -> ShardTask:
        if committed is None and self._stale_indexes:
            self._write(lambda: self._folder.storage.remove(FOLDER_INDEXES))
            self._stale_indexes = False
        return ShardTask.from_list(
            part,
            refetch=UNANSWERED if committed and committed.unanswered else frozenset(),
            rebuild=bool(committed and committed.damaged),
        )

    def _read_markers(self) -> None:
        inventory = Inventory(self._folder, self._job)
        self._stale_indexes = any(name in inventory.listing for name in FOLDER_INDEXES)
        faults: list[str] = []
        for shard in inventory.shards(self._engine.own(shards_of(self._segments, inventory.marked))):
            if (marker := shard.marker) is None or marker.digest is None:
                continue
            faults += shard.faults
            finished = not (shard.faults or marker.unanswered or shard.spooled)
            self._committed[shard.number] = _Committed(
                marker.digest, marker.list_stamp, finished, bool(shard.faults), marker.unanswered
            )
            if finished:
                self._tally.count(marker)
                self.shard_with_samples = shard.number if marker.successes else self.shard_with_samples
        if faults:
            more = f", and {len(faults) - 1:,} more files are missing or damaged" if len(faults) > 1 else ""
            self._engine.notice(f"{faults[0]}{more}. What is lost will be fetched again.")
