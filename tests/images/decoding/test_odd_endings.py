"""Files that browsers show although Pillow refuses them, and files that Pillow shows although they are cut."""

import io
import random
import zlib

import pytest
from PIL import Image

from tests.images.pictures import (
    GREEN,
    RED,
    SWAPPED,
    distance,
    noise,
    png_chunk,
    png_file,
    process,
    quadrants,
    rendered,
    saved,
)

JPEGS = {
    "baseline": saved(noise()),
    "flat": saved(quadrants()),
    "gray": saved(noise().convert("L"), optimize=True),
    "restarts": saved(noise(), restart_marker_rows=1),
    "progressive": saved(noise(), progressive=True, quality=95),
    "with a thumbnail": saved(noise(), comment=saved(noise((8, 8)))),
}
TRAILERS = [
    b"",
    b"\xff",
    bytes(5000),
    b"\0\0camera trailer",
    b"\x80\x91SEFH\xff\x03\xff\xd9",
    b"\r\n<html>\xc3\xa9</html>",
]
AS_IT_IS = {"resize_mode": "no"}
SKIP = AS_IT_IS | {"skip_reencode": True}
LONG_TEXT = zlib.compress(b"x" * 2_000_000)


@pytest.mark.parametrize("trailer", TRAILERS, ids=range(len(TRAILERS)))
@pytest.mark.parametrize("name", JPEGS)
def test_a_complete_jpeg_needs_no_end_marker(name, trailer):
    for size in (256, 16):
        assert process(JPEGS[name][:-2] + trailer, image_size=size) == process(JPEGS[name], image_size=size)


@pytest.mark.parametrize("name", JPEGS)
def test_a_few_stray_bytes_before_the_end_marker_do_no_harm(name):
    assert process(JPEGS[name][:-2] + b"\x80\x01" * 100 + b"\xff\xd9") == process(JPEGS[name])


FILLERS = {
    "nothing": b"",
    "zeros": bytes(5000),
    "a page": "<html><p>Zeitüberschreitung</p>".encode() * 300,
    "a message": "ошибка сервера ".encode() * 2000,
    "a pattern": b"\xaa" * 50_000 + b"\xff\xd9",
    "other data": random.Random(0).randbytes(50_000).replace(b"\xff", b"\1"),
}


@pytest.mark.parametrize("filler", FILLERS.values(), ids=FILLERS)
@pytest.mark.parametrize("name", JPEGS)
def test_a_jpeg_that_lacks_pixels_fails_wherever_it_was_cut(name, filler):
    body = JPEGS[name]
    at_markers = [index for index in range(700, len(body) - 2) if body[index] == 0xFF and body[index + 1]]
    for length in [*range(700, len(body) - 20, 131), *at_markers, len(body) - (20 if filler else 4)]:
        assert getattr(process(body[:length] + filler, image_size=8), "reason", None) == "corrupt_image", length


@pytest.mark.parametrize("options", [{"image_size": 8}, AS_IT_IS, SKIP, {"disable_all_reencoding": True}], ids=range(4))
@pytest.mark.parametrize("name", JPEGS)
def test_a_cut_jpeg_fails_although_an_end_marker_follows(name, options):
    body = JPEGS[name]
    at_markers = [index for index in range(700, len(body) - 2) if body[index] == 0xFF and body[index + 1]]
    for length in [*range(700, len(body) - 20, 211), *at_markers, len(body) - 6]:
        cut = body[:length].rstrip(b"\xff") + b"\xff\xd9"
        assert getattr(process(cut, **options), "reason", None) == "corrupt_image", length


ODDITIES = {
    "stray bytes in the header": lambda body: body.replace(b"\xff\xdb", b"\0\1\xff\xdb", 1),
    "an unknown JFIF version": lambda body: body.replace(b"JFIF\0\1", b"JFIF\0\3"),
    "zeros in the scan's header": lambda body: body.replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0"),
    "stray bytes before a restart": lambda body: body.replace(b"\xff\xd0", b"\1" * 20 + b"\xff\xd0"),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_a_harmless_warning_neither_fails_a_jpeg_nor_hides_its_cut(oddity):
    body = ODDITIES[oddity](JPEGS["restarts"])
    assert body != JPEGS["restarts"]
    assert distance(rendered(body), rendered(JPEGS["restarts"])) == 0
    for length in (len(body) - 300, body.index(b"\xff\xd1"), body.index(b"\xff\xd2")):
        assert process(body[:length] + b"\xff\xd9").reason == "corrupt_image"


def test_a_jpeg_with_sampling_that_only_pillow_takes_is_decoded():
    # Three rows of luma blocks to one of colour. A flat picture codes every block alike.
    header = saved(Image.new("RGB", (8, 24), (128, 128, 128)), subsampling=0).replace(b"\1\x11\0\2", b"\1\x13\0\2")
    body = header[: header.index(b"\xff\xda") + 14] + int("001010" * 3 + "0000" * 2 + "1" * 6, 2).to_bytes(4)
    assert distance(rendered(body + b"\xff\xd9"), 128) == 0


@pytest.mark.parametrize(
    "options", [{}, SKIP | {"encode_format": "png"}, {"disable_all_reencoding": True}], ids=range(3)
)
def test_a_png_whose_rows_end_early_fails_although_its_chunks_are_sound(options):
    assert process(png_file((4, 40), [bytes(RED) * 4] * 30), **options).reason == "corrupt_image"


def test_a_gif_whose_pixels_end_early_fails():
    body = saved(noise((16, 16)), "GIF", interlace=False).replace(b"\x10\0\x10\0", b"\x10\0\x20\0")
    assert process(body).reason == "corrupt_image"


def png_with(chunk, before):
    body = saved(Image.new("RGB", (8, 8), RED), "PNG")
    at = body.index(before) - 4
    return body[:at] + chunk + body[at:]


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    "chunk",
    [png_chunk(b"zTXt", b"note\0\0" + LONG_TEXT), png_chunk(b"iTXt", b"note\0\1\0\0\0" + LONG_TEXT)],
    ids=["zTXt", "iTXt"],
)
def test_a_png_with_megabytes_of_text_is_decoded_and_never_kept_as_it_is(chunk, before):
    body = png_with(chunk, before)
    assert distance(rendered(body), RED) == 0
    kept = process(body, resize_mode="no", encode_format="png", skip_reencode=True)
    with Image.open(io.BytesIO(kept.data)) as image:
        assert image.getpixel((0, 0)) == RED


@pytest.mark.parametrize(("padding", "colour"), [(1_400_000, (GREEN[0], RED[0], RED[2])), (50_000_000, RED)])
def test_a_large_profile_in_a_png_is_applied_up_to_the_limit(padding, colour):
    body = png_with(png_chunk(b"iCCP", b"name\0\0" + zlib.compress(SWAPPED + bytes(padding), 1)), b"IDAT")
    assert distance(rendered(body), colour) <= 2


def test_a_png_with_a_little_text_after_its_pixels_is_still_kept_as_it_is():
    body = png_with(png_chunk(b"zTXt", b"note\0\0" + zlib.compress(b"hello")), b"IEND")
    assert process(body, resize_mode="no", encode_format="png", skip_reencode=True).data == body
