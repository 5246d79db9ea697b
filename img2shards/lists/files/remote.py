"""List files behind an fsspec URL."""

import re
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit

from img2shards.errors import ListError
from img2shards.lists.files.source import (
    FINGERPRINT_BYTES,
    ByteSource,
    CopiedFile,
    TemporaryCopy,
)
from img2shards.storage import remote
from img2shards.storage.retry import retrying

T = TypeVar("T")

_VERSION_FIELDS = ("ETag", "etag", "blob_id", "mtime", "LastModified", "Last-Modified", "updated", "created")


class RemoteFile(ByteSource):
    """Each range is a request of its own, so each is followed by a look at whether the file is still the same."""

    read_size = 8 << 20
    _jumps = False
    _pinned: tuple[int, str | None] | None = None
    """The size and the version at the start of the last pass."""

    def __init__(self, filesystem: Any, path: str, url: str, details: Mapping[str, Any]) -> None:
        self._filesystem, self._path = filesystem, path
        self.label = self.location = remote.redact(url)
        self.size = details.get("size") or 0
        self.version = next((str(details[name]) for name in _VERSION_FIELDS if details.get(name)), None)

    def open(self) -> IO[bytes]:
        # Reading far ahead saves requests on one long pass, but is wasted on a reader that jumps about.
        ahead = self.read_size if self._pinned and not self._jumps else FINGERPRINT_BYTES
        return remote.open_object(self, self._path, self.size, self.label, ahead)

    def make_seekable(self) -> None:
        self._jumps = True

    def cat_file(self, path: str, start: int, end: int) -> Any:
        """The one call that `open_object` makes of a file system."""
        try:
            data = _with_true_errors(lambda: self._filesystem.cat_file(path, start=start, end=end), self.label)
        except OSError as error:
            # Only a file that has become shorter lacks the range.
            if re.search(r"HTTP 416|not satisfiable", str(error)):
                raise self.replaced() from error
            raise
        if self._pinned and self._pinned != ((now := self._as_it_is_now()).size, now.version):
            raise self.replaced()
        return data

    def start_last_pass(self) -> None:
        # Some stores spell a version one way in a listing and another for one file, so the content has the last word.
        now = self._as_it_is_now()
        if (now.size, now.version) != (
            self.size,
            self.version,
        ) and now.identity.fingerprint != self.identity.fingerprint:
            raise self.replaced()
        self._pinned = self._pinned or (now.size, now.version)

    def _as_it_is_now(self) -> "RemoteFile":
        self._filesystem.invalidate_cache(self._path)
        details = _ask(lambda: self._filesystem.info(self._path), self.label)
        return RemoteFile(
            self._filesystem, self._path, self.label, {**details, "size": details.get("size") or self.size}
        )


def _from_web(file: RemoteFile, filesystem: Any, path: str) -> ByteSource:
    """A plain web server may know neither a file's size, nor its version, nor ranges. Then the file is copied."""

    def serves_ranges() -> bool:
        headers = {**filesystem.kwargs.get("headers", {}), "Range": "bytes=0-0"}
        with filesystem.open(path, block_size=0, size=file.size, headers=headers) as stream:
            return len(stream.read(2) + stream.read(1)) == 1

    def download() -> ByteSource:
        filesystem.get_file(path, (copy := TemporaryCopy(file.label)).file, chunk_size=1 << 20)
        copy.file.flush()
        return CopiedFile(file, "", copy, 0, copy.file.tell())

    return file if file.size and file.version and _ask(serves_ranges, file.label) else _ask(download, file.label)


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

    def listing(self, pattern: str = "") -> list[str] | None:
        """The URLs of the files in the folder or glob, or of a pattern's below it. None if this is one file."""
        filesystem, path = self._filesystem, self._path.rstrip("/") + pattern if pattern else self._path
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

    def file(self, url: str) -> ByteSource:
        details = self._details[url]
        path = details["name"]
        if details.get("size") is None and url != self._url:
            details = _ask(lambda: self._filesystem.info(path), remote.redact(url))
        file = RemoteFile(self._filesystem, path, url, details)
        return _from_web(file, self._filesystem, path) if self._web else file

    def _url_of(self, path: str) -> str:
        if self._web:
            return path
        # Keep the user's spelling of the protocol and host, which fsspec drops from paths.
        spelled, inner = self._url.rstrip("/"), self._path.strip("/")
        if inner and spelled.endswith(inner):
            return spelled.removesuffix(inner) + path.lstrip("/")
        return str(self._filesystem.unstrip_protocol(path))
