"""Find the padding of a stored image, and take it off.

Only the pixels are asked, since img2dataset's folders record no settings and a merged folder has several.
"""

from PIL import Image, ImageStat

from img2shards.images.decoding.decoders import open_image
from img2shards.images.decoding.opened import OpenedImage, Size
from img2shards.images.rejection import Rejection

_NOISE = 10
"""The standard deviation that lossy coding can leave in a margin of one colour."""
_COLOR_TOLERANCE = 6
_CLEAR_MARGIN = 6
"""Compression blurs the picture's colours into a margin that is thinner than this."""


def may_be_padded(stored: Size, original: Size) -> bool:
    return stored[0] == stored[1] and stored[0] - _shorter_side(stored[0], original) >= 2


def _shorter_side(longer: int, original: Size) -> int:
    return max(1, round(longer * min(original) / max(original)))


def _band(square: Image.Image, original: Size, start: int, width: int) -> Image.Image:
    wide = original[0] > original[1]
    return square.crop((0, start, square.width, start + width) if wide else (start, 0, start + width, square.width))


def _plain_margins(image: Image.Image, original: Size) -> list[Image.Image]:
    """Both margins of a square beyond the shape of its original if each is of one colour, and otherwise neither."""
    if not may_be_padded(image.size, original):
        return []
    width = max(1, (image.width - _shorter_side(image.width, original)) * 3 // 8)
    margins = [_band(image, original, start, width) for start in (0, image.width - width)]
    return margins if all(ImageStat.Stat(each.convert("L")).stddev[0] <= _NOISE for each in margins) else []


def without_padding(image: Image.Image, original: Size) -> Image.Image:
    """Cut a stored square down to the shape of its original, if what lies beyond that shape is padding."""
    if not _plain_margins(image, original):
        return image
    shorter = _shorter_side(image.width, original)
    return _band(image, original, (image.width - shorter) // 2, shorter)


def is_padded(data: bytes, inner: Size, color: tuple[int, int, int]) -> bool | None:
    """Whether a centred picture of this size has padding of this colour. None where it would be too thin to tell."""
    try:
        image = open_image(data).decode()[0].convert("RGB")
    except Rejection:
        return False
    if max(image.size) - min(inner) < 2 * _CLEAR_MARGIN:
        return None
    means = [ImageStat.Stat(margin).mean for margin in _plain_margins(image, inner)]
    errors = [abs(level - wanted) for mean in means for level, wanted in zip(mean, color, strict=True)]
    return bool(errors) and max(errors) <= _COLOR_TOLERANCE


class Unpadded(OpenedImage):
    """Making one decodes the image, since only its pixels show whether it has padding."""

    plain = False
    """Its bytes cannot be kept, for they have the padding."""

    def __init__(self, source: OpenedImage, original: Size) -> None:
        self._image = without_padding(source.decode()[0], original)
        self.format, self.exif, self.profile, self.gray = source.format, source.exif, source.profile, source.gray
        self.size = self._image.size

    def _decode(self, at_least: Size | None) -> tuple[Image.Image, int]:
        return self._image, 1

    def looks_whole(self) -> bool:
        return True
