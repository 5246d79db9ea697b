"""The tfrecord format: one framed tf.train.Example per sample.

The five small messages of an Example do not earn a dependency on TensorFlow or protobuf.
"""

import io
import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import ModuleType
from typing import Any, BinaryIO

from img2shards.errors import import_extra
from img2shards.formats.protocol import ArchiveFormat
from img2shards.formats.samples import IMAGE_EXTENSIONS, Location, NewSample, OnDamage, StoredSample, checksum
from img2shards.records import CAPTION

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_FLOAT32_MAX = 3.4028234663852886e38
_HEADER = 12
_SEARCH_STEP = 1 << 20


def _varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def _field(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _as_bytes(value: Any) -> bytes:
    if value is None or isinstance(value, bytes):
        return value or b""
    return (value if isinstance(value, str) else json.dumps(value)).encode()


def _feature(value: Any) -> bytes:
    """A scalar or a flat list keeps its kind. Anything that no list kind holds is JSON text."""
    values = value if isinstance(value, list) else [value]
    if values and all(isinstance(item, int) and -(2**63) <= item < 2**63 for item in values):
        return _field(_INT64_LIST, _field(1, b"".join(map(_varint, values))))
    if values and all(isinstance(item, float) and abs(item) <= _FLOAT32_MAX for item in values):
        return _field(_FLOAT_LIST, _field(1, struct.pack(f"<{len(values)}f", *values)))
    if not all(isinstance(item, str) for item in values):
        values = [value]
    return _field(_BYTES_LIST, b"".join(_field(1, _as_bytes(item)) for item in values))


def _encode_example(features: Mapping[str, Any]) -> bytes:
    entries = (_field(1, _field(1, name.encode()) + _field(2, _feature(value))) for name, value in features.items())
    return _field(1, b"".join(entries))


def _read_varint(stream: BinaryIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) >= 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        yield _read_varint(stream) >> 3, stream.read(_read_varint(stream))


def _values(feature: bytes) -> list[Any]:
    kind, body = next(_fields(feature), (_BYTES_LIST, b""))
    items = [item for _, item in _fields(body)]
    if kind == _BYTES_LIST:
        return items
    stream = io.BytesIO(packed := b"".join(items))
    if kind == _FLOAT_LIST:
        return list(struct.unpack(f"<{len(packed) // 4}f", packed))
    numbers = (_read_varint(stream) for last_byte in packed if last_byte < 0x80)
    return [number - (1 << 64) if number >> 63 else number for number in numbers]


def _decode_example(example: bytes) -> dict[str, list[Any]]:
    entries = (dict(_fields(entry)) for _, features in _fields(example) for _, entry in _fields(features))
    return {parts[1].decode(): _values(parts.get(2, b"")) for parts in entries}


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
            payload = _encode_example(members | sample.fields)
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
                features = _decode_example(payload)
                members = {name: features.pop(name)[0] for name in (*IMAGE_EXTENSIONS, "txt") if name in features}
                columns = {name: _scalar(values) for name, values in features.items()}
                yield StoredSample(str(columns.get("key")), members, offset, size, columns)
            offset += size


FORMAT = TFRecordFormat()
