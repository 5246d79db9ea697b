import io
import pickle

import numpy as np
import pytest
from PIL import Image

from img2shards.errors import DamageError
from img2shards.images.drawing import draw
from img2shards.images.previews import open_rgb, thumbnail
from tests.images.pictures import WHITE, distance, noise, oriented, psnr, quadrants, saved


def test_a_thumbnail_is_a_small_jpeg_and_never_enlarged():
    small = Image.open(io.BytesIO(thumbnail(saved(quadrants(), "PNG"), 48)))
    assert (small.format, small.size) == ("JPEG", (48, 32))
    assert psnr(small, quadrants((48, 32))) > 22
    assert Image.open(io.BytesIO(thumbnail(saved(quadrants()), 500))).size == (120, 80)


def test_damaged_bytes_have_no_thumbnail_and_cannot_be_opened():
    cut = saved(noise())[:-100]
    assert thumbnail(cut, 48) is None
    with pytest.raises(DamageError, match="truncated or damaged jpg"):
        open_rgb(cut)


@pytest.mark.parametrize(("mode", "format"), [("RGB", "JPEG"), ("L", "JPEG"), ("P", "GIF"), ("RGB", "WEBP")])
def test_a_reader_gets_rgb_that_can_cross_processes(mode, format):
    body = saved(noise().convert(mode), format)
    image = pickle.loads(pickle.dumps(open_rgb(body)))
    assert image.mode == "RGB"
    assert distance(image, Image.open(io.BytesIO(body)).convert("RGB")) == 0


def test_a_reader_sees_unchanged_bytes_as_a_browser_would():
    body = saved(Image.new("RGBA", (6, 4)), "PNG", exif=oriented(6))
    assert (open_rgb(body).size, open_rgb(body, upright=False).size) == ((4, 6), (6, 4))
    assert distance(open_rgb(body), WHITE) == 0


@pytest.mark.parametrize(("format", "name"), [("jpg", "JPEG"), ("png", "PNG"), ("webp", "WEBP"), ("gif", "GIF")])
@pytest.mark.parametrize("size", [(1, 1), (64, 200), (300, 2)])
def test_a_drawing_has_the_size_and_format_asked_for(size, format, name):
    for seed in range(4):
        image = Image.open(io.BytesIO(draw(seed, size, format)[0]))
        assert (image.size, image.format) == (size, name)


def test_drawings_repeat_by_seed_and_vary_between_seeds():
    drawings = [draw(seed, (80, 60)) for seed in range(40)]
    assert drawings == [draw(seed, (80, 60)) for seed in range(40)]
    assert len({data for data, _ in drawings}) == 40
    assert len({caption for _, caption in drawings}) > 25


def test_a_caption_says_night_when_the_sky_is_dark():
    for seed in range(40):
        data, caption = draw(seed, (80, 60))
        dark = np.median(np.asarray(open_rgb(data).convert("L"))[:4]) < 45
        assert dark == ("night" in caption) == ("moon" in caption)


def test_a_stored_jpeg_that_a_download_would_now_refuse_still_opens():
    assert open_rgb(saved(noise())[:2000] + b"\xff\xd9").size == (96, 64)
