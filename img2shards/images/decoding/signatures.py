"""Read a body's format, and for some its size, from its first bytes. URLs and Content-Type headers are often wrong."""

import re
import struct

from img2shards.images.rejection import Rejection, unsupported

TELLING_BYTES = 2048

_DECODED = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "tiff": rb"II[*+]\0(?!....CR)|MM\0[*+]",
    "ico": rb"\0\0\x01\0[^\0]\0",
    # The brand is the major one, or one of the compatible brands that follow it.
    "avif": rb"....ftyp(?:....){0,8}?avi[fs]",
    "heic": rb"....ftyp(?:he[iv][cxms]|mif1|msf1)",
}
_UNSUPPORTED = {
    "SVG": rb"(?:\xef\xbb\xbf)?\s*(?=<)(?:(?!<(?i:!doctype html|html|body|div)).)*?<svg",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "Camera raw": rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|....ftypcrx |II....HEAPCCDR",
    "Photoshop": rb"8BPS",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "Netpbm": rb"P[1-7]\s+[#0-9W]",
}
_NOT_IMAGES = {
    "empty": rb"\Z",
    "an HTML page": rb"(?i:[^<\0]*<(?:.*<)?(?:!doctype html|html|head|body|script|title|meta|div|h1))",
    "XML": rb"(?:\xef\xbb\xbf)?\s*<\?xml",
    "JSON": rb'\s*(?:\[\s*)?\{\s*"',
    "a PDF document": rb"%PDF-",
    "a video": rb"....ftyp|\x1a\x45\xdf\xa3",
}


def identify(body: bytes) -> str:
    """The format, as an extension. Rejects what no decoder here takes."""
    if body.startswith(b"\xff\xd8\xff"):
        return "jpg"
    head = body[:TELLING_BYTES]
    if format := _first_match(_DECODED, head):
        return format
    if name := _first_match(_UNSUPPORTED, head):
        raise unsupported(name)
    if what := _first_match(_NOT_IMAGES, head):
        raise Rejection("not_an_image", f"not an image: the body is {what}")
    raise Rejection("not_an_image", "not an image: the body has no known format")


def _first_match(patterns: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, pattern in patterns.items() if re.match(pattern, head, re.DOTALL)), None)


def declared_size(format: str, start: bytes) -> tuple[int, int] | None:
    """For the formats that Pillow cannot open cheaply: it unpacks a PNG's text, and makes room for a WebP's pixels."""
    match (format, start[12:16]) if len(start) >= 30 else None:
        case "png", b"IHDR":
            size = struct.unpack_from(">II", start, 16)
        case "webp", b"VP8X":  # By RFC 9649.
            size = int.from_bytes(start[24:27], "little") + 1, int.from_bytes(start[27:30], "little") + 1
        case "webp", b"VP8L":
            bits = int.from_bytes(start[21:25], "little")
            size = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case "webp", b"VP8 ":
            width, height = struct.unpack_from("<HH", start, 26)
            size = width & 0x3FFF, height & 0x3FFF
        case _:
            return None
    return size if all(size) else None
