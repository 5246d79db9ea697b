"""Resample with cykooz-resizer's SIMD code, or with Pillow where that is missing.

The supervisor asks for the resizer's name, so nothing heavy is imported until a resizer is made.
"""

from __future__ import annotations

import errno
import importlib.util
import os
import threading
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

Region = tuple[float, float, float, float]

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


class Resize(Protocol):
    def __call__(self, image: Image, size: tuple[int, int], region: Region, interpolation: str) -> Image: ...


def resizer_name() -> str:
    return "cykooz" if importlib.util.find_spec("cykooz_resizer") else "pillow"


def make_resizer() -> Resize:
    try:
        return _cykooz()
    except ImportError as error:
        # A passing shortage must not give one worker another resizer than the rest.
        if any(os.strerror(code) in str(error) for code in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)):
            raise
        return _pillow()


def _pillow() -> Resize:
    from PIL.Image import Resampling

    def resize(image: Image, size: tuple[int, int], region: Region, interpolation: str) -> Image:
        return image.resize(size, Resampling[_FILTERS[interpolation][1]], region)

    return resize


def _cykooz() -> Resize:
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
    from PIL.Image import new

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
        resizer.resize_pil(image, resized, options)
        return resized

    return resize
