"""Bring any of Pillow's modes to opaque 8-bit L, RGB or CMYK."""

import functools

from PIL import Image, ImageChops

from img2shards.images.decoding.pillow_internals import png_low_bytes


def flatten(image: Image.Image) -> Image.Image:
    """Scale deep images to 8 bits, and lay transparent ones on white."""
    if image.mode.startswith("I"):
        image = _from_16_bits(image)
    elif image.mode == "F":
        image = image.point(lambda level: level * 255 + 0.5).convert("L")
    opaque = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        layer = image if image.mode == opaque + "A" else image.convert(opaque + "A")
        image = Image.new(opaque, image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert(opaque)


def png_key_to_alpha(image: Image.Image, body: bytes) -> Image.Image:
    """A PNG's transparent colour is given at the file's bit depth, but Pillow compares it with 8-bit pixels."""
    key, depth = image.info.get("transparency"), body[24]
    if isinstance(key, int) and image.mode == "L" and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif isinstance(key, tuple) and depth == 16:
        low = png_low_bytes(body)
        low.info["transparency"] = tuple(level & 255 for level in key)
        image.info["transparency"] = tuple(level >> 8 for level in key)
        image = image.convert("RGBA")
        image.putalpha(ImageChops.lighter(image.getchannel("A"), low.convert("RGBA").getchannel("A")))
    return image


def _from_16_bits(image: Image.Image) -> Image.Image:
    levels = _levels()
    if isinstance(key := image.info.get("transparency"), int):
        levels = [*levels[:key], 255, *levels[key + 1 :]]
    scaled = image.convert("I").point(levels, "L")
    scaled.info = {}
    return scaled


@functools.cache
def _levels() -> list[int]:
    return [(level + 128) // 257 for level in range(65536)]
