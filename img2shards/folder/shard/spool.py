"""A shard's spool: outcomes appended as they come, each with a length and a checksum.

A record is MAGIC, a checksum, the row's index, two lengths, the image's checksum, a JSON note and the image.
The first checksum covers all but the image, and is seeded with the job's id and the digest of the shard's rows, so
a record never passes in another job or for another list.
"""

import json
import os
import struct
import threading
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from img2shards.errors import DamageError
from img2shards.folder.shard.marker import require_known
from img2shards.reasons import REASONS
from img2shards.records import Failure, Measures, Outcome, Picture, Sample
from img2shards.redaction import redact
from img2shards.storage import disk

MAGIC = b"\xffi2s"
_FRAME = struct.Struct("<4sI")
_SIZES = struct.Struct("<IIQI")
_PREFIX = _FRAME.size + _SIZES.size
_HEADER_INDEX = 0xFFFFFFFF
_SEARCH_STEP = 1 << 20


@dataclass(frozen=True)
class SpoolHeader:
    digest: str
    """Of the shard's input rows."""
    base: str | None
    """The identity of the marker that was in place when the spool began."""


class _SpoolRecord(NamedTuple):
    row: int
    text: bytes
    """The note as it is stored, which takes a third of the memory. A worker holds one for each row of its shards."""
    image_offset: int
    image_size: int
    image_crc: int

    @property
    def note(self) -> Any:
        return json.loads(self.text)


def _seed(*parts: str) -> int:
    return crc32("/".join(parts).encode())


def _read(descriptor: int, size: int, offset: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def _record_at(descriptor: int, offset: int, end: int, seed: int) -> _SpoolRecord | None:
    prefix = _read(descriptor, _PREFIX, offset)
    if len(prefix) < _PREFIX:
        return None
    magic, crc = _FRAME.unpack_from(prefix)
    row, note_size, image_size, image_crc = _SIZES.unpack_from(prefix, _FRAME.size)
    if magic != MAGIC or offset + _PREFIX + note_size + image_size > end:
        return None
    note = _read(descriptor, note_size, offset + _PREFIX)
    if crc32(prefix[_FRAME.size :] + note, seed) != crc:
        return None
    return _SpoolRecord(row, note, offset + _PREFIX + note_size, image_size, image_crc)


def _image_of(descriptor: int, record: _SpoolRecord) -> bytes | None:
    image = _read(descriptor, record.image_size, record.image_offset)
    return image if len(image) == record.image_size and crc32(image) == record.image_crc else None


def _sound_records(descriptor: int, end: int, seed: int) -> Iterator[_SpoolRecord]:
    offset = 0
    while offset < end:
        record = _record_at(descriptor, offset, end, seed)
        if record is not None and _image_of(descriptor, record) is not None:
            yield record
            offset = record.image_offset + record.image_size
        else:
            found = _read(descriptor, _SEARCH_STEP + len(MAGIC), offset + 1).find(MAGIC)
            offset += _SEARCH_STEP if found == -1 else found + 1


def read_header(path: Path, job_id: str) -> SpoolHeader | None:
    """None if there is no spool, its header is torn, or it belongs to another job."""
    try:
        with path.open("rb") as file:
            record = _record_at(file.fileno(), 0, os.fstat(file.fileno()).st_size, _seed(job_id, path.stem))
    except FileNotFoundError:
        return None
    return SpoolHeader(**record.note) if record else None


def _records_in(descriptor: int, stem: str, job_id: str) -> Iterator[_SpoolRecord]:
    """It reads no image, and stops at any damage."""
    end = os.fstat(descriptor).st_size
    header = record = _record_at(descriptor, 0, end, _seed(job_id, stem))
    seed = _seed(job_id, stem, header.note["digest"]) if header else 0
    while record and (record := _record_at(descriptor, record.image_offset + record.image_size, end, seed)):
        yield record


def count_spooled(path: Path, job_id: str) -> Counter[str | None]:
    """A spool's rows by their reason, and its samples under None."""
    reasons: dict[int, str | None] = {}
    with suppress(FileNotFoundError), path.open("rb") as file:
        reasons = {record.row: record.note.get("reason") for record in _records_in(file.fileno(), path.stem, job_id)}
    return Counter(reasons.values())


def spooled_samples(path: Path, job_id: str, named: Container[str | None]) -> Iterator[Sample]:
    """Those whose URL or hash is named, with their images."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for record in _records_in(file.fileno(), path.stem, job_id):
            if (note := record.note).get("url") in named or note.get("hash") in named:
                yield _sample(note, _image_of(file.fileno(), record) or b"")


def _sample(note: dict[str, Any], image: bytes) -> Sample:
    width, height, original_width, original_height = note["sizes"]
    measures = Measures(*note["measures"]) if "measures" in note else None
    picture = Picture(image, note["format"], width, height, original_width, original_height, note["exif"], measures)
    redirects = tuple(note["redirects"]) if "redirects" in note else None
    return Sample(picture, note["hash"], note["hash_mismatch"], note.get("served_url"), redirects, note.get("id"))


class Spool:
    """The outcomes of one shard's rows so far. `append` may be called from several threads."""

    def __init__(self, path: Path, job_id: str, header: SpoolHeader) -> None:
        self._seed = _seed(job_id, path.stem, header.digest)
        self._folder = path.parent
        self._lock = threading.Lock()
        self._records: dict[int, _SpoolRecord] = {}
        self.samples: set[int] = set()
        self._descriptor = disk.create(path)
        try:
            self._end = os.fstat(self._descriptor).st_size
            for record in _sound_records(self._descriptor, self._end, self._seed):
                require_known([reason] if (reason := record.note.get("reason")) else [], REASONS, "reason", str(path))
                self._remember(record, is_sample=not reason)
            if self._end == 0:
                self._write(_HEADER_INDEX, asdict(header), b"", _seed(job_id, path.stem))
        except BaseException:
            self.close()
            raise

    def __contains__(self, row: int) -> bool:
        return row in self._records

    def __iter__(self) -> Iterator[int]:
        return iter(self._records)

    def append(self, row: int, outcome: Outcome, url: str | None = None) -> None:
        """`url` is as the metadata will have it. It lets a takedown find a sample before its shard is sealed."""
        note: dict[str, Any]
        if isinstance(outcome, Failure):
            note, image = {"reason": outcome.reason, "message": redact(outcome.message)}, b""
        else:
            picture = outcome.picture
            sizes = [picture.width, picture.height, picture.original_width, picture.original_height]
            note = {"format": picture.format, "sizes": sizes, "exif": picture.exif, "hash": outcome.hash}
            note["hash_mismatch"], image = outcome.hash_mismatch, picture.data
            if url:
                note["url"] = url
            if outcome.served_url:
                note["served_url"] = redact(outcome.served_url)
            if outcome.redirects is not None:
                note["redirects"] = outcome.redirects
            if outcome.download_id:
                note["id"] = outcome.download_id
            if picture.measures:
                note["measures"] = picture.measures
        with self._lock:
            self._remember(self._write(row, note, image, self._seed), is_sample=isinstance(outcome, Sample))

    def outcome(self, row: int) -> Outcome:
        """The row's outcome, without the image's bytes."""
        note = self._records[row].note
        return Failure(note["reason"], note["message"]) if "reason" in note else _sample(note, b"")

    def image(self, row: int) -> bytes | None:
        """An image that was damaged on the disk is forgotten, and raises DamageError."""
        if row not in self.samples:
            return None
        if (image := _image_of(self._descriptor, self._records[row])) is None:
            self.forget(row)
            raise DamageError(f"the spool's record of row {row} is damaged")
        return image

    def image_id(self, row: int) -> str:
        """The size and checksum of the stored image."""
        return f"{self._records[row].image_size}-{self._records[row].image_crc:08x}"

    def forget(self, row: int) -> None:
        """Let the row have another outcome."""
        del self._records[row]
        self.samples.discard(row)

    def close(self) -> None:
        os.close(self._descriptor)

    def _remember(self, record: _SpoolRecord, *, is_sample: bool) -> None:
        """A sample beats a failure."""
        if is_sample:
            self.samples.add(record.row)
        elif record.row in self.samples:
            return
        self._records[record.row] = record

    def _write(self, row: int, note: dict[str, Any], image: bytes, seed: int) -> _SpoolRecord:
        text, image_crc = json.dumps(note).encode(), crc32(image)
        covered = _SIZES.pack(row, len(text), len(image), image_crc) + text
        try:
            disk.write(self._descriptor, _FRAME.pack(MAGIC, crc32(covered, seed)) + covered, image)
        except OSError as error:
            error.filename = self._folder
            self._end = os.fstat(self._descriptor).st_size
            raise
        self._end += _FRAME.size + len(covered) + len(image)
        return _SpoolRecord(row, text, self._end - len(image), len(image), image_crc)
