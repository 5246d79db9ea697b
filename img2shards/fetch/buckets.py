"""Rows that name an object in S3 or Google Cloud Storage, which is read with the user's own credentials."""

import asyncio
import re
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from time import monotonic
from typing import Any

from img2shards.errors import AccessError, UsageError
from img2shards.fetch.body import PIECE, Body
from img2shards.fetch.caps import Rate
from img2shards.fetch.failures import TOO_LARGE, for_status
from img2shards.fetch.scheduling.records import Attempt
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure
from img2shards.storage import remote
from img2shards.storage.retry import retrying, status_of_object

OBJECT_URL = re.compile(r"\s*(s3|gs)://([\w.-]{1,255})/([^\0-\x1f]*\S)\s*", re.IGNORECASE | re.ASCII)
"""The groups are the scheme, the bucket and the key."""
_PAST_THE_END = 416


class BucketReader:
    def __init__(self, options: FetchOptions, storage_options: Mapping[str, Any] | None, bandwidth: Rate | None):
        self._options, self._bandwidth, self._answered = options, bandwidth, set[str]()
        self.threads, self._connecting = ThreadPoolExecutor(remote.CONNECTIONS, "bucket"), threading.Lock()
        self._filesystem = cache(lambda scheme: remote.connect(f"{scheme}://", storage_options)[0])

    async def read(self, url: str, body: Body, attempt: Attempt) -> Failure | None:
        """Bad credentials and a store out of reach are faults of the run, since they say nothing of the row."""
        while True:
            status, piece = await self._read_piece(url, body.size)
            attempt.status, attempt.replied = 200 if status == _PAST_THE_END else status, attempt.replied or monotonic()
            body.write(piece)
            attempt.received += len(piece)
            if self._bandwidth:
                await asyncio.sleep(self._bandwidth.take(len(piece), on_credit=True))
            # Most images take one piece. Before the second, a look past the limit shows whether the rest is wanted.
            if body.size > (most := self._options.max_download_size) or (
                body.size == PIECE and (await self._read_piece(url, most))[1]
            ):
                return TOO_LARGE
            if len(piece) != PIECE:
                return None if attempt.status == 200 else for_status(status)

    async def _read_piece(self, url: str, start: int) -> tuple[int, bytes]:
        """The status of the store's answer about this object, and its bytes."""
        scheme, bucket, key = OBJECT_URL.findall(url)[0]

        def once() -> tuple[int, bytes]:
            with self._connecting:
                read = self._filesystem(scheme.lower()).cat_file
            try:
                piece = read(f"{bucket}/{key}", start=start, end=start + PIECE, timeout=self._options.attempt_seconds)
            except Exception as error:  # Each store's client has an exception tree of its own.
                if status := status_of_object(error):
                    return status, b""
                raise
            self._answered.add(scheme)
            return 200, piece

        try:
            return await asyncio.wrap_future(
                self.threads.submit(
                    retrying, once, f"read images from {scheme}://{bucket}", allowed_before=scheme in self._answered
                )
            )
        except AccessError as error:  # It would be taken for the output folder's, whose access may come back.
            raise UsageError(str(error)) from error
