"""Remove pictures from a set in place. The record comes first, and every shard is then made to agree with it.

So a takedown that is killed is finished by running it again, and no other command can undo it in between.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc

from img2shards.curate.selection.samples import SampleTable, Sources
from img2shards.curate.selection.taken_down import Origins, find_pictures, places_of_work
from img2shards.dataset.card import CARD, write_card
from img2shards.dataset.query.database import connect
from img2shards.dataset.read.manifest import make_manifest
from img2shards.dataset.saving import remove_page
from img2shards.dataset.schema import open_splits
from img2shards.dataset.sizes import write_sizes
from img2shards.dataset.splits import for_each_split, set_of
from img2shards.errors import DamageError, UsageError
from img2shards.execution.engine import Engine, Observer, open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, Shard
from img2shards.folder.job.record import Job
from img2shards.folder.locks import reading, rewriting, shard_lock
from img2shards.folder.names import PRIVATE, SHARD_INDEX
from img2shards.folder.shard.marker import Marker, decode_marker, encode_marker, read_marker
from img2shards.folder.shard.seal import seal
from img2shards.folder.shard.soundness import image_fault
from img2shards.folder.sidecars import Sidecar, sidecars_among, write_sidecar
from img2shards.folder.takedowns import MESSAGE, NAMING_COLUMNS, UNFINISHED, Takedowns, add_takedowns, read_takedowns
from img2shards.formats.parquet import LOCATION_COLUMNS, read_metadata
from img2shards.formats.samples import Entry
from img2shards.options.dataset import TakedownOptions
from img2shards.options.job import RunOptions
from img2shards.storage import disk
from img2shards.storage.retry import reread

# About what one process looks through in the time that it takes to start more.
_LIGHT_SHARDS = 64
_READERS = 4


@dataclass(frozen=True)
class TakedownResult:
    """What `takedown` removed or, in a dry run, would remove."""

    samples: pa.Table
    """A row for each sample: its `folder`, `key` and `url`, and `named`, which is false for a copy of a named one."""
    unmatched: int
    """The file's entries that name no sample. Those that are URLs or hashes are remembered all the same."""
    shards_written: int
    sources: list[str]
    """The folders that the set was made from and that still hold some of the pictures."""
    notes: list[str]
    """A sentence for each thing that is left for you to do."""


def _journal(stem: str) -> str:
    """A commit removes the old marker before it writes the new one, so a copy waits here."""
    return f"{PRIVATE}/takedown-{stem}.json"


def _surviving_images(
    folder: Folder, job: Job, stem: str, rows: pa.Table, kept: Sequence[bool], *, checked: bool
) -> Iterator[bytes | None]:
    """Samples are found by key, since a killed takedown may have left new data beside old metadata."""
    keys = rows["key"].to_pylist()
    crcs = rows["crc32"].to_pylist() if checked and "crc32" in rows.column_names else [None] * len(keys)
    entries = [Entry(keys[row], row, None, None, None) for row, is_kept in enumerate(kept) if is_kept]
    found = job.format.find(folder.storage, stem, entries, job.setting("encode_format"))
    for key, crc, is_kept in zip(keys, crcs, kept, strict=True):
        stored = next(found) if is_kept else None
        if is_kept and (stored is None or image_fault(stored, crc)):
            raise DamageError(
                f"Sample {key} of {folder.name} is damaged, so its shard cannot be rewritten. Run img2shards verify "
                "--repair, and then the takedown again."
            )
        yield stored.image if stored else None


def _rewrite(folder: Folder, job: Job, shard: Shard, marker: Marker, takedowns: Takedowns) -> None:
    """Seal a shard again from its own files. It is `seal` that blanks the rows, and counts them anew."""
    storage, stem = folder.storage, shard.stem
    with shard_lock(folder, stem):
        folder.write(_journal(stem), encode_marker(marker, (), 0, 0), owner=stem)
        for name in job.format.file_names(stem):
            storage.recover(name)
        rows = read_metadata(storage, stem)
        pairs = list(zip(rows["status"].to_pylist(), takedowns.among(rows), strict=True))
        kept = [status == "success" and not is_gone for status, is_gone in pairs]
        images = _surviving_images(folder, job, stem, rows, kept, checked=shard.marker is not None)
        metadata = rows.select([name for name in rows.column_names if name not in LOCATION_COLUMNS])
        if "reason" not in metadata.column_names:  # img2dataset records none.
            metadata = metadata.append_column("reason", pa.nulls(len(rows), pa.string()))
        kept_keys = set(compress(rows["key"].to_pylist(), kept))
        marker = replace(marker, repeats=tuple(each for each in marker.repeats if each.key in kept_keys))
        seal(folder, job, shard.number, metadata, images, marker, start_time=time.time(), replacing=True)
        storage.remove([_journal(stem)])


def _clear_sidecar(folder: Folder, sidecar: Sidecar, rows: pa.Table, gone: pa.Array, stamp: int) -> None:
    """It stays current if it describes the very samples that are left."""
    with sidecar.open(folder) as file:
        table = file.read(use_threads=False)
    left = table.filter(pc.invert(pc.is_in(table["key"], gone)))
    if left.num_rows < table.num_rows:
        samples = rows.filter(pc.equal(rows["status"], "success")).select(["key", "crc32"]).to_pylist()
        described = left.select(["key", "crc32"]).to_pylist()
        fits = len(samples) == len(described) and all(
            old["key"] == new["key"] and old["crc32"] in (None, new["crc32"])
            for old, new in zip(described, samples, strict=True)
        )
        write_sidecar(folder, sidecar.step, sidecar.stem, stamp if fits else sidecar.shard_stamp, left)
        folder.storage.remove([sidecar.name])


def _clear_shard(folder: Folder, job: Job, takedowns: Takedowns, task: tuple[Shard, list[Sidecar]]) -> bool:
    """Says whether the shard had to be rewritten."""
    (shard, sidecars), storage = task, folder.storage
    columns = ("key", "status", "error_message", "crc32", *NAMING_COLUMNS)
    read = partial(reread, partial(read_metadata, storage, shard.stem, columns), f"{folder.name}/{shard.stem}.parquet")
    gone = (rows := read()).filter(takedowns.among(rows))
    marker = shard.marker or decode_marker(storage.read(_journal(shard.stem)) or b"", folder.name)
    touched = shard.marker is None or not set(gone["error_message"].to_pylist()) <= {MESSAGE}
    if touched and marker:
        _rewrite(folder, job, shard, marker, takedowns)
        rows = read()
    keys = gone["key"].cast(pa.string()).combine_chunks()
    for sidecar in sidecars if len(keys) else ():
        now = make_manifest(Inventory(folder, job, {}), [replace(shard, marker=read_marker(folder, shard.stem))])
        _clear_sidecar(folder, sidecar, rows, keys, now.sidecars.shard_stamps[0])
    if len(keys) and job.format.suffix == "":  # What a person has put beside a sample, such as its latents.
        names = set(keys.to_pylist())
        storage.remove(f"{shard.stem}/{name}" for name in storage.list(shard.stem) if name.partition(".")[0] in names)
    return touched


def _clear(engine: Engine, *, only_interrupted: bool = False) -> int:
    """Make a folder's shards agree with its record. Gives the number that were rewritten."""
    folder, inventory = engine.folder, Inventory.open(engine.folder)
    journals, stem = folder.storage.list(PRIVATE), inventory.job.naming.stem
    interrupted = [number for number in inventory.expected if _journal(stem(number)).partition("/")[2] in journals]
    numbers = interrupted if only_interrupted else inventory.marked
    sidecars: dict[str, list[Sidecar]] = {}
    for sidecar in sidecars_among(inventory.listing):
        sidecars.setdefault(sidecar.stem, []).append(sidecar)
    work = partial(_clear_shard, folder, replace(inventory.job, segments=[]), read_takedowns(folder))
    shards = [shard for shard in inventory.shards(numbers) if shard.marker or only_interrupted]
    tasks = ((shard, sidecars.get(shard.stem, [])) for shard in shards)
    numbers, light = [shard.number for shard in shards], len(shards) <= _LIGHT_SHARDS
    written = engine.map(work, numbers, "Taking down", inputs=tasks, threads=_READERS, light=light, uses_pandas=True)
    folder.storage.remove(_journal(stem(number)) for number in interrupted)
    return sum(written.values())


def _remove_unfinished_work(folder: Folder, job: Job) -> None:
    """Spools and temporary files hold pixels too. What they held is fetched again by the next run."""
    for place in places_of_work(folder, job):
        place.sweep()
        for path in place.spools.glob("*"):
            disk.remove(path)


def _describe_again(folder: Folder, before: Mapping[str | None, Inventory], notes: list[str]) -> None:
    """A card's fingerprint must change, or `datasets` would go on serving the pictures from its cache."""
    for old in before.values():
        inventory = Inventory.open(old.folder)
        for shard in inventory.shards(sorted(set(inventory.expected).difference(inventory.marked))):
            if shard.has_files:
                raise DamageError(
                    f"Shard {shard.stem} of {old.folder.name} was never finished, and may still hold the pictures. "
                    "Run the command that made the folder again, and then the takedown."
                )
        write_sizes(inventory)
        if SHARD_INDEX in old.listing and SHARD_INDEX not in inventory.listing:
            notes.append(
                f"The indexes for wids and DALI went with the old shards. Run img2shards index {old.folder.name}"
            )
    for each in (folder, *(old.folder for name, old in before.items() if name)):
        if each.storage.exists(CARD):
            with suppress(UsageError):
                write_card(each, open_splits(each, remedy="finish it"))
    if folder.root is None:
        notes.append("If the store keeps old versions of files, as the Hub and versioned buckets do, delete those too.")


def run_takedown(
    folder: Folder, file: str, options: TakedownOptions, run: RunOptions, observer: Observer
) -> TakedownResult:
    with ExitStack() as stack:
        inventories, unbegun = for_each_split(folder, Inventory.open)
        engines, notes = (
            list[Engine](),
            [f"{name} has not begun, so run the takedown again once it has." for name in unbegun],
        )
        for part in (each.folder for each in inventories.values()):
            if not options.dry_run:
                engines.append(stack.enter_context(open_engine(part, "takedown", run, observer)))
            stack.enter_context(reading(part) if options.dry_run else rewriting(part))
        written = sum(_clear(engine, only_interrupted=True) for engine in engines)

        manifests = open_splits(folder, remedy=None)
        is_complete = not any(each.open_ended or len(each.marked) < len(each.expected) for each in inventories.values())
        origins = Origins(folder, (each.job for each in manifests.values()), notes)
        with connect(folder.options.work_dir) as database:
            table = SampleTable(database, Sources.of(list(manifests.values()), list(manifests)), observer)
            record, samples, unmatched = find_pictures(table, file, origins, options, run, is_complete=is_complete)
        for engine in engines:
            engine.folder.write(UNFINISHED, b"Run the takedown again.\n")
            add_takedowns(engine.folder, record)
        for engine, manifest in zip(engines, manifests.values(), strict=False):
            remove_page(set_of(folder, manifest.job) if None in manifests else folder)
            remove_page(engine.folder)
            _remove_unfinished_work(engine.folder, manifest.job)
            written += _clear(engine)
        if None in manifests and set_of(folder, manifests[None].job) is not folder:
            notes.append(f"{folder.name} is only one split. To cover the others, give the folder above it.")
        if engines:
            _describe_again(folder, inventories, notes)
        for engine in engines:
            engine.folder.storage.remove([UNFINISHED])
    return TakedownResult(samples, unmatched, written, list(origins.holding(record)), notes)
