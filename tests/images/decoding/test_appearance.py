import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from img2shards.records import Failure, Picture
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


@pytest.mark.parametrize(
    ("depth", "color_type", "row", "key", "second"),
    [
        (1, 0, b"\x80", b"\0\1", 0),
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


def logo(ink, mode="RGBA", size=(200, 120)):
    image = Image.new("RGBA", size)
    for top in (20, 70):
        image.paste((*ink, 255), (20, top, 180, top + 3))
    return image.convert(mode)


@pytest.mark.parametrize("size", [(200, 120), (2000, 1500)])
@pytest.mark.parametrize("ink", [WHITE, (245, 245, 240)])
@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")])
def test_a_white_logo_is_laid_on_dark_gray(mode, format, ink, size):
    result = rendered(saved(logo(ink, mode, size), format, lossless=True))
    assert (distance(result[21, 100], ink) <= 5, distance(result[50, 100], 64)) == (True, 0)


def test_a_white_logo_with_a_coloured_dot_is_laid_on_dark_gray():
    image = logo(WHITE)
    image.paste((*RED, 255), (5, 5, 15, 15))
    assert distance(rendered(saved(image, "PNG"))[50, 100], 64) == 0


def test_what_can_be_seen_on_white_stays_on_white():
    card = Image.new("RGBA", (200, 120), "white")
    card.alpha_composite(logo((0, 0, 0)))
    card.paste((0, 0, 0, 0), (0, 0, 10, 10))
    for image in (card, logo((255, 255, 0)), logo((180, 180, 180)), Image.new("RGBA", (9, 9))):
        assert distance(rendered(saved(image, "PNG"))[0, 0], WHITE) == 0


def with_nclx(format, primaries, transfer):
    body = saved(Image.new("RGB", (16, 16), (200, 100, 50)), format, quality=100)
    at = body.index(b"nclx") + 4
    return body[:at] + struct.pack(">HH", primaries, transfer) + body[at + 4 :]


def with_chunks(*chunks):
    return png_file((1, 1), [bytes((200, 100, 50))], extra=b"".join(png_chunk(*chunk) for chunk in chunks))


LINEAR, P3 = (b"gAMA", struct.pack(">I", 100_000)), (b"cICP", b"\x0c\x0d\0\1")
USUAL_GAMMA = (b"gAMA", struct.pack(">I", 45_455))
P3_CORNERS = (b"cHRM", struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000))
# The colours are worked out with the matrices of CSS Color 4.
DECLARED = {
    "nclx P3": (with_nclx("AVIF", 12, 13), (215, 93, 31)),
    "nclx linear": (with_nclx("AVIF", 1, 8), (229, 168, 122)),
    "nclx television": (with_nclx("AVIF", 1, 1), (200, 100, 50)),
    "cICP": (with_chunks(P3), (215, 93, 31)),
    "cICP before gAMA": (with_chunks(LINEAR, P3), (215, 93, 31)),
    "cICP of narrow range": (with_chunks((b"cICP", b"\1\x0d\0\0")), (214, 98, 40)),
    "gAMA": (with_chunks(LINEAR), (229, 168, 122)),
    "gAMA of gray": (png_file((1, 1), [b"\x80"], color_type=0, extra=png_chunk(*LINEAR)), 188),
    "gAMA that means sRGB": (with_chunks(USUAL_GAMMA), (200, 100, 50)),
    "sRGB before gAMA": (with_chunks((b"sRGB", b"\0"), LINEAR), (200, 100, 50)),
    "cHRM": (with_chunks(USUAL_GAMMA, P3_CORNERS), (215, 93, 31)),
    "senseless cHRM": (with_chunks(USUAL_GAMMA, (b"cHRM", bytes(32))), (200, 100, 50)),
}


@pytest.mark.parametrize("case", DECLARED)
def test_colour_that_is_declared_by_numbers_is_converted(case):
    body, colour = DECLARED[case]
    assert distance(rendered(body, skip_reencode=True), colour) <= 2


@pytest.mark.parametrize("body", [with_nclx("AVIF", 9, 16), with_chunks((b"cICP", b"\x09\x12\0\1"))], ids=["PQ", "HLG"])
def test_hdr_is_refused_by_name(body):
    assert process(body) == Failure("unsupported_format", "HDR images are not supported")


def tiff(data, **tags):
    """Two pixels in a row. Each tag has one short value."""
    tags = {"ImageWidth": 2, "ImageLength": 1, "PhotometricInterpretation": 1, "StripOffsets": 8} | tags
    entries = sorted((ExifTags.Base[name], value) for name, value in tags.items() if value is not None)
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in entries)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(entries)) + directory + bytes(4)


@pytest.mark.parametrize(
    "body",
    [
        tiff(b"\x33\x3f\xff", BitsPerSample=12),
        tiff(b"\xcc\xcc\0\0", BitsPerSample=16, PhotometricInterpretation=0),
        tiff(b"\xcc\0", BitsPerSample=8, PhotometricInterpretation=0),
    ],
    ids=range(3),
)
def test_a_gray_tiff_runs_from_its_own_black_to_its_own_white(body):
    assert rendered(body)[0, :, 0].tolist() == [51, 255]


TWO = {"BitsPerSample": 8}
UNPROVEN = {
    "float": saved(Image.new("F", (2, 1), 200.0), "TIFF"),
    "32-bit": tiff(b"\x80" * 8, BitsPerSample=32),
    "signed": tiff(b"\x80" * 4, BitsPerSample=16, SampleFormat=2),
    "10 bits in 16": tiff(b"\xff\3\0\1", BitsPerSample=16),
    "planar": tiff(b"\x80" * 4, BitsPerSample=16, PlanarConfiguration=2),
    "YCbCr": saved(noise().convert("YCbCr"), "TIFF"),
    "black or white unsaid": tiff(b"ab", PhotometricInterpretation=None, **TWO),
    "sensor mosaic": tiff(b"ab", PhotometricInterpretation=32803, **TWO),
    "unknown compression": tiff(b"ab", Compression=34713, **TWO),
    "a preview before raw data": tiff(b"ab", SubIFDs=8, **TWO),
    "only a thumbnail": tiff(b"ab", NewSubfileType=1, **TWO),
    "Canon raw": tiff(b"CR", **TWO),
}


@pytest.mark.parametrize("case", UNPROVEN)
def test_a_tiff_with_no_sure_look_is_refused_by_name(case):
    assert process(UNPROVEN[case]).reason == "unsupported_format"


@pytest.mark.parametrize("kind", range(1, 14))
def test_a_tiff_tag_of_any_type_gives_a_picture_or_a_failure(kind):
    tags = {"BitsPerSample": 16, "NewSubfileType": 0, "SampleFormat": 1, "PlanarConfiguration": 1, "Compression": 1}
    body = tiff(b"abcd", Orientation=1, **tags)
    for at in range(16, len(body) - 4, 12):
        assert isinstance(process(body[:at] + bytes([kind]) + body[at + 1 :], image_size=8), Picture | Failure)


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
