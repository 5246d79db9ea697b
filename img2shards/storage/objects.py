"""A folder on an object store. It has no rename, so only finished files are ever uploaded."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from img2shards.errors import Img2ShardsError, UsageError
from img2shards.machine import ordered_map
from img2shards.storage import remote
from img2shards.storage.interface import Listing, Storage
from img2shards.storage.retry import retrying, s3_code

T = TypeVar("T")


_REMOVALS_AT_ONCE = 10
PART_SIZE = 16 << 20
"""A file of twice this size or more goes up to S3 in parts."""
_PARTS_AT_ONCE = 4
_UPLOAD_SECONDS = 120
_SLOWEST_UPLOAD = 50_000  # Bytes a second.


class ObjectStorage(Storage):
    """Works through the calls that every fsspec file system has."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self.location = remote.redact(url).rstrip("/")
        self._connect = partial(remote.connect, url, storage_options)
        filesystem, root = self._connect()
        self._filesystems = {os.getpid(): filesystem}
        self._root = root.rstrip("/")
        self._allowed_verbs: set[str] = set()

    @property
    def _filesystem(self) -> Any:
        """A forked child gets its own."""
        if os.getpid() not in self._filesystems:
            self._filesystems[os.getpid()], _ = self._connect()
        return self._filesystems[os.getpid()]

    def list(self, folder: str = "") -> Listing:
        try:
            return self._list(folder)
        except FileNotFoundError:
            return {}

    def exists(self, name: str) -> bool:
        try:
            self._size(name)
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str) -> bytes | None:
        try:
            return self._request("read", name, lambda: self.cat_file(name))
        except FileNotFoundError:
            return None

    def open(self, name: str, *, sequential: bool = True) -> BinaryIO:
        label, buffer_size = f"{self.location}/{name}", 8 << 20 if sequential else 64 << 10
        return remote.open_object(self, name, self._size(name), label, buffer_size)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self._request("read", name, lambda: remote.whole_range(self, name, start, stop))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Make one attempt at a file's bytes, or at a range of them. Every read comes here."""
        return bytes(self._filesystem.cat_file(self._path(path), start=start, end=end))

    def publish(self, finished: Path, name: str, *, exclusive: bool = False) -> None:
        try:
            # Some stores ignore a conditional write, so look first.
            if exclusive and self.exists(name):
                raise FileExistsError(name)
            self._request("write", name, lambda: self._upload(finished, self._path(name), exclusive))
        except FileExistsError:
            # An earlier attempt of ours may have landed while its reply was lost.
            with self.open(name) as theirs, finished.open("rb") as ours:
                if _sha256(theirs) != _sha256(ours):
                    raise
        except FileNotFoundError as error:
            raise UsageError(f"Cannot write {self.location}/{name}: {error}. Create the bucket first.") from error

    def remove(self, names: Iterable[str]) -> None:
        deque(ordered_map(self._remove, names, _REMOVALS_AT_ONCE), maxlen=0)

    def _list(self, folder: str) -> Listing:
        path = self._path(folder)
        self._filesystem.invalidate_cache()
        return {
            name.rpartition("/")[2]: None if entry["type"] == "directory" else int(entry["size"])
            for entry in self._request("list", folder, lambda: self._filesystem.ls(path, detail=True))
            if (name := entry["name"].rstrip("/")).strip("/") != path.strip("/")
        }

    def _size(self, name: str) -> int:
        self._filesystem.invalidate_cache(self._path(name))
        return int(self._request("read", name, lambda: self._filesystem.size(self._path(name))))

    def _upload(self, finished: Path, path: str, exclusive: bool) -> None:
        self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        # fsspec's conditional write holds the file in memory, which is too much for a tar.
        if exclusive and finished.stat().st_size < 16 << 20:
            self._filesystem.pipe_file(path, finished.read_bytes(), mode="create")
        else:
            self._filesystem.put_file(str(finished), path)

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request("remove", name, lambda: self._filesystem.rm_file(self._path(name)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _request(self, verb: str, name: str, call: Callable[[], T]) -> T:
        result = retrying(call, f"{verb} {self.location}/{name}", allowed_before=verb in self._allowed_verbs)
        self._allowed_verbs.add(verb)
        return result


def _sha256(file: Any) -> bytes:
    return hashlib.file_digest(file, "sha256").digest()


class S3Storage(ObjectStorage):
    """Adds listings by page, conditional writes, and uploads in parts."""

    def publish(self, finished: Path, name: str, *, exclusive: bool = False) -> None:
        in_parts = finished.stat().st_size >= 2 * PART_SIZE
        try:
            super().publish(finished, name, exclusive=exclusive)
        finally:
            # Even after a success: a request whose reply was lost leaves an upload that the client never heard of.
            if in_parts:
                self.recover(name)

    def recover(self, name: str) -> None:
        # Parts of a killed upload are invisible but billed. Not every key may list them, and no data hangs on it.
        with suppress(OSError, Img2ShardsError):
            self._request("abort the uploads of", name, lambda: self._abort_uploads(name))

    def _list(self, folder: str) -> Listing:
        """A big folder has a thousand pages. A failure repeats only one, and only names and sizes are kept."""
        bucket, key, _ = self._filesystem.split_path(self._path(folder))
        prefix = key and f"{key}/"
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **self._filesystem.req_kw}
        sizes: Listing = {}
        while True:
            page = self._request("list", folder, lambda: self._filesystem.call_s3("list_objects_v2", **query))
            sizes |= {each["Prefix"][len(prefix) : -1]: None for each in page.get("CommonPrefixes", ())}
            sizes |= {each["Key"][len(prefix) :]: each["Size"] for each in page.get("Contents", ())}
            if not page.get("IsTruncated"):
                sizes.pop("", None)  # A web console's stand-in for the folder itself.
                return sizes
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _upload(self, finished: Path, path: str, exclusive: bool) -> None:
        # The client's own timeout covers only replies, so a store that stops reading would hold it for ever.
        timeout = _UPLOAD_SECONDS + finished.stat().st_size / _SLOWEST_UPLOAD
        mode = "create" if exclusive else "overwrite"
        try:
            self._filesystem.put_file(
                str(finished), path, chunksize=PART_SIZE, max_concurrency=_PARTS_AT_ONCE, timeout=timeout, mode=mode
            )
        except OSError as error:
            code = s3_code(error)
            if code == "PreconditionFailed":
                raise FileExistsError(path) from error
            if code == "NoSuchUpload":
                raise OSError("the multipart upload was lost") from error
            if not (code == "NotImplemented" and exclusive):
                raise
            self._upload(finished, path, exclusive=False)

    def _abort_uploads(self, name: str) -> None:
        bucket, key, _ = self._filesystem.split_path(self._path(name))
        try:
            uploads = self._filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", ())
        except OSError as error:
            if s3_code(error) == "NotImplemented":
                return
            raise
        for upload in (each for each in uploads if each["Key"] == key):
            with suppress(FileNotFoundError):
                self._filesystem.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])
