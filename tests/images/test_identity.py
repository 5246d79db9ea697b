"""A picture is known again whatever its file's metadata says, and is never taken for another."""

import io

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


def test_what_is_no_image_has_no_id():
    assert picture_id(b"<html>Try again later</html>") == ""
