"""Tell a padded square from a cropped one."""

from PIL import ImageStat

from img2shards.images.decoding.decoders import open_image
from img2shards.images.rejection import Rejection

_LEAST_WIDTH = 4
_TOLERANCE = 6
"""Compression blurs the picture into its padding."""


def is_padded(data: bytes, inner: tuple[int, int], color: tuple[int, int, int]) -> bool | None:
    """Whether both margins around a centred picture have the colour. None where they are too thin to tell."""
    try:
        image = open_image(data).decode()[0].convert("RGB")
    except Rejection:
        return False
    width, height = image.size
    across, down = (width - inner[0]) // 2, (height - inner[1]) // 2
    if (margin := max(across, down) * 3 // 4) < _LEAST_WIDTH:
        return None
    sides = [(0, 0, margin, height), (width - margin, 0, width, height)]
    ends = [(0, 0, width, margin), (0, height - margin, width, height)]
    means = (ImageStat.Stat(image.crop(box)).mean for box in (sides if across > down else ends))
    return all(abs(level - wanted) <= _TOLERANCE for mean in means for level, wanted in zip(mean, color, strict=True))
