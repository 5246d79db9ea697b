"""Unpack the lists in a zip or tar archive into one temporary file. No name in an archive ever becomes a path."""

import io
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import IO

from img2shards.errors import ListError
from img2shards.lists.files.compression import blocks, detect_compression
from img2shards.lists.files.source import ByteSource, ListFile, SharedCursor, fingerprint, reading, temporary_file

ZIP_SIGNATURE = b"PK\x03\x04"
_FREE_BYTES, _MOST_RATIO = 100_000_000, 200
"""Real lists shrink to between a third and a twentieth."""


class UnpackedFile(ByteSource):
    """A stretch of a temporary file, made from the `packed` one."""

    size: int

    def __init__(self, packed: ByteSource, label: str, file: IO[bytes], offset: int, size: int) -> None:
        self.label, self.size, self.rereadable = label, size, packed.rereadable
        self._packed, self._file, self._offset = packed, file, offset

    def identify(self) -> ListFile:
        packed = self._packed.identity
        location = packed.location + self.label.removeprefix(self._packed.label)
        return ListFile(location, self.size, fingerprint(self, self.size), packed.version)

    def open(self) -> IO[bytes]:
        def read_at(count: int, at: int) -> bytes:
            return os.pread(self._file.fileno(), max(min(count, self.size - at), 0), self._offset + at)

        return io.BufferedReader(SharedCursor(read_at, self, lambda: None))


def unpack(source: ByteSource, wanted: Callable[[str], bool]) -> list[ByteSource] | None:
    """The members whose names are wanted, or None if this is no archive. A workbook is none."""
    start = source.start()
    if start.startswith(ZIP_SIGNATURE):
        with opened_zip(source) as archive:
            return None if "xl/workbook.xml" in archive.namelist() else _unzip(source, archive, wanted)
    compression = detect_compression(start)
    with source.open() as stream, closing(blocks(source, compression, stream)) as pieces:
        header = stream.read(tarfile.BLOCKSIZE) if compression == "none" else next(pieces, b"")
    return _untar(source, compression, wanted) if header.startswith((b"ustar\0", b"ustar  \0"), 257) else None


def unpack_limit(source: ByteSource) -> Callable[..., None]:
    """A check of how much has been unpacked, against the whole source or the part of it that was read."""

    def check(unpacked: int, packed: int | None = None) -> None:
        if unpacked > _FREE_BYTES + _MOST_RATIO * (packed or source.size or 0):
            raise ListError(
                f"{source.label} unpacks to more than the limit: {_FREE_BYTES // 10**6} MB plus {_MOST_RATIO} times "
                "its own size. If you trust it, unpack it yourself, or save it as CSV, and name the result."
            )

    return check


@contextmanager
def opened_zip(source: ByteSource) -> Iterator[zipfile.ZipFile]:
    source.make_seekable()
    try:
        with source.open() as stream, zipfile.ZipFile(stream) as archive:
            # zipfile gives no more of a member than its declared size.
            unpack_limit(source)(sum(member.file_size for member in archive.infolist()))
            yield archive
    except (zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise _damaged(source, error) from error


def _unzip(source: ByteSource, archive: zipfile.ZipFile, wanted: Callable[[str], bool]) -> list[ByteSource]:
    copy = temporary_file(source)
    files: list[ByteSource] = []
    for member in archive.infolist():
        if not member.is_dir() and wanted(member.filename):
            try:
                stream = archive.open(member)
            except RuntimeError as error:  # A password, or a method such as Deflate64.
                raise ListError(
                    f"{member.filename} in {source.label} is encrypted, or packed in a way that Python cannot read. "
                    "Unpack it yourself."
                ) from error
            with stream, reading(f"{source.label} into a temporary file"):
                offset = copy.tell()
                shutil.copyfileobj(stream, copy)
                copy.flush()
            files.append(UnpackedFile(source, f"{source.label}/{member.filename}", copy, offset, copy.tell() - offset))
    return files


def _untar(source: ByteSource, compression: str, wanted: Callable[[str], bool]) -> list[ByteSource]:
    copy, limit = temporary_file(source), unpack_limit(source)
    source.start_last_pass()
    with source.open() as stream, reading(f"{source.label} into a temporary file"):
        for block in blocks(source, compression, stream):
            copy.write(block)
            limit(copy.tell(), stream.tell())
        copy.seek(0)
    try:
        with tarfile.open(fileobj=copy, mode="r:") as archive:
            members = [member for member in archive if member.isfile() and wanted(member.name)]
            # tarfile takes a cut or damaged header for the archive's end.
            if os.pread(copy.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("its end marker is missing")
            if any(member.issparse() for member in members):
                raise tarfile.ReadError("a list in it has holes")
    except tarfile.TarError as error:
        raise _damaged(source, error) from error
    return [
        UnpackedFile(source, f"{source.label}/{member.name.removeprefix('./')}", copy, member.offset_data, member.size)
        for member in members
    ]


def _damaged(source: ByteSource, error: Exception) -> ListError:
    return ListError(f"{source.label} is cut short or damaged: {error}. Copy or download it again.")
