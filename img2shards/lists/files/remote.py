"""List files behind an fsspec URL."""

import os
import re
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit

from img2shards.errors import ListError
from img2shards.lists.files.source import (
    FINGERPRINT_BYTES,
    ByteSource,
    ListFile,
    fingerprint,
    open_descriptor,
    temporary_file,
)
from img2shards.storage import remote
from img2shards.storage.retry import retrying

T = TypeVar("T")

_VERSION_FIELDS = ("ETag", "etag", "blob_id", "mtime", "LastModified", "Last-Modified", "updated", "created")


class RemoteFile(ByteSource):
    read_size = 8 << 20
    size: int
    _buffer_size = FINGERPRINT_BYTES
    _jumps = False

    def __init__(self, filesystem: Any, path: str, url: str, details: Mapping[str, Any]) -> None:
        self._filesystem, self._path = filesystem, path
        self.label, self.size = remote.redact(url), details.get("size") or 0
        self._version = next((str(details[name]) for name in _VERSION_FIELDS if details.get(name)), None)

    def identify(self) -> ListFile:
        return ListFile(self.label, self.size, fingerprint(self, self.size), self._version)

    def open(self) -> IO[bytes]:
        return remote.open_object(self, self._path, self.size, self.label, self._buffer_size)

    def cat_file(self, path: str, start: int, end: int) -> Any:
        """The one call that `open_object` makes of a file system."""
        return _with_true_errors(lambda: self._filesystem.cat_file(path, start=start, end=end), self.label)

    def make_seekable(self) -> None:
        self._jumps = True

    def start_last_pass(self) -> None:
        # Reading far ahead saves requests on one long pass, but is wasted on a reader that jumps about.
        if not self._jumps:
            self._buffer_size = self.read_size


class _WebFile(RemoteFile):
    """A file on a plain web server, which may know neither its size nor ranges."""

    _copy: IO[bytes] | None = None
    _probed = False

    def identify(self) -> ListFile:
        self.open().close()  # That settles the size.
        return super().identify()

    def open(self) -> IO[bytes]:
        if not self._probed and not (self.size and _ask(self._serves_ranges, self.label)):
            self._copy = _ask(self._download, self.label)
        self._probed = True
        return super().open() if self._copy is None else open_descriptor(self, os.dup(self._copy.fileno()))

    def _serves_ranges(self) -> bool:
        headers = {**self._filesystem.kwargs.get("headers", {}), "Range": "bytes=0-0"}
        with self._filesystem.open(self._path, block_size=0, size=self.size, headers=headers) as stream:
            return len(stream.read(2) + stream.read(1)) == 1

    def _download(self) -> IO[bytes]:
        copy = temporary_file(self)
        self._filesystem.get_file(self._path, copy, chunk_size=1 << 20)
        copy.flush()
        self.size = copy.tell()
        return copy


def _ask(call: Callable[[], T], label: str) -> T:
    return retrying(lambda: _with_true_errors(call, label), f"read {label}")


def _with_true_errors(call: Callable[[], T], label: str) -> T:
    """fsspec reports any failure of a web server, a 503 too, as a missing file, and repeats the URL's signature."""
    try:
        return call()
    except Exception as error:
        web = _is_web(label)
        cause = (error.__cause__ or error) if web and isinstance(error, FileNotFoundError) else error
        status = getattr(cause, "status", None) if web else None
        if isinstance(cause, FileNotFoundError) or status in (404, 410):
            raise ListError(f"{label} does not exist. Check --url_list.") from None
        if not web or isinstance(cause, TypeError):
            raise
        if status is None:
            raise OSError(getattr(cause, "strerror", None) or type(cause).__name__) from None
        raise (PermissionError if status in (401, 403) else OSError)(f"HTTP {status}") from None


def _is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


class RemoteLocation:
    """What a URL names: one file, or the files of a folder or glob."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._url, self._label, self._web = url, remote.redact(url), _is_web(url)
        settings = dict(storage_options or {})
        if self._web:
            # Ranges count stored bytes, and a signature holds only for the URL as it is spelled.
            settings["headers"] = {"Accept-Encoding": "identity", **settings.get("headers", {})}
            settings.setdefault("encoded", "?" in url and url.isascii() and " " not in url)
        self._filesystem, self._path = remote.connect(url, settings)
        self._details: dict[str, Mapping[str, Any]] = {}

    def listing(self) -> list[str] | None:
        """The URLs of the files in the folder or glob, or None if this is one file."""
        filesystem, path = self._filesystem, self._path
        if "*" in urlsplit(path).path if self._web else re.search(r"[*?[]", path):
            entries = list(_ask(lambda: filesystem.glob(path, detail=True), self._label).values())
        else:
            if not (self._web and path.endswith("/")):
                details = _ask(lambda: filesystem.info(path), self._label)
                if details["type"] != "directory":
                    self._details[self._url] = {**details, "name": path}
                    return None
            entries = _ask(lambda: filesystem.ls(path, detail=True), self._label)
        self._details = {self._url_of(entry["name"]): entry for entry in entries if entry["type"] == "file"}
        return list(self._details)

    def listing_below(self) -> list[str]:
        """The URLs of the files in the folder and all its subfolders."""
        entries = {} if self._web else _ask(lambda: self._filesystem.find(self._path, detail=True), self._label)
        self._details = {self._url_of(name): entry for name, entry in entries.items()}
        return list(self._details)

    def file(self, url: str) -> ByteSource:
        details = self._details[url]
        path = details["name"]
        if details.get("size") is None and url != self._url:
            details = _ask(lambda: self._filesystem.info(path), remote.redact(url))
        return (_WebFile if self._web else RemoteFile)(self._filesystem, path, url, details)

    def _url_of(self, path: str) -> str:
        if self._web:
            return path
        # Keep the user's spelling of the protocol and host, which fsspec drops from paths.
        spelled, inner = self._url.rstrip("/"), self._path.strip("/")
        if inner and spelled.endswith(inner):
            return spelled.removesuffix(inner) + path.lstrip("/")
        return str(self._filesystem.unstrip_protocol(path))
