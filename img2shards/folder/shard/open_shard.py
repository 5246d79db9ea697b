"""One shard, from salvage to marker. Resume, retry, repair and taking over img2dataset's shards all run this."""

import json
import time
from collections.abc import Iterable, Sequence, Set
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial

import pyarrow as pa

from img2shards.errors import DamageError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job
from img2shards.folder.locks import shard_lock
from img2shards.folder.names import ADOPTED, MARKER_SUFFIX
from img2shards.folder.shard.marker import Marker, encode_marker, read_marker
from img2shards.folder.shard.rows import digest_rows, has_digest, redact_rows, rows_to_fetch, unpack_rows
from img2shards.folder.shard.seal import count_outcomes, measure, metadata_table, seal, second_writer
from img2shards.folder.shard.soundness import Depth, RecordedOutcomes, count_faults, read_recorded, sound_samples
from img2shards.folder.shard.spool import Spool, SpoolHeader, read_header
from img2shards.folder.shard.task import ShardResult, ShardTask, another_list
from img2shards.folder.stand_ins import Trace, commonest_repeats, read_stand_ins
from img2shards.folder.takedowns import MESSAGE, TAKEN_DOWN, read_takedowns
from img2shards.reasons import UNANSWERED
from img2shards.records import DOWNLOAD_IDS, PROBLEM, REDIRECTS, URL, Failure, Outcome, Row, Sample, stored_url
from img2shards.redaction import is_redacted
from img2shards.storage import disk

_MOST_DAMAGED_RECORDS = 20
_TAKEN_DOWN = Failure(TAKEN_DOWN, MESSAGE)


class OpenShard:
    """Call `advance` and `record` its rows' outcomes, until it gives a result. Then `close`."""

    def __init__(self, folder: Folder, job: Job, task: ShardTask) -> None:
        self._folder, self._job, self._task = folder, job, task
        self._stem = job.naming.stem(task.number)
        self._rows = unpack_rows(task.rows)
        self._checked: set[int] = set()
        """The rows that look like a stand-in, and that have been fetched again for it."""
        self._withheld: set[int] = set()
        self._resources = ExitStack()
        self._spool: Spool | None = None
        self._marker: Marker | None = None
        self._recorded = RecordedOutcomes()
        self._refetch = task.refetch - {TAKEN_DOWN}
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
                if self._marker and self._recorded.failures and not (self._task.rebuild or self._task.has_stand_ins):
                    if missing := self._missing(self._asked_again):
                        return missing
                    if not self._changed():
                        return self._finish(ShardResult(self._task.number, self._marker, written=False))
                self._salvage()
                unsound = self._recorded.samples.keys() - self._kept
                if self._marker and unsound and not self._task.rebuild:
                    # Somebody may have edited them. Dropping a sample is for repair, which the user asks for.
                    return ShardResult(self._task.number, self._marker, written=False, damaged=True)
            if missing := self._missing(range(self._task.count)):
                return missing
            try:
                if result := self._seal():
                    return self._finish(result)
            except DamageError:
                self._damaged_records += 1
                if self._damaged_records > _MOST_DAMAGED_RECORDS:
                    raise

    def record(self, index: int, outcome: Outcome) -> None:
        """May be called from several threads. An unconfirmed failure is kept out of the spool."""
        if isinstance(outcome, Failure) and outcome.unconfirmed:
            self._unconfirmed[index] = outcome
        elif isinstance(outcome, Sample) and self._is_taken_down(index, outcome):
            self._open_spool.append(index, _TAKEN_DOWN)
        else:
            url = self._rows[URL][index].as_py()
            self._open_spool.append(index, outcome, url and stored_url(url.strip()))

    def note_checked(self, indexes: Iterable[int]) -> None:
        """These rows have proved to have their own picture, so sealing need not fetch them again."""
        self._checked.update(indexes)

    def forget_unconfirmed(self) -> None:
        self._unconfirmed.clear()

    @property
    def saved(self) -> Set[int]:
        """The rows that have a sample. Until salvage has checked those of the files, they count as sound."""
        return self._open_spool.samples if self._salvaged else self._open_spool.samples | self._recorded.samples.keys()

    def saved_urls(self, most: int) -> list[str]:
        """URLs that gave a sample in an earlier run."""
        saved = sorted(self.saved)
        urls = (self._rows[URL][index].as_py() for index in saved[:: max(1, len(saved) // most)][:most])
        return [url for url in urls if not is_redacted(url)]

    def close(self) -> None:
        self._resources.close()

    @property
    def _open_spool(self) -> Spool:
        assert self._spool is not None
        return self._spool

    @cached_property
    def _stored_rows(self) -> pa.Table:
        return redact_rows(self._rows)

    def _is_taken_down(self, index: int, sample: Sample) -> bool:
        """The takedown judged the shard's own samples by their pixels, which tell more than a signature."""
        is_restored = index in self._recorded.hashes and self._recorded.hashes[index] == sample.hash
        return not is_restored and self._takedowns.has_picture(sample, self._job)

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
        self._digest = known.pop() if known else digest_rows(self._stored_rows)
        self._stamp = task.list_stamp or (marker.list_stamp if marker else None)
        # A spool that began before the marker in place was written has been sealed already.
        if marker and (header is None or header.base != marker.identity):
            disk.remove(path)
        if marker and not marker.foreign and not task.rewrites:
            return ShardResult(task.number, marker, written=False)

        self._recorded, self._takedowns = read_recorded(folder, job, task.number, self._rows), read_takedowns(folder)
        self._replacing = self._marker_file is not None or any(
            map(folder.storage.exists, job.format.file_names(self._stem))
        )
        if marker and marker.foreign and (adopted := self._adopt(marker)):
            marker = adopted
            if not (task.refetch or task.has_stand_ins):
                return self._finish(ShardResult(task.number, marker, written=False))
        wanted = sorted(index for index, failure in self._recorded.failures.items() if failure.reason in self._refetch)
        if wanted and not task.listed:
            rows = rows_to_fetch(self._rows, wanted, None)
            self._withheld = {row.index for row in rows if any(map(is_redacted, (row.url or "", *row.fallback_urls)))}
        self._asked_again = [index for index in wanted if index not in self._withheld]
        self._marker = None if marker is None or marker.foreign else marker
        self._spool = Spool(path, job.job_id, SpoolHeader(self._digest, marker.identity if marker else None))
        self._resources.callback(self._spool.close)
        return None

    def _adopt(self, theirs: Marker) -> Marker | None:
        """Record a shard of img2dataset's in a marker of our own, if its untouched files hold what theirs says."""
        folder, format, recorded = self._folder, self._job.format, self._recorded
        if theirs.count != self._task.count:
            raise another_list(folder, self._stem)
        ours = count_outcomes(theirs.count, list(recorded.failures.values()), self._digest, self._stamp)
        if ours.unanswered:
            self._refetch |= UNANSWERED
            return None
        if format.suffix is None:
            ours = replace(theirs, digest=ours.digest, list_stamp=ours.list_stamp)
        elif len(recorded.samples) != ours.successes or count_faults(folder, format, self._stem, theirs, Depth.BYTES):
            return None
        files = {name: measure(folder, name) for name in format.file_names(self._stem)}
        ours = replace(ours, files=files, arrivals=theirs.arrivals)
        document = encode_marker(ours, recorded.failures.values(), self._start_time, time.time())
        folder.write(f"{ADOPTED}/{self._stem}{MARKER_SUFFIX}", document, owner=self._stem)
        return read_marker(folder, self._stem)

    def _missing(self, indexes: Sequence[int]) -> list[Row]:
        """Those of the rows that must be fetched. Any other that has no outcome gets its failure."""
        spool = self._open_spool
        if not (wanted := sorted(set(indexes).difference(spool, self._unconfirmed))):
            return []
        missing, problems, takedowns = [], self._stored_rows[PROBLEM].to_pylist(), self._takedowns
        for row in rows_to_fetch(self._rows, wanted, self._job.boxes_column):
            if problems[row.index] is not None:
                spool.append(row.index, Failure("invalid_row", problems[row.index]))
            elif takedowns.urls and any(map(takedowns.has_url, (row.url, *row.fallback_urls))):
                spool.append(row.index, _TAKEN_DOWN)
            else:
                missing.append(row)
        return missing

    def _changed(self) -> bool:
        spool, before = self._open_spool, self._recorded.failures
        now = {index: spool.outcome(index) for index in self._asked_again if index in spool}
        return bool(spool.samples) or any(
            isinstance(each, Failure) and each.reason != before[index].reason for index, each in now.items()
        )

    def _salvage(self) -> None:
        """A sample beats a failure, and the spool beats the files."""
        spool = self._open_spool
        for index, sample in sound_samples(self._folder, self._job, self._task.number, self._rows, self._recorded):
            self._kept.add(index)
            if index not in spool.samples:
                spool.append(index, sample)
        open_rows = set(self._asked_again) - self._unconfirmed.keys()
        for index, failure in self._recorded.failures.items():
            if index not in spool and index not in open_rows:
                spool.append(index, failure)
        self._salvaged = True

    def _seal(self) -> ShardResult | None:
        """None if some samples have turned out to be stand-ins, whose rows must first be fetched again."""
        job, task, spool = self._job, self._task, self._open_spool
        indexes, keys, urls = range(task.count), job.keys(task.number, self._rows), self._rows[URL].to_pylist()
        unconfirmed = {index: failure for index, failure in self._unconfirmed.items() if index not in spool}
        outcomes = [unconfirmed.get(index) or spool.outcome(index) for index in indexes]
        samples = {index: each for index, each in enumerate(outcomes) if isinstance(each, Sample)}
        served = {index: each.served_url or urls[index] for index, each in samples.items()}
        traces = ((served.get(index) or urls[index] or "", Trace.of(each)) for index, each in enumerate(outcomes))
        got_one = read_stand_ins(self._folder).among(traces, partial(map, spool.image))
        if stand_ins := set(got_one) - self._checked:
            self._checked |= stand_ins
            for index in stand_ins:
                spool.forget(index)
            return None

        failures = [each for each in outcomes if isinstance(each, Failure)]
        metadata = metadata_table(job, task.number, self._stored_rows, outcomes)
        redirects = {keys[index]: each.redirects for index, each in samples.items() if each.redirects != ()}
        redirected = None if None in redirects.values() else len(redirects)
        notes = {REDIRECTS: json.dumps(redirects)} if redirected else {}
        if job.boxes_column:
            notes[DOWNLOAD_IDS] = json.dumps({keys[index]: each.download_id for index, each in samples.items()})
        recovered = sum(1 << index for index in samples.keys() & self._recorded.failures.keys())
        marker = count_outcomes(task.count, failures, self._digest, self._stamp)
        marker = replace(
            marker,
            unanswered=marker.unanswered or any(failure.unconfirmed for failure in failures),
            repeats=commonest_repeats(
                [(url, spool.image_id(index)) for index, url in served.items()], [keys[index] for index in samples]
            ),
            redirected=redirected,
            arrivals=(*self._marker.arrivals, (self._start_time, recovered)) if self._marker else (),
        )
        marker = seal(
            self._folder,
            job,
            task.number,
            metadata.replace_schema_metadata(notes) if notes else metadata,
            map(spool.image, indexes),
            marker,
            failures=failures,
            start_time=self._start_time,
            replacing=self._replacing,
            before_commit=self._require_same_marker,
        )
        return self._compared_with_before(marker, keys)

    def _compared_with_before(self, marker: Marker, keys: list[str]) -> ShardResult:
        before, number = self._recorded, self._task.number
        refetched = sorted(before.samples.keys() - self._kept)
        now = read_recorded(self._folder, self._job, number, self._rows) if refetched else before

        def is_altered(index: int) -> bool:
            # The hash tells what the server sent. The CRC changes with our own libraries too.
            old, new = (before.hashes, now.hashes) if before.hashes[index] else (before.samples, now.samples)
            return index in new and old[index] not in (None, new[index])

        return ShardResult(
            number,
            marker,
            written=True,
            recovered=len(self._open_spool.samples & before.failures.keys()),
            lost=tuple((keys[index], now.failures[index].reason) for index in refetched if index in now.failures),
            short=max(0, self._marker.successes - marker.successes) if self._marker and not before.samples else 0,
            altered=tuple(keys[index] for index in refetched if is_altered(index)),
        )

    def _require_same_marker(self) -> None:
        """An object store has no locks, so another machine may have committed the shard since we opened it."""
        if self._folder.storage.read(self._stem + MARKER_SUFFIX) != self._marker_file:
            raise second_writer(self._folder, self._stem)

    def _finish(self, result: ShardResult) -> ShardResult:
        disk.remove(self._folder.spool_path(self._stem))
        return replace(result, withheld=len(self._withheld))
