"""Read a row's boxes, and blur them."""

import json
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from PIL import Image, ImageFilter

from img2shards.images.rejection import Rejection
from img2shards.records import Box

_OVERHANG = 0.5
"""Detectors report boxes that reach past the edge. Larger numbers are pixels, and would leave the face sharp."""


def parse_boxes(cell: object) -> list[Box]:
    if isinstance(cell, str | bytes):
        try:
            cell = json.loads(cell) if cell.strip() else None
        except (ValueError, RecursionError):
            raise Rejection("invalid_boxes", "boxes are not valid JSON") from None
    if cell is None:
        return []
    if not isinstance(cell, list | tuple) or not all(_is_four_numbers(box) for box in cell):
        raise Rejection("invalid_boxes", "boxes are not a list of [x_min, y_min, x_max, y_max]")
    if not all(-_OVERHANG <= edge <= 1 + _OVERHANG for box in cell for edge in box):
        raise Rejection("invalid_boxes", "box coordinates are not fractions from 0 to 1")
    if any(left > right or top > bottom for left, top, right, bottom in cell):
        raise Rejection("invalid_boxes", "a box's minimum is above its maximum")
    return [[float(edge) for edge in box] for box in cell]


def _is_four_numbers(box: Any) -> bool:
    return (
        isinstance(box, list | tuple)
        and len(box) == 4
        and all(isinstance(edge, int | float | Decimal) and not isinstance(edge, bool) for edge in box)
    )


def blur_boxes(image: Image.Image, boxes: Sequence[Box], extent: tuple[float, float]) -> None:
    """Blur in place. `extent` is the size that a coordinate of 1 stands for."""
    width, height = extent
    sigma, areas = 0.0, []
    for left, top, right, bottom in boxes:
        tenth = max((right - left) * width, (bottom - top) * height) / 10
        sigma = max(sigma, tenth)
        area = _grow((left * width, top * height, right * width, bottom * height), tenth, image.size)
        if tenth and area[0] < area[2] and area[1] < area[3]:
            areas.append(area)
    if not areas:
        return
    lefts, tops, rights, bottoms = zip(*areas, strict=True)
    # Pixels further than three sigmas away add nothing, so the rest of the image need not be filtered.
    around = _grow((min(lefts), min(tops), max(rights), max(bottoms)), 3 * sigma, image.size)
    blurred = image.crop(around).filter(ImageFilter.GaussianBlur(sigma))
    x, y = around[:2]
    for area in areas:
        image.paste(blurred.crop((area[0] - x, area[1] - y, area[2] - x, area[3] - y)), area)


def _grow(box: Box, margin: float, size: tuple[int, int]) -> tuple[int, int, int, int]:
    left, top, right, bottom = box
    return (
        max(0, math.floor(left - margin)),
        max(0, math.floor(top - margin)),
        min(size[0], math.ceil(right + margin)),
        min(size[1], math.ceil(bottom + margin)),
    )
