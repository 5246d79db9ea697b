"""Undo a list's compression, and unpack the lists in an archive.

Damage is always an error, never an early end. No name in an archive ever becomes a path.
"""

import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import IO, Any

from img2shards.errors import Img2ShardsError, ListError
from img2shards.lists.files.source import ByteSource, CopiedFile, TemporaryCopy

BLOCK_BYTES = 256 << 10
ZIP_SIGNATURE = b"PK\x03\x04"

_SIGNATURES = {
    "gz": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
}
_FREE_BYTES, _MOST_RATIO = 100_000_000, 200
"""Real lists shrink to between a third and a twentieth."""


def detect_compression(source: ByteSource) -> str:
    """Only the content counts: browsers unpack a .gz file and keep its name."""
    start = source.start()
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, start)), "none")


class _EndWatcher(io.RawIOBase):
    """Python's bz2 and xz readers take a damaged second stream for trailing garbage, and stop without a word."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.ended = stream, False

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self.ended = not count
        return count


def blocks(source: ByteSource, compression: str, stream: IO[bytes]) -> Generator[bytes, None, None]:
    """The unpacked bytes of `stream`, which belongs to `source`, in pieces of BLOCK_BYTES."""
    if compression == "none":
        yield from iter(partial(stream.read, BLOCK_BYTES), b"")
        return
    from fsspec.compression import compr

    try:
        with compr[{"gz": "gzip"}.get(compression, compression)](packed := _EndWatcher(stream), mode="rb") as unpacked:
            yield from iter(partial(unpacked.read, BLOCK_BYTES), b"")
        if not packed.ended:
            raise EOFError("what follows its first part cannot be read")
    except (Img2ShardsError, MemoryError):
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise ListError(
            f"{source.label} is cut short or damaged, or is not {compression} data: {error}. "
            "Copy or download it again, or check --compression."
        ) from error


def check_unpacked(source: ByteSource, unpacked: int, packed: int) -> None:
    if unpacked > _FREE_BYTES + _MOST_RATIO * packed:
        raise ListError(
            f"{source.label} unpacks to more than the limit: {_FREE_BYTES // 10**6} MB plus {_MOST_RATIO} times "
            "its own size. If you trust it, name the unpacked file, or for a workbook a CSV export."
        )


@contextmanager
def _damage_reported(source: ByteSource) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise ListError(f"{source.label} is cut short or damaged: {error}. Copy or download it again.") from error
    except RuntimeError as error:  # A password, or a method such as Deflate64.
        raise ListError(f"{source.label} cannot be unpacked here: {error}. Unpack it yourself.") from error


@contextmanager
def opened_zip(source: ByteSource) -> Iterator[zipfile.ZipFile]:
    source.make_seekable()
    with _damage_reported(source), source.open() as stream, zipfile.ZipFile(stream) as archive:
        # zipfile gives no more of a member than its declared size.
        check_unpacked(source, sum(member.file_size for member in archive.infolist()), source.size)
        yield archive


def unpack(source: ByteSource, choose: Callable[[Iterable[str]], list[str]]) -> list[ByteSource] | None:
    """The members that `choose` picks by name, in one temporary file. None if this is no archive, or a workbook."""
    if source.start().startswith(ZIP_SIGNATURE):
        with opened_zip(source) as archive:
            return None if "xl/workbook.xml" in archive.namelist() else list(_unzip(source, archive, choose))
    compression = detect_compression(source)
    with source.open() as stream, closing(blocks(source, compression, stream)) as pieces:
        header = stream.read(tarfile.BLOCKSIZE) if compression == "none" else next(pieces, b"")
    return _untar(source, compression, choose) if header.startswith((b"ustar\0", b"ustar  \0"), 257) else None


def _unzip(
    source: ByteSource, archive: zipfile.ZipFile, choose: Callable[[Iterable[str]], list[str]]
) -> Iterator[ByteSource]:
    copy = TemporaryCopy(source.label)
    for name in choose(member.filename for member in archive.infolist() if not member.is_dir()):
        start = copy.size
        with archive.open(name) as stream:
            for block in blocks(source, "none", stream):
                copy.append(block)
        yield CopiedFile(source, f"/{name}", copy, start, copy.size - start)


def _untar(source: ByteSource, compression: str, choose: Callable[[Iterable[str]], list[str]]) -> list[ByteSource]:
    copy = TemporaryCopy(source.label)
    source.start_last_pass()
    with source.open() as stream:
        for block in blocks(source, compression, stream):
            copy.append(block)
            check_unpacked(source, copy.size, stream.tell())
    copy.file.seek(0)
    with _damage_reported(source), tarfile.open(fileobj=copy.file, mode="r:") as archive:
        files = {member.name.removeprefix("./"): member for member in archive if member.isfile()}
        # tarfile takes a cut or damaged header for the archive's end.
        if os.pread(copy.file.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("its end marker is missing")
        if any(files[name].issparse() for name in choose(files)):
            raise tarfile.ReadError("a list in it has holes")
    return [CopiedFile(source, f"/{name}", copy, files[name].offset_data, files[name].size) for name in choose(files)]
