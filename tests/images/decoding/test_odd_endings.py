"""Files that browsers show although Pillow refuses them."""

import io
import zlib

import pytest
from PIL import Image

from tests.images.pictures import GREEN, RED, SWAPPED, distance, noise, png_chunk, process, quadrants, rendered, saved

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
LONG_TEXT = zlib.compress(b"x" * 2_000_000)


@pytest.mark.parametrize("trailer", TRAILERS, ids=range(len(TRAILERS)))
@pytest.mark.parametrize("name", JPEGS)
def test_a_complete_jpeg_needs_no_end_marker(name, trailer):
    for size in (256, 16):
        assert process(JPEGS[name][:-2] + trailer, image_size=size) == process(JPEGS[name], image_size=size)


@pytest.mark.parametrize("filler", [b"", bytes(5000), "<html><p>Zeitüberschreitung</p>".encode() * 300], ids=range(3))
@pytest.mark.parametrize("name", JPEGS)
def test_a_jpeg_that_lacks_pixels_fails_wherever_it_was_cut(name, filler):
    body = JPEGS[name]
    at_markers = [index for index in range(700, len(body) - 2) if body[index] == 0xFF and body[index + 1]]
    for length in [*range(700, len(body) - 20, 131), *at_markers, len(body) - (20 if filler else 4)]:
        assert getattr(process(body[:length] + filler, image_size=8), "reason", None) == "corrupt_image", length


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
