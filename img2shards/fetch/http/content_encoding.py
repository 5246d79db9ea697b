"""Undo a body's Content-Encoding in pieces of bounded size, so that the size cap stops a bomb in time."""

import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

import brotli

from img2shards.fetch.failures import RowError
from img2shards.records import Failure

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BAD_ENCODING = Failure("bad_response", "The body cannot be decompressed")

_PIECE = 256_000
_NAMES = frozenset({"gzip", "x-gzip", "deflate", "br", "zstd"})
_TELLING_BYTES = 12
_GZIP = re.compile(rb"\x1f\x8b")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_PLAIN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|\0\0\x01\0|....ftyp|<[!?a-zA-Z]{2}", re.DOTALL
)
_ZSTD_WINDOW_BITS = 23
"""The most that RFC 9659 allows. A larger window would let each reply claim 128 MB."""


class _Stream(Protocol):
    """The interface of the standard library's newer decompressors."""

    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _Zlib:
    def __init__(self, wbits: int = 47) -> None:
        self._stream = zlib.decompressobj(wbits)
        self.eof, self.unused_data = False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        piece = self._stream.decompress(self._stream.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data
        return piece


class _Brotli:
    def __init__(self) -> None:
        self._stream = brotli.Decompressor()
        self.eof, self.unused_data = False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        piece: bytes = self._stream.process(data, output_buffer_limit=max_length)
        self.eof = self._stream.is_finished()
        return piece


def _zstd() -> _Stream:
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS})


def _pick(start: bytes, names: set[str]) -> Callable[[], _Stream] | None:
    """The first bytes count for more than the label, since servers label plain images as compressed."""
    if _GZIP.match(start) or (start[:1] == b"x" and int.from_bytes(start[:2]) % 31 == 0 and "br" not in names):
        return _Zlib
    if _ZSTD.match(start):
        return _zstd
    if _PLAIN.match(start) or names.isdisjoint({"br", "deflate"}):
        return None
    # These two have no signature. Some servers leave zlib's header out of the second.
    make: Callable[[], _Stream] = _Brotli if "br" in names else lambda: _Zlib(-15)
    try:
        make().decompress(start[:_TELLING_BYTES], _PIECE)
    except (zlib.error, brotli.error):
        return None
    return make


class Decompressor:
    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._held = b""
        self._make: Callable[[], _Stream] | None = None
        self._stream: _Stream | None = None
        self._begun = self._ended = False

    @classmethod
    def for_header(cls, content_encoding: str) -> "Decompressor | None":
        names = set(re.findall(r"[\w-]+", content_encoding.lower())) & _NAMES
        return cls(names) if names else None

    @property
    def whole(self) -> bool:
        return self._stream is None or self._stream.eof

    def feed(self, data: bytes, *, last: bool) -> Iterator[bytes]:
        data, self._held = self._held + data, b""
        while not self._ended:
            if not self._begun or (self._stream and self._stream.eof):
                if len(data) < _TELLING_BYTES and not last:
                    self._held = data
                    return
                self._begin(data)
            elif self._stream is None:
                yield data
                return
            else:
                try:
                    piece = self._stream.decompress(data, _PIECE)
                except (zlib.error, brotli.error, zstd.ZstdError):
                    raise RowError(BAD_ENCODING) from None
                data = self._stream.unused_data if self._stream.eof else b""
                if not piece and not self._stream.eof:
                    return
                yield piece

    def _begin(self, start: bytes) -> None:
        if not self._begun:
            self._begun, self._make = True, _pick(start, self._names)
        elif not (_GZIP if self._make is _Zlib else _ZSTD).match(start):
            # Another member may follow the first. Anything else is padding.
            self._ended = True
            return
        self._stream = self._make() if self._make else None
