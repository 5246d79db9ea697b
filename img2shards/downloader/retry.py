"""Fetch failed rows again, into the same shards under the same keys."""

from collections.abc import Mapping
from typing import Any

from img2shards.downloader.fetching import run_options
from img2shards.downloader.refetch import Refetch, stored_settings
from img2shards.downloader.summary import Summary
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.errors import DamageError, UsageError
from img2shards.execution.engine import open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, ShardState


def run_retry(
    folder: Folder, reasons: frozenset[str], values: Mapping[str, Any], observer: DownloadObserver
) -> Summary:
    settings = stored_settings(folder, values, "retry")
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
        refetch = Refetch(engine, inventory, settings)
        complete = refetch.run(wanted, tally, shard_with_samples, refetch=reasons)
        if left := sorted({*damaged, *refetch.rowless, *tally.damaged}):
            raise DamageError(
                f"{len(left):,} of the shards, the first being {inventory.job.naming.stem(left[0])}, are damaged or "
                "cannot give their rows, and were left as they are. The others were retried. Run: img2shards verify "
                f"--repair {folder.name}"
            )
    return tally.summary(folder.name, complete=complete)
