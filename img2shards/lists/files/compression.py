"""Detect and undo a list's compression. Damage is always an error, never an early end."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any

import pyarrow as pa

from img2shards.errors import Img2ShardsError, ListError
from img2shards.lists.files.source import ByteSource

BLOCK_BYTES = 256 << 10

_SIGNATURES = {
    "gz": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
}


def detect_compression(start: bytes) -> str:
    """Only the content counts: browsers unpack a .gz file and keep its name."""
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, start)), "none")


def blocks(source: ByteSource, compression: str, stream: IO[bytes]) -> Generator[bytes, None, None]:
    """The unpacked bytes of `stream`, which belongs to `source`, in pieces of at most BLOCK_BYTES."""
    try:
        yield from _UNPACKERS[compression](stream)
    except Img2ShardsError:
        raise
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
        raise ListError(
            f"{source.label} is cut short or damaged, or is not {compression} data: {error}. "
            "Copy or download it again, or check --compression."
        ) from error


def _plain(stream: IO[bytes]) -> Iterator[bytes]:
    while block := stream.read(BLOCK_BYTES):
        yield block


def _gzip(stream: IO[bytes]) -> Iterator[bytes]:
    import gzip

    with gzip.open(stream) as unpacked:
        yield from iter(lambda: unpacked.read(BLOCK_BYTES), b"")


def _zstd(stream: IO[bytes]) -> Iterator[bytes]:
    with pa.CompressedInputStream(stream, "zstd") as unpacked:
        yield from _plain(unpacked)


def _streams(stream: IO[bytes], new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """bz2.open and lzma.open take a damaged second stream for trailing garbage, and end without a word."""
    data = b""
    while data or (data := stream.read(io.DEFAULT_BUFFER_SIZE)):
        if not (data := data.lstrip(b"\0")):  # Padding between streams.
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not data and not (data := stream.read(io.DEFAULT_BUFFER_SIZE)):
                raise EOFError("the data ends before its end marker")
            if block := decompressor.decompress(data, BLOCK_BYTES):
                yield block
            data = b""
        data = decompressor.unused_data


_UNPACKERS: dict[str, Callable[[IO[bytes]], Iterator[bytes]]] = {
    "none": _plain,
    "gz": _gzip,
    "zstd": _zstd,
    "bz2": lambda stream: _streams(stream, bz2.BZ2Decompressor),
    "xz": lambda stream: _streams(stream, lzma.LZMADecompressor),
}
