"""Judge by their pixels whether two stored pictures are copies, and whether one shows anything.

A copy may be resized, recompressed, brighter or darker. All of those leave errors that are spread over a picture's
detail, whereas another colour, shape or letter shows in one place. Where that is in doubt, two pictures are distinct.
The limits lie between what copies and distinct pictures give in benchmarks/curating.py.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from img2shards.images.decoding.decoders import open_image
from img2shards.images.decoding.opened import Size
from img2shards.images.measures import picture_of
from img2shards.images.rejection import Rejection
from img2shards.images.resizer import make_resizer

Levels: TypeAlias = NDArray[np.float32]

_resize = make_resizer()
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_ADOBE_TO_SRGB = np.array([[1.398, -0.398, 0], [0, 1, 0], [0, -0.043, 1.043]], np.float32)
_SHARED_DETAIL = 0.7
"""Of the smaller picture's resolution. Finer detail depends on the filter that resized it."""
_ALIGNED_DETAIL = 0.6
_GAINS, _MOST_OFFSET, _OFFSET_PER_GAIN = (0.85, 1.3), 40, 130
"""How far brightening goes. Much gain together with much offset is another shade of one product."""
_GAINS_WITHOUT_PROFILE = 0.85, 1.1
"""A lost profile and brightening are not both allowed for, since together they turn dark red into red."""
_MOST_COLOR_ERROR, _MOST_SATURATION = 14, 1.2
_FLAT_DETAIL = 30
"""Errors are measured against the detail around them, plus this much, which stands for a plain area's noise."""
_MOST_USUAL_ERROR, _MOST_ERROR = 0.07, 0.17
_LEAST_NOISE, _MOST_UNEVENNESS = 0.05, 4
"""The largest error may be this much, plus so many times the usual one. One other digit in a text is far more."""
_SUSPECT_UNEVENNESS = 3
_ILLEGIBLE_SHRINKING, _SPECK = 3, 40
"""A picture that was shrunk so far, and has only so many places with detail left, may have lost what set it apart."""
_MOST_BLANK_ERROR = 6


class Shown(NamedTuple):
    """A stored picture: upright, in RGB, without padding, and at most 256 pixels long."""

    image: Image.Image
    resolution: int
    """The pixels along its longer side as it was downloaded."""
    cropped: bool
    """It is the middle square of a picture that had another shape."""

    def middle(self) -> "Shown":
        """What --resize_mode center_crop would leave of it."""
        (width, height), side = self.image.size, min(self.image.size)
        left, top = (width - side) / 2, (height - side) / 2
        square = _resize(self.image, (side, side), (left, top, left + side, top + side), "lanczos")
        # A crop and the middle of the whole picture lie up to a pixel apart, so their finest detail differs.
        return Shown(square, round(min(self.resolution * side / max(width, height), side * _ALIGNED_DETAIL)), True)


class Framing(NamedTuple):
    """What it takes to see the picture in a stored image."""

    width: int
    """As it was downloaded, or 0 if that is not recorded."""
    height: int
    may_have_padding: bool
    upright: bool

    def show(self, data: bytes) -> Shown | None:
        """None if it cannot be decoded."""
        original = (self.width, self.height) if self.width and self.height else None
        try:
            image = picture_of(open_image(data), original if self.may_have_padding else None, upright=self.upright)
        except Rejection:
            return None
        cropped = original is not None and image.width == image.height and max(original) > 1.02 * min(original)
        return Shown(image.convert("RGB"), (min if cropped else max)(original or image.size), cropped)


def levels_at(image: Image.Image, size: Size) -> Levels:
    return np.asarray(_resize(image, size, (0, 0, *image.size), "bilinear"), np.float32)


def sketch(picture: Shown) -> Levels:
    """A vector of length 1. Of several pictures, a copy is among those whose product with it is the largest."""
    parts = levels_at(picture.image, (24, 24)) @ _LUMA, levels_at(picture.image, (6, 6))
    vector = np.concatenate([(part - part.mean()).ravel() for part in parts])
    return vector / max(np.linalg.norm(vector), np.float32(1))


def _brightening(dark: Levels, bright: Levels) -> tuple[float, float]:
    """The gain and the offset that turn one into the other. Edges and white say little about those."""
    edges = np.abs(bright[2:, 1:-1] - bright[:-2, 1:-1]) + np.abs(bright[1:-1, 2:] - bright[1:-1, :-2])
    dark, bright = dark[1:-1, 1:-1].ravel(), bright[1:-1, 1:-1].ravel()
    weights = (bright < 245) / (16 + edges.ravel() ** 2) + 1e-9
    weights /= weights.sum()
    low, high = weights @ dark, weights @ bright
    # A picture of few levels cannot tell a gain from an offset, and is then taken to have a gain.
    gain = ((weights * (dark - low)) @ (bright - high) + 25 * (high + 1) / (low + 1)) / (
        weights @ (dark - low) ** 2 + 25
    )
    return float(gain), float(high - gain * low)


def _color_errors(first: Levels, second: Levels) -> Levels:
    """Each pixel's difference in colour. A copy that has lost its ICC profile is paler or more vivid throughout."""
    first, second = ((each - (each @ _LUMA)[..., None]).ravel() for each in (first, second))
    saturation = np.clip(np.sqrt((second @ second + 1) / (first @ first + 1)), 1 / _MOST_SATURATION, _MOST_SATURATION)
    return np.abs(first * np.sqrt(saturation) - second / np.sqrt(saturation)).reshape(-1, 3).max(axis=1)


def _local_size(squares: Levels) -> Levels:
    """The root of the mean in each window of 4 x 4 pixels."""
    for _ in "rows", "columns":
        pairs = squares[:-1:2] + squares[1::2]
        squares = (pairs[1:] + pairs[:-1]).T / 4
    return np.sqrt(squares)


def _errors(dark: Image.Image, bright: Image.Image, side: float) -> tuple[Levels, Levels]:
    """Local differences in brightness at some size, as shares of the detail there: all, and those on strong detail."""
    width, height = (max(8, round(each * side / max(dark.size))) for each in dark.size)
    first, second = levels_at(dark, (width, height)), levels_at(bright, (width, height))
    red, green, blue = np.moveaxis(first[1:-1, 1:-1], 2, 0)
    first, second = first @ _LUMA, second @ _LUMA
    mean, difference = (first + second) / 2, (first - second)[1:-1, 1:-1]
    middle, left, right, up, down = mean[1:-1, 1:-1], mean[1:-1, :-2], mean[1:-1, 2:], mean[:-2, 1:-1], mean[2:, 1:-1]
    across, along = right - left, down - up
    y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in middle.shape)
    # What a slightly other tone, sharpness, position or scale explains does not count.
    tone = np.ones_like(middle), middle - 128, (middle - 128) ** 2 / 128, red - green, blue - green
    shape = left + right - 2 * middle, up + down - 2 * middle, across, along, across * x, along * y[:, None]
    terms = np.stack([*tone, *shape]).reshape(-1, middle.size)
    amounts = np.linalg.solve(terms @ terms.T + np.eye(len(terms)) * middle.size / 10, terms @ difference.ravel())
    rest = difference - (amounts.astype(np.float32) @ terms).reshape(middle.shape)
    detail = _local_size(across**2 + along**2)
    errors = _local_size(rest**2) / (detail + _FLAT_DETAIL)
    return errors, errors[detail >= detail.max() / 4]


def _noise(errors: Levels, shrunk_by: float = 1) -> float:
    """Shrinking averages away the marks that compression has left."""
    return float(_LEAST_NOISE * min(1, 1.5 / shrunk_by) + _MOST_UNEVENNESS * np.median(errors))


def _from_adobe_rgb(picture: Shown) -> Shown:
    linear = ((np.arange(256, dtype=np.float32) / 255) ** 2.2)[np.asarray(picture.image)] @ _ADOBE_TO_SRGB.T
    return picture._replace(image=Image.fromarray((linear.clip(0, 1) ** (1 / 2.2) * 255 + 0.5).astype(np.uint8)))


def are_copies(first: Shown, second: Shown) -> bool:
    if first.cropped != second.cropped:
        first, second = first.middle(), second.middle()
    if _match(first, second):
        return True
    # Sites strip ICC profiles, and Adobe RGB, the usual one of cameras, then looks much paler.
    chroma = [np.ptp(levels_at(each.image, (16, 16)), axis=2).mean() for each in (first, second)]
    pale, vivid = (first, second) if chroma[0] < chroma[1] else (second, first)
    return bool(min(chroma) > max(1, max(chroma) / 2)) and _match(_from_adobe_rgb(pale), vivid, np.ptp(chroma))


def _match(first: Shown, second: Shown, out_of_gamut: float = 0) -> bool:
    downloaded, stored = min(first.resolution, second.resolution), min(max(first.image.size), max(second.image.size))
    rough = (max(8, min(64, downloaded // 2, stored // 2)),) * 2
    pairs = [(each.image, levels_at(each.image, rough)) for each in (first, second)]
    (dark, dark_levels), (bright, bright_levels) = sorted(pairs, key=lambda pair: pair[1].sum())
    gain, offset = _brightening(dark_levels, bright_levels)
    # Resizing takes contrast from thin lines, which looks like both.
    with_gain = _OFFSET_PER_GAIN * min(abs(gain - 1), 0.15) * (first.resolution == second.resolution)
    least, most = _GAINS_WITHOUT_PROFILE if out_of_gamut else _GAINS
    if not (least <= gain <= most and abs(offset) <= _MOST_OFFSET - with_gain):
        return False
    # Highlights were cut off before the picture was resized, which no tone curve can repeat.
    clipped = max(0, dark_levels.max() * gain + offset - 255)
    clipped_finely = max(0, int(np.asarray(dark).max()) * gain + offset - 255)
    coarse = (min(24, rough[0]),) * 2
    cut_off = dark.point(np.clip(np.arange(256) * gain + offset - 255, 0, 255).astype(int).tolist() * 3)
    dark = dark.point(np.clip(np.arange(256) * gain + offset + 0.5, 0, 255).astype(int).tolist() * 3)
    allowed = _MOST_COLOR_ERROR + 0.3 * levels_at(cut_off, coarse).reshape(-1, 3).max(axis=1)
    if (_color_errors(levels_at(dark, coarse), levels_at(bright, coarse)) > allowed).any():
        return False
    slack = clipped / 255 + out_of_gamut / 100
    errors, on_detail = _errors(dark, bright, min(downloaded, stored) * _SHARED_DETAIL)
    if (
        np.median(on_detail) > _MOST_USUAL_ERROR + slack / 4
        or errors.max() > min(_MOST_ERROR, _noise(on_detail)) + slack
    ):
        return False
    if downloaded > _ILLEGIBLE_SHRINKING * stored and 0 < on_detail.size < _SPECK:
        return False
    # A spot that stands out may be small print, which needs every stored pixel. Plain areas are too noisy at that size.
    if downloaded > stored and on_detail.max() > _SUSPECT_UNEVENNESS * np.median(on_detail):
        on_detail = _errors(dark, bright, min(downloaded * _SHARED_DETAIL, stored))[1]
    return bool(on_detail.max() <= _noise(on_detail, downloaded / stored) + slack + clipped_finely / 255)


def shows_nothing(picture: Shown) -> bool:
    """Whether it is of one colour, or a smooth gradient. The outermost pixels may have a trace of padding."""
    levels = levels_at(picture.image, (128, 128))[2:-2, 2:-2].reshape(-1, 3)
    x, y = np.mgrid[-1:1:124j, -1:1:124j].reshape(2, -1)
    terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y])
    smooth = terms.T @ np.linalg.solve(terms @ terms.T, terms @ levels)
    return bool(np.abs(levels - smooth).max() <= _MOST_BLANK_ERROR)
