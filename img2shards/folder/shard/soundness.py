"""Decide whether a shard, or one of its samples, is what was recorded."""

import enum
from collections.abc import Iterator
from typing import TYPE_CHECKING

from img2shards.errors import DamageError
from img2shards.folder.folder import Folder
from img2shards.folder.shard.commit import measure
from img2shards.folder.shard.marker import Marker
from img2shards.formats.builtin.files import member_names
from img2shards.formats.parquet import read_metadata
from img2shards.formats.protocol import Format
from img2shards.formats.samples import StoredSample
from img2shards.records import CAPTION

if TYPE_CHECKING:
    from img2shards.folder.inventory import Shard

_MOST_FAULTS = 5


class Depth(enum.Enum):
    SIZES = "Compare the sizes of the files with the marker."
    COUNTS = "Also count the samples of a shard whose marker records no sizes."
    BYTES = "Compare every byte with the marker's hashes or, where it has none, decode every image."


def check_shard(folder: Folder, format: Format, shard: "Shard", depth: Depth) -> tuple[str, ...]:
    """Give the faults of a shard from the inventory: those that it found, or else those inside the files."""
    marker = shard.marker
    if marker is None or shard.faults:
        return shard.faults
    if marker.foreign:
        return () if depth is Depth.SIZES else count_faults(folder, format, shard.stem, marker, depth)
    return tuple(_file_faults(folder, marker, depth))


def image_fault(stored: StoredSample, crc: int | None, *, decode: bool = True) -> str | None:
    """A sample must pass its CRC. Where none was recorded, it must have its metadata and an image that decodes."""
    if (image := stored.image) is None:
        return "it is missing or cut short"
    if crc is not None:
        return None if stored.crc == crc else "it does not have its recorded CRC"
    if stored.fields() is None:
        return "a part of it is missing or damaged"
    from img2shards.images.pipeline import decodes

    return None if not decode or decodes(image) else "its image cannot be decoded"


def sample_fault(stored: StoredSample, crc: int | None, *, decode: bool = True) -> str | None:
    """Like `image_fault`, and the text must be there too. Salvage can do without it, since the list has it."""
    if crc is None and stored.columns is None and "txt" not in stored.members and CAPTION in (stored.fields() or ()):
        return "a part of it is missing or damaged"
    return image_fault(stored, crc, decode=decode)


def count_faults(folder: Folder, format: Format, stem: str, marker: Marker, depth: Depth) -> tuple[str, ...]:
    """Check a shard of img2dataset's: its whole samples must be those that its marker and its metadata count."""
    if format.suffix is None:
        return ()
    name, faults, keys = stem + format.suffix, list[str](), set()
    try:
        rows = read_metadata(folder.storage, stem, ("key", "status"))
    except FileNotFoundError:
        return (f"{stem}.parquet is missing",)
    except DamageError as error:
        return (str(error),)
    if rows.num_columns < 2:
        return (f"{stem}.parquet has no key or no status column",)
    try:
        for stored in format.read(folder.storage, stem, lambda damage: faults.append(f"{name} {damage}")):
            if fault := sample_fault(stored, None, decode=depth is Depth.BYTES):
                faults.append(f"{name} has a damaged sample {stored.key}: {fault}")
            else:
                keys.add(stored.key)
    except FileNotFoundError:
        return (f"{name} is missing",)
    del faults[_MOST_FAULTS:]
    if len(keys) != marker.successes:
        faults.append(f"{name} has {len(keys):,} whole samples, not {marker.successes:,}")
    elif keys != {row["key"] for row in rows.to_pylist() if row["status"] == "success"}:
        faults.append(f"{name} and {stem}.parquet do not hold the same samples")
    return tuple(faults)


def _file_faults(folder: Folder, marker: Marker, depth: Depth) -> Iterator[str]:
    for name, record in marker.files.items():
        if depth is Depth.BYTES:
            try:
                found = measure(folder, name)
            except FileNotFoundError:
                yield f"{name} is missing"
                continue
            if found != record:
                yield record.size_fault(name, found.size) or f"{name} does not have its recorded SHA-256"
        elif "." not in name:  # A listing gives no size for a folder.
            sizes = folder.storage.list(name)
            size = sum(sizes[member] or 0 for member in member_names(folder.storage, name))
            yield from filter(None, [record.size_fault(name, size)])
