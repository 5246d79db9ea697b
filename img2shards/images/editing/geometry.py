"""What each resize mode does to an image of a given size."""

from typing import NamedTuple

from img2shards.options.images import ImageOptions


class ResizePlan(NamedTuple):
    scaled: tuple[int, int]
    """The size that the whole image is scaled to."""
    kept: tuple[int, int]
    """The centre of that which survives cropping."""
    final: tuple[int, int]
    """The size with padding."""


def plan_resize(size: tuple[int, int], options: ImageOptions) -> ResizePlan:
    mode, target = options.resize_mode, options.image_size
    side = min(size) if mode in ("keep_ratio", "center_crop") else max(size)
    if mode == "no" or (options.resize_only_if_bigger and side <= target):
        return ResizePlan(size, size, size)
    scaled = max(1, round(size[0] * target / side)), max(1, round(size[1] * target / side))
    square = target, target
    kept = square if mode == "center_crop" else scaled
    return ResizePlan(scaled, kept, square if mode == "border" else kept)


def source_box(
    plan: ResizePlan, extent: tuple[float, float], backwards: tuple[bool, bool]
) -> tuple[float, float, float, float]:
    """The part of a decoded image that becomes `plan.kept`.

    A crop loses its odd pixel at the right or bottom of the upright image, hence `backwards` for each axis.
    """
    (width, height), (kept_width, kept_height) = plan.scaled, plan.kept
    left = (width - kept_width + backwards[0]) // 2
    top = (height - kept_height + backwards[1]) // 2
    return (
        left / width * extent[0],
        top / height * extent[1],
        (left + kept_width) / width * extent[0],
        (top + kept_height) / height * extent[1],
    )
