"""Find what is sound in the files that a shard already has, whoever wrote them and however they ended."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from img2shards.errors import DamageError, MismatchError
from img2shards.formats.parquet import read_metadata
from img2shards.formats.samples import Stored
from img2shards.reasons import REASONS
from img2shards.records import URL, Failure, Picture, Sample
from img2shards.store.folder import Folder
from img2shards.store.img2dataset.error_messages import reason_for_message
from img2shards.store.job.record import Job

_REMEDY = "Use the first list and its --number_sample_per_shard, or another --output_folder."


@dataclass
class Ledger:
    """What a shard's parquet file says of its rows."""

    exists: bool = False
    failures: dict[int, Failure] = field(default_factory=dict)
    samples: dict[int, int | None] = field(default_factory=dict)
    """Each sample's CRC, where one was recorded."""


def _check_url(folder: Folder, key: str, stored: object, listed: str | None) -> None:
    # img2dataset keeps the spaces around a URL, and has a row for one that we cannot read.
    if listed is not None and isinstance(stored, str) and stored.strip() != listed:
        raise MismatchError(
            f"{folder.name} was made from another list: its sample {key} is {stored!r}, where this list has "
            f"{listed!r}. {_REMEDY}"
        )


def read_ledger(folder: Folder, job: Job, shard: int, rows: pa.Table) -> Ledger:
    """Empty if the file is missing or not whole. Raises MismatchError for a row that is not the list's."""
    naming = job.naming
    columns = ("key", URL, "status", "error_message", "reason", "crc32")
    try:
        records = read_metadata(folder.storage, naming.stem(shard), columns).to_pylist()
    except FileNotFoundError:
        return Ledger()
    except DamageError:
        return Ledger(exists=True)
    ledger, urls = Ledger(exists=True), rows[URL].to_pylist()
    for record in records:
        index = naming.index(shard, record.get("key"))
        if index is None or index >= len(urls):
            raise MismatchError(
                f"{folder.name} was made from another list: its {naming.stem(shard)}.parquet has the key "
                f"{record.get('key')!r}, which this list does not give it. {_REMEDY}"
            )
        _check_url(folder, record["key"], record.get(URL), urls[index])
        if record.get("status") == "success":
            ledger.samples[index] = record.get("crc32")
        else:
            message, reason = record.get("error_message") or "", record.get("reason")
            ledger.failures[index] = Failure(reason if reason in REASONS else reason_for_message(message), message)
    return ledger


def _as_sample(job: Job, image: bytes, fields: dict[str, Any]) -> Sample:
    picture = Picture(
        image,
        fields.get("format") or job.setting("encode_format"),
        fields.get("width"),
        fields.get("height"),
        fields.get("original_width"),
        fields.get("original_height"),
        fields.get("exif"),
    )
    return Sample(picture, fields.get(job.setting("compute_hash")), bool(fields.get("hash_mismatch")))


def _is_sound(stored: Stored, image: bytes, crc: int | None) -> bool:
    if crc is not None:
        return stored.crc == crc
    from img2shards.images.pipeline import decodes

    return decodes(image)


def sound_samples(folder: Folder, job: Job, shard: int, rows: pa.Table, ledger: Ledger) -> Iterator[tuple[int, Sample]]:
    """Each sample of the data file that passes its CRC, or decodes where it has none."""
    naming, urls = job.naming, rows[URL].to_pylist()
    try:
        for stored in job.format.read(folder.storage, naming.stem(shard), lambda damage: None):
            index, image, fields = naming.index(shard, stored.key), stored.image, stored.fields()
            if index is None or index >= len(urls) or image is None or fields is None:
                continue
            if fields.get("key") == stored.key and _is_sound(stored, image, ledger.samples.get(index)):
                # Where the ledger vouches for the row's URL, another one here is damage and not another list.
                if index in ledger.samples and urls[index] and str(fields.get(URL)).strip() != urls[index]:
                    continue
                _check_url(folder, stored.key, fields.get(URL), urls[index])
                yield index, _as_sample(job, image, fields)
    except FileNotFoundError:
        return
