"""The bytes of one list file, on disk or in a pipe, and what identifies them."""

import contextlib
import hashlib
import io
import os
import select
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

from img2shards.errors import Img2ShardsError, ListError, StorageError
from img2shards.storage.remote import Cursor

FINGERPRINT_BYTES = 64 << 10
_POLL_SECONDS = 0.05


class ListClosed(Img2ShardsError):
    """The run ended while its list was being read. It is no ListError, since nothing is wrong with the list."""

    def __init__(self, label: str) -> None:
        super().__init__(f"{label} was closed while it was being read.")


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
    size: int | None
    rereadable = True
    read_size = 1 << 20
    """How much is worth asking for at once."""

    @cached_property
    def identity(self) -> ListFile:
        return self.identify()

    def identify(self) -> ListFile:
        raise NotImplementedError

    def open(self) -> IO[bytes]:
        """A reader that raises StorageError, never OSError, so decoders' errors can be told from the disk's."""
        raise NotImplementedError

    def start(self) -> bytes:
        """Enough of the first bytes to tell the format by."""
        with self.open() as stream:
            return stream.read(64)

    def close(self) -> None:
        """From any thread, end a read that would wait for ever."""

    def make_seekable(self) -> None:
        """Get ready for a format that cannot be read in one pass."""

    def start_last_pass(self) -> None:
        """Detection is over, and the next reader will go through all the bytes."""


def fingerprint(source: ByteSource, size: int) -> str:
    with source.open() as stream:
        digest = hashlib.sha256(b"%d\n" % size + stream.read(FINGERPRINT_BYTES))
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


def temporary_file(owner: object) -> IO[bytes]:
    """A file with no name, which even a killed run cannot leave behind. It lives as long as `owner`."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class SharedCursor(Cursor):
    """A position of its own in bytes that several readers may share."""

    def __init__(self, read_at: Callable[[int, int], bytes], source: ByteSource, close: Callable[[], None]) -> None:
        super().__init__(source.size or 0)
        self._read_at, self._source, self._close = read_at, source, close

    def readinto(self, buffer: Any) -> int:
        with reading(self._source.label):
            data = self._read_at(len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if not self.closed:
            self._close()
        super().close()


def open_descriptor(source: ByteSource, descriptor: int) -> IO[bytes]:
    """A reader that owns the descriptor."""
    return io.BufferedReader(
        SharedCursor(lambda count, at: os.pread(descriptor, count, at), source, lambda: os.close(descriptor))
    )


class LocalFile(ByteSource):
    def __init__(self, path: str) -> None:
        self.label, self._path = path, os.path.abspath(path)
        with reading(path):
            self._status = os.stat(path)
        self.size = self._status.st_size

    def identify(self) -> ListFile:
        size = self._status.st_size
        return ListFile(self._path, size, fingerprint(self, size), str(self._status.st_mtime_ns))

    def open(self) -> IO[bytes]:
        with reading(self.label):
            return open_descriptor(self, os.open(self._path, os.O_RDONLY))


class PipeSource(ByteSource):
    """Standard input or a named pipe. What detection reads is kept, and replayed to the next reader."""

    rereadable = False

    def __init__(self, label: str, stream: IO[bytes]) -> None:
        self.label, self.size, self._stream = label, None, stream
        self._kept = bytearray()
        self._last_pass = False
        self._closed = threading.Event()
        self._copy: IO[bytes] | None = None

    def identify(self) -> ListFile:
        with self.open() as stream:
            return ListFile("<stdin>", None, hashlib.sha256(stream.read(FINGERPRINT_BYTES)).hexdigest(), None)

    def open(self) -> IO[bytes]:
        if self._copy is not None:
            return open_descriptor(self, os.dup(self._copy.fileno()))
        return io.BufferedReader(SharedCursor(self._read_at, self, lambda: None))

    def make_seekable(self) -> None:
        if self._copy is None:
            with reading(f"{self.label} into a temporary file"):
                copy = temporary_file(self)
                copy.write(self._kept)
                copy.writelines(iter(lambda: self._take(self.read_size), b""))
                copy.flush()
            self._copy, self.size = copy, copy.tell()

    def start_last_pass(self) -> None:
        if self._last_pass:
            raise ListError(f"{self.label} can be read only once. Save the list to a file.")
        self._last_pass = True

    def _read_at(self, count: int, position: int) -> bytes:
        if position < len(self._kept):
            return bytes(self._kept[position : position + count])
        data = self._take(count)
        if not self._last_pass:
            self._kept += data
        return data

    def close(self) -> None:
        self._closed.set()

    def _take(self, count: int) -> bytes:
        """Nothing can interrupt a blocked read, so this waits for data in short spells."""
        while not self._closed.is_set():
            if not isinstance(self._stream, io.FileIO) or select.select([self._stream], [], [], _POLL_SECONDS)[0]:
                return self._stream.read(count)
        raise ListClosed(self.label)
