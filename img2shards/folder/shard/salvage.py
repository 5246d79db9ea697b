"""Find what is sound in the files that a shard already has, whoever wrote them and however they ended."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from img2shards.errors import DamageError, MismatchError
from img2shards.folder.folder import Folder
from img2shards.folder.img2dataset.error_messages import reason_for_message
from img2shards.folder.job.record import Job
from img2shards.folder.shard.soundness import image_fault
from img2shards.formats.parquet import read_metadata
from img2shards.formats.samples import ignore_damage
from img2shards.reasons import REASONS
from img2shards.records import MEASURES, SERVED_URL, URL, Failure, Measures, Picture, Sample, short_form

_REMEDY = "Use the first list and its --number_sample_per_shard, or another --output_folder."


@dataclass
class RecordedOutcomes:
    """What a shard's parquet file says of its rows."""

    failures: dict[int, Failure] = field(default_factory=dict)
    samples: dict[int, int | None] = field(default_factory=dict)
    """Each sample's CRC, where one was recorded."""


def _same_url(stored: str, listed: str) -> bool:
    # img2dataset keeps the spaces around a URL.
    return short_form(stored.strip()) == short_form(listed)


def _check_url(folder: Folder, key: str, stored: object, listed: str | None) -> None:
    # img2dataset has a row for a URL that we cannot read.
    if listed is not None and isinstance(stored, str) and not _same_url(stored, listed):
        raise MismatchError(
            f"{folder.name} was made from another list: its sample {key} is {stored!r}, where this list has "
            f"{listed!r}. {_REMEDY}"
        )


def _indexes(job: Job, shard: int, rows: pa.Table) -> dict[object, int]:
    return {key: index for index, key in enumerate(job.keys(shard, rows))}


def read_recorded(folder: Folder, job: Job, shard: int, rows: pa.Table) -> RecordedOutcomes:
    """Empty if the file is missing or not whole. Raises MismatchError for a row that is not the list's."""
    naming = job.naming
    columns = ("key", URL, "status", "error_message", "reason", "crc32")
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
            recorded.samples[index] = record.get("crc32")
        else:
            message, reason = record.get("error_message") or "", record.get("reason")
            recorded.failures[index] = Failure(reason if reason in REASONS else reason_for_message(message), message)
    return recorded


def as_sample(job: Job, image: bytes, fields: dict[str, Any]) -> Sample:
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
    return Sample(picture, saved_hash, bool(fields.get("hash_mismatch")), fields.get(SERVED_URL))


def sound_samples(
    folder: Folder, job: Job, shard: int, rows: pa.Table, recorded: RecordedOutcomes
) -> Iterator[tuple[int, Sample]]:
    """Each sample of the data file that passes its CRC, or decodes where it has none."""
    urls, indexes = rows[URL].to_pylist(), _indexes(job, shard, rows)
    try:
        for stored in job.format.read(folder.storage, job.naming.stem(shard), ignore_damage):
            index, image, fields = indexes.get(stored.key), stored.image, stored.fields()
            if index is None or image is None or fields is None:
                continue
            if fields.get("key") == stored.key and not image_fault(stored, recorded.samples.get(index)):
                # Where the parquet file confirms the row's URL, another one here is damage and not another list.
                if index in recorded.samples and urls[index] and not _same_url(str(fields.get(URL)), urls[index]):
                    continue
                _check_url(folder, stored.key, fields.get(URL), urls[index])
                yield index, as_sample(job, image, fields)
    except FileNotFoundError:
        return
