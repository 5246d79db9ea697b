"""A picture is known again whatever its file's metadata says, and is never taken for another."""

import io
import tracemalloc

import pytest
from PIL import Image

from img2shards.images.identity import picture_id
from tests.running import picture, stamped

FORMATS = ["JPEG", "PNG", "GIF", "WEBP"]


@pytest.mark.parametrize("format", FORMATS)
def test_metadata_and_trailing_bytes_do_not_count(format):
    files = [stamped(1, stamp, format) + tail for stamp in ("9", "12:30:01") for tail in (b"", b"\0", b"in 17 ms")]
    assert len(set(files)) == 6
    [only] = set(map(picture_id, files))
    assert only not in ("", picture_id(stamped(2, "9", format)))


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_swatches_that_differ_only_in_their_palette_are_different_pictures(format):
    def swatch(color):
        image, file = Image.new("P", (20, 20)), io.BytesIO()
        image.putpalette(color)
        image.save(file, format)
        return file.getvalue()

    assert picture_id(swatch([200, 0, 0])) != picture_id(swatch([0, 0, 200]))


@pytest.mark.parametrize("format", [*FORMATS, "BMP"])
def test_no_cut_file_passes_for_the_whole_one(format):
    whole = picture(1, (12, 8), format)
    # A PNG's last 16 bytes hold no pixel.
    assert picture_id(whole) not in {picture_id(whole[:end]) for end in range(len(whole) - 16)}


def test_gifs_with_a_stray_byte_before_their_pixels_stay_apart():
    def gif(level):
        image, file = Image.new("P", (20, 20), level), io.BytesIO()
        image.putpalette(list(range(12)))
        image.save(file, "GIF", optimize=False)
        return file.getvalue().replace(b",", b"\0,", 1)

    assert picture_id(gif(1)) != picture_id(gif(2))


def test_a_png_that_is_padded_in_place_of_its_end_is_not_taken_apart():
    padded = picture(1, format="PNG")[:-12] + bytes(24_000_000)
    tracemalloc.start()
    try:
        assert picture_id(padded).startswith(f"{len(padded)}-")
        assert tracemalloc.get_traced_memory()[1] < len(padded) / 4
    finally:
        tracemalloc.stop()


def test_what_is_no_image_has_no_id():
    assert picture_id(b"<html>Try again later</html>") == ""
