"""Measure a picture: its perceptual hash, and how sharp, bright, varied and colourful it is."""

import functools
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from img2shards.images.colors import to_srgb
from img2shards.images.decoding.decoders import open_image
from img2shards.images.decoding.opened import OpenedImage, Size
from img2shards.images.exif import read_orientation, turn_upright
from img2shards.images.padding import without_padding
from img2shards.images.rejection import Rejection
from img2shards.images.resizer import make_resizer
from img2shards.records import Measures

SIDE = 256
"""A larger picture is shrunk to this first, so that measures compare between folders and cost the same."""

_HASH_SIDE, _FREQUENCIES = 32, 8
_COLOR_SAMPLES = (32, 32)
_OPPONENT_COLORS = np.array([[1, -1, 0], [0.5, 0.5, -1]])

_resize = make_resizer()


def _shrunk(image: Image.Image) -> Image.Image:
    if (longer := max(image.size)) <= SIDE:
        return image
    size = max(1, round(image.width * SIDE / longer)), max(1, round(image.height * SIDE / longer))
    return _resize(image, size, (0, 0, *image.size), "lanczos")


def measure(image: Image.Image) -> Measures:
    """Measure an upright L or RGB picture that has no padding."""
    image = _shrunk(image)
    gray = image if image.mode == "L" else image.convert("L")
    levels, shares = np.asarray(gray), np.array(gray.histogram()) / (gray.width * gray.height)
    brightness, present = shares @ np.arange(256) / 255, shares[shares > 0]
    numbers = _sharpness(levels), brightness, present @ np.log2(1 / present), _colorfulness(image)
    return Measures(_phash(levels), *(round(float(number), 3) for number in numbers))


def picture_of(source: OpenedImage, unpadded_shape: Size | None = None, *, upright: bool) -> Image.Image:
    """Decode an image as it is measured. A large JPEG is decoded at a reduced size, as for `--image_size 256`."""
    width, height = (math.ceil(side * 1.5 * SIDE / max(source.size)) for side in source.size)
    image = to_srgb(source.decode((width, height))[0], source.profile)
    image = turn_upright(image, read_orientation(source.exif) if upright else 1)
    return _shrunk(without_padding(image, unpadded_shape) if unpadded_shape else image)


def measure_opened(source: OpenedImage, *, upright: bool) -> Measures:
    return measure(picture_of(source, upright=upright))


def measure_stored(data: bytes, unpadded_shape: Size | None, *, upright: bool) -> Measures | None:
    """Measure a sample's image, or give None if it cannot be decoded."""
    try:
        return measure(picture_of(open_image(data), unpadded_shape, upright=upright))
    except Rejection:
        return None


def _phash(levels: NDArray[np.uint8]) -> str:
    """A bit for each of the 8 x 8 lowest terms of the cosine transform at 32 x 32: whether it is above their median."""
    terms = (_transform(levels.shape[0]) @ levels @ _transform(levels.shape[1]).T).ravel()
    return str(np.packbits(terms > np.sort(terms)[len(terms) // 2 - 1]).tobytes().hex())


@functools.cache
def _transform(length: int) -> NDArray[np.float64]:
    """One matrix that resizes an axis to 32 pixels and takes its 8 lowest terms, which is cheaper than resizing."""
    resizing = Image.fromarray(np.eye(length, dtype=np.float32)).resize((length, _HASH_SIDE), Image.Resampling.LANCZOS)
    cosines = np.cos(np.pi * np.outer(range(_FREQUENCIES), np.arange(_HASH_SIDE) + 0.5) / _HASH_SIDE)
    # Whole numbers add up exactly, on any machine. Rounding the running sums keeps the terms of a plain picture at 0.
    return np.diff(np.rint(np.cumsum(2**15 * cosines @ np.asarray(resizing), axis=1)), prepend=0)


def _moments(values: NDArray[np.generic]) -> tuple[float, float]:
    """The mean and the variance. On so few values, numpy's own take several times as long."""
    flat = values.ravel().astype(float)
    mean = flat.sum() / len(flat)
    return mean, max(0, flat @ flat / len(flat) - mean**2)


def _sharpness(levels: NDArray[np.uint8]) -> float:
    """The variance of the Laplacian, in every third row."""
    if min(levels.shape) < 3:
        return 0
    rows = levels[1:-1:3].astype(np.int16)
    return _moments(rows[:, :-2] + rows[:, 2:] + levels[:-2:3, 1:-1] + levels[2::3, 1:-1] - 4 * rows[:, 1:-1])[1]


def _colorfulness(image: Image.Image) -> float:
    """Hasler and Süsstrunk's measure, from the red-green and yellow-blue differences of a grid of pixels."""
    if image.mode == "L":
        return 0
    colors = np.asarray(image.resize(_COLOR_SAMPLES, Image.Resampling.NEAREST)).reshape(-1, 3)
    means, variances = zip(*map(_moments, _OPPONENT_COLORS @ colors.T), strict=True)
    return math.sqrt(sum(variances)) + 0.3 * math.hypot(*means)
