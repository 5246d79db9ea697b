"""The tfrecord format: one framed Example per sample."""

import struct
from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType
from typing import Any, BinaryIO

from img2shards.errors import import_extra
from img2shards.formats import example
from img2shards.formats.protocol import ArchiveFormat
from img2shards.formats.samples import IMAGE_EXTENSIONS, Location, NewSample, OnDamage, StoredSample, checksum
from img2shards.records import CAPTION

_HEADER = 12
_SEARCH_STEP = 1 << 20


@cache
def _crc32c() -> ModuleType:
    return import_extra("google_crc32c", "tfrecord", "The tfrecord format")


def _masked_crc(data: bytes) -> bytes:
    crc = _crc32c().value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER and _masked_crc(header[:8]) == header[8:]


def _next_header(file: BinaryIO, start: int) -> int | None:
    """Where the next sound header lies. A length is under 4 GB, so its upper four bytes are zero."""
    while True:
        file.seek(start)
        window = file.read(_SEARCH_STEP + _HEADER)
        found = window.find(bytes(4), 4)
        while found != -1:
            if _is_header(window[found - 4 : found + 8]):
                return start + found - 4
            found = window.find(bytes(4), found + 1)
        if len(window) <= _SEARCH_STEP:
            return None
        start += _SEARCH_STEP


def _scalar(values: list[Any]) -> Any:
    plain = [(value.decode(errors="replace") or None) if isinstance(value, bytes) else value for value in values]
    return plain[0] if len(plain) == 1 else plain


class TFRecordFormat(ArchiveFormat):
    name = "tfrecord"
    suffix = ".tfrecord"
    has_ranges = True

    def require(self) -> None:
        _crc32c()

    def write_samples(self, samples: Iterable[NewSample], file: BinaryIO) -> Iterator[Location]:
        offset = 0
        for sample in samples:
            members = {sample.extension: sample.image}
            if CAPTION in sample.fields:
                members["txt"] = str(sample.fields[CAPTION] or "").encode()
            payload = example.encode(members | sample.fields)
            length = struct.pack("<Q", len(payload))
            record = b"".join((length, _masked_crc(length), payload, _masked_crc(payload)))
            file.write(record)
            yield Location(checksum(members), offset, len(record))
            offset += len(record)

    def read_samples(self, file: BinaryIO, on_damage: OnDamage) -> Iterator[StoredSample]:
        offset = 0
        while header := file.read(_HEADER):
            if not _is_header(header):
                on_damage(f"has no sound record at byte {offset}")
                if (found := _next_header(file, offset + 1)) is None:
                    return
                offset = file.seek(found)
                continue
            (length,) = struct.unpack("<Q", header[:8])
            payload, crc = file.read(length), file.read(4)
            size = _HEADER + length + 4
            if crc != _masked_crc(payload):
                on_damage(f"has a cut or damaged record at byte {offset}")
            else:
                features = example.decode(payload)
                members = {name: features.pop(name)[0] for name in (*IMAGE_EXTENSIONS, "txt") if name in features}
                columns = {name: _scalar(values) for name, values in features.items()}
                yield StoredSample(str(columns.get("key")), members, offset, size, columns)
            offset += size


FORMAT = TFRecordFormat()
