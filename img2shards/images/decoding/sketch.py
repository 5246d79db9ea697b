"""A picture in a few colours, by which it is known again when a time stamp that is drawn on it has changed.

A sketch is a text: the picture's size, and then the levels of each band from top to bottom, in hex.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_BANDS, _CELLS_PER_BAND = 16, 8
_SAMPLES_PER_CELL = 16, 4
_NOISE = 3
"""When a stamp changes, lossy compression may shift any other cell by so many levels."""
_LINE_BANDS = 3
"""A line of text touches no more."""
_MOST_BANDS, _MOST_CHANGE = 6, 0.3
"""What a stamp may change: so many bands, and this share of all the contrast. Small products on white differ more."""


def make_sketch(image: Image.Image, size: tuple[int, int]) -> str:
    """`size` is the file's own. Averaging every pixel would cost several times as much as these samples."""
    across, down = _SAMPLES_PER_CELL
    samples = image.resize((_CELLS_PER_BAND * across, _BANDS * down), Image.Resampling.NEAREST)
    levels = samples.reduce(_SAMPLES_PER_CELL).convert("RGB").tobytes()
    return f"{size[0]}x{size[1]} {levels.hex(' ', 3 * _CELLS_PER_BAND)}"


def outlines(sketch: str) -> list[str]:
    """Keys of which alike sketches mostly share one: the size, and the first hex digit of a few levels.

    They are from the top, the middle and the bottom, since a stamp that has moved may have spoilt two.
    """
    size, *bands = sketch.split(" ")
    return [f"{size} {at} {bands[at][8::12]}{bands[at + 2][8::12]}" for at in (1, 6, 11)] if sketch else []


def are_alike(first: str, second: str) -> bool:
    """Whether they differ by no more than a stamp might. An empty sketch, or one of a single colour, is like none."""
    if not first or _size(first) != _size(second):
        return False
    levels = _levels(first)
    changes, contrast = np.abs(levels - _levels(second)), np.abs(levels - levels.mean(axis=(0, 1))).sum()
    return bool((changes > _NOISE).any(axis=(1, 2)).sum() <= _MOST_BANDS and changes.sum() < _MOST_CHANGE * contrast)


def are_same(first: str, second: str) -> bool:
    """Whether they differ by no more than two encodings of one picture might."""
    return bool(first and _size(first) == _size(second) and np.abs(_levels(first) - _levels(second)).max() <= _NOISE)


def shares_a_mark(sketch: str, relatives: Sequence[str], strangers: Sequence[str]) -> bool:
    """Whether one of its bands is the same in a relative, but for noise, and clearly different in every stranger."""

    def least_changes(others: Sequence[str]) -> NDArray[np.int_]:
        levels = np.reshape([_levels(each) for each in others if _size(each) == _size(sketch)], (-1, *own.shape))
        return np.asarray(np.abs(levels - own).max(axis=(2, 3)).min(axis=0, initial=255))

    if not sketch:
        return False
    own = _levels(sketch)
    noise = least_changes(relatives)
    # Where just one line has changed, all of it is a stamp, though it may have the picture's address too.
    changed = np.flatnonzero(noise)
    is_line = changed.size and np.ptp(changed) < _LINE_BANDS
    is_stamp = np.convolve(noise > 0, (1, 1, 1), "same") > 0 if is_line else False
    return bool((np.where(is_stamp, False, noise <= _NOISE) & (least_changes(strangers) > _NOISE + 2 * noise)).any())


def closest_group(sketches: Sequence[str], count: int) -> list[int]:
    """The positions of the `count` that are closest to one another, and then of the one farthest from them."""
    levels = np.array([_levels(each) for each in sketches])
    distances = np.array([np.abs(levels - each).sum(axis=(1, 2, 3)) for each in levels])
    centre = np.sort(distances)[:, :count].sum(axis=1).argmin()
    return [int(at) for at in distances[centre].argsort()[[*range(count), -1]]]


def distance(first: str, second: str) -> int:
    return int(np.abs(_levels(first) - _levels(second)).sum())


def _size(sketch: str) -> str:
    return sketch.partition(" ")[0]


def _levels(sketch: str) -> NDArray[np.int_]:
    return np.frombuffer(bytes.fromhex(sketch.partition(" ")[2]), np.uint8).reshape(_BANDS, -1, 3).astype(int)
