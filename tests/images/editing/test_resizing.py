import io
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from img2shards.images.decoding.jpeg import JpegImage
from img2shards.images.resizer import resizer_name
from img2shards.records import Failure
from tests.images.pictures import RED, WHITE, distance, noise, oriented, pixels, process, psnr, rendered, saved

MODES = ["no", "border", "keep_ratio", "keep_ratio_largest", "center_crop"]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("no", [(500, 333), (333, 500), (100, 60)]),
        ("border", [(256, 256)] * 3),
        ("center_crop", [(256, 256)] * 3),
        ("keep_ratio", [(384, 256), (256, 384), (427, 256)]),
        ("keep_ratio_largest", [(256, 170), (170, 256), (256, 154)]),
    ],
)
def test_sizes_are_those_of_img2dataset(mode, expected):
    for size, (width, height) in zip([(500, 333), (333, 500), (100, 60)], expected, strict=True):
        picture = process(saved(Image.new("RGB", size)), resize_mode=mode)
        assert pixels(picture).shape == (height, width, 3)
        assert (picture.original_width, picture.original_height) == size


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    size=st.tuples(st.integers(1, 400), st.integers(1, 400)),
    target=st.integers(1, 40),
    mode=st.sampled_from(MODES),
    only_if_bigger=st.booleans(),
    orientation=st.integers(1, 8),
    interpolation=st.sampled_from(["nearest", "linear", "cubic", "area", "lanczos", "lanczos4"]),
)
def test_any_size_in_any_mode_gives_the_documented_dimensions(
    resizer, size, target, mode, only_if_bigger, orientation, interpolation
):
    picture = process(
        saved(Image.new("L", size, 90), exif=oriented(orientation)),
        image_size=target,
        resize_mode=mode,
        resize_only_if_bigger=only_if_bigger,
        downscale_interpolation=interpolation,
        upscale_interpolation=interpolation,
        border_color=90,
    )
    upright = size[::-1] if orientation > 4 else size
    side = min(size) if mode in ("keep_ratio", "center_crop") else max(size)
    if mode == "no" or (only_if_bigger and side <= target):
        expected = upright
    elif mode in ("border", "center_crop"):
        expected = (target, target)
    else:
        expected = tuple(max(1, round(Fraction(length * target, side))) for length in upright)
    assert (picture.width, picture.height) == expected
    assert (picture.original_width, picture.original_height) == upright
    assert distance(pixels(picture), 90) <= 1


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_an_odd_padding_pixel_goes_to_the_bottom_or_right(orientation):
    body = saved(Image.new("RGB", (8, 5), RED), "PNG", exif=oriented(orientation))
    result = rendered(body, resize_mode="border", image_size=8)
    line = result[0] if orientation == 6 else result[:, 0]
    assert [tuple(pixel) for pixel in line] == [WHITE] + [RED] * 5 + [WHITE] * 2


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_padding_has_the_border_colour_and_transparency_stays_white(mode):
    body = saved(Image.new(mode + "A", (8, 4)), "PNG")
    result = rendered(body, resize_mode="border", image_size=8, border_color="10,20,30")
    assert (tuple(result[0, 0]), tuple(result[4, 4])) == ((10, 20, 30), WHITE)


def test_center_crop_is_the_middle_of_the_scaled_image(resizer):
    image = noise((301, 100))
    expected = image.resize((150, 50), Image.Resampling.LANCZOS).crop((50, 0, 100, 50))
    assert psnr(rendered(saved(image, "PNG"), resize_mode="center_crop", image_size=50), expected) > 50


@pytest.mark.parametrize("size", [24, 150])
@pytest.mark.parametrize(
    ("name", "reference"),
    [("nearest", "NEAREST"), ("linear", "BILINEAR"), ("bicubic", "BICUBIC"), ("area", "BOX"), ("lanczos", "LANCZOS")],
)
def test_each_direction_uses_its_own_filter(resizer, name, reference, size):
    image = noise((50, 50)).point(lambda level: 64 + level // 2).resize((72, 72) if size == 24 else (50, 50))
    other = "linear" if name == "nearest" else "nearest"
    down, up = (name, other) if size == 24 else (other, name)
    result = rendered(
        saved(image, "PNG"),
        resize_mode="border",
        image_size=size,
        downscale_interpolation=down,
        upscale_interpolation=up,
    )
    assert distance(result, image.resize((size, size), Image.Resampling[reference])) <= 2


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("size", [(203, 131), (409, 299), (803, 517)])
def test_a_reduced_decode_matches_a_full_one_to_the_edges(resizer, size, subsampling):
    body = saved(noise((20, 14)).resize(size, Image.Resampling.BICUBIC), quality=95, subsampling=subsampling)
    result = rendered(body, resize_mode="keep_ratio_largest", image_size=64)
    expected = Image.open(io.BytesIO(body)).resize(result.shape[1::-1], Image.Resampling.LANCZOS)
    assert psnr(result, expected) > 38


@pytest.mark.parametrize(
    ("at_least", "factor"), [((401, 1), 1), ((400, 300), 2), ((200, 150), 4), ((34, 25), 4), ((33, 25), 8)]
)
def test_a_jpeg_is_decoded_as_small_as_is_allowed(at_least, factor):
    image, used = JpegImage(saved(Image.new("RGB", (800, 600)))).decode(at_least)
    assert (used, image.size) == (factor, (800 // factor, 600 // factor))


@pytest.mark.parametrize(("format", "most"), [("PNG", 2), ("JPEG", 8)])
@pytest.mark.parametrize("width", [500, 700, 1030, 1200, 2400, 3300, 9300])
def test_stripes_too_fine_for_the_result_turn_gray(resizer, width, format, most):
    # The stripes deviate by 90 levels. A plain reduced decode to the target size leaves up to 40 of that as moire.
    for frequency in np.linspace(0.7 * 256 / width, 0.5, 12):
        row = 127.5 + 127 * np.cos(2 * np.pi * frequency * np.arange(width) + 0.5)
        body = saved(Image.fromarray(np.tile(row.astype(np.uint8), (64, 1))), format, quality=95)
        result = rendered(body, resize_mode="keep_ratio_largest")[:, 8:-8]
        assert result.std() < most
        assert abs(result.mean() - 127) < 2


def test_an_image_that_pillow_keeps_in_several_blocks_is_resized(resizer):
    image = noise((6, 6)).resize((2400, 2400), Image.Resampling.NEAREST)
    result = rendered(saved(image, "BMP"), resize_mode="border", image_size=60)
    assert distance(result[5::10, 5::10], noise((6, 6))) <= 1


@pytest.mark.parametrize(
    ("mode", "size"),
    [("border", (256, 256)), ("center_crop", (256, 256)), ("keep_ratio_largest", (256, 1)), ("no", (3000, 2))],
)
def test_a_thin_strip_survives(resizer, mode, size):
    result = rendered(saved(Image.new("RGB", (3000, 2), RED)), resize_mode=mode)
    assert result.shape[1::-1] == size
    assert distance(result[(size[1] - 1) // 2], RED) <= 3


def test_a_strip_too_long_for_the_format_fails_as_a_row():
    outcome = process(saved(Image.new("RGB", (3000, 2))), resize_mode="keep_ratio")
    assert outcome == Failure("too_many_pixels", "image would be too large to store as jpg")


def test_the_resizer_is_named(resizer):
    assert resizer_name() == resizer


def test_pillow_resizes_when_cykooz_is_installed_but_broken(monkeypatch, tmp_path):
    (tmp_path / "cykooz_resizer.py").write_text("raise ImportError('wrong ELF class')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cykooz_resizer", raising=False)
    result = rendered(saved(noise(), "PNG"), resize_mode="keep_ratio", image_size=32)
    assert distance(result, noise().resize((48, 32), Image.Resampling.LANCZOS)) == 0
