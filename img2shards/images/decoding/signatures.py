"""Name a body's format from its first bytes. URLs and Content-Type headers are often wrong."""

import re

from img2shards.images.rejection import Rejection

TELLING_BYTES = 2048

_DECODED = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "ico": rb"\0\0\x01\0[^\0]\0",
    # The brand is the major one, or one of the compatible brands that follow it.
    "avif": rb"....ftyp(?:....){0,8}?avi[fs]",
    "heic": rb"....ftyp(?:he[iv][cxms]|mif1|msf1)",
}
_UNSUPPORTED = {
    "SVG": rb"(?:\xef\xbb\xbf)?\s*(?=<)(?:(?!<(?i:!doctype html|html|body|div)).)*?<svg",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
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
        raise Rejection("unsupported_format", f"{name} images are not supported")
    if what := _first_match(_NOT_IMAGES, head):
        raise Rejection("not_an_image", f"not an image: the body is {what}")
    raise Rejection("not_an_image", "not an image: the body has no known format")


def _first_match(patterns: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, pattern in patterns.items() if re.match(pattern, head, re.DOTALL)), None)
