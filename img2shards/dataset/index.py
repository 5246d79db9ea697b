"""Write the files by which other readers find their way in a folder."""

import itertools
import json
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from img2shards.dataset.card import write_card, write_set_card
from img2shards.dataset.read.manifest import Manifest, make_manifest, require_complete, require_images
from img2shards.dataset.sizes import write_sizes
from img2shards.dataset.splits import combined, split_folders
from img2shards.dataset.verify import check_shards
from img2shards.errors import DamageError, OptionError, StorageError
from img2shards.execution.engine import Engine, Observer, open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.names import DALI_SUFFIX, SHARD_INDEX, SIZES
from img2shards.folder.shard.soundness import Depth
from img2shards.options.dataset import IndexOptions
from img2shards.options.job import RunOptions
from img2shards.storage.disk import storage_errors
from img2shards.storage.retry import reread

_REMOTE_TARS_AT_ONCE = 8
# About what one process indexes in the time that it takes to start more.
_LIGHT_SAMPLES = 5_000


@dataclass(frozen=True)
class IndexResult:
    """What `index` wrote."""

    samples: int
    notes: list[str]
    """A sentence about each kind of file."""
    complete: bool
    """False if the files that describe the whole folder are left to a rank that finishes later."""


def _write_shard_index(inventory: Inventory, manifest: Manifest) -> None:
    # wids cannot open a tar without samples.
    counts = {f"{manifest.stem(shard)}.tar": count for shard in manifest.shards if (count := manifest.count(shard))}
    shards = [{"url": name, "nsamples": count, "filesize": inventory.listing[name]} for name, count in counts.items()]
    document = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": shards}
    # wids never checks its cached copies, so the reader needs a name for the cache that changes with the shards.
    document["fingerprint"] = manifest.identity
    data = json.dumps(document, indent=2).encode()
    if inventory.folder.storage.read(SHARD_INDEX) != data:
        inventory.folder.write(SHARD_INDEX, data)


def _dali_index(folder: Folder, name: str, count: int) -> bytes:
    try:
        with folder.storage.open(name) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            members = [member for member in archive if member.isfile()]
    except tarfile.TarError as error:
        raise DamageError(f"it is not a whole tar ({error})") from error
    lines = [
        " ".join(f"{each.name.partition('.')[2]} {each.offset_data} {each.size} {each.name}" for each in sample)
        for _, sample in itertools.groupby(members, lambda member: member.name.partition(".")[0])
    ]
    if len(lines) != count:
        raise DamageError(f"it has {len(lines):,} samples, not {count:,}")
    # DALI refuses an index of no samples. It skips one that has no wanted member, if it is told to.
    lines = lines or ["none 0 0 none.none"]
    return "".join(f"{line}\n" for line in (f"v1.2 {len(lines)}", *lines)).encode()


def _write_dali_index(manifest: Manifest, shard: int) -> None:
    folder, stem = manifest.folder, manifest.stem(shard)
    data = reread(lambda: _dali_index(folder, f"{stem}.tar", manifest.count(shard)), f"{folder.name}/{stem}.tar")
    folder.write(stem + DALI_SUFFIX, data)


def _require_sound(engine: Engine, inventory: Inventory, shards: Sequence[int]) -> None:
    """An index that promised samples which are not there would fail in the middle of an epoch."""
    for faults in check_shards(engine, inventory, shards, Depth.COUNTS).damaged.values():
        raise DamageError(f"{inventory.folder.name} is damaged: {faults[0]}. Check it with img2shards verify.")


def _write_folder_indexes(inventory: Inventory, manifest: Manifest) -> list[str]:
    if not write_sizes(inventory):
        raise StorageError(f"The markers of {inventory.folder.name} changed while they were read.")
    notes = [f"{SIZES}: {manifest.total:,} samples, for open_clip."]
    if inventory.job.format.suffix == ".tar":
        _write_shard_index(inventory, manifest)
        notes.append(f"{SHARD_INDEX}: for wids.")
    return [*notes, write_card(inventory.folder, {None: manifest})]


def _index_folder(folder: Folder, options: IndexOptions, run: RunOptions, observer: Observer) -> IndexResult:
    with storage_errors(folder.name):
        inventory = Inventory.open(folder)
    require_images(inventory)
    if options.dali and inventory.job.format.suffix != ".tar":
        raise OptionError(
            f"--dali indexes tars, and {folder.name} has the {inventory.job.format.name} format. Convert it with "
            "img2shards reshard --output_format webdataset."
        )
    with open_engine(folder, "index", run, observer) as engine:
        manifest = make_manifest(inventory := Inventory.open(folder))
        require_complete(inventory, manifest, "copy the finished shards with img2shards reshard --allow_partial")
        _require_sound(engine, inventory, own := engine.own(manifest.shards))
        others, notes = [shard for shard in manifest.shards if not run.owns(shard)], []
        if options.dali:
            threads, light = 1 if folder.root else _REMOTE_TARS_AT_ONCE, manifest.total < _LIGHT_SAMPLES
            engine.map(partial(_write_dali_index, manifest), own, "Indexing", threads=threads, light=light)
            notes.append(f"*{DALI_SUFFIX}: one for each tar{' of this rank' * bool(others)}, for DALI.")
            listing = folder.storage.list() if others else {}
            if any(manifest.stem(shard) + DALI_SUFFIX not in listing for shard in others):
                return IndexResult(manifest.total, [*notes, "The last rank to finish writes the other files."], False)
        if others:
            _require_sound(engine, inventory, others)
        return IndexResult(manifest.total, [*notes, *_write_folder_indexes(inventory, manifest)], True)


def run_index(folder: Folder, options: IndexOptions, run: RunOptions, observer: Observer) -> IndexResult:
    parts = {name: _index_folder(each, options, run, observer) for name, each in split_folders(folder).items()}
    if None in parts:
        return parts[None]
    notes = [f"In {name}, {note}" for name, each in parts.items() for note in each.notes]
    if all(each.complete for each in parts.values()):
        notes.append(f"For the whole set, {write_set_card(folder)}")
    return combined(parts, notes=notes)
