"""The webdataset format: a tar whose members are <key>.<extension>.

`tarfile` cannot go on past a damaged header, ends quietly at a cut, and costs more per member than the copy does.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from img2shards.formats.protocol import ArchiveFormat
from img2shards.formats.samples import IMAGE_EXTENSIONS, Entry, Location, NewSample, OnDamage, StoredSample, checksum

BLOCK = 512
_RECORD = 20 * BLOCK
_ZEROS = bytes(BLOCK)
# Mode 0444, owner 0 and time 0, so that the bytes depend on the samples alone.
_BEFORE_SIZE = b"0000444\0" + b"0000000\0" * 2
_AFTER_SIZE = b"00000000000\0"
_AFTER_CHECKSUM = (b"0" + bytes(100) + b"ustar\00000").ljust(BLOCK - 156, b"\0")
_FIXED_SUM = sum(_BEFORE_SIZE + _AFTER_SIZE + b" " * 8 + _AFTER_CHECKSUM)
# A CRC does not cover the names of members, so only those that we write count.
_EXTENSIONS = {f".{name}\0".encode()[:5]: name for name in (*IMAGE_EXTENSIONS, "json", "txt", "cls")}


def _header(name: bytes, size: int) -> bytes:
    if len(name) > 100:
        raise ValueError(f"{name!r} is too long for a tar member's name")
    size_field = b"%011o\0" % size
    total = _FIXED_SUM + sum(name) + sum(size_field)
    return b"".join(
        (name.ljust(100, b"\0"), _BEFORE_SIZE, size_field, _AFTER_SIZE, b"%06o\0 " % total, _AFTER_CHECKSUM)
    )


def _parse_header(block: bytes) -> tuple[str, int, bool] | None:
    """A member's name, size and whether it is a regular file; None unless the block is a sound header."""
    if block[257:262] != b"ustar":
        return None
    try:
        size, recorded = int(block[124:136].strip(b"\0 "), 8), int(block[148:156].strip(b"\0 "), 8)
    except ValueError:
        return None
    # Adler-32's low half is one plus the sum of the bytes modulo 65521, at a tenth of the cost of sum().
    total = (zlib.adler32(block[:148] + b" " * 8 + block[156:]) & 0xFFFF) - 1
    if size < 0 or (total - recorded) % 65521:
        return None
    return block[:100].partition(b"\0")[0].decode(errors="replace"), size, block[156] in b"0\0"


def _members(file: BinaryIO, on_damage: OnDamage) -> Iterator[tuple[str, bytes, int, int]]:
    """Each regular member's name and data, and the offsets at which it starts and ends."""
    offset = start = 0
    zero_blocks = 0
    lost = False
    while len(block := file.read(BLOCK)) == BLOCK:
        offset += BLOCK
        header = _parse_header(block)
        if header is None:
            zero_blocks = zero_blocks + 1 if block == _ZEROS else 0
            if not zero_blocks and not lost:
                on_damage(f"has no sound header at byte {offset - BLOCK}")
                lost = True
            start = offset
            continue
        if zero_blocks and not lost:
            on_damage(f"has a hole before byte {offset - BLOCK}")
        zero_blocks, lost = 0, False
        name, size, regular = header
        data = file.read(size)
        if len(data) < size:
            on_damage(f"ends inside {name}")
            return
        offset += size + len(file.read(-size % BLOCK))
        if regular:
            yield name, data, start, offset
            start = offset
    if zero_blocks < 2:
        on_damage("is cut short: it has no end-of-archive mark")


class WebDatasetFormat(ArchiveFormat):
    name = "webdataset"
    suffix = ".tar"
    has_ranges = True

    def write_samples(self, samples: Iterable[NewSample], file: BinaryIO) -> Iterator[Location]:
        offset = 0
        for sample in samples:
            members = sample.members()
            if sample.class_index is not None:
                members = {"cls": b"%d" % sample.class_index} | members
            parts: list[bytes] = []
            for extension, data in members.items():
                parts += _header(f"{sample.key}.{extension}".encode(), len(data)), data, _ZEROS[: -len(data) % BLOCK]
            block = b"".join(parts)
            file.write(block)
            yield Location(checksum(members), offset, len(block))
            offset += len(block)
        file.write(bytes(2 * BLOCK + -(offset + 2 * BLOCK) % _RECORD))

    def read_samples(self, file: BinaryIO, on_damage: OnDamage) -> Iterator[StoredSample]:
        for key, group in itertools.groupby(_members(file, on_damage), lambda member: member[0].partition(".")[0]):
            names, contents, starts, ends = zip(*group, strict=True)
            members = {name.partition(".")[2]: data for name, data in zip(names, contents, strict=True)}
            yield StoredSample(key, members, starts[0], ends[-1] - starts[0])

    def unpack(self, data: bytes, entry: Entry) -> StoredSample | None:
        """Where the sample has a CRC, the checksums of its headers would add nothing but most of the time."""
        if entry.crc is None:
            return super().unpack(data, entry)
        members, start, dot = {}, 0, data.find(b".")
        try:
            while (extension := _EXTENSIONS.get(data[start + dot : start + dot + 5])) and extension not in members:
                start, size = start + BLOCK, int(data[start + 124 : start + 135], 8)
                members[extension] = data[start : start + size]
                start += size + -size % BLOCK
            return StoredSample(data[:dot].decode(), members, entry.offset, entry.size)
        except ValueError:
            return None


FORMAT = WebDatasetFormat()
