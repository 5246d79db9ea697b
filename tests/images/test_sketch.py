import io
import itertools
import random

import pytest
from PIL import Image, ImageDraw, ImageFont

from img2shards.images.decoding.sketch import are_alike, are_same, closest_group, outlines, shares_a_mark
from img2shards.images.identity import sketch_of
from tests.running import picture


def card(stamp, format="JPEG", headline="Not found", size=(300, 200), top=170, **saving):
    image, buffer = Image.new("RGB", size, "lavender"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((100, 5, 200, 60), "gray")
    ImageDraw.Draw(image).text((5, 70), headline, "black", ImageFont.load_default(20))
    ImageDraw.Draw(image).text((5, top), f"Request {stamp}", "black", ImageFont.load_default(12))
    image.save(buffer, format, **saving)
    return sketch_of(buffer.getvalue())


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
@pytest.mark.parametrize("top", range(160, 176, 3))
def test_a_picture_is_alike_under_later_and_longer_stamps_but_not_at_another_size(format, top):
    first = card(500, format, top=top)
    assert all(are_alike(first, card(stamp, format, top=top)) for stamp in random.Random(0).sample(range(10**12), 20))
    assert not are_alike(first, card(500, format, size=(300, 201), top=top))


def test_a_picture_is_alike_and_keeps_an_outline_wherever_its_stamp_has_moved():
    sketches = [card(top, top=top) for top in range(0, 190, 7)]
    for first, second in itertools.combinations(sketches, 2):
        assert are_alike(first, second)
        assert set(outlines(first)) & set(outlines(second))


def test_another_encoding_is_the_same_picture_and_keeps_its_mark():
    first, second = (card("a7c41e", quality=quality) for quality in (70, 89))
    assert first != second
    assert are_same(first, second)
    assert not are_same(first, card(10**15))
    assert shares_a_mark(first, [second], [card(10**15), card(10**16)])


def test_a_headline_is_a_mark_and_a_stamp_is_none():
    first, second = card(1, headline="Storm hits town"), card(2, headline="Storm hits town")
    assert shares_a_mark(first, [second], [card(1), card(2, headline="Mayor wins")])
    assert not shares_a_mark(card(1), [card(2)], [card(3), first])
    assert not shares_a_mark(card(1, top=100), [card(2, top=130)], [card(3, top=160), card(4, top=185)])


def test_the_copies_of_a_stand_in_are_closer_to_one_another_than_real_pictures_of_its_template():
    real = [card(1, headline=headline) for headline in ("Storm hits town", "Mayor wins", "Rain", "The bank falls")]
    assert sorted(closest_group([*real[:2], card(1), card(22), *real[2:], card(333)], 3)[:3]) == [2, 3, 6]


def test_distinct_pictures_are_not_alike():
    sketches = [sketch_of(picture(seed)) for seed in range(30)]
    assert [first for first in sketches for second in sketches if are_alike(first, second)] == sketches


def test_small_products_on_white_are_not_alike():
    def product(color):
        image, buffer = Image.new("RGB", (300, 300), "white"), io.BytesIO()
        image.paste(color, (120, 130, 180, 170))
        image.save(buffer, "PNG")
        return sketch_of(buffer.getvalue())

    assert not are_alike(product("red"), product("navy"))
