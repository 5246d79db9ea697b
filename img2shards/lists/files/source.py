"""The bytes of one list file, on disk or in a pipe, and what identifies them."""

import contextlib
import hashlib
import io
import os
import select
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any

from img2shards.errors import Img2ShardsError, ListError, StorageError
from img2shards.storage.remote import Cursor

FINGERPRINT_BYTES = 64 << 10
_POLL_SECONDS = 0.05

ReadAt = Callable[[int, int], bytes]
"""From a count and a position to at most so many bytes, as os.pread."""


class ListClosed(Img2ShardsError):
    """The run ended while its list was being read. It is no ListError, since nothing is wrong with the list."""


@dataclass(frozen=True)
class ListFile:
    """One file of a list, as job.json records it."""

    location: str
    """An absolute path, a URL without its secrets, "<stdin>" or "<table>"."""
    size: int | None
    """Bytes; rows for a table; None for a pipe."""
    fingerprint: str
    """A cheap identity of the content, which survives a move."""
    version: str | None
    """The modification time or the ETag."""


class ByteSource:
    """Bytes that can be read from their start, as often as it takes to detect their layout."""

    label: str
    """The name for messages. Its ending hints at the format."""
    location: str
    size: int
    version: str | None = None
    rereadable = True
    read_size = 1 << 20
    """How much is worth asking for at once."""
    _last_pass: ListFile | None = None
    """What the file was when it was opened. None until the last pass."""
    _read_at: ReadAt

    @cached_property
    def identity(self) -> ListFile:
        with self.open() as stream:
            return ListFile(self.location, self.size, fingerprint(stream, self.size), self.version)

    def open(self) -> IO[bytes]:
        """A reader that raises our own errors, never OSError, so that a decoder's can be told from the disk's."""
        return io.BufferedReader(_SourceCursor(self, self._read_at))

    def start(self) -> bytes:
        """Enough of the first bytes to tell the format by."""
        with self.open() as stream:
            return stream.read(64)

    def close(self) -> None:
        """From any thread, end a read that would wait for ever."""

    def make_seekable(self) -> None:
        """Get ready for a reader that jumps about, or makes several passes."""

    def start_last_pass(self) -> None:
        """Detection is over, and the rows that are read from now on go into shards."""
        self._last_pass = self.identity

    def replaced(self) -> ListError:
        return ListError(
            f"{self.label} was replaced while it was being read. Run the same command again: it goes on if the rows "
            "that are saved so far are the same in the new list."
        )


def fingerprint(stream: IO[bytes], size: int) -> str:
    digest = hashlib.sha256(b"%d\n" % size + stream.read(min(size, FINGERPRINT_BYTES)))
    if size > FINGERPRINT_BYTES:
        stream.seek(size - FINGERPRINT_BYTES)
        digest.update(stream.read(FINGERPRINT_BYTES))
    return digest.hexdigest()


@contextlib.contextmanager
def reading(label: str) -> Iterator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise ListError(f"{label} does not exist. Check --url_list.") from error
    except PermissionError as error:
        raise ListError(f"Not allowed to read {label}. Check its permissions.") from error
    except OSError as error:
        raise StorageError(f"Could not read {label}: {error.strerror or error}.") from error


class _SourceCursor(Cursor):
    """A position of its own in bytes that several readers may share."""

    def __init__(self, source: ByteSource, read_at: ReadAt) -> None:
        super().__init__(source.size)
        self._source, self._read_at = source, read_at

    def readinto(self, buffer: Any) -> int:
        with reading(self._source.label):
            data = self._read_at(len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class TemporaryCopy:
    """A file with no name, which even a killed run cannot leave behind."""

    def __init__(self, label: str) -> None:
        self.file, self.size, self._label = tempfile.TemporaryFile(), 0, label  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def append(self, data: bytes) -> None:
        with reading(f"{self._label} into a temporary file"):
            self.size += self.file.write(data)
            self.file.flush()


class CopiedFile(ByteSource):
    """A stretch of a temporary copy: a member of an archive, a sheet as text, or a download."""

    def __init__(self, origin: ByteSource, name: str, copy: TemporaryCopy, start: int, size: int) -> None:
        self.label, self.location, self.size = origin.label + name, origin.location + name, size
        self.version, self.rereadable = origin.version, origin.rereadable
        self._read_at = lambda count, at: os.pread(copy.file.fileno(), max(min(count, size - at), 0), start + at)


class LocalFile(ByteSource):
    """What is appended to the file during a run is left to the next run. Any other change stops this one."""

    def __init__(self, path: str) -> None:
        with reading(path):
            status = os.stat(path)
        self.label, self.location = path, os.path.abspath(path)
        self.size, self.version = status.st_size, str(status.st_mtime_ns)

    def open(self) -> IO[bytes]:
        # A reader keeps its descriptor, so that the file may be moved meanwhile.
        with reading(self.label):
            descriptor = os.open(self.location, os.O_RDONLY)
        weakref.finalize(cursor := _SourceCursor(self, partial(self._read_from, descriptor)), os.close, descriptor)
        return io.BufferedReader(cursor)

    def _read_from(self, descriptor: int, count: int, at: int) -> bytes:
        data = os.pread(descriptor, max(min(count, self.size - at), 0), at)
        if self._last_pass and str((status := os.fstat(descriptor)).st_mtime_ns) != self.version:
            now = io.BufferedReader(_SourceCursor(self, partial(os.pread, descriptor)))
            if status.st_size <= self.size or fingerprint(now, self.size) != self._last_pass.fingerprint:
                raise self.replaced()
        return data


class PipeSource(ByteSource):
    """Standard input or a named pipe. What detection reads is kept, and replayed to the next reader."""

    rereadable = False

    def __init__(self, label: str, stream: IO[bytes]) -> None:
        self.label, self.location, self.size, self._stream = label, "<stdin>", 0, stream
        self._kept, self._taken, self._closed = TemporaryCopy(label), 0, threading.Event()
        self._read_at = self._replay

    @cached_property
    def identity(self) -> ListFile:
        with self.open() as stream:
            return ListFile(self.location, None, hashlib.sha256(stream.read(FINGERPRINT_BYTES)).hexdigest(), None)

    def make_seekable(self) -> None:
        with self.open() as stream:
            deque(iter(partial(stream.read, self.read_size), b""), maxlen=0)
        self.size = self._taken

    def close(self) -> None:
        self._closed.set()

    def _replay(self, count: int, at: int) -> bytes:
        if at < self._kept.size:
            return os.pread(self._kept.file.fileno(), count, at)
        if at < self._taken:
            raise ListError(f"{self.label} can be read only once. Save the list to a file.")
        # Nothing can interrupt a blocked read, so this waits for data in short spells.
        while isinstance(self._stream, io.FileIO) and not select.select([self._stream], [], [], _POLL_SECONDS)[0]:
            if self._closed.is_set():
                raise ListClosed(f"{self.label} was closed while it was being read.")
        self._taken += len(data := self._stream.read(count))
        if not self._last_pass:
            self._kept.append(data)
        return data
