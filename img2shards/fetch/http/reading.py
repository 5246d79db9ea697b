"""Read a body within the caps on its size and on the bandwidth, and stop once it is known to be of no use."""

import asyncio

import aiohttp

from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.caps import Rate
from img2shards.fetch.failures import CUT_SHORT, TOO_LARGE, RowError
from img2shards.fetch.http.attempt import HttpAttempt
from img2shards.fetch.http.content_encoding import BAD_ENCODING, Decompressor
from img2shards.records import Failure

WORTH_READING = 32_000
"""Reading this much of a body that we do not need costs about as much as a new connection."""

_SLOW_SECONDS = 0.5
_MOST_CHECKS, _LONGEST_START = 200, 1_000_000
"""A JPEG's size can follow long metadata, which comes a few packets at a time."""


class BodyReader:
    def __init__(self, store: BodyStore, bandwidth: Rate | None) -> None:
        self._store, self._bandwidth = store, bandwidth

    async def read(
        self, response: aiohttp.ClientResponse, attempt: HttpAttempt, cap: int, *, cut: bool = False
    ) -> Body:
        """With `cut`, a body over the cap is cut there instead of failing."""
        attempt.expected = response.content_length or 0
        if attempt.expected > cap and not cut:
            raise RowError(TOO_LARGE)
        body = Body(self._store)
        try:
            if cap and not await self._fill(body, response, attempt, cap) and not cut:
                raise RowError(TOO_LARGE)
        except BaseException:
            body.close()
            raise
        return body

    async def _fill(self, body: Body, response: aiohttp.ClientResponse, attempt: HttpAttempt, cap: int) -> bool:
        """False if it stopped at the cap."""
        encoding = response.headers.get("Content-Encoding")
        decompressor = Decompressor.for_header(encoding) if encoding else None
        content, slow_from = response.content, attempt.heard + _SLOW_SECONDS
        checks_left, ended = _MOST_CHECKS if attempt.check_start else 0, False
        while not ended:
            # readany() would join the buffered chunks, which is one more copy.
            chunk, _ = await content.readchunk()
            ended = content.at_eof()
            for piece in decompressor.feed(chunk, last=ended) if decompressor else (chunk,):
                if body.size + len(piece) > cap:
                    body.write(piece[: cap - body.size])
                    return False
                body.write(piece, slow=attempt.heard > slow_from)
                if decompressor:
                    await asyncio.sleep(0)
            if checks_left and not content.is_eof() and _worth_dropping(attempt):
                checks_left = 0 if _passes(body, attempt) else checks_left - 1
            if self._bandwidth and (wait := self.charge(attempt)):
                with attempt.hold():
                    await asyncio.sleep(wait)
        if error := content.exception():
            raise error
        if decompressor and not decompressor.whole:
            raise RowError(BAD_ENCODING if attempt.expected else CUT_SHORT)
        return True

    def charge(self, attempt: HttpAttempt) -> float:
        """Count what came off the wire against the bandwidth cap, and return the seconds to wait."""
        if not self._bandwidth or attempt.received == attempt.charged:
            return 0.0
        amount, attempt.charged = attempt.received - attempt.charged, attempt.received
        return self._bandwidth.take(amount, on_credit=True)


def _worth_dropping(attempt: HttpAttempt) -> bool:
    """A body of unknown length is taken to have as much to come as has come."""
    return (attempt.expected - attempt.received if attempt.expected else attempt.received) > WORTH_READING


def _passes(body: Body, attempt: HttpAttempt) -> bool:
    """Whether to read the rest with no further check. Raises RowError if the row is sure to fail."""
    verdict = body.size > _LONGEST_START or not attempt.check_start or attempt.check_start(body.read())
    if isinstance(verdict, Failure):
        raise RowError(verdict)
    return verdict
