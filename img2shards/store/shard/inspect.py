"""Check a committed shard against its marker."""

from img2shards.errors import DamageError
from img2shards.formats.parquet import read_metadata
from img2shards.formats.table import Format
from img2shards.store.folder import Folder
from img2shards.store.shard.commit import measure
from img2shards.store.shard.marker import Marker

_MOST_FAULTS = 5


def check_hashes(folder: Folder, marker: Marker) -> list[str]:
    faults = []
    for name, record in marker.files.items():
        try:
            found = measure(folder, name)
        except FileNotFoundError:
            faults.append(f"{name} is missing")
            continue
        if found.size != record.size:
            faults.append(f"{name} has {found.size:,} bytes, not {record.size:,}")
        elif found.sha256 != record.sha256:
            faults.append(f"{name} does not have its recorded SHA-256")
    return faults


def read_through(folder: Folder, format: Format, stem: str, marker: Marker, *, decode: bool = True) -> list[str]:
    """For a marker that records no files: count the samples, and see that each is whole."""
    if format.suffix is None:
        return []
    from img2shards.images.pipeline import decodes

    name = stem + format.suffix
    faults: list[str] = []
    keys = set()
    try:
        rows = read_metadata(folder.storage, stem, ("key", "status", "caption"))
        if not {"key", "status"} <= set(rows.column_names):
            raise DamageError(f"{stem}.parquet has no key or no status column")
    except FileNotFoundError:
        return [f"{stem}.parquet is missing"]
    except DamageError as error:
        return [str(error)]
    needs_text = "caption" in rows.column_names and format.write is not None
    try:
        for stored in format.read(folder.storage, stem, lambda damage: faults.append(f"{name} {damage}")):
            image = stored.image
            if image is None or stored.fields() is None or (needs_text and "txt" not in stored.members):
                faults.append(f"{name} has only part of sample {stored.key}")
            elif decode and not decodes(image):
                faults.append(f"{name} has a damaged image in sample {stored.key}")
            else:
                keys.add(stored.key)
    except FileNotFoundError:
        return [f"{name} is missing"]
    del faults[_MOST_FAULTS:]
    recorded = {row["key"] for row in rows.to_pylist() if row["status"] == "success"}
    if len(keys) != marker.successes:
        faults.append(f"{name} has {len(keys):,} whole samples, not {marker.successes:,}")
    elif keys != recorded:
        faults.append(f"{name} and {stem}.parquet do not hold the same samples")
    return faults
