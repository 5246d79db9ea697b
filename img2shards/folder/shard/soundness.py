"""Check a shard's files against what was recorded, and salvage what is sound in them, whoever wrote them."""

import enum
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from img2shards.errors import DamageError, MismatchError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job
from img2shards.folder.shard.marker import Marker, read_marker, reason_for_message
from img2shards.folder.shard.seal import measure
from img2shards.formats.builtin.files import member_names
from img2shards.formats.parquet import open_file, read_metadata
from img2shards.formats.protocol import Format
from img2shards.formats.samples import StoredSample, ignore_damage
from img2shards.reasons import REASONS
from img2shards.records import (
    CAPTION,
    DOWNLOAD_IDS,
    MEASURES,
    REDIRECTS,
    SERVED_URL,
    URL,
    Failure,
    Measures,
    Picture,
    Sample,
    stored_url,
)

if TYPE_CHECKING:
    from img2shards.folder.inventory import Shard

_MOST_FAULTS = 5
_REMEDY = "Use the first list and its --number_sample_per_shard, or another --output_folder."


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


@dataclass
class RecordedOutcomes:
    """What a shard's parquet file says of its rows."""

    failures: dict[int, Failure] = field(default_factory=dict)
    samples: dict[int, int | None] = field(default_factory=dict)
    """Each sample's CRC, where one was recorded."""
    hashes: dict[int, str | None] = field(default_factory=dict)
    """Each sample's hash of the downloaded bytes."""


def _same_url(stored: str, listed: str) -> bool:
    # img2dataset keeps the spaces around a URL.
    return stored_url(stored.strip()) == stored_url(listed)


def _check_url(folder: Folder, key: str, stored: object, listed: str | None) -> None:
    # img2dataset has a row for a URL that we cannot read.
    if listed is not None and isinstance(stored, str) and not _same_url(stored, listed):
        raise MismatchError(
            f"{folder.name} was made from another list: its sample {key} is {stored_url(stored)!r}, where this list "
            f"has {stored_url(listed)!r}. {_REMEDY}"
        )


def _indexes(job: Job, shard: int, rows: pa.Table) -> dict[object, int]:
    return {key: index for index, key in enumerate(job.keys(shard, rows))}


def read_recorded(folder: Folder, job: Job, shard: int, rows: pa.Table) -> RecordedOutcomes:
    """Empty if the file is missing or not whole. Raises MismatchError for a row that is not the list's."""
    naming, hash_name = job.naming, job.setting("compute_hash")
    columns = ("key", URL, "status", "error_message", "reason", "crc32", hash_name)
    try:
        records = read_metadata(folder.storage, naming.stem(shard), columns).to_pylist()
    except (FileNotFoundError, DamageError):
        return RecordedOutcomes()
    recorded, urls, indexes = RecordedOutcomes(), rows[URL].to_pylist(), _indexes(job, shard, rows)
    for record in records:
        if (index := indexes.get(record.get("key"))) is None:
            raise MismatchError(
                f"{folder.name} was made from another list: its {naming.stem(shard)}.parquet has the key "
                f"{record.get('key')!r}, which this list does not give it. {_REMEDY}"
            )
        _check_url(folder, record["key"], record.get(URL), urls[index])
        if record.get("status") == "success":
            recorded.samples[index], recorded.hashes[index] = record.get("crc32"), record.get(hash_name)
        else:
            message, reason = record.get("error_message") or "", record.get("reason")
            recorded.failures[index] = Failure(reason if reason in REASONS else reason_for_message(message), message)
    return recorded


def read_redirects(folder: Folder, stem: str, marker: Marker | None) -> dict[str, list[str]] | None:
    """By key, the hosts of the samples that came through a redirect. None if the shard does not record them."""
    if marker and marker.redirected == 0:
        return {}
    return _read_by_key(folder, stem, REDIRECTS)


def read_download_ids(folder: Folder, job: Job, stem: str) -> dict[str, str]:
    return (_read_by_key(folder, stem, DOWNLOAD_IDS) or {}) if job.boxes_column else {}


def _read_by_key(folder: Folder, stem: str, name: bytes) -> dict[str, Any] | None:
    with suppress(DamageError, FileNotFoundError, KeyError, ValueError), open_file(folder.storage, stem) as file:
        return dict(json.loads((file.schema_arrow.metadata or {})[name]))
    return None


def as_sample(job: Job, image: bytes, fields: dict[str, Any], redirects: tuple[str, ...] | None) -> Sample:
    picture = Picture(
        image,
        fields.get("format") or job.setting("encode_format"),
        fields.get("width"),
        fields.get("height"),
        fields.get("original_width"),
        fields.get("original_height"),
        fields.get("exif"),
        Measures._make(map(fields.get, MEASURES)) if job.setting("measure") else None,
    )
    saved_hash = fields.get(job.setting("compute_hash"))
    return Sample(picture, saved_hash, bool(fields.get("hash_mismatch")), fields.get(SERVED_URL), redirects)


def sound_samples(
    folder: Folder, job: Job, shard: int, rows: pa.Table, recorded: RecordedOutcomes
) -> Iterator[tuple[int, Sample]]:
    """Each sample of the data file that passes its CRC, or decodes where it has none."""
    stem, urls, indexes = job.naming.stem(shard), rows[URL].to_pylist(), _indexes(job, shard, rows)
    redirects, ids = read_redirects(folder, stem, read_marker(folder, stem)), read_download_ids(folder, job, stem)
    try:
        for stored in job.format.read(folder.storage, stem, ignore_damage):
            index, image, fields = indexes.get(stored.key), stored.image, stored.fields()
            if index is None or image is None or fields is None:
                continue
            if fields.get("key") == stored.key and not image_fault(stored, recorded.samples.get(index)):
                # Where the parquet file confirms the row's URL, another one here is damage and not another list.
                if index in recorded.samples and urls[index] and not _same_url(str(fields.get(URL)), urls[index]):
                    continue
                _check_url(folder, stored.key, fields.get(URL), urls[index])
                hosts = None if redirects is None else tuple(redirects.get(stored.key, ()))
                yield index, replace(as_sample(job, image, fields, hosts), download_id=ids.get(stored.key))
    except FileNotFoundError:
        return
