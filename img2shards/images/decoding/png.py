"""Show PNG files as browsers do where Pillow does not: their colours, their transparent key, and large metadata."""

import io
import struct
import zlib
from contextlib import suppress

from PIL import Image, ImageChops
from PIL.PngImagePlugin import PngImageFile

from img2shards.images.colors import LARGEST_PROFILE, SRGB_PRIMARIES, coded_profile, make_profile
from img2shards.images.decoding.containers import png_chunks

TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_HEADER_END = 33
"""After the signature and the IHDR chunk."""


def open_png(body: bytes) -> tuple[Image.Image, bytes]:
    """The image, and the bytes that it is read from: `body` itself, or a copy with less metadata.

    Pillow refuses any text or profile of over 1 MB.
    """
    try:
        _check_late_text(body)
        return PngImageFile(io.BytesIO(body)), body
    except (ValueError, SyntaxError):
        parts, profile = [body[:8]], b""
        for kind, start, end in png_chunks(body):
            sound = zlib.crc32(body[start - 4 : end]) == int.from_bytes(body[end : end + 4])
            if kind == b"iCCP" and sound:
                with suppress(zlib.error):
                    packed = body[start:end].partition(b"\0")[2][1:]
                    profile = zlib.decompressobj().decompress(packed, LARGEST_PROFILE + 1)
            elif kind[:1].isupper() or (sound and kind not in TEXT_CHUNKS):
                parts.append(body[start - 8 : end + 4])
        image = PngImageFile(io.BytesIO(bare := b"".join(parts)))
        image.info["icc_profile"] = profile
        return image, bare


def _check_late_text(body: bytes) -> None:
    """Pillow reads the text after the pixels only once it has decoded them, so it is shown that text first."""
    late: list[bytes] = []
    pixels = b""
    with suppress(struct.error):  # A cut file is reported when it is decoded.
        for kind, start, end in png_chunks(body):
            if kind == b"IDAT":
                pixels = body[start - 8 : start]
            elif pixels and kind in TEXT_CHUNKS[1:]:
                late.append(body[start - 8 : end + 4])
    if late:
        PngImageFile(io.BytesIO(b"".join([body[:_HEADER_END], *late, pixels])))


def png_profile(image: Image.Image, body: bytes, embedded: bytes, *, gray: bool) -> bytes:
    """The standard ranks the chunks that declare colour: cICP, iCCP, sRGB, and last gAMA with cHRM."""
    for kind, start, end in png_chunks(body):
        if kind == b"cICP" and end - start == 4:
            return coded_profile(body[start], body[start + 1], gray=gray, full_range=bool(body[start + 3]))
        if kind == b"IDAT":
            break
    if embedded or "srgb" in image.info or not image.info.get("gamma"):
        return embedded
    gamma, primaries = 1 / image.info["gamma"], image.info.get("chromaticity", ())
    # Programs write 2.2 when they mean sRGB.
    return make_profile(
        primaries if len(primaries) == 8 else SRGB_PRIMARIES, None if 2.1 < gamma < 2.3 else gamma, gray=gray
    )


def has_every_row(image: Image.Image, body: bytes) -> bool:
    """Where the compressed data ends early, Pillow leaves zeros and says nothing. So zeros at the end are checked."""
    width, height = image.size
    if bytes(len(last := image.crop((0, max(0, height - 2), width, height)).tobytes()) // 2) not in last:
        return True
    least = height * (1 + -(-width * body[24] * _CHANNELS[body[25]] // 8))
    packed = b"".join(body[start:end] for kind, start, end in png_chunks(body) if kind == b"IDAT")
    return len(zlib.decompressobj().decompress(packed, least)) == least


def key_to_alpha(image: Image.Image, body: bytes) -> Image.Image:
    """A PNG's transparent colour is given at the file's bit depth, but Pillow compares it with 8-bit pixels."""
    key, depth = image.info.get("transparency"), body[24]
    if isinstance(key, int) and image.mode == "L" and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif isinstance(key, tuple) and depth == 16:
        low = PngImageFile(io.BytesIO(body))  # Pillow drops the low bytes, unless it is told the other byte order.
        low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
        low.info["transparency"] = tuple(level & 255 for level in key)
        image.info["transparency"] = tuple(level >> 8 for level in key)
        image = image.convert("RGBA")
        image.putalpha(ImageChops.lighter(image.getchannel("A"), low.convert("RGBA").getchannel("A")))
    return image
