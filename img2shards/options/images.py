"""Options for decoding, resizing and encoding."""

import math
import re
from dataclasses import dataclass

from img2shards.errors import OptionError
from img2shards.options.declare import Group, option
from img2shards.options.parsers import BOOLEAN, Kind, choice, integer, number

_FILTERS = choice("nearest", "linear", "bilinear", "cubic", "bicubic", "area", "lanczos", "lanczos4")
_DEFAULT_QUALITY = 95
_DEFAULT_PNG_COMPRESSION = 6
_COLORS = {
    "white": "#ffffff",
    "black": "#000000",
    "gray": "#808080",
    "silver": "#c0c0c0",
    "red": "#ff0000",
    "green": "#008000",
    "blue": "#0000ff",
    "yellow": "#ffff00",
    "cyan": "#00ffff",
    "magenta": "#ff00ff",
}

LONGEST_SIDE = {"jpg": 65_500, "png": 1_000_000, "webp": 16_383}
"""What each format's usual library can write and read."""


def _color(value: object) -> str:
    """One spelling per colour, so that a job resumes however its colour is written."""
    text = str(value).strip().lower().replace("grey", "gray")
    code = _COLORS.get(text)
    if match := re.fullmatch(r"#?([0-9a-f]{6})|#([0-9a-f]{3})", text):
        code = "#" + (match[1] or "".join(digit * 2 for digit in match[2]))
    elif re.fullmatch(r"(rgb)?[(\[]?\s*[0-9]{1,3}(\s*,\s*[0-9]{1,3}){2}\s*[)\]]?|[0-9]{1,3}", text):
        levels = [int(level) for level in re.findall(r"[0-9]+", text)]
        if max(levels) <= 255:
            code = "#" + bytes((levels * 3)[:3]).hex()
    if code is None:
        raise ValueError(f"#rrggbb, r,g,b or a gray level from 0 to 255, or one of {', '.join(_COLORS)}")
    return next((name for name, named in _COLORS.items() if named == code), code)


@dataclass(frozen=True)
class ImageOptions(Group):
    title = "Images"

    image_size: int = option(256, integer(1), "The target size in pixels.", "In pixels.", shapes=True)
    resize_mode: str = option(
        "border",
        choice("no", "border", "keep_ratio", "keep_ratio_largest", "center_crop"),
        "border pads to a square and center_crop cuts one; keep_ratio sizes the shorter side, keep_ratio_largest "
        "the longer.",
        "How to reach it.",
        shapes=True,
    )
    resize_only_if_bigger: bool = option(False, BOOLEAN, "Leave smaller images as they are.", shapes=True)
    upscale_interpolation: str = option("lanczos", _FILTERS, "The filter for enlarging.", shapes=True)
    downscale_interpolation: str = option("lanczos", _FILTERS, "The filter for shrinking.", shapes=True)
    encode_format: str = option("jpg", choice("jpg", "png", "webp"), "The format of stored images.", shapes=True)
    encode_quality: int = option(
        _DEFAULT_QUALITY,
        integer(0),
        "JPEG and WebP: quality 0-100, and WebP above 100 is lossless. PNG: compression 0-9, and 6 if left alone.",
        shapes=True,
    )
    always_reencode: bool = option(
        False,
        BOOLEAN,
        "Encode a JPEG anew even if it needs no change and is coded no finer than encode_quality.",
        shapes=True,
    )
    skip_reencode: bool = option(
        False, BOOLEAN, "Keep the bytes of an image that is in encode_format and needs no change.", shapes=True
    )
    disable_all_reencoding: bool = option(
        False, BOOLEAN, "Store the downloaded bytes as they are, but for private EXIF.", shapes=True
    )
    min_image_size: int = option(
        0, integer(0), "Reject images whose shorter side is less.", "Reject smaller images.", shapes=True
    )
    max_image_area: float = option(math.inf, number(1), "Reject images with more pixels.", shapes=True)
    max_aspect_ratio: float = option(math.inf, number(1), "Reject images that are more elongated.", shapes=True)
    extract_exif: bool = option(True, BOOLEAN, "Save EXIF tags as JSON in the exif field.", shapes=True)
    keep_private_exif: bool = option(
        False,
        BOOLEAN,
        "Keep GPS positions, serial numbers and the camera owner's name, in the exif field and in images that are "
        "stored as they came.",
        shapes=True,
    )
    apply_exif_orientation: bool = option(True, BOOLEAN, "Turn images upright, as a browser does.", shapes=True)
    border_color: str = option(
        "white", Kind("COLOR", _color), "The colour of padding: a name, #rrggbb or r,g,b.", shapes=True
    )
    measure: bool = option(
        False, BOOLEAN, "Add the columns phash, sharpness, brightness, entropy and colorfulness.", shapes=True
    )
    max_pixels: int = option(180_000_000, integer(1), "Refuse, from its header, an image with more pixels.")

    def check(self) -> None:
        quality = self.encode_quality
        if self.encode_format == "jpg" and quality > 100:
            raise OptionError(f"--encode_quality must be from 0 to 100 for jpg, not {quality}.")
        if self.encode_format == "png" and quality > 9 and quality != _DEFAULT_QUALITY:
            raise OptionError(f"--encode_quality is the compression level for png, from 0 to 9, not {quality}.")
        if self.image_size > (longest := LONGEST_SIDE[self.encode_format]):
            raise OptionError(
                f"--image_size must be at most {longest} for {self.encode_format}, not {self.image_size}."
            )

    @property
    def png_compression(self) -> int:
        return _DEFAULT_PNG_COMPRESSION if self.encode_quality == _DEFAULT_QUALITY else self.encode_quality

    @property
    def border_rgb(self) -> tuple[int, int, int]:
        red, green, blue = bytes.fromhex(_COLORS.get(self.border_color, self.border_color)[1:])
        return red, green, blue
