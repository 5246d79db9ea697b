import pytest

from img2shards.errors import OptionError
from img2shards.options.images import ImageOptions


@pytest.mark.parametrize(
    ("spellings", "name", "rgb"),
    [
        (["White", "#FFF", "ffffff", "255,255,255", 255, None], "white", (255, 255, 255)),
        (["black", "#000000", "000000", 0], "black", (0, 0, 0)),
        (["grey", "gray", "128"], "gray", (128, 128, 128)),
        (["#0A141e", "10, 20, 30", "rgb(10,20,30)", "[10,20,30]", (10, 20, 30)], "#0a141e", (10, 20, 30)),
    ],
)
def test_spellings_of_a_colour_are_one_setting(spellings, name, rgb):
    for spelling in spellings:
        options = ImageOptions(border_color=spelling)
        assert (options.border_color, options.border_rgb) == (name, rgb)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"border_color": bad}, "--border_color must be") for bad in ("", "blurple", "1,2", "0,0,256", "#12", -1)],
        ({"encode_quality": 101}, "from 0 to 100 for jpg"),
        ({"encode_format": "png", "encode_quality": 10}, "from 0 to 9"),
        ({"encode_format": "webp", "image_size": 20_000}, "at most 16383 for webp"),
    ],
)
def test_a_bad_value_is_refused_with_what_is_allowed(options, message):
    with pytest.raises(OptionError, match=message):
        ImageOptions(**options)


def test_png_needs_no_quality_of_its_own():
    assert ImageOptions(encode_format="png").png_compression == 6
    assert ImageOptions(encode_format="png", encode_quality=9).png_compression == 9
