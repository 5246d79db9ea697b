"""If one of these fails after an upgrade of Pillow, images/decoding/pillow_internals.py must follow it."""

import io

import pytest
from PIL import Image

from img2shards.images.decoding.pillow_internals import decode_jpeg, png_low_bytes
from tests.images.pictures import noise, png_file, saved


@pytest.mark.parametrize("factor", [1, 2, 4, 8])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_pillows_jpeg_decoder_still_takes_the_arguments_that_draft_gives_it(mode, factor):
    body = saved(noise((96, 64)).convert(mode))
    with Image.open(io.BytesIO(body)) as expected:
        expected.draft(None, (96 // factor, 64 // factor))
        assert decode_jpeg(body, mode, (96, 64), factor).tobytes() == expected.tobytes()


def test_pillows_jpeg_decoder_still_needs_every_row_but_no_end_marker():
    body = saved(noise((96, 64)))
    assert decode_jpeg(body[:-2] + bytes(16), "RGB", (96, 64), 1) == decode_jpeg(body, "RGB", (96, 64), 1)
    with pytest.raises(ValueError, match="not enough image data"):
        decode_jpeg(body[:-100], "RGB", (96, 64), 1)


def test_pillows_png_tiles_still_name_their_byte_order():
    assert png_low_bytes(png_file((1, 1), [bytes([1, 2, 3, 4, 5, 6])], depth=16)).tobytes() == bytes([2, 4, 6])
