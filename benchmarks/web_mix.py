"""Make images with the sizes, qualities and formats of the web from a folder of photos.

The sizes are those that servers sent for CC3M's validation set: a median of 74 kB and a 99th percentile of 1.7 MB,
here joined by a log-normal curve. The rest is assumed: 85% JPEG (quality 70 to 90, 4:2:0, a fifth progressive),
10% PNG and 5% WebP.
"""

import io
import itertools
import math
import random
from pathlib import Path
from statistics import NormalDist
from typing import Any

from PIL import Image

COUNT = 200
_MEDIAN_BYTES, _P99_BYTES = 74_000, 1_700_000
_LOG_BYTES = NormalDist(math.log(_MEDIAN_BYTES), math.log(_P99_BYTES / _MEDIAN_BYTES) / NormalDist().inv_cdf(0.99))
_TOLERANCE = 0.03
_MOST_TRIES = 6
_ROW_HEIGHT = 320


def write_web_mix(photos: Path, www: Path) -> list[str]:
    """Gives the files' names, in random order."""
    chance = random.Random(0)
    paths = sorted(photos.glob("*.jp*g"))
    chance.shuffle(paths)
    pictures = [Image.open(path).convert("RGB") for path in paths[:COUNT]]
    names = []
    for number in range(COUNT):
        extension, settings = _encoding(number, chance)
        size = math.exp(_LOG_BYTES.inv_cdf((number + 0.5) / COUNT))
        first = number % len(pictures)
        names.append(f"{number}.{extension}")
        (www / names[-1]).write_bytes(_of_size(size, pictures[first:] + pictures[:first], settings))
    chance.shuffle(names)
    return names


def _encoding(number: int, chance: random.Random) -> tuple[str, dict[str, Any]]:
    """Each format is spread evenly over the sizes."""
    if number % 10 == 4:
        return "png", {"format": "PNG"}
    quality = chance.randint(70, 90)
    if number % 20 == 10:
        return "webp", {"format": "WEBP", "quality": quality}
    return "jpg", {"format": "JPEG", "quality": quality, "subsampling": "4:2:0", "progressive": number % 6 == 1}


def _of_size(wanted: float, photos: list[Image.Image], settings: dict[str, Any]) -> bytes:
    scale, data = 1.0, b""
    for _ in range(_MOST_TRIES):
        _picture(photos, scale).save(file := io.BytesIO(), **settings)
        data = file.getvalue()
        if abs(len(data) / wanted - 1) < _TOLERANCE:
            break
        scale *= math.sqrt(wanted / len(data))
    return data


def _picture(photos: list[Image.Image], scale: float) -> Image.Image:
    """The first photo, scaled down. A larger picture is a mosaic, since enlarging would add pixels with no detail."""
    size = max(1, round(photos[0].width * scale)), max(1, round(photos[0].height * scale))
    if scale <= 1:
        return photos[0].resize(size, Image.Resampling.LANCZOS)
    mosaic = Image.new("RGB", size)
    tiles = itertools.cycle(photos)
    for top in range(0, size[1], _ROW_HEIGHT):
        left = 0
        while left < size[0]:
            mosaic.paste(tile := next(tiles), (left, top))
            left += tile.width
    return mosaic
