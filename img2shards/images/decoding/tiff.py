"""Open the kinds of TIFF file that Pillow is known to read rightly, and refuse the rest by name.

TIFF also holds camera raw data and scientific measurements, which have no one look.
"""

import io

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from img2shards.images.colors import to_8_bits
from img2shards.images.rejection import unsupported

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK, _YCBCR = 0, 1, 2, 5, 6
_DARKEST = 16
"""Sensors store 12 bits or fewer in 16, and then no level of 255 is above this."""


def open_tiff(file: io.BytesIO) -> TiffImageFile:
    """The first page that is not a thumbnail."""
    try:
        image = TiffImageFile(file)
        # Raw files keep their data in sub-directories, behind a preview that may not be marked as one.
        if Tag.SubIFDs in image.tag_v2 or Tag.DNGVersion in image.tag_v2:
            raise unsupported("Camera raw and layered TIFF")
        while image.tag_v2.get(Tag.NewSubfileType) in (1, 3) or image.tag_v2.get(Tag.SubfileType) == 2:
            image.seek(image.tell() + 1)
    except EOFError:
        raise unsupported("Thumbnail-only TIFF") from None
    except SyntaxError as error:
        if isinstance(error.__cause__, KeyError):  # Its kind of pixel or of compression is not in Pillow's tables.
            raise unsupported("Camera raw and other unusual TIFF") from None
        raise
    tags = image.tag_v2
    bits, colors = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.PhotometricInterpretation)
    if bits > 16 or set(tags.get(Tag.SampleFormat, (1,))) != {1}:
        raise unsupported("32-bit, signed and floating-point TIFF")
    if colors is None and bits > 1:
        raise unsupported("Unlabelled gray TIFF")
    if tags.get(Tag.Compression, 1) == 1:  # Pillow unpacks these itself, and leaves the others to libtiff.
        planar = tags.get(Tag.PlanarConfiguration) == 2
        if colors == _YCBCR or (planar and not (bits == 8 and colors in (_BLACK_IS_ZERO, _RGB, _CMYK))):
            raise unsupported("Uncompressed planar and YCbCr TIFF")
    return image


def tiff_levels(page: TiffImageFile) -> Image.Image:
    """Scale a decoded page to 8 bits. Pillow leaves deep gray as it is stored."""
    if (bits := int(page.tag_v2.get(Tag.BitsPerSample, (1,))[0])) <= 8:
        return page
    ends = (2**bits - 1, 0) if page.tag_v2[Tag.PhotometricInterpretation] == _WHITE_IS_ZERO else (0, 2**bits - 1)
    image = to_8_bits(page, *ends) if page.mode.startswith("I") else page
    if not any(image.convert("L").histogram()[_DARKEST + 1 :]):
        raise unsupported("Unscaled 16-bit TIFF")
    return image
