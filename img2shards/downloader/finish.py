"""End a run: close the folder, and take the stand-in pictures that have become known out of its finished shards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from img2shards.downloader.fetching import close_folder
from img2shards.downloader.refetch import Refetch
from img2shards.downloader.tally import Tally
from img2shards.errors import DamageError
from img2shards.execution.engine import Engine
from img2shards.folder.inventory import Inventory, Shard
from img2shards.folder.job.growth import shards_of
from img2shards.folder.job.record import Segment
from img2shards.folder.shard.soundness import read_download_ids
from img2shards.folder.stand_ins import StandIns, Trace, read_stand_ins, updating_stand_ins
from img2shards.formats.parquet import LOCATION_COLUMNS, read_metadata
from img2shards.formats.samples import Entry
from img2shards.machine import ordered_map, reading_threads
from img2shards.options.settings import Settings
from img2shards.records import SERVED_URL, URL


def _has_stand_ins(inventory: Inventory, stand_ins: StandIns, shard: Shard) -> bool:
    job, storage, hash_name = inventory.job, inventory.folder.storage, inventory.job.setting("compute_hash")
    sizes, ids = ("original_width", "original_height"), read_download_ids(inventory.folder, job, shard.stem)

    def trace(row: Mapping[str, Any]) -> tuple[str, Trace]:
        of_sample = Trace.of_sample(row.get(sizes[0]), row.get(sizes[1]), row.get(hash_name), ids.get(row["key"]))
        return row.get(SERVED_URL) or row.get(URL) or "", Trace(row["reason"]) if row.get("reason") else of_sample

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
    refetch = Refetch(engine, inventory, settings.changed({"reuse": None}))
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
