"""A picture in a few colours, by which it is known again when a time stamp that is drawn on it has changed.

A sketch is a text: the picture's size, and then the levels of each band from top to bottom, in hex. A pattern is a
sketch in which the bands of a stamp are empty.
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
    levels = samples.reduce(_SAMPLES_PER_CELL).convert("RGB").tobytes()
    return f"{size[0]}x{size[1]} {levels.hex(' ', 3 * _CELLS_PER_BAND)}"


def outline(sketch: str) -> str:
    """A key that alike sketches mostly share: the size, and the first hex digit of a few levels."""
    size, *bands = sketch.split(" ")
    return size + "".join(band[8::24] for band in bands[1::3])


def are_alike(first: str, second: str) -> bool:
    """Whether they differ by no more than a stamp might. An empty sketch, or one of a single colour, is like none."""
    if not first or first.partition(" ")[0] != second.partition(" ")[0]:
        return False
    levels = _levels(first)
    changes, contrast = np.abs(levels - _levels(second)), np.abs(levels - levels.mean(axis=(0, 1))).sum()
    return bool((changes > _NOISE).any(axis=(1, 2)).sum() <= _MOST_BANDS and changes.sum() < _MOST_CHANGE * contrast)


def common_pattern(sketches: Sequence[str]) -> str:
    """Of sketches of one size. It is empty if too little is left."""
    size, *bands = sketches[0].split(" ")
    changes = np.ptp([_levels(each) for each in sketches], axis=0).max(axis=(1, 2))
    # A stamp's edge may hardly have changed so far, so only as much counts as noise as must.
    noise = np.sort(changes)[-1 - _MOST_BANDS]
    kept = ("" if change > noise else band for band, change in zip(bands, changes, strict=True))
    return " ".join([size, *kept]) if noise <= _NOISE else ""


def fits(pattern: str, sketch: str) -> bool:
    (size, *bands), (own_size, *own) = pattern.split(" "), sketch.split(" ")
    filled = " ".join([size, *(band or mine for band, mine in zip(bands, own, strict=False))])
    return size == own_size and bool(np.abs(_levels(filled) - _levels(sketch)).max() <= _NOISE)


def _levels(sketch: str) -> NDArray[np.int_]:
    return np.frombuffer(bytes.fromhex(sketch.partition(" ")[2]), np.uint8).reshape(_BANDS, -1, 3).astype(int)
