"""Work out what a resize mode does, and resample: with cykooz-resizer's SIMD code, or else with Pillow."""

import errno
import importlib.util
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from PIL.Image import Image, Resampling, new

from img2shards.machine import has_memory_ulimit, require_memory
from img2shards.options.images import ImageOptions

Region = tuple[float, float, float, float]
Resize = Callable[[Image, tuple[int, int], Region, str], Image]

_FILTERS = {
    # The option's value: (cykooz's filter, Pillow's)
    "nearest": (None, "NEAREST"),
    "linear": ("bilinear", "BILINEAR"),
    "bilinear": ("bilinear", "BILINEAR"),
    "cubic": ("catmull_rom", "BICUBIC"),
    "bicubic": ("catmull_rom", "BICUBIC"),
    "area": ("box", "BOX"),
    "lanczos": ("lanczos3", "LANCZOS"),
    "lanczos4": ("lanczos3", "LANCZOS"),
}
_LARGEST_KEPT_BUFFER = 2_000_000
"""In pixels. A cykooz resizer keeps its scratch buffer, which one huge image would enlarge for good."""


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


def source_box(plan: ResizePlan, extent: tuple[float, float], backwards: tuple[bool, bool]) -> Region:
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


def resizer_name() -> str:
    return "cykooz" if importlib.util.find_spec("cykooz_resizer") else "pillow"


def make_resizer() -> Resize:
    try:
        return _cykooz()
    except ImportError as error:
        # A passing shortage must not give one worker another resizer than the rest.
        if any(os.strerror(code) in str(error) for code in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)):
            raise
        return _with_pillow


def _with_pillow(image: Image, size: tuple[int, int], region: Region, interpolation: str) -> Image:
    return image.resize(size, Resampling[_FILTERS[interpolation][1]], region)


def _cykooz() -> Resize:
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer

    algorithms = {
        name: ResizeAlg.convolution(FilterType[kind]) if kind else ResizeAlg.nearest()
        for name, (kind, _) in _FILTERS.items()
    }
    per_thread = threading.local()

    def resize(image: Image, size: tuple[int, int], region: Region, interpolation: str) -> Image:
        options = ResizeOptions(algorithms[interpolation])
        if region != (0, 0, *image.size):
            # A box that overshoots the image by a rounding error is refused; whole 4096ths add up exactly.
            left, top, right, bottom = (round(edge * 4096) / 4096 for edge in region)
            options.crop_box = CropBox(left, top, right - left, bottom - top)
        if max(image.width, size[0]) * max(image.height, size[1]) > _LARGEST_KEPT_BUFFER:
            resizer = Resizer()
        elif (resizer := getattr(per_thread, "resizer", None)) is None:
            resizer = per_thread.resizer = Resizer()
        resized = new(image.mode, size, None)
        # Rust aborts the process if it gets no memory for the half-resized image.
        if has_memory_ulimit():
            require_memory(4 * max(size[0] * image.height, image.width * size[1]))
        resizer.resize_pil(image, resized, options)
        return resized

    return resize
