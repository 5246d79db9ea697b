"""Tell an image's faults, which fail its row, from our own, which stop the run."""

import struct
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from img2shards.machine import require_memory

_BAD_DATA = (OSError, ValueError, SyntaxError, EOFError, struct.error, zlib.error, Image.DecompressionBombError)
"""What decoders raise on purpose."""
_BAD_DATA_IN_LIBRARY = (LookupError, ArithmeticError, RuntimeError, AssertionError)
"""What they run into on a damaged file. From our own code these are bugs."""
_BYTES_PER_PIXEL = 24
"""The most that any decoder needs, with its copies."""


class Rejection(Exception):
    """The image is at fault. It leaves this package as a `Failure`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message


def damaged(format: str) -> Rejection:
    return Rejection("corrupt_image", f"truncated or damaged {format} image")


def unsupported(kind: str) -> Rejection:
    return Rejection("unsupported_format", f"{kind} images are not supported")


def oversized() -> Rejection:
    return Rejection("too_many_pixels", "image has too many pixels")


@contextmanager
def decoding(format: str, size: tuple[int, int] = (0, 0)) -> Iterator[None]:
    """Turn a decoder's complaint about the image into a Rejection. Any other exception passes."""
    try:
        yield
    except Exception as error:
        if not is_about_the_image(error, format):
            raise
        # libtiff's decoder says this of absurd strip sizes too.
        if "out of memory" in str(error).lower() and format != "tiff":
            raise MemoryError(str(error)) from error
        if isinstance(error, Image.DecompressionBombError):
            raise oversized() from error
        # Most decoders report a failed allocation as bad data, so they are believed only if there is room.
        require_memory(size[0] * size[1] * _BYTES_PER_PIXEL)
        raise damaged(format) from error


def is_about_the_image(error: BaseException, format: str) -> bool:
    if isinstance(error, SyntaxError) and error.__cause__:  # Pillow wraps what goes wrong in reading a header.
        error = error.__cause__
    if isinstance(error, _BAD_DATA):
        return getattr(error, "errno", None) is None  # An OSError with a number came from the system.
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not (modules and modules[-1].startswith(("PIL.", "pillow_heif."))):
        return False
    # In a TIFF file each tag declares its own type, so a damaged one hands Pillow text where it needs a number.
    typed_by_file = format == "tiff" and isinstance(error, TypeError | AttributeError)
    return typed_by_file or isinstance(error, _BAD_DATA_IN_LIBRARY)
