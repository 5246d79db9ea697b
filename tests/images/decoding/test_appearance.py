import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.images.pictures import (
    BLUE,
    GREEN,
    RED,
    SRGB,
    SWAPPED,
    WHITE,
    distance,
    noise,
    oriented,
    pixels,
    png_chunk,
    png_file,
    process,
    psnr,
    quadrants,
    rendered,
    saved,
)

UPRIGHT = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: np.rot90,
}


def linear_gray_profile():
    curve = b"curv" + bytes(8)
    header = SRGB[4:16] + b"GRAY" + SRGB[20:128]
    return struct.pack(">I", 156) + header + struct.pack(">I4sII", 1, b"kTRC", 144, 12) + curve


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_orientation_is_applied_in_every_format_unless_turned_off(format, orientation):
    image = quadrants((48, 32))
    body = saved(image, format, exif=oriented(orientation))
    expected, result = UPRIGHT[orientation](np.asarray(image)), rendered(body)
    assert result.shape == expected.shape
    assert distance(corners(result), corners(expected)) < 12
    assert distance(corners(rendered(body, apply_exif_orientation=False)), corners(np.asarray(image))) < 12


def corners(array):
    return array[[4, -5]][:, [4, -5]]


@pytest.mark.parametrize("orientation", UPRIGHT)
def test_a_rotated_image_is_cropped_like_its_upright_twin(resizer, orientation):
    image = noise((41, 20))
    twin = Image.fromarray(UPRIGHT[orientation](np.asarray(image)))
    options = {"resize_mode": "center_crop", "image_size": 20}
    result = rendered(saved(image, "PNG", exif=oriented(orientation)), **options)
    assert distance(result, rendered(saved(twin, "PNG"), **options)) == 0


def test_a_png_may_carry_its_orientation_after_the_pixels():
    body = saved(noise(), "PNG")
    body = body[:-12] + png_chunk(b"eXIf", oriented(6).tobytes()[6:]) + body[-12:]
    assert distance(rendered(body), UPRIGHT[6](np.asarray(noise()))) == 0


@pytest.mark.parametrize(("format", "order"), [("PNG", "<"), ("TIFF", "<"), ("TIFF", ">")])
def test_16_bit_gray_is_scaled_not_clipped(format, order):
    image = Image.fromarray(np.array([[0, 257, 32896, 65535]], f"{order}u2"))
    assert rendered(saved(image, format))[0, :, 0].tolist() == [0, 1, 128, 255]


def test_floating_point_levels_run_from_0_to_1():
    image = Image.fromarray(np.array([[-1, 0, 0.2, 1, 7]], np.float32))
    assert rendered(saved(image, "TIFF"))[0, :, 0].tolist() == [0, 0, 51, 255, 255]


@pytest.mark.parametrize(
    ("depth", "color_type", "row", "key", "second"),
    [
        (1, 0, b"\x40", b"\0\0", 255),
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x31", b"\0\3", 17),
        (8, 0, b"\x07\x08", b"\0\7", 8),
        (16, 0, b"\x10\x10\x10\x11", b"\x10\x10", 16),
        (8, 2, b"\1\2\3\1\2\4", b"\0\1\0\2\0\3", (1, 2, 4)),
        (16, 2, b"\1\5\2\6\3\7\1\5\2\6\3\3", b"\1\5\2\6\3\7", (1, 2, 3)),
    ],
)
def test_a_pngs_transparent_colour_turns_white_and_its_neighbour_does_not(depth, color_type, row, key, second):
    result = rendered(png_file((2, 1), [row], depth, color_type, png_chunk(b"tRNS", key)))[0]
    assert (distance(result[0], WHITE), distance(result[1], second)) == (0, 0)


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "TIFF"), ("RGBA", "ICO")]
)
def test_partial_transparency_is_laid_on_white(mode, format):
    image = Image.new("RGBA", (16, 16), (0, 0, 0, 51)).convert(mode)
    assert distance(rendered(saved(image, format)), 204) <= 1


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(format):
    first, second = Image.new("RGB", (16, 16), RED), Image.new("RGB", (16, 16), BLUE)
    assert distance(rendered(saved(first, format, save_all=True, append_images=[second], lossless=True)), RED) == 0


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_becomes_rgb(resizer, format):
    body = saved(Image.new("CMYK", (64, 64), (0, 255, 255, 0)), format)
    assert distance(rendered(body, resize_mode="border", image_size=16), (255, 0, 0)) <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_profile_is_judged_by_its_colours_and_not_its_name(format):
    body = saved(Image.new("RGB", (16, 16), (200, 40, 90)), format, icc_profile=SWAPPED)
    assert distance(rendered(body), (40, 200, 90)) <= 4


def test_a_profile_that_spans_several_jpeg_segments_is_joined():
    body = saved(Image.new("RGB", (16, 16), (200, 40, 90)), icc_profile=SWAPPED + bytes(150_000))
    assert distance(rendered(body), (40, 200, 90)) <= 4


def test_a_gray_profile_is_applied():
    body = saved(Image.new("L", (8, 8), 128), "PNG", icc_profile=linear_gray_profile())
    assert distance(rendered(body), 188) <= 1


@pytest.mark.parametrize("profile", [SRGB, b"nonsense", SWAPPED[:200], linear_gray_profile()], ids=range(4))
def test_an_srgb_or_unusable_profile_changes_nothing(profile):
    assert distance(rendered(saved(noise(), "PNG", icc_profile=profile)), noise()) == 0


@pytest.mark.parametrize(
    "chunk",
    [png_chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(3_000_000))), png_chunk(b"tIME", bytes(7))[:-4] + bytes(4)],
    ids=["huge text", "bad checksum"],
)
def test_a_png_with_an_optional_chunk_that_pillow_refuses_is_decoded_and_rewritten(chunk):
    body = png_file((1, 1), [bytes(GREEN)], extra=chunk)
    assert distance(rendered(body, skip_reencode=True), GREEN) == 0


@pytest.mark.parametrize(("format", "name"), [("jpg", "JPEG"), ("png", "PNG"), ("webp", "WEBP")])
def test_stored_images_have_the_format_and_no_metadata(format, name):
    image = quadrants((400, 300))
    picture = process(
        saved(image, icc_profile=SRGB, comment="private", exif=oriented(1)), resize_mode="no", encode_format=format
    )
    stored = Image.open(io.BytesIO(picture.data))
    assert (picture.format, stored.format) == (format, name)
    assert not {"icc_profile", "comment", "exif"} & set(stored.info)
    assert psnr(pixels(picture), image) > 30


@pytest.mark.parametrize("size", [(96, 64), (500, 400)])
@pytest.mark.parametrize("quality", [0, 60, 95])
def test_small_and_large_jpegs_are_what_pillow_would_save(size, quality):
    picture = process(saved(noise(size), "BMP"), resize_mode="no", encode_quality=quality)
    assert picture.data == saved(noise(size), quality=quality)


def test_webp_above_100_is_lossless():
    assert distance(rendered(saved(noise(), "PNG"), encode_format="webp", encode_quality=101), noise()) == 0


def test_png_quality_is_the_compression_level():
    sizes = [len(process(saved(quadrants(), "BMP"), encode_format="png", encode_quality=q).data) for q in (0, 95)]
    assert sizes[0] > 256 * 256 * 3 > 10 * sizes[1]


def test_gray_stays_one_channel():
    assert Image.open(io.BytesIO(process(saved(noise().convert("L"))).data)).mode == "L"
