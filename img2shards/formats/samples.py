"""What a format's writer takes and its reader gives."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32

from img2shards.records import CAPTION

IMAGE_EXTENSIONS = ("jpg", "png", "webp")

OnDamage = Callable[[str], None]
"""Told what is wrong with a file. A reader then goes on with whatever is still sound."""

_encode_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def ignore_damage(damage: str) -> None:
    """An `OnDamage` for callers that check each sample themselves."""


class Destination(Protocol):
    """Where one shard's files go."""

    def file(self, suffix: str) -> BinaryIO: ...

    def add_to_folder(self, name: str, data: bytes) -> None: ...


class Entry(NamedTuple):
    """What a shard's parquet file records of one sample."""

    key: str
    row: int
    """In the parquet file, where failures have rows too."""
    crc: int | None
    """img2dataset records neither this nor the byte range."""
    offset: int | None
    size: int | None


class Location(NamedTuple):
    """A sample's checksum, and its byte range where the format has one."""

    crc: int
    offset: int | None = None
    size: int | None = None


@dataclass(slots=True)
class NewSample:
    """A sample on its way into a shard."""

    key: str
    extension: str
    image: bytes
    fields: dict[str, Any]
    class_index: int | None = None

    def members(self) -> dict[str, bytes]:
        """Its files by extension, in the order they are stored."""
        members = {self.extension: self.image, "json": _encode_json(self.fields).encode()}
        if CAPTION in self.fields:
            members["txt"] = str(self.fields[CAPTION] or "").encode()
        return dict(sorted(members.items()))


@dataclass(slots=True)
class StoredSample:
    """A sample as it was read."""

    key: str
    members: dict[str, bytes]
    """What the sample's checksum covers, by extension."""
    offset: int | None = None
    size: int | None = None
    columns: dict[str, Any] | None = None
    """Its metadata, in a format that has no JSON member."""

    @property
    def extension(self) -> str | None:
        return next(filter(self.members.__contains__, IMAGE_EXTENSIONS), None)

    @property
    def image(self) -> bytes | None:
        return self.members.get("jpg") or self.members.get(self.extension or "")

    @property
    def crc(self) -> int:
        return checksum(self.members)

    def fields(self) -> dict[str, Any] | None:
        """Its metadata, or None where that is missing or damaged."""
        if self.columns is not None:
            return self.columns
        try:
            fields = json.loads(self.members["json"])
        except (KeyError, ValueError):
            return None
        return fields if isinstance(fields, dict) else None


def checksum(members: Mapping[str, bytes]) -> int:
    """The CRC-32 of a sample's members, joined in the order of their extensions."""
    crc = 0
    for extension in sorted(members):
        crc = crc32(members[extension], crc)
    return crc
