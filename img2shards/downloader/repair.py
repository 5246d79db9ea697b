"""Verify a folder, keep every sound sample of its damaged shards, and fetch the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from img2shards.dataset.verify import VerifyResult, check_shards
from img2shards.downloader.fetching import run_options
from img2shards.downloader.refetch import Refetch, stored_settings
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.execution.engine import open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.record import read_job
from img2shards.folder.locks import shard_lock
from img2shards.folder.shard.soundness import Depth
from img2shards.folder.shard.spool import read_header
from img2shards.options.commands import VerifyOptions
from img2shards.options.job import RunOptions
from img2shards.options.settings import pick
from img2shards.storage import disk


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
            rebuild(engine, inventory, broken, observer)
    return RepairResult(found, [shard.stem for shard in broken], [], [], {}, [])


def run_repair(
    folder: Folder, options: VerifyOptions, values: Mapping[str, Any], observer: DownloadObserver
) -> RepairResult:
    depth = Depth.SIZES if options.quick else Depth.BYTES
    with disk.storage_errors(folder.name):
        job = read_job(folder)
    if job is not None and job.resharded is not None:
        return _repair_resharded(folder, depth, pick(RunOptions, values), observer)
    settings = stored_settings(folder, values, "repair")
    with open_engine(folder, "repair", run_options(settings), observer) as engine:
        inventory, tally = Inventory.open(folder), Tally(observer, engine)
        own = engine.own(inventory.expected)
        found = check_shards(engine, inventory, own, depth)
        broken = list(inventory.shards(sorted(map(int, (*found.damaged, *found.missing)))))
        counts = {shard.number: shard.marker.count if shard.marker else None for shard in broken}
        sound = set(own) - counts.keys()
        _remove_stale_spools(inventory, sound)
        refetch = Refetch(engine, inventory, settings, options.url_list)
        refetch.run(counts, tally, min(sound, default=None), rebuild=True)
    # Only a shard that still had its metadata can name the samples that it has lost.
    named = {int(key) // 10**inventory.job.naming.row_digits for key, _ in tally.lost}
    short = {
        shard.stem: fewer
        for shard in broken
        if shard.marker and shard.number in tally.written and shard.number not in named
        if (fewer := shard.marker.successes - tally.written[shard.number].successes) > 0
    }
    repaired = [shard.stem for shard in broken if shard.number not in refetch.rowless]
    rowless = [shard.stem for shard in broken if shard.number in refetch.rowless]
    return RepairResult(found, repaired, rowless, sorted(tally.lost), short, sorted(tally.altered))
