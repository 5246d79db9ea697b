"""Read a body within the caps on its size and on the bandwidth."""

import asyncio
import zlib
from collections.abc import Iterator

import aiohttp

from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.caps import Rate
from img2shards.fetch.failures import CUT_SHORT, TOO_LARGE, RowError
from img2shards.fetch.http.attempt import HttpAttempt
from img2shards.records import Failure

BAD_ENCODING = Failure("bad_response", "The body cannot be decompressed")

_GZIP = b"\x1f\x8b"
_PIECE = 256_000
_SLOW_SECONDS = 0.5
_TELLING_BYTES = 5
_PLAIN_THOUGH_INFLATABLE = (b"RIFF", b"BM", b"MM\0", b"<")


def _unpacker(start: bytes, encoding: str) -> "zlib._Decompress | None":
    if start.startswith(_GZIP) or (start[0] == 0x78 and int.from_bytes(start[:2]) % 31 == 0):
        return zlib.decompressobj(wbits=47)
    if "deflate" not in encoding or start.startswith(_PLAIN_THOUGH_INFLATABLE):
        return None
    # Some servers leave zlib's header out. The other image formats start with bytes that no such stream can.
    try:
        zlib.decompressobj(wbits=-15).decompress(start[:_TELLING_BYTES])
    except zlib.error:
        return None
    return zlib.decompressobj(wbits=-15)


class _Inflater:
    """Goes by the first bytes, since servers label plain images as compressed."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._start: bytes | None = b""
        self._stream: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._start is not None:
            data = self._start + data
            if len(data) < _TELLING_BYTES:
                self._start = data
                return
            self._start, self._stream = None, _unpacker(data, self._encoding)
        if self._stream is None:
            yield data
            return
        while True:
            if self._stream.eof:
                # Another member may follow. Anything else is padding.
                if not data or not _GZIP.startswith(data[:2]):
                    return
                self._stream = zlib.decompressobj(wbits=47)
            try:
                piece = self._stream.decompress(data, _PIECE)
            except zlib.error:
                raise RowError(BAD_ENCODING) from None
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            yield piece
            if not data and len(piece) < _PIECE:
                return

    @property
    def whole(self) -> bool:
        return self._stream is None or self._stream.eof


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
        encoding = response.headers.get("Content-Encoding", "").lower()
        inflater = _Inflater(encoding) if "gzip" in encoding or "deflate" in encoding else None
        content, slow_from = response.content, attempt.heard + _SLOW_SECONDS
        while not content.at_eof():
            # readany() would join the buffered chunks, which is one more copy.
            chunk, _ = await content.readchunk()
            for piece in inflater.feed(chunk) if inflater else (chunk,):
                if body.size + len(piece) > cap:
                    body.write(piece[: cap - body.size])
                    return False
                body.write(piece, slow=attempt.heard > slow_from)
                if inflater and len(piece) == _PIECE:
                    await asyncio.sleep(0)
            if self._bandwidth and (wait := self.charge(attempt)):
                with attempt.hold():
                    await asyncio.sleep(wait)
        if error := content.exception():
            raise error
        if inflater and not inflater.whole:
            raise RowError(BAD_ENCODING if attempt.expected else CUT_SHORT)
        return True

    def charge(self, attempt: HttpAttempt) -> float:
        """Count what came off the wire against the bandwidth cap, and return the seconds to wait."""
        if not self._bandwidth or attempt.received == attempt.charged:
            return 0.0
        amount, attempt.charged = attempt.received - attempt.charged, attempt.received
        return self._bandwidth.take(amount, on_credit=True)
