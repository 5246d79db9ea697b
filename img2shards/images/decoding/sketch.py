"""A picture in a few colours, by which it is known again when a time stamp that is drawn on it has changed.

A sketch is a text: the picture's size, and then the levels of each band from top to bottom, in hex. A pattern is a
sketch in which the bands of a stamp are empty, after the number of other bands that a moving stamp may cover.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_BANDS, _CELLS_PER_BAND = 16, 8
_SAMPLES_PER_CELL = 16, 4
_NOISE = 3
"""When a stamp changes, lossy compression may shift any other cell by so many levels."""
_MOST_BANDS, _MOST_CHANGE = 6, 0.3
"""What a stamp may change: so many bands, and this share of all the contrast. Small products on white differ more."""


def make_sketch(image: Image.Image, size: tuple[int, int]) -> str:
    """`size` is the file's own. Averaging every pixel would cost several times as much as these samples."""
    across, down = _SAMPLES_PER_CELL
    samples = image.resize((_CELLS_PER_BAND * across, _BANDS * down), Image.Resampling.NEAREST)
    return " ".join([f"{size[0]}x{size[1]}", *_bands(samples.reduce(_SAMPLES_PER_CELL).convert("RGB").tobytes())])


def outline(sketch: str) -> str:
    """A key that alike sketches mostly share: the size, and the first hex digit of a few levels."""
    size, *bands = sketch.split(" ")
    return size + "".join(band[8::24] for band in bands[1::3])


def are_alike(first: str, second: str) -> bool:
    """Whether they differ by no more than a stamp might. An empty sketch, or one of a single colour, is like none."""
    if not first or _size(first) != _size(second):
        return False
    levels = _levels(first)
    changes, contrast = np.abs(levels - _levels(second)), np.abs(levels - levels.mean(axis=(0, 1))).sum()
    return bool((changes > _NOISE).any(axis=(1, 2)).sum() <= _MOST_BANDS and changes.sum() < _MOST_CHANGE * contrast)


def common_pattern(sketches: Sequence[str]) -> str:
    """Of sketches of one size. It is empty if too little is left."""
    size, levels = _size(sketches[0]), np.array([_levels(each) for each in set(sketches)])
    usual = np.median(levels, axis=0).astype(np.uint8)
    bands, covered = _bands(usual.tobytes()), _changes(levels, usual) > _NOISE
    # A stamp may reach one band further than it has so far. If it has covered even more in all, it moves.
    if covered.any(axis=0).sum() > (height := covered.sum(axis=1).max() + 1):
        return " ".join([str(height), size, *bands]) if height <= _MOST_BANDS else ""
    changes = _changes(levels.max(axis=0), levels.min(axis=0))
    # A stamp's edge may hardly have changed so far. So the bands beside it go too, and little counts as noise.
    noise = np.sort(changes)[-1 - _MOST_BANDS]
    core = changes > np.clip(changes.max() - 1, 0, _NOISE)
    is_stamp = (changes > noise) | (np.convolve(core, (1, 1, 1), "same") > 0)
    kept = ("" if gone else band for band, gone in zip(bands, is_stamp, strict=True))
    return " ".join(["0", size, *kept]) if noise <= _NOISE else ""


def fits(pattern: str, sketch: str) -> bool:
    if not pattern or pattern.split(" ")[1] != _size(sketch):
        return False
    differing = _changes(_levels(completed(pattern, sketch)), _levels(sketch)) > _NOISE
    return bool(differing.sum() <= int(pattern.partition(" ")[0]))


def completed(pattern: str, sketch: str) -> str:
    """The pattern as a sketch, with its empty bands taken from this one."""
    return " ".join(part or own for part, own in zip(pattern.split(" ")[1:], sketch.split(" "), strict=True))


def shares_a_mark(sketch: str, relatives: Sequence[str], strangers: Sequence[str]) -> bool:
    """Whether one of its bands is the same in a relative, but for rounding, and different in every stranger."""

    def changes(others: Sequence[str]) -> NDArray[np.int_]:
        levels = [_levels(each) for each in others if _size(each) == _size(sketch)]
        return _changes(np.reshape(levels, (-1, _BANDS, _CELLS_PER_BAND, 3)), _levels(sketch))

    return bool(sketch and ((changes(relatives) <= 1).any(axis=0) & (changes(strangers) > _NOISE).all(axis=0)).any())


def closest_group(sketches: Sequence[str], count: int) -> list[int]:
    """The positions of so many of them that differ least from one another, and then of the one most unlike those."""
    levels = np.array([_levels(each) for each in sketches])
    distances = np.array([np.abs(levels - each).sum(axis=(1, 2, 3)) for each in levels])
    centre = np.sort(distances)[:, :count].sum(axis=1).argmin()
    return [int(at) for at in distances[centre].argsort()[[*range(count), -1]]]


def _size(sketch: str) -> str:
    return sketch.partition(" ")[0]


def _bands(levels: bytes) -> list[str]:
    return levels.hex(" ", 3 * _CELLS_PER_BAND).split(" ")


def _levels(sketch: str) -> NDArray[np.int_]:
    return np.frombuffer(bytes.fromhex(sketch.partition(" ")[2]), np.uint8).reshape(_BANDS, -1, 3).astype(int)


def _changes(first: NDArray[np.int_], second: NDArray[np.integer]) -> NDArray[np.int_]:
    """The largest difference in each band."""
    return np.asarray(np.abs(first - second).max(axis=(-2, -1)))
