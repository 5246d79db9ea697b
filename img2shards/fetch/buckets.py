"""Rows that name an object in S3 or Google Cloud Storage, which is read with the user's own credentials."""

import asyncio
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from img2shards.errors import AccessError, UsageError
from img2shards.fetch.body import Body
from img2shards.fetch.caps import Rate
from img2shards.fetch.failures import TOO_LARGE, RowError, for_status
from img2shards.fetch.scheduling.records import Attempt
from img2shards.fetch.urls import ObjectUrl
from img2shards.options.fetch import FetchOptions
from img2shards.storage import remote
from img2shards.storage.retry import http_status, is_denied, retrying, s3_code

_AT_ONCE = 64
_PIECE = 1 << 20
_REFUSED_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "RequestTimeTooSkewed"}
_PAST_THE_END = 416


class BucketReader:
    def __init__(self, options: FetchOptions, storage_options: Mapping[str, Any] | None, bandwidth: Rate | None):
        self._options, self._storage_options, self._bandwidth = options, storage_options or {}, bandwidth
        self._threads = ThreadPoolExecutor(_AT_ONCE, "bucket")
        self._connecting = threading.Lock()
        self._filesystems: dict[str, Any] = {}
        self._answered: set[str] = set()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def read(self, url: ObjectUrl, body: Body, attempt: Attempt) -> None:
        """Bad credentials and a store out of reach are faults of the run, since they say nothing of the row."""

        async def call(method: str, **arguments: int) -> Any:
            loop = asyncio.get_running_loop()
            attempt.status, result = await loop.run_in_executor(self._threads, self._call, url, method, arguments)
            if attempt.status not in (200, _PAST_THE_END):
                raise RowError(for_status(attempt.status))
            return result

        # Most images are smaller than one piece, and so take one request.
        size = None
        while size is None or body.size < size:
            body.write(piece := await call("cat_file", start=body.size, end=body.size + _PIECE))
            attempt.received += len(piece)
            if self._bandwidth:
                await asyncio.sleep(self._bandwidth.take(len(piece), on_credit=True))
            size = body.size if len(piece) != _PIECE else size or int((await call("info"))["size"])
            if max(size, body.size) > self._options.max_download_size:
                raise RowError(TOO_LARGE)

    def _call(self, url: ObjectUrl, method: str, arguments: dict[str, int]) -> tuple[int, Any]:
        """The status of the store's answer about this object, and its result."""

        def once() -> tuple[int, Any]:
            call = getattr(self._filesystem(url.scheme), method)
            try:
                result = call(f"{url.bucket}/{url.key}", timeout=self._options.attempt_seconds, **arguments)
            except Exception as error:  # Each store's client has an exception tree of its own.
                if status := _status_of_object(error):
                    return status, b""
                raise
            self._answered.add(url.scheme)
            return 200, result

        try:
            return retrying(once, f"read images from {url.host}", allowed_before=url.scheme in self._answered)
        except AccessError as error:  # It would be taken for the output folder's, whose access may come back.
            raise UsageError(str(error)) from error

    def _filesystem(self, scheme: str) -> Any:
        with self._connecting:
            if scheme not in self._filesystems:
                settings = dict(self._storage_options)
                if scheme == "s3":
                    settings["config_kwargs"] = {"max_pool_connections": _AT_ONCE} | settings.get("config_kwargs", {})
                self._filesystems[scheme], _ = remote.connect(f"{scheme}://", settings)
            return self._filesystems[scheme]


def _status_of_object(error: Exception) -> int | None:
    """None if the error is about our credentials, our settings or the way to the store."""
    status = http_status(error) or (error.__cause__ and http_status(error.__cause__))
    if s3_code(error) in _REFUSED_KEYS or status == 401:
        return None
    if is_denied(error):
        # gcsfs keeps only the word of a 403.
        return 403 if status == 403 or str(error).startswith("Forbidden") else None
    return status or (404 if isinstance(error, FileNotFoundError) else None)
