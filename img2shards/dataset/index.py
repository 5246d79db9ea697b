"""Write the files by which other readers find their way in a folder."""

import itertools
import json
import tarfile
from collections.abc import Callable, Iterator

from img2shards.dataset.card import write_card
from img2shards.dataset.read.manifest import Manifest, make_manifest, require_complete, require_images
from img2shards.dataset.sizes import write_sizes
from img2shards.dataset.verify import verify
from img2shards.errors import DamageError, OptionError, StorageError
from img2shards.options.dataset import IndexOptions
from img2shards.storage.retry import reread
from img2shards.store.folder import Folder
from img2shards.store.inventory import Inventory
from img2shards.store.locks import run_lock
from img2shards.store.names import DALI_SUFFIX, SHARD_INDEX, SIZES
from img2shards.threads import ordered_map

_REMOTE_TARS_AT_ONCE = 8


def _write_shard_index(catalog: Inventory, manifest: Manifest) -> None:
    # wids cannot open a tar without samples.
    counts = {f"{manifest.stem(shard)}.tar": count for shard in manifest.shards if (count := manifest.count(shard))}
    shards = [{"url": name, "nsamples": count, "filesize": catalog.listing[name]} for name, count in counts.items()]
    document = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": shards}
    # wids never checks its cached copies, so the reader needs a name for the cache that changes with the shards.
    document["fingerprint"] = manifest.identity
    data = json.dumps(document, indent=2).encode()
    if catalog.folder.storage.read(SHARD_INDEX) != data:
        catalog.folder.write(SHARD_INDEX, data)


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
    return "".join(f"{line}\n" for line in (f"v1.2 {count}", *lines)).encode()


def _write_dali_index(manifest: Manifest, shard: int) -> None:
    folder, stem = manifest.folder, manifest.stem(shard)
    data = reread(lambda: _dali_index(folder, f"{stem}.tar", manifest.count(shard)), f"{folder.name}/{stem}.tar")
    folder.write(stem + DALI_SUFFIX, data)


def _sound_manifest(catalog: Inventory, threads: int, on_progress: Callable[[int, int], None]) -> Manifest:
    """An index that promised samples which are not there would fail in the middle of an epoch."""
    manifest = make_manifest(catalog)
    require_complete(catalog, manifest, "copy the finished shards with img2shards reshard --allow_partial")
    verdict = verify(catalog, quick=True, count_foreign=True, threads=threads, on_progress=on_progress)
    for faults in verdict.damaged.values():
        raise DamageError(f"{catalog.folder.name} is damaged: {faults[0]}. Check it with img2shards verify.")
    return manifest


def write_indexes(folder: Folder, options: IndexOptions, on_progress: Callable[[int, int], None]) -> Iterator[str]:
    """Yields a sentence about each file."""
    catalog = Inventory.open(folder)
    require_images(catalog)
    is_tar = catalog.job.format.suffix == ".tar"
    if options.dali and not is_tar:
        raise OptionError(
            f"--dali indexes tars, and {folder.name} has the {catalog.job.format.name} format. Convert it with "
            "img2shards reshard --output_format webdataset."
        )
    threads = 1 if folder.root else _REMOTE_TARS_AT_ONCE
    folder.prepare()
    with run_lock(folder, "index"):
        catalog = Inventory.open(folder)
        manifest = _sound_manifest(catalog, threads, on_progress)
        if not write_sizes(catalog):
            raise StorageError(f"The markers of {folder.name} changed while they were read.")
        yield f"{SIZES}: {manifest.total:,} samples, for open_clip."
        if is_tar:
            _write_shard_index(catalog, manifest)
            yield f"{SHARD_INDEX}: for wids."
        if options.dali:
            written = ordered_map(lambda shard: _write_dali_index(manifest, shard), manifest.shards, threads)
            for done, _ in enumerate(written, 1):
                on_progress(done, len(manifest.shards))
            yield f"*{DALI_SUFFIX}: one for each tar, for DALI."
        yield write_card(manifest)
