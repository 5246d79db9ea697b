"""A worker's part of --reuse: give a shard's rows their old samples, before the rest are fetched."""

import itertools
from collections import deque
from collections.abc import Container, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from img2shards.downloader.hashes import Hasher
from img2shards.downloader.reuse import OldFolder, OldSample, ReusingTask, looks_made_with
from img2shards.downloader.worker.decoders import Decoders, Processor
from img2shards.downloader.worker.work import WorkerSettings
from img2shards.errors import BusyError, DamageError
from img2shards.execution.function import run_fault
from img2shards.fetch import urls
from img2shards.fetch.policy.url_rules import UrlRules
from img2shards.folder.shard.marker import read_marker
from img2shards.folder.shard.open_shard import OpenShard
from img2shards.folder.shard.soundness import as_sample, image_fault
from img2shards.folder.shard.task import ShardResult
from img2shards.formats.builtin.parquet import GROUP_ROWS
from img2shards.formats.samples import StoredSample
from img2shards.images.boxes import parse_boxes
from img2shards.images.exif import public_exif
from img2shards.images.pipeline import check_size
from img2shards.images.privacy import without_private_metadata
from img2shards.images.rejection import Rejection
from img2shards.machine import ordered_map
from img2shards.options.fetch import FetchOptions
from img2shards.options.images import ImageOptions
from img2shards.options.job import HashOptions
from img2shards.records import SERVED_URL, URL, Failure, Outcome, Row, Sample, decode_hash, stored_url
from img2shards.storage.disk import storage_errors

_BATCH = 8
_REMOTE_THREADS = 16

_Batch = list[tuple[OldSample, list[Row]]]
"""Some samples of one old shard in stored order, each with the rows that want it."""


class ReuseJudge:
    """Safe to share between threads."""

    def __init__(
        self, old: OldFolder, images: ImageOptions, hashes: HashOptions, fetch: FetchOptions, process: Processor
    ) -> None:
        self._old, self._images, self._fetch, self._process = old, images, fetch, process
        self._hasher, self._rules = Hasher(hashes), UrlRules(fetch)

    def _allows(self, url: str, redirects: tuple[str, ...] | None) -> bool:
        """Whether today's rules would let us ask for it, and for every host that it led through."""
        if redirects is None and self._fetch.blocked_domains:
            return False
        hops = (url, *(f"//[{host}]" if ":" in host else f"//{host}" for host in redirects or ()))
        public_only = self._fetch.public_only
        return all(hop and not self._rules.objection(hop, public_only=public_only) for hop in map(urls.parse, hops))

    def outcome(self, row: Row, stored: StoredSample, old: OldSample) -> Outcome | None:
        """None if the row must be fetched. Only a filter's failure is final: the server may have better bytes."""
        image, fields = stored.image, stored.fields()
        if image is None or fields is None or image_fault(stored, old.entry.crc):
            return None
        listed = {stored_url(url): url for url in (*row.fallback_urls, row.url)}
        served = listed.get(stored_url(str(fields.get(SERVED_URL) or fields.get(URL)).strip()))
        if served is None or not self._allows(served, old.redirects):
            return None
        if self._old.is_original(image, fields):
            outcome = self._process(row, image) if len(image) <= self._fetch.max_download_size else None
        else:
            try:
                outcome = self._copy(row, stored, image, fields)
            except Rejection as rejection:
                outcome = Failure(rejection.reason, rejection.message)
        if isinstance(outcome, Failure):
            return outcome if outcome.reason == "filtered" else None
        return outcome and replace(outcome, served_url=None if served == row.url else served, redirects=old.redirects)

    def _copy(self, row: Row, stored: StoredSample, image: bytes, fields: dict[str, Any]) -> Outcome | None:
        old, images = self._old, self._images
        if old.obstacles or not looks_made_with(images, stored, fields, assumed=old.assumed):
            return None
        # Whether img2dataset blurred the boxes that it saved is not on record.
        blurred = None if old.assumed else fields.get(old.job.boxes_column or "")
        if parse_boxes(row.boxes) != parse_boxes(blurred):
            return None
        digest = decode_hash(str(fields.get(old.hash_name or "")))
        if self._hasher.names and digest is None:
            return None
        hashed = self._hasher.judge(dict.fromkeys(self._hasher.names, digest or b""), row.expected_hash)
        if isinstance(hashed, Failure):
            return hashed
        check_size((fields["original_width"], fields["original_height"]), images)
        if not images.keep_private_exif:
            image, fields = without_private_metadata(image), fields | {"exif": public_exif(fields.get("exif") or "{}")}
        return replace(as_sample(old.job, image, fields, None), hash=hashed[0], hash_mismatch=hashed[1])


class Reuser:
    def __init__(self, old: OldFolder, work: WorkerSettings, process: Processor, decoders: Decoders) -> None:
        self._old, self._decoders = old, decoders
        self._judge = ReuseJudge(old, work.images, work.hashes, work.fetch, process)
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
        for row, old, stored in self._samples(task, wanted):
            judging = partial(self._judge.outcome, row, stored, old)
            pending.append((row, self._decoders.call(task.number, row.index, judging)))
            if len(pending) > 2 * self._decoders.threads:
                self._settle(shard, *pending.popleft())
        for row, judged in pending:
            self._settle(shard, row, judged)
        return shard.advance() if wanted else rows

    def _settle(self, shard: OpenShard, row: Row, judged: Future[Outcome | Exception | None]) -> None:
        if isinstance(outcome := judged.result(), Exception):
            raise run_fault(outcome, f"the old image of {stored_url(row.url)}", "--processes_count or --max_pixels")
        if outcome:
            shard.record(row.index, outcome)
            self._events.append("unfetched_rows")
        self._events.append("reused" if isinstance(outcome, Sample) else "not_reused")

    def _samples(self, task: ReusingTask, rows: list[Row]) -> Iterator[tuple[Row, OldSample, StoredSample]]:
        places: dict[int, dict[OldSample, list[Row]]] = {}
        for row in rows:
            old = task.found[row.index]
            places.setdefault(old.shard, {}).setdefault(old, []).append(row)
        # Without byte ranges, reading one sample means reading its neighbours.
        size = _BATCH if self._old.job.format.has_ranges else GROUP_ROWS
        in_order = (sorted(wanted.items(), key=lambda each: each[0].entry.row) for wanted in places.values())
        batches = (each[at : at + size] for each in in_order for at in range(0, len(each), size))
        with closing(ordered_map(self._read, batches, 1 if self._old.folder.root else _REMOTE_THREADS)) as read:
            yield from itertools.chain.from_iterable(read)

    def _read(self, batch: _Batch) -> list[tuple[Row, OldSample, StoredSample]]:
        """What is missing or damaged comes as a sample with nothing in it."""
        folder, job, first = self._old.folder, self._old.job, batch[0][0]
        stem, entries = job.naming.stem(first.shard), [old.entry for old, _ in batch]
        found = {entry.key: StoredSample(entry.key, {}) for entry in entries}
        with storage_errors(folder.name):
            with suppress(DamageError, FileNotFoundError):
                for stored in filter(
                    None, job.format.find(folder.storage, stem, entries, job.setting("encode_format"))
                ):
                    found[stored.key] = stored
            # No lock reaches a run on another machine that rewrites a bucket.
            is_amiss = any(
                found[each.key].image is None or each.crc not in (None, found[each.key].crc) for each in entries
            )
            if is_amiss and first.commit != (marker.identity if (marker := read_marker(folder, stem)) else ""):
                raise BusyError(
                    f"Shard {stem} of {folder.name} was replaced while --reuse read it. Wait for the run that "
                    "rewrites it to end."
                )
        return [(row, old, found[old.entry.key]) for old, rows in batch for row in rows]
