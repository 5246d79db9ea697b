"""Seeded pictures of the kinds that users curate, and the ways in which the web copies them."""

import gzip
import io
import random
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

FASHION = Path("/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz")
"""Zalando's Fashion-MNIST, from Debian's package dataset-fashion-mnist."""
COLORS = ("firebrick", "forestgreen", "royalblue", "darkorange", "navy", "black", "gray", "purple")
_WORDS = "the our new best big summer winter sale shop open today free fresh coffee books music".split()  # noqa: SIM905


def scene(seed, size=(400, 300)):
    """Broad shapes, which decide the pHash, under a grain that gives them the detail of a photo."""
    chance = random.Random(seed)
    shapes = Image.frombytes("RGB", (8, 8), chance.randbytes(192)).resize(size, Image.Resampling.BICUBIC)
    grain = Image.frombytes("L", (100, 75), chance.randbytes(7500)).resize(size, Image.Resampling.NEAREST)
    return Image.blend(shapes, grain.convert("RGB"), 0.25)


@cache
def _fashion():
    return gzip.decompress(FASHION.read_bytes())[16:]


def garment(number):
    """One of the 10,000 test images as it is: 28 pixels a side, gray on black."""
    return Image.frombytes("L", (28, 28), _fashion()[number * 784 : (number + 1) * 784])


def product(number, color="black"):
    """A garment as a shop shows it: large, in a colour, on white."""
    return ImageOps.colorize(garment(number).resize((336, 336), Image.Resampling.BICUBIC), "white", color)


def card(text, size=(480, 320), font_size=28):
    image = Image.new("RGB", size, "white")
    middle = size[0] // 2, size[1] // 2
    ImageDraw.Draw(image).multiline_text(middle, text, "black", ImageFont.load_default(font_size), "mm")
    return image


def slogan(seed):
    return card(" ".join(random.Random(seed).sample(_WORDS, 4)))


def ticket(number):
    """These differ in one or two digits."""
    return card(f"Admit one, seat {number:03d}")


def drawing(seed):
    chance, image = random.Random(seed), Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(image).line([(chance.randint(40, 360), chance.randint(40, 360)) for _ in range(7)], "black", 2)
    return image


def trinket(seed):
    """A small object in the middle of much white."""
    chance, image = random.Random(seed), Image.new("RGB", (500, 500), "white")
    for _ in range(3):
        circle = chance.randint(235, 265), chance.randint(235, 265), chance.randint(12, 24)
        ImageDraw.Draw(image).regular_polygon(circle, chance.randint(3, 7), chance.randrange(90), chance.choice(COLORS))
    return image


def shirt(color):
    """It is of one flat colour, so only that tells two apart."""
    image = Image.new("RGB", (500, 500), "white")
    corners = [(150, 100), (350, 100), (450, 200), (350, 200), (350, 420), (150, 420), (150, 200), (50, 200)]
    ImageDraw.Draw(image).polygon(corners, color)
    return image


SHADES = ["red", "darkred", "blue", "#0000aa", "#000050", "black", "#323232", "lime", "#00a000", "yellow", "olive"]


def colorway(number):
    """Each product comes in all the colours."""
    return product(9999 - number // len(COLORS), COLORS[number % len(COLORS)])


def available_kinds():
    """Besides photos. Each gives another picture for each number."""
    kinds = [slogan, ticket, drawing, trinket, *([product, colorway] if FASHION.exists() else [])]
    return {kind.__name__: kind for kind in kinds}


def chain():
    """The middle one is a brightened copy of the first, as the last is of it. The ends are too far apart."""
    gains = {"dark": 0.6, "middle": 0.73, "bright": 0.89}
    return {name: ImageEnhance.Brightness(scene(0)).enhance(gain) for name, gain in gains.items()}


def saved(image, format="JPEG", **settings):
    image.save(buffer := io.BytesIO(), format, **{"quality": 92} | settings)
    return buffer.getvalue()


COPIES = {
    "halved": lambda image: saved(image.resize((image.width // 2, image.height // 2), Image.Resampling.LANCZOS)),
    "quality 60": lambda image: saved(image, quality=60),
    "png": lambda image: saved(image, "PNG", compress_level=1),
    "webp": lambda image: saved(image, "WEBP", quality=80, method=0),
    "brightened": lambda image: saved(ImageEnhance.Brightness(image).enhance(1.1)),
}
