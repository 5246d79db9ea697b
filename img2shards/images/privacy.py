"""Blank the private metadata of a file that is stored as it came. Its pixels and its other metadata stay."""

import re
import zlib

from img2shards.images.decoding.containers import png_chunks
from img2shards.images.decoding.decoders import open_image
from img2shards.images.decoding.jpeg import MARKER, JpegImage
from img2shards.images.decoding.png import TEXT_CHUNKS
from img2shards.images.decoding.signatures import identify
from img2shards.images.exif import PRIVATE, private_spans
from img2shards.images.rejection import decoding, unsupported

_EXIF_STARTS = re.compile(rb"II\*\0"), re.compile(rb"MM\0\*")
"""Apart, since a search for either of two texts is ten times slower."""
_XMP_NAME = rb"[\w-]{1,40}:\w{0,40}(?i:%s)\w{0,40}" % PRIVATE.pattern.encode()
_XMP_PROPERTY = re.compile(rb"""<(%s)>[^<]*</\1>|\s%s\s*=\s*(?:"[^"<]*"|'[^'<]*')""" % (_XMP_NAME, _XMP_NAME))
_VIDEO_PLACE = re.compile(rb"\xa9xyz\0...([-+][-+.0-9]{8,}/)", re.DOTALL)
"""In the clip that phones append to a motion photo."""
_PACKED_METADATA = re.compile(rb"Raw profile type (?!icc|icm)|XML:com\.adobe\.xmp\0(?!\0\0|<)")
"""The starts of PNG texts that hold EXIF or XMP in hexadecimal or compressed, where nothing can be blanked."""


def without_private_metadata(body: bytes) -> bytes:
    """The same object if it holds nothing private."""
    if (format := identify(body)) == "jpg":  # Its coded data is most of it, and need not be searched.
        start = JpegImage(body).scans[-1].end
        end = marker.start() if (marker := MARKER.search(body, start)) else start
        head, tail = _blanked(body[:start], format), _blanked(body[end:], format)
        return body if body.startswith(head) and body.endswith(tail) else head + body[start:end] + tail
    if format == "tiff" and b"+" in body[2:4]:
        raise unsupported("With their metadata kept, BigTIFF")
    with decoding(format):
        clean = b"".join([body[:8], *_png_chunks(body)]) if format == "png" else _blanked(body, format)
    return body if body.startswith(clean) else clean


def _png_chunks(body: bytes) -> list[bytes]:
    chunks = []
    for kind, start, end in png_chunks(body):
        chunk = body[start - 8 : end + 4]
        if kind == b"eXIf" or kind in TEXT_CHUNKS:
            data = body[start:end]
            if _PACKED_METADATA.match(data) or PRIVATE.search(data[:80].partition(b"\0")[0].decode("latin-1")):
                continue
            if (clean := _blanked(data, "png")) != data:
                chunk = chunk[:8] + clean + zlib.crc32(kind + clean).to_bytes(4)
        chunks.append(chunk)
    return chunks


def _blanked(data: bytes, format: str) -> bytes:
    """Every EXIF block and XMP packet is found by its start, also those of previews and appended pictures."""
    spans = []
    for at in (match.start() for pattern in _EXIF_STARTS for match in pattern.finditer(data)):
        # A damaged tag may point beyond its block, at the pixels.
        if format == "jpg":
            length = int.from_bytes(data[at - 8 : at - 6]) - 8 if data.endswith(b"Exif\0\0", 0, at) else 0
        else:
            length = len(data if format == "png" else open_image(data).exif)
        spans += [(at + start, at + end, b"\0") for start, end in private_spans(data[at : at + length])]
    if (first := data.find(b"<rdf:RDF")) >= 0:
        spans += [(*match.span(), b" ") for match in _XMP_PROPERTY.finditer(data, first, data.rfind(b"</rdf:RDF"))]
    spans += [(*match.span(1), b" ") for match in _VIDEO_PLACE.finditer(data)]
    if not spans:
        return data
    copy = bytearray(data)
    for start, end, filler in spans:
        copy[start:end] = filler * (end - start)
    return bytes(copy)
