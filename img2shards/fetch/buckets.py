"""Rows that name an object in S3 or Google Cloud Storage, which is read with the user's own credentials."""

import asyncio
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from img2shards.errors import AccessError, UsageError
from img2shards.fetch import failures
from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.caps import Rate
from img2shards.fetch.scheduling.work import Attempt
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure
from img2shards.storage import remote
from img2shards.storage.client_errors import http_status, is_denied, s3_code
from img2shards.storage.retry import retrying

NOT_ALLOWED = Failure("invalid_url", "An s3:// or gs:// URL needs --allow_bucket_urls")

_URL = re.compile(r"\s*(s3|gs)://([\w.-]{1,255})/([^\0-\x1f]*\S)\s*", re.IGNORECASE | re.ASCII)
_AT_ONCE = 64
_PIECE = 1 << 20
_REFUSED_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "RequestTimeTooSkewed"}
_PAST_THE_END = 416


class ObjectUrl(NamedTuple):
    scheme: str
    bucket: str
    key: str

    @property
    def host(self) -> str:
        """Limits go by this."""
        return f"{self.scheme}://{self.bucket}"


def parse(url: str) -> ObjectUrl | None:
    match = _URL.fullmatch(url)
    return ObjectUrl(match[1].lower(), match[2], match[3]) if match else None


class _Refusal(NamedTuple):
    """The store's answer about one object."""

    status: int


class Buckets:
    def __init__(
        self, options: FetchOptions, storage_options: Mapping[str, Any] | None, store: BodyStore, bandwidth: Rate | None
    ) -> None:
        self._options, self._storage_options = options, storage_options or {}
        self._store, self._bandwidth = store, bandwidth
        self._threads = ThreadPoolExecutor(_AT_ONCE, "bucket")
        self._connecting = threading.Lock()
        self._filesystems: dict[str, Any] = {}
        self._answered: set[str] = set()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def read(self, url: ObjectUrl, attempt: Attempt) -> Body | Failure:
        """Bad credentials and a store out of reach are raised, since they say nothing of the row."""
        body = Body(self._store)
        try:
            outcome = await self._fill(body, url, attempt)
        except BaseException:
            body.close()
            raise
        if outcome is None:
            return body
        body.close()
        if isinstance(outcome, Failure):
            return outcome
        attempt.status = outcome.status
        return failures.for_status(outcome.status)

    async def _fill(self, body: Body, url: ObjectUrl, attempt: Attempt) -> _Refusal | Failure | None:
        """Most images are smaller than one piece, and so take one request."""
        path, size = f"{url.bucket}/{url.key}", None
        while size is None or body.size < size:
            piece = await self._call(url, "cat_file", path, start=body.size, end=body.size + _PIECE)
            if isinstance(piece, _Refusal):
                return None if piece.status == _PAST_THE_END else piece
            body.write(piece)
            attempt.received += len(piece)
            if self._bandwidth:
                await asyncio.sleep(self._bandwidth.take(len(piece), on_credit=True))
            if len(piece) != _PIECE:
                size = body.size
            elif size is None:
                if isinstance(info := await self._call(url, "info", path), _Refusal):
                    return info
                size = int(info["size"])
            if max(size, body.size) > self._options.max_download_size:
                return failures.TOO_LARGE
        return None

    async def _call(self, url: ObjectUrl, method: str, path: str, **arguments: int) -> Any:
        def once() -> Any:
            call: Callable[..., Any] = getattr(self._filesystem(url.scheme), method)
            try:
                result = call(path, timeout=self._options.attempt_seconds, **arguments)
            except Exception as error:  # Each store's client has an exception tree of its own.
                if (status := _status_of_object(error)) is None:
                    raise
                return _Refusal(status)
            self._answered.add(url.scheme)
            return result

        def repeated() -> Any:
            try:
                return retrying(once, f"read images from {url.host}", allowed_before=url.scheme in self._answered)
            except AccessError as error:  # It would be taken for the output folder's, whose access may come back.
                raise UsageError(str(error)) from error

        return await asyncio.get_running_loop().run_in_executor(self._threads, repeated)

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
