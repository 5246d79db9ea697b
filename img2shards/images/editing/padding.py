"""Take the padding off a stored image."""

from PIL import Image, ImageStat

from img2shards.images.decoding.opened import OpenedImage, Size

_NOISE = 10
"""The standard deviation that lossy coding can leave along an edge of one colour."""


def may_be_padded(stored: Size, original: Size) -> bool:
    return stored[0] == stored[1] and stored[0] - _shorter_side(stored[0], original) >= 2


def _shorter_side(longer: int, original: Size) -> int:
    return max(1, round(longer * min(original) / max(original)))


def without_padding(image: Image.Image, original: Size) -> Image.Image:
    """Cut a stored square down to the shape of its original, if both edges beyond that shape are of one colour.

    That needs no settings, which img2dataset's folders lack and a merged folder has several of.
    """
    if not may_be_padded(image.size, original):
        return image
    side, shorter = image.width, _shorter_side(image.width, original)
    start, wide = (side - shorter) // 2, original[0] > original[1]

    def band(first: int, stop: int) -> Image.Image:
        return image.crop((0, first, side, stop) if wide else (first, 0, stop, side))

    padded = all(ImageStat.Stat(band(at, at + 1).convert("L")).stddev[0] <= _NOISE for at in (0, side - 1))
    return band(start, start + shorter) if padded else image


class Unpadded(OpenedImage):
    """Making one decodes the image, since only its pixels show whether it has padding."""

    plain = False
    """Its bytes cannot be kept, for they have the padding."""

    def __init__(self, source: OpenedImage, original: Size) -> None:
        self._image = without_padding(source.decode()[0], original)
        self.format, self.exif, self.profile, self.gray = source.format, source.exif, source.profile, source.gray
        self.size = self._image.size

    def decode(self, at_least: Size | None = None) -> tuple[Image.Image, int]:
        return self._image, 1

    def looks_whole(self) -> bool:
        return True
