"""Convert colours to sRGB by an image's ICC profile."""

import functools
import io
import itertools
from collections.abc import Callable

from PIL import Image, ImageChops, ImageCms

Conversion = Callable[[Image.Image], Image.Image]

LARGEST_PROFILE = 4_000_000
"""Above any press profile in use. Profiles are the keys of the cache, so this bounds its memory."""
_TOLERANCE = 3
"""The many editions of the sRGB profile differ by up to this many levels of 255."""
_PROBE_LEVELS = (0, 8, 24, 56, 96, 144, 200, 255)


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """An L or RGB image with the same look. The given one may be changed."""
    if convert := conversion(profile, image.mode):
        return convert(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


def conversion(profile: bytes, mode: str) -> Conversion | None:
    """None if the profile would change nothing, or is unusable, which browsers treat alike."""
    return _build(profile, mode) if 0 < len(profile) <= LARGEST_PROFILE else None


@functools.lru_cache(maxsize=32)
def _build(profile: bytes, mode: str) -> Conversion | None:
    try:
        # Not buildTransform, which reports even a TypeError as a bad profile.
        source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        transform = ImageCms.ImageCmsTransform(source, ImageCms.ImageCmsProfile(target), mode, "RGB")
    except (OSError, ValueError):
        return None
    if mode == "CMYK":
        return transform.apply
    if mode == "L":
        curve = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256)))).getchannel("G").tobytes()
        if all(abs(level - index) <= _TOLERANCE for index, level in enumerate(curve)):
            return None
        return lambda image: image.point(list(curve))
    # Names cannot be trusted, so a profile is judged by what it does to a grid of colours.
    grid = bytes(itertools.chain.from_iterable(itertools.product(_PROBE_LEVELS, repeat=3)))
    probe = Image.frombytes("RGB", (len(grid) // 3, 1), grid)
    if max(ImageChops.difference(probe, transform.apply(probe)).tobytes()) <= _TOLERANCE:
        return None
    return transform.apply_in_place
