"""An output folder on an object store. It has no rename, so only finished files are ever uploaded."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from img2shards.errors import Img2ShardsError, UsageError
from img2shards.storage import remote
from img2shards.threads import ordered_map

T = TypeVar("T")

PART_SIZE = 16 << 20
"""On S3, a file of twice this size or more goes up in parts."""
_PARTS_AT_ONCE = 4
_REMOVALS_AT_ONCE = 10
_UPLOAD_SECONDS = 120
_SLOWEST_UPLOAD = 50_000  # Bytes a second.


class ObjectStorage:
    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self.location = remote.redact(url).rstrip("/")
        self._connect = partial(remote.connect, url, storage_options)
        filesystem, root = self._connect()
        self._filesystems = {os.getpid(): filesystem}
        self._root = root.rstrip("/")
        self._is_s3 = hasattr(filesystem, "call_s3")

    @property
    def _filesystem(self) -> Any:
        """A forked child gets its own. It keeps the parent's alive, since closing it would disturb their sockets."""
        if os.getpid() not in self._filesystems:
            self._filesystems[os.getpid()], _ = self._connect()
        return self._filesystems[os.getpid()]

    def list(self, folder: str = "") -> dict[str, int | None]:
        try:
            return self._list_by_pages(folder) if self._is_s3 else self._list_at_once(folder)
        except FileNotFoundError:
            return {}

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._retrying("read", name, lambda: self._filesystem.cat_file(self._path(name))))
        except FileNotFoundError:
            return None

    def open(self, name: str, *, sequential: bool = True) -> BinaryIO:
        path = self._path(name)
        self._filesystem.invalidate_cache(path)
        size = self._retrying("read", name, lambda: self._filesystem.size(path))
        buffer_size = 8 << 20 if sequential else 64 << 10
        return remote.open_object(self._filesystem, path, size, f"{self.location}/{name}", buffer_size)

    def publish(self, finished: Path, name: str, *, exclusive: bool = False) -> None:
        size, upload = finished.stat().st_size, self._create if exclusive else self._upload
        try:
            self._retrying("write", name, lambda: upload(finished, self._prepared_path(name)))
        except FileExistsError:
            # An earlier attempt of ours may have landed while its reply was lost.
            if self.read(name) != finished.read_bytes():
                raise
        except FileNotFoundError as error:
            raise UsageError(f"Cannot write {self.location}/{name}: {error}. Create the bucket first.") from error
        finally:
            # Even after a success: a request whose reply was lost leaves an upload that the client never heard of.
            if size >= 2 * PART_SIZE:
                self.recover(name)

    def remove(self, names: Iterable[str]) -> None:
        deque(ordered_map(self._remove, names, _REMOVALS_AT_ONCE), maxlen=0)

    def recover(self, name: str) -> None:
        # Parts of a killed upload are invisible but billed. Not every key may list them, and no data hangs on it.
        if self._is_s3:
            with suppress(OSError, Img2ShardsError):
                self._retrying("abort the uploads of", name, lambda: self._abort_uploads(name))

    def _list_at_once(self, folder: str) -> dict[str, int | None]:
        path = self._path(folder)
        self._filesystem.invalidate_cache()
        return {
            name.rpartition("/")[2]: None if entry["type"] == "directory" else int(entry["size"])
            for entry in self._retrying("list", folder, lambda: self._filesystem.ls(path, detail=True))
            if (name := entry["name"].rstrip("/")).strip("/") != path.strip("/")
        }

    def _list_by_pages(self, folder: str) -> dict[str, int | None]:
        """A big folder has a thousand pages. A failure repeats only one, and only names and sizes are kept."""
        bucket, key, _ = self._filesystem.split_path(self._path(folder))
        prefix = key and f"{key}/"
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **self._filesystem.req_kw}
        sizes: dict[str, int | None] = {}
        while True:
            page = self._retrying("list", folder, lambda: self._filesystem.call_s3("list_objects_v2", **query))
            sizes |= {each["Prefix"][len(prefix) : -1]: None for each in page.get("CommonPrefixes", ())}
            sizes |= {each["Key"][len(prefix) :]: each["Size"] for each in page.get("Contents", ())}
            if not page.get("IsTruncated"):
                sizes.pop("", None)  # A console's stand-in for the folder itself.
                return sizes
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _upload(self, finished: Path, path: str) -> None:
        if not self._is_s3:
            self._filesystem.put_file(str(finished), path)
            return
        # The client's own timeout covers only replies, so a store that stops reading would hold it for ever.
        timeout = _UPLOAD_SECONDS + finished.stat().st_size / _SLOWEST_UPLOAD
        try:
            self._filesystem.put_file(
                str(finished), path, chunksize=PART_SIZE, max_concurrency=_PARTS_AT_ONCE, timeout=timeout
            )
        except FileNotFoundError as error:
            if remote.error_code(error) != "NoSuchUpload":
                raise
            raise OSError("the multipart upload was lost") from error

    def _create(self, finished: Path, path: str) -> None:
        # Some stores ignore the conditional write, and some refuse it.
        self._filesystem.invalidate_cache(path)
        with suppress(FileNotFoundError):
            self._filesystem.cat_file(path)
            raise FileExistsError(path)
        try:
            self._filesystem.pipe_file(path, finished.read_bytes(), mode="create")
        except OSError as error:
            if remote.error_code(error) != "NotImplemented":
                raise
            self._upload(finished, path)

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._retrying("remove", name, lambda: self._filesystem.rm_file(self._path(name)))

    def _abort_uploads(self, name: str) -> None:
        bucket, key, _ = self._filesystem.split_path(self._path(name))
        try:
            uploads = self._filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", ())
        except OSError as error:
            if remote.error_code(error) == "NotImplemented":
                return
            raise
        for upload in (each for each in uploads if each["Key"] == key):
            with suppress(FileNotFoundError):
                self._filesystem.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _prepared_path(self, name: str) -> str:
        path = self._path(name)
        if not self._is_s3:
            self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _retrying(self, verb: str, name: str, call: Callable[[], T]) -> T:
        return remote.retrying(call, f"{verb} {self.location}/{name}")
