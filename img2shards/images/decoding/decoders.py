"""Open a body with the one decoder for its format."""

import functools
import io
import logging
import struct
import warnings
from collections.abc import Callable

# Imported up front: a plugin that loads late, short of file descriptors, would report its format as unsupported.
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    IcoImagePlugin,
    Image,
    WebPImagePlugin,
)
from PIL.TiffImagePlugin import TiffImageFile

from img2shards.images.colors import coded_profile, flatten, to_8_bits
from img2shards.images.decoding.containers import ends_properly, merge_property_lists, nclx_code_points, png_chunks
from img2shards.images.decoding.jpeg import JpegImage
from img2shards.images.decoding.opened import OpenedImage, Size
from img2shards.images.decoding.png import has_every_row, key_to_alpha, open_png, png_profile
from img2shards.images.decoding.signatures import declared_size, identify
from img2shards.images.decoding.tiff import open_tiff, tiff_levels
from img2shards.images.exif import swap_sides, undo_orientation
from img2shards.images.rejection import Rejection, damaged, decoding, unsupported

# Without a handler, what Pillow logs about a damaged TIFF file goes to the terminal.
logging.getLogger("PIL").addHandler(logging.NullHandler())


def open_image(body: bytes) -> OpenedImage:
    format = identify(body)
    return JpegImage(body) if format == "jpg" else PillowImage(format, body)


def allow_pixels(count: int) -> None:
    """Lift Pillow's own limit, which refuses twice its setting, so that `max_pixels` decides."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, -(-count // 2))


def silence_pillow() -> None:
    """Pillow warns of damaged metadata and large images. `catch_warnings` is not thread-safe, so the filter stays."""
    first = warnings.filters[0] if warnings.filters else None
    if not (first and first[0] == "ignore" and getattr(first[3], "pattern", None) == r"PIL\."):
        warnings.filterwarnings("ignore", module=r"PIL\.")


class PillowImage(OpenedImage):
    def __init__(self, format: str, body: bytes) -> None:
        silence_pillow()
        self.format = format
        if format == "webp":  # Opening it makes room for its pixels, which a cut file is not worth.
            ends_properly(format, body)
        with decoding(format, declared_size(format, body) or (0, 0)):
            image, self._body = open_png(body) if format == "png" else (_OPENERS[format](io.BytesIO(body)), body)
            self._image = image
            # Pillow turns TIFF images upright by itself. That is undone, so that all formats behave alike.
            self._turned = image.getexif().get(0x0112, 1) if format == "tiff" else 1
            self.size = swap_sides(image.size, self._turned)
            self.exif = _find_exif(format, body, image)
            profile = image.info.get("icc_profile")
            self.profile = profile if isinstance(profile, bytes) else b""
            self.gray = image.mode in ("1", "L", "LA", "I;16", "I;16B")
            if format == "png":
                self.profile = png_profile(image, self._body, self.profile, gray=self.gray)
            elif format in ("avif", "heic") and not self.profile:
                self.profile = coded_profile(*nclx_code_points(body), gray=self.gray)
            self.plain = (
                format in ("png", "webp")
                and self._body is body
                and not (format == "png" and body[24] == 16)
                and not image.has_transparency_data
                and not getattr(image, "is_animated", False)
            )

    def _decode(self, at_least: Size | None) -> tuple[Image.Image, int]:
        self.looks_whole()  # An animation may be cut after its first frame.
        with decoding(self.format, self.size):
            image = self._image
            image.load()
            if image.size != swap_sides(self.size, self._turned):  # libheif goes by the pixels, not by the header.
                raise damaged(self.format)
            if self.format == "png":
                if not has_every_row(image, self._body):
                    raise damaged("png")
                image = key_to_alpha(image, self._body)
            elif isinstance(image, TiffImageFile):
                image = tiff_levels(image)
            if image.mode.startswith("I"):
                image = to_8_bits(image)
            return flatten(undo_orientation(image, self._turned)), 1

    def looks_whole(self) -> bool:
        return ends_properly(self.format, self._body)


def _find_exif(format: str, body: bytes, image: Image.Image) -> bytes:
    if format == "tiff":
        return body
    exif = image.info.get("exif")
    if format == "png" and not exif:
        try:  # Pillow sees a chunk that follows the pixels only once it has decoded them.
            exif = next((body[start:end] for kind, start, end in png_chunks(body) if kind == b"eXIf"), None)
        except struct.error:
            return b""
    return exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0") if isinstance(exif, bytes) else b""


def _open_avif(file: io.BytesIO) -> Image.Image:
    if not AvifImagePlugin.SUPPORTED:
        raise unsupported("In this build of Pillow, AVIF")
    return AvifImagePlugin.AvifImageFile(io.BytesIO(merge_property_lists(file.getvalue())))


def _open_ico(file: io.BytesIO) -> Image.Image:
    # The largest icon comes first. IcoImageFile would decode it before its size could be checked.
    return IcoImagePlugin.IcoFile(file).frame(0)


def _open_heic(file: io.BytesIO) -> Image.Image:
    if (opener := _heif_opener()) is None:
        raise Rejection("unsupported_format", 'HEIC images need the "heif" extra')
    return opener(file)


@functools.cache
def _heif_opener() -> Callable[[io.BytesIO], Image.Image] | None:
    """Loaded on first use, since the library is large and the format rare on the web."""
    try:
        from pillow_heif import HeifImageFile
    except ModuleNotFoundError:  # Any other ImportError, such as for want of descriptors, is a fault of the run.
        return None
    opener: Callable[[io.BytesIO], Image.Image] = HeifImageFile
    return opener


_OPENERS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "gif": GifImagePlugin.GifImageFile,
    "webp": WebPImagePlugin.WebPImageFile,
    "bmp": BmpImagePlugin.BmpImageFile,
    "tiff": open_tiff,
    "ico": _open_ico,
    "avif": _open_avif,
    "heic": _open_heic,
}
