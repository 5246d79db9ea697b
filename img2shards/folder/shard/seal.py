"""Turn a full spool into a shard's files and marker.

The files are staged under temporary names, and then made visible in the order that survives a crash.
"""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, cast

import pyarrow as pa

from img2shards.errors import BusyError, Img2ShardsError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job
from img2shards.folder.names import ADOPTED, DALI_SUFFIX, FOLDER_INDEXES, MARKER_SUFFIX
from img2shards.folder.shard.marker import FileRecord, Marker, encode_marker, reason_for_message
from img2shards.folder.shard.rows import fallback_columns
from img2shards.folder.takedowns import blanked, read_takedowns
from img2shards.formats.builtin.files import member_names
from img2shards.formats.protocol import Format
from img2shards.reasons import UNANSWERED
from img2shards.records import PROBLEM, SERVED_URL, URL, Failure, Measures, Outcome, Sample, short_form, stored_url
from img2shards.storage import disk
from img2shards.storage.local import StagedFile, discard

_TEXT = pa.string()


class _RunningHash:
    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._digest.update(data)
        self._size += len(data)

    def add_member(self, name: str, data: bytes) -> None:
        self._digest.update(f"{name} {len(data)}\n".encode())
        self.add(data)

    def record(self) -> FileRecord:
        return FileRecord(self._size, self._digest.hexdigest())


def measure(folder: Folder, name: str) -> FileRecord:
    """Read a shard's file, or its folder of files, for its size and hash."""
    result = _RunningHash()
    if "." in name:
        with folder.storage.open(name) as file:
            while chunk := file.read(1 << 20):
                result.add(chunk)
    else:
        for member in member_names(folder.storage, name):
            result.add_member(member, folder.storage.read(f"{name}/{member}") or b"")
    return result.record()


def second_writer(folder: Folder, stem: str) -> BusyError:
    return BusyError(
        f"Another run wrote shard {stem} of {folder.name} at the same time. Give each run its own --rank, and check "
        "the folder with img2shards verify."
    )


class _HashedFile(StagedFile):
    def __init__(self, path: Path, running_hash: _RunningHash) -> None:
        super().__init__(path)
        self._hash = running_hash

    def write(self, data: Any) -> int:
        self._hash.add(data := bytes(data))
        return super().write(data)


class Staging(ExitStack):
    """The destination of a format's writer. Whatever is not committed is removed on leaving the `with` block."""

    def __init__(self, folder: Folder, format: Format, stem: str) -> None:
        super().__init__()
        self._folder, self._stem = folder, stem
        self._paths = {name: folder.temporary(stem) for name in format.file_names(stem)}
        self._hashes = {name: _RunningHash() for name in self._paths}
        self._files: list[StagedFile] = []
        if stem in self._paths:
            self._paths[stem].mkdir()
            self.callback(discard, self._paths[stem])

    def file(self, suffix: str) -> BinaryIO:
        name = self._stem + suffix
        self._files.append(self.enter_context(_HashedFile(self._paths[name], self._hashes[name])))
        return cast(BinaryIO, self._files[-1])

    def add_to_folder(self, name: str, data: bytes) -> None:
        descriptor = disk.create(self._paths[self._stem] / name)
        try:
            disk.write(descriptor, data)
        finally:
            os.close(descriptor)
        self._hashes[self._stem].add_member(name, data)

    def finish(self) -> dict[str, FileRecord]:
        """Sync the files, and give what the marker records of them."""
        if self._stem in self._paths:
            disk.sync_tree(self._paths[self._stem])
        for file in self._files:
            file.finish(sync=self._folder.root is not None)
        return {name: running_hash.record() for name, running_hash in self._hashes.items()}

    def commit(self, marker: bytes, *, replacing: bool) -> None:
        """Data first, then metadata, the marker last. Old data is only ever replaced, never deleted ahead."""
        storage, marker_name = self._folder.storage, self._stem + MARKER_SUFFIX
        if replacing:
            storage.remove([*FOLDER_INDEXES, self._stem + DALI_SUFFIX])
            storage.remove([marker_name, f"{ADOPTED}/{marker_name}"])
        try:
            for name, path in self._paths.items():
                # An object store has no lock to keep a second writer out.
                storage.publish(path, name, exclusive=not replacing and self._folder.root is None)
            self._folder.write(marker_name, marker, exclusive=True, owner=self._stem)
        except FileExistsError:
            raise second_writer(self._folder, self._stem) from None


def metadata_table(job: Job, shard: int, rows: pa.Table, outcomes: Sequence[Outcome]) -> pa.Table:
    """img2dataset's columns in its order, then ours."""

    samples = [each if isinstance(each, Sample) else None for each in outcomes]
    failures = [None if sample else each for each, sample in zip(outcomes, samples, strict=True)]

    def column(of: Sequence[object], name: str, kind: pa.DataType = _TEXT, otherwise: object = None) -> pa.Array:
        value = attrgetter(name)
        return pa.array([value(each) if each else otherwise for each in of], kind)

    # A failed row keeps the whole of a data: URL, for `retry`.
    pairs = zip(samples, rows[URL].to_pylist(), strict=True)
    urls = [short_form(url) if url and sample else url for sample, url in pairs]
    columns = {name: rows[name] for name in rows.column_names if name != PROBLEM} | {
        URL: pa.array(urls, rows[URL].type),
        "key": pa.array(job.keys(shard, rows), _TEXT),
        "status": column(failures, "status", otherwise="success"),
        "error_message": column(failures, "message"),
    }
    for name in ("width", "height", "original_width", "original_height"):
        columns[name] = column(samples, f"picture.{name}", pa.int32())
    if job.setting("extract_exif"):
        columns["exif"] = column(samples, "picture.exif")
    if hash_name := job.setting("compute_hash"):
        columns[hash_name] = column(samples, "hash")
    if job.setting("keep_hash_mismatches"):
        columns["hash_mismatch"] = column(samples, "hash_mismatch", pa.bool_())
    if job.input_schema and fallback_columns(job.schema):
        served = [sample and stored_url(sample.served_url or url) for sample, url in zip(samples, urls, strict=True)]
        columns[SERVED_URL] = pa.array(served, _TEXT)
    columns |= {"reason": column(failures, "reason"), "format": column(samples, "picture.format")}
    if job.setting("measure"):
        columns |= measure_columns([sample.picture.measures if sample else None for sample in samples])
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
        from img2shards.folder.job.classes import with_class_index  # It loads the readers of lists.

        metadata = with_class_index(metadata, job.classes)
    with Staging(folder, job.format, job.naming.stem(shard)) as staging:
        job.format.write(
            metadata, _counted(images, metadata.num_rows, marker, shard), job.setting("encode_format"), staging
        )
        marker = replace(marker, files=staging.finish())
        before_commit()
        staging.commit(encode_marker(marker, failures, start_time, time.time()), replacing=replacing)
    return marker
