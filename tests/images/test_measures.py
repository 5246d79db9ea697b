import io

import imagehash
import pytest
from PIL import Image, ImageFilter

from img2shards.images.measures import measure, measure_stored
from img2shards.images.pipeline import Pipeline
from img2shards.options.images import ImageOptions
from tests.curate.scenes import saved, scene
from tests.shared_data import SHARED, needs_shared


def bits_apart(ours, image):
    return imagehash.hex_to_hash(ours) - imagehash.phash(image)


def stored_hash(data, **options):
    picture = Pipeline(ImageOptions(**options)).process(data)
    return measure_stored(picture.data, (picture.original_width, picture.original_height), upright=True).phash


@pytest.mark.parametrize("size", [(400, 300), (200, 640), (90, 70), (1600, 1200)])
def test_the_hash_is_that_of_the_imagehash_package(size):
    for image in (scene(seed, size) for seed in range(5)):
        assert bits_apart(measure(image).phash, image) <= 2


@needs_shared
@pytest.mark.parametrize("when", ["download", "annotate"])
def test_99_in_100_photos_are_within_2_bits_of_imagehash(when):
    pipeline, near = Pipeline(ImageOptions(measure=True)), []
    for path in sorted((SHARED / "photos").glob("*.jpg")):
        data = path.read_bytes()
        ours = pipeline.process(data).measures.phash if when == "download" else stored_hash(data)
        near.append(bits_apart(ours, Image.open(io.BytesIO(data))) <= 2)
    assert sum(near) >= 0.99 * len(near) > 200


@pytest.mark.parametrize("options", [{}, {"border_color": "black"}, {"resize_mode": "keep_ratio"}], ids=str)
@pytest.mark.parametrize("size", [(600, 300), (240, 500)])
def test_the_padding_is_not_hashed(options, size):
    image = scene(1, size)
    assert bits_apart(stored_hash(saved(image), **options), image) <= 2


def test_a_plain_picture_has_no_sharpness_entropy_or_colour():
    assert measure(Image.new("RGB", (300, 200), (51, 51, 51)))[1:] == (0, 0.2, 0, 0)


def test_two_equal_halves_have_one_bit_of_entropy():
    image = Image.new("L", (100, 100))
    image.paste(255, (0, 0, 50, 100))
    assert (measure(image).entropy, measure(image).brightness) == (1, 0.5)


def test_pure_red_has_the_colorfulness_of_the_formula():
    assert measure(Image.new("RGB", (64, 64), "red")).colorfulness == pytest.approx(
        0.3 * (255**2 + 127.5**2) ** 0.5, 1e-4
    )


def test_blurring_lowers_the_sharpness():
    image = scene(2)
    assert measure(image.filter(ImageFilter.GaussianBlur(3))).sharpness < measure(image).sharpness / 20


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 2)])
def test_a_picture_of_any_shape_is_measured(size):
    assert len(measure(scene(3, size)).phash) == 16


def test_bytes_that_are_no_image_have_no_measures():
    assert measure_stored(b"<html>", None, upright=True) is None
