"""One shard, from salvage to marker. Resume, retry, repair and taking over img2dataset's shards all run this."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from img2shards.errors import DamageError, MismatchError
from img2shards.folder.folder import Folder
from img2shards.folder.img2dataset.adopt import adopt
from img2shards.folder.job.record import Job
from img2shards.folder.locks import shard_lock
from img2shards.folder.names import MARKER_SUFFIX
from img2shards.folder.shard.commit import second_writer
from img2shards.folder.shard.marker import Marker, read_marker
from img2shards.folder.shard.rows import digest_rows, has_digest, pack_rows, rows_to_fetch, unpack_rows
from img2shards.folder.shard.salvage import RecordedOutcomes, read_recorded, sound_samples
from img2shards.folder.shard.seal import count_outcomes, metadata_table, seal
from img2shards.folder.shard.spool import Spool, SpoolHeader, read_header
from img2shards.reasons import UNANSWERED
from img2shards.records import PROBLEM, URL, Failure, Outcome, Row
from img2shards.storage import disk

if TYPE_CHECKING:
    from img2shards.folder.job.sharding import ShardRows

_MOST_DAMAGED_RECORDS = 20


@dataclass(frozen=True)
class ShardTask:
    """One shard for a worker to download, retry or repair."""

    number: int
    count: int
    rows: bytearray
    """The input rows, packed."""
    listed: bool = True
    """The rows come from the list, and must match what is stored. Otherwise they come from the shard's own metadata."""
    list_stamp: str | None = None
    refetch: frozenset[str] = frozenset()
    """Recorded failures with these reasons are fetched again."""
    rebuild: bool = False
    """The marker, if there is one, is not to be trusted."""

    @classmethod
    def from_list(
        cls, part: "ShardRows", *, refetch: frozenset[str] = frozenset(), rebuild: bool = False
    ) -> "ShardTask":
        return cls(part.shard, part.rows.num_rows, pack_rows(part.rows), True, part.stamp, refetch, rebuild)

    @classmethod
    def from_metadata(cls, number: int, rows: pa.Table) -> "ShardTask":
        return cls(number, rows.num_rows, pack_rows(rows), listed=False)


@dataclass(frozen=True)
class ShardResult:
    """What a worker made of a task."""

    number: int
    marker: Marker
    written: bool
    """False if the shard's files were left as they were."""
    damaged: bool = False
    """It was left alone because some of its samples fail their check."""
    recovered: int = 0
    """Rows that were failures and now are samples."""
    lost: tuple[tuple[str, str], ...] = ()
    """The key of each sample that could not be had again, with the reason."""
    altered: tuple[str, ...] = ()
    """The keys of samples that were fetched again and came back different."""


def another_list(folder: Folder, stem: str) -> MismatchError:
    return MismatchError(
        f"{folder.name} was made from another list: the rows of shard {stem} differ. Use the first list, another "
        "--output_folder, or --incremental_mode overwrite."
    )


class OpenShard:
    """Call `advance` and `record` its rows' outcomes, until it gives a result. Then `close`."""

    def __init__(self, folder: Folder, job: Job, task: ShardTask) -> None:
        self._folder, self._job, self._task = folder, job, task
        self._stem = job.naming.stem(task.number)
        self._rows = unpack_rows(task.rows)
        self._resources = ExitStack()
        self._spool: Spool | None = None
        self._marker: Marker | None = None
        self._recorded = RecordedOutcomes()
        self._refetch = task.refetch
        self._salvaged = self._replacing = False
        self._unconfirmed: dict[int, Failure] = {}
        self._kept: set[int] = set()
        self._damaged_records = 0
        self._start_time = time.time()

    def advance(self) -> list[Row] | ShardResult:
        """The rows still to fetch or, when there are none, the committed shard."""
        if self._spool is None and (finished := self._open()):
            return finished
        while True:
            if not self._salvaged:
                # A retry that changes nothing never reads the shard's samples, let alone rewrites them.
                if self._marker and self._recorded.failures and not self._task.rebuild:
                    if missing := self._missing(self._asked_again()):
                        return missing
                    if not self._changed():
                        return self._finish(ShardResult(self._task.number, self._marker, written=False))
                self._salvage()
                unsound = self._recorded.samples.keys() - self._kept
                if self._marker and unsound and not self._task.rebuild:
                    # Somebody may have edited them. Dropping a sample is for repair, which the user asks for.
                    return ShardResult(self._task.number, self._marker, written=False, damaged=True)
            if missing := self._missing(list(range(self._task.count))):
                return missing
            try:
                return self._finish(self._seal())
            except DamageError:
                self._damaged_records += 1
                if self._damaged_records > _MOST_DAMAGED_RECORDS:
                    raise

    def record(self, index: int, outcome: Outcome) -> None:
        """May be called from several threads. An unconfirmed failure is kept out of the spool."""
        if isinstance(outcome, Failure) and outcome.unconfirmed:
            self._unconfirmed[index] = outcome
        else:
            self._open_spool.append(index, outcome)

    def forget_unconfirmed(self) -> None:
        self._unconfirmed.clear()

    def saved_count(self) -> int:
        return len(self._open_spool.samples | self._recorded.samples.keys())

    def saved_urls(self, most: int) -> list[str]:
        """URLs that gave a sample in an earlier run."""
        saved = sorted(self._open_spool.samples | self._recorded.samples.keys())
        return [self._rows[URL][index].as_py() for index in saved[:: max(1, len(saved) // most)][:most]]

    def close(self) -> None:
        self._resources.close()

    @property
    def _open_spool(self) -> Spool:
        assert self._spool is not None
        return self._spool

    def _open(self) -> ShardResult | None:
        folder, job, task = self._folder, self._job, self._task
        self._resources.enter_context(shard_lock(folder, self._stem))
        for name in job.format.file_names(self._stem):
            folder.storage.recover(name)
        path = folder.spool_path(self._stem)
        self._marker_file = folder.storage.read(self._stem + MARKER_SUFFIX)
        marker, header = read_marker(folder, self._stem), read_header(path, job.job_id)
        known = {digest for digest in (marker and marker.digest, header and header.digest) if digest}
        if len(known) > 1 or (known and task.listed and not has_digest(self._rows, *known)):
            raise another_list(folder, self._stem)
        self._digest = known.pop() if known else digest_rows(self._rows)
        self._stamp = task.list_stamp or (marker.list_stamp if marker else None)
        # A spool that began before the marker in place was written has been sealed already.
        if marker and (header is None or header.base != marker.identity):
            disk.remove(path)
        if marker and not marker.foreign and not task.rebuild and not task.refetch:
            return ShardResult(task.number, marker, written=False)

        self._recorded = read_recorded(folder, job, task.number, self._rows)
        self._replacing = self._marker_file is not None or any(
            map(folder.storage.exists, job.format.file_names(self._stem))
        )
        if marker and marker.foreign and (adopted := self._adopt(marker)):
            marker = adopted
            if not task.refetch:
                return self._finish(ShardResult(task.number, marker, written=False))
        self._marker = None if marker is None or marker.foreign else marker
        self._spool = Spool(path, job.job_id, SpoolHeader(self._digest, marker.identity if marker else None))
        self._resources.callback(self._spool.close)
        return None

    def _adopt(self, theirs: Marker) -> Marker | None:
        if theirs.count != self._task.count:
            raise another_list(self._folder, self._stem)
        ours = count_outcomes(theirs.count, list(self._recorded.failures.values()), self._digest, self._stamp)
        if ours.unanswered:
            self._refetch |= UNANSWERED
            return None
        return adopt(self._folder, self._job, self._stem, theirs, ours, self._recorded)

    def _asked_again(self) -> list[int]:
        return sorted(index for index, failure in self._recorded.failures.items() if failure.reason in self._refetch)

    def _missing(self, indexes: list[int]) -> list[Row]:
        spool, problems = self._open_spool, self._rows[PROBLEM].to_pylist()
        missing = []
        for index in indexes:
            if index in spool or index in self._unconfirmed:
                continue
            if problems[index] is None:
                missing.append(index)
            else:
                spool.append(index, Failure("invalid_row", problems[index]))
        return list(rows_to_fetch(self._rows, missing, self._job.boxes_column)) if missing else []

    def _changed(self) -> bool:
        spool, before = self._open_spool, self._recorded.failures
        if spool.samples:
            return True
        try:
            now = {index: spool.outcome(index) for index in self._asked_again() if index in spool}
        except DamageError:
            return True
        return any(isinstance(each, Failure) and each.reason != before[index].reason for index, each in now.items())

    def _salvage(self) -> None:
        """A sample beats a failure, and the spool beats the files."""
        spool = self._open_spool
        for index, sample in sound_samples(self._folder, self._job, self._task.number, self._rows, self._recorded):
            self._kept.add(index)
            if index not in spool.samples:
                spool.append(index, sample)
        for index, failure in self._recorded.failures.items():
            if index not in spool and (failure.reason not in self._refetch or index in self._unconfirmed):
                spool.append(index, failure)
        self._salvaged = True

    def _seal(self) -> ShardResult:
        job, task, spool, recorded = self._job, self._task, self._open_spool, self._recorded
        indexes = range(task.count)
        outcomes = [spool.outcome(index) if index in spool else self._unconfirmed[index] for index in indexes]
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        marker = count_outcomes(task.count, failures, self._digest, self._stamp)
        if any(failure.unconfirmed for failure in failures):
            marker = replace(marker, unanswered=True)
        marker = seal(
            self._folder,
            job,
            task.number,
            metadata_table(job, task.number, self._rows, outcomes),
            map(spool.image, indexes),
            marker,
            failures=failures,
            start_time=self._start_time,
            replacing=self._replacing,
            before_commit=self._require_same_marker,
        )
        refetched = sorted(recorded.samples.keys() - self._kept)
        now = read_recorded(self._folder, job, task.number, self._rows) if refetched else recorded
        keys = dict(zip(refetched, map(job.keys(task.number, self._rows).__getitem__, refetched), strict=True))
        return ShardResult(
            task.number,
            marker,
            written=True,
            recovered=len(spool.samples & recorded.failures.keys()),
            lost=tuple((key, now.failures[index].reason) for index, key in keys.items() if index in now.failures),
            altered=tuple(
                key
                for index, key in keys.items()
                if index in now.samples and recorded.samples[index] not in (None, now.samples[index])
            ),
        )

    def _require_same_marker(self) -> None:
        """An object store has no locks, so another machine may have committed the shard since we opened it."""
        if self._folder.storage.read(self._stem + MARKER_SUFFIX) != self._marker_file:
            raise second_writer(self._folder, self._stem)

    def _finish(self, result: ShardResult) -> ShardResult:
        disk.remove(self._folder.spool_path(self._stem))
        return result
