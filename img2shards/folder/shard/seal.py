"""Turn a full spool into a shard's files and marker."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from img2shards.errors import Img2ShardsError
from img2shards.folder.folder import Folder
from img2shards.folder.img2dataset.error_messages import reason_for_message
from img2shards.folder.job.classes import with_class_index
from img2shards.folder.job.record import Job
from img2shards.folder.shard.commit import Staging
from img2shards.folder.shard.marker import Marker, encode_marker
from img2shards.folder.shard.rows import fallback_columns
from img2shards.folder.takedowns import blanked, read_takedowns
from img2shards.reasons import UNANSWERED
from img2shards.records import PROBLEM, SERVED_URL, URL, Failure, Measures, Outcome, Sample, short_form


def metadata_table(job: Job, shard: int, rows: pa.Table, outcomes: Sequence[Outcome]) -> pa.Table:
    """img2dataset's columns in its order, then ours."""

    def of_samples(value: Callable[[Sample], Any], kind: pa.DataType) -> pa.Array:
        return pa.array([value(each) if isinstance(each, Sample) else None for each in outcomes], kind)

    def of_failures(value: Callable[[Failure], str], otherwise: str | None = None) -> pa.Array:
        return pa.array([value(each) if isinstance(each, Failure) else otherwise for each in outcomes], pa.string())

    # A failed row keeps the whole of a data: URL, for `retry`.
    pairs = zip(outcomes, rows[URL].to_pylist(), strict=True)
    urls = [short_form(url) if url and isinstance(each, Sample) else url for each, url in pairs]
    columns = {name: rows[name] for name in rows.column_names if name != PROBLEM} | {
        URL: pa.array(urls, rows[URL].type),
        "key": pa.array(job.keys(shard, rows), pa.string()),
        "status": of_failures(lambda failure: failure.status, "success"),
        "error_message": of_failures(lambda failure: failure.message),
        "width": of_samples(lambda sample: sample.picture.width, pa.int32()),
        "height": of_samples(lambda sample: sample.picture.height, pa.int32()),
        "original_width": of_samples(lambda sample: sample.picture.original_width, pa.int32()),
        "original_height": of_samples(lambda sample: sample.picture.original_height, pa.int32()),
    }
    if job.setting("extract_exif"):
        columns["exif"] = of_samples(lambda sample: sample.picture.exif, pa.string())
    if hash_name := job.setting("compute_hash"):
        columns[hash_name] = of_samples(lambda sample: sample.hash, pa.string())
    if job.setting("keep_hash_mismatches"):
        columns["hash_mismatch"] = of_samples(lambda sample: sample.hash_mismatch, pa.bool_())
    if job.input_schema and fallback_columns(job.schema):
        pairs = zip(outcomes, urls, strict=True)
        served = [short_form(each.served_url or url) if isinstance(each, Sample) else None for each, url in pairs]
        columns[SERVED_URL] = pa.array(served, pa.string())
    columns["reason"] = of_failures(lambda failure: failure.reason)
    columns["format"] = of_samples(lambda sample: sample.picture.format, pa.string())
    if job.setting("measure"):
        columns |= measure_columns([each.picture.measures if isinstance(each, Sample) else None for each in outcomes])
    return pa.table(columns)


def measure_columns(rows: Sequence[Measures | None]) -> dict[str, pa.Array]:
    return {
        name: pa.array([row and row[position] for row in rows], pa.string() if name == "phash" else pa.float64())
        for position, name in enumerate(Measures._fields)
    }


def count_outcomes(count: int, failures: Sequence[Failure], digest: str, list_stamp: str | None) -> Marker:
    """Make a marker with the counts of a shard, and no files yet."""
    reasons = dict(Counter(failure.reason for failure in failures).most_common())
    asked = reasons.keys() - {"invalid_row", "invalid_url", "blocked_domain", "blocked_address"}
    unanswered = len(failures) == count and bool(asked) and asked <= UNANSWERED
    return Marker(count, count - len(failures), reasons, digest=digest, list_stamp=list_stamp, unanswered=unanswered)


def failures_of(metadata: pa.Table) -> list[Failure]:
    """img2dataset's rows have no reason, only a message."""
    rows = metadata.select([name for name in ("status", "error_message", "reason") if name in metadata.column_names])
    failed = ((row.get("reason"), row["error_message"] or "") for row in rows.to_pylist() if row["status"] != "success")
    return [Failure(reason or reason_for_message(message), message) for reason, message in failed]


def _counted(images: Iterable[bytes | None], rows: int, marker: Marker, shard: int) -> Iterator[bytes | None]:
    """No shard is committed with other counts than its marker's, whichever command planned it."""
    seen = Counter[bool]()
    for image in images:
        seen[image is not None] += 1
        yield image
    if (rows, seen.total(), seen[True]) != (marker.count, marker.count, marker.successes):
        raise Img2ShardsError(
            f"Shard {shard} would have {rows:,} rows and {seen[True]:,} images, where {marker.count:,} and "
            f"{marker.successes:,} were planned, so it was not committed. Please report this bug."
        )


def seal(
    folder: Folder,
    job: Job,
    shard: int,
    metadata: pa.Table,
    images: Iterable[bytes | None],
    marker: Marker,
    *,
    failures: Sequence[Failure] = (),
    start_time: float,
    replacing: bool,
    before_commit: Callable[[], None] = lambda: None,
) -> Marker:
    """Write and commit one shard. The caller holds its lock, and says if any of its files exist already.

    Whatever the command, a picture that was taken down gets no further than this.
    """
    if any(gone := read_takedowns(folder).among(metadata)):
        metadata = blanked(metadata, gone)
        images = (None if is_gone else image for image, is_gone in zip(images, gone, strict=True))
        failures = failures_of(metadata)
        reasons = dict(Counter(failure.reason for failure in failures).most_common())
        marker = replace(marker, successes=marker.count - len(failures), reasons=reasons)
    if job.classes is not None:
        metadata = with_class_index(metadata, job.classes)
    with Staging(folder, job.format, job.naming.stem(shard)) as staging:
        job.format.write(
            metadata, _counted(images, metadata.num_rows, marker, shard), job.setting("encode_format"), staging
        )
        marker = replace(marker, files=staging.finish())
        before_commit()
        staging.commit(encode_marker(marker, failures, start_time, time.time()), replacing=replacing)
    return marker
