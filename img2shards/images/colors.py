"""Bring pixels to the look that a browser gives them: opaque, and in sRGB.

Colour that a file declares by numbers is turned into an ICC profile, so that there is one way to convert.
"""

import functools
import io
import itertools
import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageCms

from img2shards.images.rejection import unsupported
from img2shards.machine import require_memory

Conversion = Callable[[Image.Image], Image.Image]

LARGEST_PROFILE = 4_000_000
"""Above any press profile in use. Profiles are the keys of the cache, so this bounds its memory."""
_TOLERANCE = 3
"""The many editions of the sRGB profile differ by up to this many levels of 255."""
_PROBE_LEVELS = (0, 8, 24, 56, 96, 144, 200, 255)
_DARK = 64
_LEAST_CONTRAST = 0.2
"""A picture is laid on white unless its edges are this much fainter there than on dark gray."""

_D65 = (0.3127, 0.329)
SRGB_PRIMARIES = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_PRIMARIES = {
    # By ITU-T H.273: x and y of white, red, green and blue. 2 is "unspecified".
    **dict.fromkeys((0, 1, 2), SRGB_PRIMARIES),
    4: (0.31, 0.316, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    **dict.fromkeys((6, 7), (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07)),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
_GAMMAS = dict.fromkeys((0, 1, 2, 6, 7, 13, 14, 15)) | {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
"""By the same standard. None is the curve of sRGB, which browsers use for those of television too."""
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


def flatten(image: Image.Image) -> Image.Image:
    """An opaque image in mode L, RGB or CMYK, from one of at most 8 bits."""
    opaque = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        layer = image if image.mode == opaque + "A" else image.convert(opaque + "A")
        image = Image.new(opaque, image.size, (_background(layer),) * len(opaque))
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert(opaque)


def _background(layer: Image.Image) -> int:
    """White, unless the picture would all but vanish on it, as a white logo does."""
    small = np.asarray(layer.reduce(max(1, max(layer.size) // 64)), np.float32)
    colors, alpha = small[..., :-1], small[..., -1:] / 255

    def edges(level: int) -> float:
        shown = (colors - level) * alpha
        return float(sum(np.abs(np.diff(shown, axis=axis)).max(axis=2).sum() for axis in (0, 1)))

    return _DARK if edges(255) < _LEAST_CONTRAST * edges(_DARK) else 255


def to_8_bits(image: Image.Image, black: int = 0, white: int = 65535) -> Image.Image:
    """Scale deep gray, which Pillow's `convert` would clip."""
    deep = np.asarray(image)
    levels = ((np.arange(65536) - black) * 255 / (white - black)).round().clip(0, 255).astype(np.uint8)
    scaled = Image.fromarray(levels[deep])
    if isinstance(key := image.info.get("transparency"), int):
        scaled.putalpha(Image.fromarray(deep != key))
    return scaled


def coded_profile(primaries: int, transfer: int, *, gray: bool, full_range: bool = True) -> bytes:
    """The profile for the code points of an `nclx` box or a `cICP` chunk."""
    if primaries not in _PRIMARIES or transfer not in _GAMMAS:
        raise unsupported("HDR" if transfer in (16, 18) else f"CICP {primaries}/{transfer}")
    return make_profile(_PRIMARIES[primaries], _GAMMAS[transfer], gray=gray, full_range=full_range)


@functools.lru_cache(maxsize=32)
def make_profile(primaries: tuple[float, ...], gamma: float | None, *, gray: bool, full_range: bool = True) -> bytes:
    """The least ICC profile that will convert. It is empty for sRGB, and for senseless primaries."""
    if primaries == SRGB_PRIMARIES and not gamma and full_range:
        return b""
    levels = np.interp(np.arange(256), (0, 255) if full_range else (16, 235), (0, 1))
    light = levels**gamma if gamma else np.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    curve = struct.pack(">4s4xI", b"curv", 256) + (light * 65535).round().astype(">u2").tobytes()
    tags = dict.fromkeys([b"kTRC"] if gray else [b"rTRC", b"gTRC", b"bTRC"], curve)
    try:
        with np.errstate(all="raise"):
            for name, color in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _colorants(primaries), strict=True):
                tags[name] = b"XYZ \0\0\0\0" + (color * 65536).round().astype(">i4").tobytes()
    except (FloatingPointError, np.linalg.LinAlgError):
        return b""
    *starts, size = itertools.accumulate(map(len, tags.values()), initial=132 + 12 * len(tags))
    header = struct.pack(
        ">I4xI4s4s4s12x4s88xI", size, 2 << 24, b"mntr", b"GRAY" if gray else b"RGB ", b"XYZ ", b"acsp", len(tags)
    )
    table = (struct.pack(">4sII", name, start, len(tags[name])) for name, start in zip(tags, starts, strict=True))
    return b"".join([header, *table, *tags.values()])


def _colorants(primaries: tuple[float, ...]) -> NDArray[np.float64]:
    """Red, green and blue as XYZ, adapted to the white that profiles use."""
    x, y = np.reshape(primaries, (4, 2)).T
    white, colors = np.split(_BRADFORD @ np.array([x, y, 1 - x - y]), [1], axis=1)
    cones = colors * np.linalg.solve(colors, white).T * (_BRADFORD @ _D50[:, None]) / white
    return np.asarray(np.linalg.solve(_BRADFORD, cones).T)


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
        flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE  # Its table for gray is coarse.
        transform = ImageCms.ImageCmsTransform(source, ImageCms.ImageCmsProfile(target), mode, "RGB", flags=flags)
    except (OSError, ValueError):
        require_memory(4 * len(profile))  # Without memory, Little CMS calls any profile bad.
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
