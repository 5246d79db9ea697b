"""Fetch shards again with a folder's own settings and rows: to take stand-ins out, for retry, and for repair."""

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from img2shards.dataset.verify import VerifyResult, check_shards
from img2shards.downloader.fetching import check_files_named_by, close_folder, fetch_shards, run_options, unless_empty
from img2shards.downloader.open_list import open_url_list
from img2shards.downloader.overlap import without_existing
from img2shards.downloader.summary import Summary
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.errors import DamageError, Img2ShardsError, ListError, MismatchError, UsageError
from img2shards.execution.engine import Engine, open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, Shard, ShardState
from img2shards.folder.job.growth import check_rows, own_segments, shards_of, with_new_versions
from img2shards.folder.job.record import Job, Segment, read_job, update_job
from img2shards.folder.job.sharding import split_list
from img2shards.folder.locks import rewriting, shard_lock
from img2shards.folder.shard.open_shard import ShardTask
from img2shards.folder.shard.rows import rows_to_fetch, stored_rows
from img2shards.folder.shard.soundness import Depth, read_download_ids
from img2shards.folder.shard.spool import read_header
from img2shards.folder.stand_ins import StandIns, Trace, read_stand_ins, updating_stand_ins
from img2shards.formats.parquet import LOCATION_COLUMNS, read_metadata
from img2shards.formats.samples import Entry
from img2shards.lists import UrlList
from img2shards.machine import ordered_map, reading_threads
from img2shards.options.commands import VerifyOptions
from img2shards.options.job import RunOptions
from img2shards.options.settings import CONSENT, REFETCH_DEFAULTS, Settings, pick
from img2shards.records import SERVED_URL, URL, is_short_form
from img2shards.redaction import is_redacted, without_secrets
from img2shards.storage import disk
from img2shards.storage.disk import storage_errors


def _stored_settings(folder: Folder, values: Mapping[str, Any], command: str) -> Settings:
    """The settings of the folder's download, with `values` in place of those that they name."""
    with storage_errors(folder.name):
        inventory = Inventory.open(folder)
    if not inventory.has_job:
        raise UsageError(
            f"{folder.name} does not record its settings, which {command} needs. Run the command that made it with "
            "img2shards in place of img2dataset: that takes the folder over, and repairs its damaged shards."
        )
    if inventory.job.resharded is not None:
        raise UsageError(
            f"{folder.name} was written by reshard. Instead, {command} its source, and reshard that into a new folder."
        )
    defaults = {name: value for name, value in inventory.job.remembered.items() if name in REFETCH_DEFAULTS}
    settings = Settings.of(inventory.job.settings | defaults | dict(values))
    check_files_named_by(settings)
    return settings


class _Refetch:
    """Fetches shards that exist already. Their rows come from their own metadata, or else from the list."""

    def __init__(self, engine: Engine, inventory: Inventory, settings: Settings, url_list: str | None = None) -> None:
        self._engine, self._folder, self._job = engine, inventory.folder, inventory.job
        self._settings, self._given_list = settings, url_list
        self._open_list: UrlList | None = None
        self._interrupted = False
        self.rowless: set[int] = set()
        """The shards whose rows were nowhere to be found."""

    def run(self, counts: Mapping[int, int | None], tally: Tally, shard_with_samples: int | None, **how: Any) -> None:
        """`counts` has each shard's rows by its marker, and `how` fields of ShardTask."""
        job, settings = self._job, self._settings
        # One folder may hold a list of the user's own network and a public one.
        for _, shards in itertools.groupby(sorted(counts), lambda shard: job.segment_of(shard).public_only):
            found = self._tasks({shard: counts[shard] for shard in shards}, how.get("rebuild", False))
            if tasks := unless_empty(map(partial(replace, **how), found)):
                first = self._first_rows() if settings.fetch.header else None
                fetch_shards(
                    self._engine, job, settings, tasks, tally, shard_with_samples, self._interrupt, None, first
                )

    def _first_rows(self) -> pa.Table | None:
        """A header that names no host is for the list's first host, and not for the first that has failed."""
        with suppress(DamageError, FileNotFoundError):
            return read_metadata(self._folder.storage, self._job.naming.stem(0), [URL])
        return None

    def _interrupt(self) -> None:
        self._interrupted = True
        if self._open_list:
            self._open_list.close()

    def _tasks(self, counts: Mapping[int, int | None], rebuild: bool) -> Iterator[ShardTask]:
        wanted, can_do_without = set(), set()
        for shard, count in counts.items():
            if self._interrupted:
                return
            try:
                rows = stored_rows(self._folder, self._job, shard, count)
            except (DamageError, FileNotFoundError):
                wanted.add(shard)
                continue
            # The metadata lacks a URL's secrets and a sample's data: URL. Without a marker, it cannot give the digest.
            urls = [url for row in rows_to_fetch(rows, range(len(rows)), None) for url in (row.url, *row.fallback_urls)]
            has_secrets = any(map(is_redacted, filter(None, urls)))
            if has_secrets or count is None or (rebuild and any(map(is_short_form, filter(None, urls)))):
                wanted.add(shard)
                can_do_without |= set() if has_secrets and rebuild else {shard}
            else:
                yield ShardTask.from_metadata(shard, rows)
        for segment in reversed(self._job.segments):
            if shards_of([segment], wanted) and (found_list := self._find_list(segment)):
                self._open_list = found_list[0]
                yield from self._tasks_from(*found_list, wanted)
        self.rowless |= wanted - can_do_without
        for shard in sorted(wanted & can_do_without):
            yield ShardTask.from_metadata(shard, stored_rows(self._folder, self._job, shard, counts[shard]))

    def _tasks_from(self, url_list: UrlList, segments: list[Segment], wanted: set[int]) -> Iterator[ShardTask]:
        """The shards that it gives are taken out of `wanted`."""
        rows_per_shard = self._job.setting("number_sample_per_shard")
        for part in split_list(url_list, segments, rows_per_shard, lambda shards: not wanted.isdisjoint(shards)):
            if part.shard in wanted:
                wanted.remove(part.shard)
                yield ShardTask.from_list(part)
            if self._interrupted or max(wanted, default=-1) <= part.shard:
                return

    def _find_list(self, segment: Segment) -> tuple[UrlList, list[Segment]] | None:
        for source in filter(None, (self._given_list, segment.source)):
            must_match = source == self._given_list and len(self._job.segments) == 1
            try:
                lists = replace(self._settings.lists, url_list=source, **segment.settings)
                url_list = open_url_list(replace(self._settings, lists=lists), self._folder)
            except ListError:
                if must_match:
                    raise
                continue
            # The list may have grown, or have been signed anew.
            job = with_new_versions(self._folder, self._job, url_list)
            own = [each for each in own_segments(job, url_list) if each.limit == segment.limit]
            if segment.first_shard in (each.first_shard for each in own):
                with suppress(DamageError):
                    if segment.skips_existing:
                        url_list, _ = without_existing(self._folder, self._job, segment, url_list)
                    return (url_list, own) if self._reads_as_before(own, url_list) else None
            if must_match:
                raise MismatchError(
                    f"{without_secrets(source)} is not the list that {self._folder.name} was made from."
                )
        return None

    def _reads_as_before(self, segments: list[Segment], url_list: UrlList) -> bool:
        """A shard that has lost its marker would otherwise be filled with rows of its neighbours."""
        try:
            if any(segment.list_rules != url_list.rules for segment in segments):
                check_rows(self._folder, self._job, segments, url_list)
        except MismatchError as error:
            self._engine.notice(str(error))
            return False
        return True


def _keep_consent(folder: Folder, settings: Settings, named: Container[str]) -> None:
    """The consent options that a run names replace those of the job."""
    given = {name: value for name, value in settings.remembered().items() if name in CONSENT and name in named}

    def note(job: Job) -> None:
        others = {name: value for name, value in job.remembered.items() if not (name in CONSENT and name in named)}
        job.remembered = others | given

    update_job(folder, note)


def _has_stand_ins(inventory: Inventory, stand_ins: StandIns, shard: Shard) -> bool:
    job, storage, hash_name = inventory.job, inventory.folder.storage, inventory.job.setting("compute_hash")
    sizes, ids = ("original_width", "original_height"), read_download_ids(inventory.folder, job, shard.stem)

    def trace(row: Mapping[str, Any]) -> tuple[str, Trace]:
        url, size = row.get(SERVED_URL) or row.get(URL) or "", "x".join(str(row.get(name)) for name in sizes)
        return url, Trace(row["reason"]) if row.get("reason") else Trace(size, row.get(hash_name), ids.get(row["key"]))

    def read_images(places: list[int]) -> Iterator[bytes | None]:
        entries = [Entry(rows[at]["key"], at, *map(rows[at].get, LOCATION_COLUMNS)) for at in places]
        found = job.format.find(storage, shard.stem, entries, job.setting("encode_format"))
        return (stored.image if stored else None for stored in found)

    with suppress(DamageError, FileNotFoundError):  # Repair looks for them too.
        columns = ("key", URL, SERVED_URL, "reason", hash_name, *sizes, *LOCATION_COLUMNS)
        rows = read_metadata(storage, shard.stem, columns).to_pylist()
        return bool(stand_ins.among(map(trace, rows), read_images))
    return False


def _correct(engine: Engine, settings: Settings, tally: Tally, stand_ins: StandIns, counted: Sequence[Segment]) -> None:
    """Fetch again the rows that were committed with a stand-in before it was known."""
    inventory, threads = Inventory.open(engine.folder), reading_threads(remote=not engine.folder.root)
    checked = ordered_map(lambda each: (each, _has_stand_ins(inventory, stand_ins, each)), inventory.shards(), threads)
    markers = {shard.number: shard.marker for shard, has_any in checked if has_any and shard.marker}
    own = set(engine.own(shards_of(counted, markers)))
    for shard in own:
        tally.count(markers[shard], -1)
    if markers:
        engine.notice(f"Fetching again the rows that had got a stand-in, in {len(markers):,} of the shards.")
    # The old folder would give the same pictures again.
    refetch = _Refetch(engine, inventory, settings.changed({"reuse": None}))
    refetch.run({shard: marker.count for shard, marker in markers.items()}, tally, None, has_stand_ins=True)
    for shard, marker in markers.items():
        if shard in refetch.rowless:
            tally.count(marker, int(shard in own))
        elif shard not in own:
            tally.count(tally.written.get(shard, marker), -1)


def finish(engine: Engine, settings: Settings, tally: Tally, counted: Sequence[Segment] = ()) -> bool:
    """End a run, and say if the folder is complete. The tally has counted this rank's shards of these segments.

    The run that completes a folder corrects the shards of every rank, since any of them may have found a stand-in.
    """
    folder = engine.folder
    while (complete := close_folder(engine, tally)) and (known := read_stand_ins(folder)).found[known.corrected :]:
        _correct(engine, settings, tally, StandIns(known.found[known.corrected :]), counted)
        with updating_stand_ins(folder) as record:
            record.corrected = len(known.found)
    engine.log.info(
        f"Finished: {tally.saved:,} of {tally.rows:,} rows saved, in {tally.shards:,} shards. "
        f"Failures: {dict(tally.reasons.most_common()) or 'none'}"
    )
    if bottleneck := tally.workers.overall:
        engine.log.info(f"Limited by {bottleneck.name}. {bottleneck.remedy}")
    return complete


def run_retry(
    folder: Folder,
    reasons: frozenset[str],
    values: Mapping[str, Any],
    observer: DownloadObserver,
    url_list: str | None = None,
) -> Summary:
    """Fetch failed rows again, into the same shards under the same keys."""
    settings = _stored_settings(folder, values, "retry")
    if settings.output.output_format == "dummy":
        raise UsageError(f"{folder.name} has the dummy format, which keeps no rows to retry.")
    with open_engine(folder, "retry", run_options(settings), observer) as engine:
        inventory, tally = Inventory.open(folder), Tally(observer, engine)
        wanted: dict[int, int | None] = {}
        damaged, shard_with_samples = [], None
        for shard in inventory.shards(engine.own(inventory.expected)):
            if (marker := shard.marker) is None:
                # A shard with metadata but no marker is one whose rewrite was interrupted.
                if f"{shard.stem}.parquet" in inventory.listing:
                    wanted[shard.number] = None
            elif not shard.spooled and reasons.isdisjoint(marker.reasons):
                tally.count(marker)
            elif shard.state is ShardState.DAMAGED:
                damaged.append(shard.number)
            else:
                wanted[shard.number] = marker.count
            if marker and marker.successes:
                shard_with_samples = shard.number
        tally.total_rows = tally.rows + sum(filter(None, wanted.values()))
        refetch = _Refetch(engine, inventory, settings, url_list)
        _keep_consent(folder, settings, values)
        refetch.run(wanted, tally, shard_with_samples, refetch=reasons)
        complete = finish(engine, settings, tally, inventory.job.segments)
        if left := sorted({*damaged, *refetch.rowless, *tally.damaged}):
            raise DamageError(
                f"{len(left):,} of the shards, the first being {inventory.job.naming.stem(left[0])}, are damaged or "
                "cannot give their rows, and were left as they are. The others were retried. Run: img2shards verify "
                f"--repair {folder.name}"
            )
        if tally.withheld:
            raise Img2ShardsError(
                f"{tally.withheld:,} of the rows were not retried, since their URLs have a password or a signature, "
                "which is never stored, and the list is not where it was. Give it with --url_list."
            )
    return tally.summary(folder.name, complete=complete)


@dataclass(frozen=True)
class RepairResult:
    """What `verify --repair` found, and what it could and could not restore."""

    before: VerifyResult
    repaired: list[str]
    rowless: list[str]
    """Shards left as they are, because neither they nor a list could give their rows."""
    lost: list[tuple[str, str]]
    """Samples that could not be had again: key and reason."""
    short: dict[str, int]
    """Samples lost from shards that had also lost the record of which rows they were."""
    altered: list[str]
    """Keys of samples for which the server now sends other bytes."""

    @property
    def ok(self) -> bool:
        return not (self.rowless or self.lost or self.short or self.before.unfinished)


def _remove_stale_spools(inventory: Inventory, sound: set[int]) -> None:
    """A run that was killed just after a commit left its spool. One that began after the commit is a retry's."""
    folder, job = inventory.folder, inventory.job
    for shard in inventory.shards(sorted(sound & job.naming.shards(folder.spooled(), ""))):
        with shard_lock(folder, shard.stem):
            header = read_header(path := folder.spool_path(shard.stem), job.job_id)
            if shard.marker and (header is None or header.base != shard.marker.identity):
                disk.remove(path)


def _repair_resharded(folder: Folder, depth: Depth, run: RunOptions, observer: DownloadObserver) -> RepairResult:
    from img2shards.curate.reshard.run import rebuild

    with open_engine(folder, "repair", run, observer) as engine:
        inventory = Inventory.open(folder)
        found = check_shards(engine, inventory, engine.own(inventory.expected), depth)
        broken = list(inventory.shards(sorted(map(int, (*found.damaged, *found.missing)))))
        if broken:
            with rewriting(folder):
                rebuild(engine, inventory, broken, observer)
    return RepairResult(found, [shard.stem for shard in broken], [], [], {}, [])


def run_repair(
    folder: Folder, options: VerifyOptions, values: Mapping[str, Any], observer: DownloadObserver
) -> RepairResult:
    """Verify a folder, keep every sound sample of its damaged shards, and fetch the rest."""
    depth = Depth.SIZES if options.quick else Depth.BYTES
    with disk.storage_errors(folder.name):
        job = read_job(folder)
    if job is not None and job.resharded is not None:
        return _repair_resharded(folder, depth, pick(RunOptions, values), observer)
    settings = _stored_settings(folder, values, "repair")
    with open_engine(folder, "repair", run_options(settings), observer) as engine:
        inventory, tally = Inventory.open(folder), Tally(observer, engine)
        own = engine.own(inventory.expected)
        found = check_shards(engine, inventory, own, depth)
        broken = list(inventory.shards(sorted(map(int, (*found.damaged, *found.missing)))))
        counts = {shard.number: shard.marker.count if shard.marker else None for shard in broken}
        sound = set(own) - counts.keys()
        _remove_stale_spools(inventory, sound)
        refetch = _Refetch(engine, inventory, settings, options.url_list)
        _keep_consent(folder, settings, values)
        refetch.run(counts, tally, min(sound, default=None), rebuild=True)
        finish(engine, settings, tally)
    short = {inventory.job.naming.stem(shard): count for shard, count in sorted(tally.short.items())}
    repaired = [shard.stem for shard in broken if shard.number not in refetch.rowless]
    rowless = [shard.stem for shard in broken if shard.number in refetch.rowless]
    return RepairResult(found, repaired, rowless, sorted(tally.lost), short, sorted(tally.altered))
