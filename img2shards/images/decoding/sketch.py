"""A picture in 8 x 8 colours, which stay nearly the same when a time stamp that is drawn on it changes."""

import numpy as np
from PIL import Image

_SIDE, _SAMPLES_PER_CELL = 8, 8
_NOISE, _LEAST_SHARE_EQUAL = 2, 0.75
"""A stamp changes few cells, but lossy compression may then shift any other by so many levels."""
_MOST_CHANGE = 0.3
"""Of all the contrast in the picture. Two small products on white differ in few cells too, but by more than this."""


def make_sketch(image: Image.Image, size: tuple[int, int]) -> str:
    """`size` is the file's own. Averaging every pixel would cost ten times as much as these samples."""
    samples = image.resize((_SIDE * _SAMPLES_PER_CELL,) * 2, Image.Resampling.NEAREST)
    return f"{size[0]}x{size[1]} {samples.reduce(_SAMPLES_PER_CELL).convert('RGB').tobytes().hex()}"


def outline(sketch: str) -> str:
    """A key that sketches which are alike mostly share: the size, and the first hex digit of some green levels."""
    size, _, levels = sketch.partition(" ")
    return size + levels[2::30]


def are_alike(first: str, second: str) -> bool:
    """An empty sketch is like no other."""
    (size, _, own), (other_size, _, other) = first.partition(" "), second.partition(" ")
    if not own or size != other_size:
        return False
    levels = np.frombuffer(bytes.fromhex(own + other), np.uint8).reshape(2, -1, 3).astype(int)
    changes, contrast = np.abs(levels[0] - levels[1]), np.abs(levels[0] - levels[0].mean(axis=0)).sum()
    return bool((changes <= _NOISE).mean() >= _LEAST_SHARE_EQUAL and changes.sum() <= _MOST_CHANGE * contrast)
