"""Retry failed rows and repair damaged shards, with the folder's own rows and settings."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from img2shards.dataset.verify import REWRITE_ADVICE, Verdict, verify
from img2shards.downloader.fetching import check_files_named_by, close_folder, fetch_shards
from img2shards.downloader.stored_rows import tasks_for_stored_shards
from img2shards.downloader.summary import Summary
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.errors import DamageError, UsageError
from img2shards.execution.engine import Engine, open_engine
from img2shards.machine import usable_cores
from img2shards.options.job import StorageOptions
from img2shards.options.settings import REFETCH, Settings, pick, refuse_unknown
from img2shards.storage.disk import storage_errors
from img2shards.store.folder import Folder
from img2shards.store.inventory import Inventory
from img2shards.store.shard.marker import Marker
from img2shards.store.shard.open_shard import ShardTask


@dataclass(frozen=True)
class Repair:
    before: Verdict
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


def _open(location: str, values: Mapping[str, Any], verb: str) -> tuple[Folder, Settings]:
    refuse_unknown(values, REFETCH)
    folder = Folder(location, pick(StorageOptions, values))
    with storage_errors(folder.name):
        catalog = Inventory.open(folder)
    job = catalog.job
    if not catalog.has_job:
        raise UsageError(
            f"{folder.name} does not record its settings, which {verb} needs. Run the command that made it with "
            "img2shards in place of img2dataset: that takes the folder over, and mends its damaged shards."
        )
    if job.resharded is not None:
        remedy = REWRITE_ADVICE if verb == "repair" else "retry its source, and reshard that into a new folder."
        raise UsageError(f"{folder.name} was written by reshard. Instead, {remedy}")
    settings = Settings.of(job.settings | job.remembered | dict(values))
    check_files_named_by(settings)
    return folder, settings


def _run(
    catalog: Inventory,
    settings: Settings,
    tasks: Iterator[ShardTask],
    tally: Tally,
    sampled: int | None,
    engine: Engine,
) -> bool:
    if (first := next(tasks, None)) is not None:
        fetch_shards(engine, catalog.job, settings, itertools.chain([first], tasks), tally, sampled)
    return close_folder(engine, tally)


def run_retry(location: str, reasons: frozenset[str], values: Mapping[str, Any], observer: DownloadObserver) -> Summary:
    folder, settings = _open(location, values, "retry")
    if settings.output.output_format == "dummy":
        raise UsageError(f"{folder.name} has the dummy format, which keeps no rows to retry.")
    with open_engine(folder, "retry", settings.run, observer) as engine:
        tally = Tally(observer, engine.log)
        catalog = Inventory.open(folder)
        naming = catalog.job.naming
        # A shard with metadata but no marker is one whose rewrite was interrupted.
        wanted: dict[int, Marker | None] = dict.fromkeys(
            naming.shards(catalog.listing, ".parquet") & set(engine.own(catalog.expected))
        )
        spooled, sampled = naming.shards(folder.spooled(), ""), None
        for shard, marker in ((each.number, each.marker) for each in catalog.shards(catalog.marked) if each.marker):
            sampled = shard if marker.successes else sampled
            if not settings.run.owns(shard):
                continue
            if shard in spooled or not reasons.isdisjoint(marker.reasons):
                wanted[shard] = marker
            else:
                wanted.pop(shard, None)
                tally.count(marker)
        tally.total_rows = tally.rows + sum(marker.count for marker in wanted.values() if marker)
        damaged = {shard for shard, marker in wanted.items() if marker and marker.faults(catalog.listing)}
        rowless: set[int] = set()
        tasks = tasks_for_stored_shards(
            catalog, {shard: wanted[shard] for shard in wanted.keys() - damaged}, rowless, settings, None
        )
        complete = _run(catalog, settings, (replace(task, refetch=reasons) for task in tasks), tally, sampled, engine)
        if left := sorted(damaged | rowless | set(tally.damaged)):
            raise DamageError(
                f"{len(left):,} of the shards, the first being {naming.stem(left[0])}, are damaged or cannot give "
                f"their rows, and were left as they are. The others were retried. Run: img2shards verify --repair "
                f"{folder.name}"
            )
    return tally.summary(folder.name, complete=complete)


def run_repair(
    location: str,
    values: Mapping[str, Any],
    observer: DownloadObserver,
    *,
    url_list: str | None = None,
    quick: bool = False,
    on_verified: Callable[[int, int], None] = lambda done, total: None,
) -> Repair:
    folder, settings = _open(location, values, "repair")
    with open_engine(folder, "repair", settings.run, observer) as engine:
        tally = Tally(observer, engine.log)
        catalog = Inventory.open(folder)
        naming = catalog.job.naming
        verdict = verify(catalog, quick=quick, threads=2 * usable_cores(), on_progress=on_verified)
        broken = engine.own(sorted(map(int, (*verdict.damaged, *verdict.missing))))
        before = {each.number: each.marker for each in catalog.shards(broken)}
        rowless: set[int] = set()
        tasks = tasks_for_stored_shards(catalog, before, rowless, settings, url_list)
        sampled = next(iter(set(catalog.marked) - set(broken)), None)
        _run(catalog, settings, (replace(task, rebuild=True) for task in tasks), tally, sampled, engine)
    repaired = [naming.stem(shard) for shard in broken if shard not in rowless]
    named = {int(key) // 10**naming.row_digits for key, _ in tally.lost}
    short = {
        naming.stem(shard): marker.successes - tally.written[shard].successes
        for shard, marker in before.items()
        if marker
        and shard in tally.written
        and shard not in named
        and marker.successes > tally.written[shard].successes
    }
    left = [naming.stem(shard) for shard in sorted(rowless)]
    return Repair(verdict, repaired, left, sorted(tally.lost), short, sorted(tally.altered))
