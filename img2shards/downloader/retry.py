"""The commands that fetch rows of a folder again, with its own settings: retry, and verify --repair."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from img2shards.dataset.verify import VerifyResult, check_shards
from img2shards.downloader.fetching import check_files_named_by, run_options
from img2shards.downloader.finish import finish
from img2shards.downloader.refetch import Refetch
from img2shards.downloader.summary import Summary
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.errors import DamageError, Img2ShardsError, UsageError
from img2shards.execution.engine import open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, ShardState
from img2shards.folder.job.record import Job, read_job, update_job
from img2shards.folder.locks import rewriting, shard_lock
from img2shards.folder.shard.soundness import Depth
from img2shards.folder.shard.spool import read_header
from img2shards.options.commands import VerifyOptions
from img2shards.options.job import RunOptions
from img2shards.options.settings import CONSENT, REFETCH_DEFAULTS, Settings, pick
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


def _keep_consent(folder: Folder, settings: Settings, named: Container[str]) -> None:
    """The consent options that a run names replace those of the job."""
    given = {name: value for name, value in settings.remembered().items() if name in CONSENT and name in named}

    def note(job: Job) -> None:
        others = {name: value for name, value in job.remembered.items() if not (name in CONSENT and name in named)}
        job.remembered = others | given

    update_job(folder, note)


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
        refetch = Refetch(engine, inventory, settings, url_list)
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
        refetch = Refetch(engine, inventory, settings, options.url_list)
        _keep_consent(folder, settings, values)
        refetch.run(counts, tally, min(sound, default=None), rebuild=True)
        finish(engine, settings, tally)
    short = {inventory.job.naming.stem(shard): count for shard, count in sorted(tally.short.items())}
    repaired = [shard.stem for shard in broken if shard.number not in refetch.rowless]
    rowless = [shard.stem for shard in broken if shard.number in refetch.rowless]
    return RepairResult(found, repaired, rowless, sorted(tally.lost), short, sorted(tally.altered))
