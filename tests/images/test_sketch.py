import io
import random

import pytest
from PIL import Image, ImageDraw, ImageFont

from img2shards.images.decoding.sketch import are_alike, common_pattern, fits
from img2shards.images.identity import sketch_of
from tests.running import picture


def card(stamp, format="JPEG", headline="Not found", size=(300, 200), top=170):
    image, buffer = Image.new("RGB", size, "lavender"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((100, 5, 200, 60), "gray")
    ImageDraw.Draw(image).text((5, 70), headline, "black", ImageFont.load_default(20))
    ImageDraw.Draw(image).text((5, top), f"Request {stamp}", "black", ImageFont.load_default(12))
    image.save(buffer, format)
    return sketch_of(buffer.getvalue())


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
@pytest.mark.parametrize("top", range(160, 176, 3))
def test_a_pattern_fits_later_and_longer_stamps_but_no_other_headline(format, top):
    pattern = common_pattern([card(500 + turn * 7, format, top=top) for turn in range(13)])
    assert all(fits(pattern, card(stamp, format, top=top)) for stamp in random.Random(0).sample(range(10**12), 20))
    assert not fits(pattern, card(500, format, "Storm hits town", top=top))
    assert not fits(pattern, card(500, format, size=(300, 201), top=top))


def test_distinct_pictures_are_not_alike_and_have_no_pattern():
    sketches = [sketch_of(picture(seed)) for seed in range(30)]
    assert [first for first in sketches for second in sketches if are_alike(first, second)] == sketches
    assert common_pattern(sketches[:2]) == ""


def test_small_products_on_white_are_not_alike():
    def product(color):
        image, buffer = Image.new("RGB", (300, 300), "white"), io.BytesIO()
        image.paste(color, (120, 130, 180, 170))
        image.save(buffer, "PNG")
        return sketch_of(buffer.getvalue())

    assert not are_alike(product("red"), product("navy"))
