import io
import json

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from img2shards.records import Failure
from tests.images.pictures import WHITE, distance, pixels, process, psnr, rendered
from tests.images.png_reference import on_white
from tests.shared_data import SHARED, needs_shared

pytestmark = needs_shared

FORMATS = SHARED / "images/formats"
SPECIAL = {"SOURCE.txt", "vector.svg", "alpha_pillow_rejects.avif"}
ORDINARY = sorted(path.name for path in FORMATS.glob("*") if path.name not in SPECIAL)
PHOTOS = sorted(path for path in SHARED.glob("photos/*") if path.suffix != ".txt")


def the_slow_way(body, size):
    """A full decode, converted and turned at full size, then Lanczos."""
    if body[4:8] == b"ftyp" and body[8:12] != b"avif":
        image = pytest.importorskip("pillow_heif").open_heif(io.BytesIO(body)).to_pillow()
    else:
        image = Image.open(io.BytesIO(body))
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA")).convert("RGB")
    if profile:
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    return ImageOps.contain(image.convert("RGB"), (size, size), Image.Resampling.LANCZOS)


def test_every_pngsuite_file_matches_an_independent_decoder():
    paths = sorted(SHARED.glob("images/pngsuite/*.png"))
    assert len(paths) > 150
    wrong = [
        path.name
        for path in paths
        if distance(rendered(path.read_bytes(), apply_exif_orientation=False), on_white(path.read_bytes())) > 2
    ]
    assert wrong == []


@pytest.mark.parametrize("shape", ["Landscape", "Portrait"])
def test_all_eight_orientations_give_the_same_picture(shape):
    bodies = [(SHARED / f"images/exif-orientation/{shape}_{number}.jpg").read_bytes() for number in range(1, 9)]
    first, *others = (rendered(body, resize_mode="keep_ratio", image_size=100) for body in bodies)
    assert all(psnr(first, other) > 30 for other in others)  # Each photo shows its own number.


@pytest.mark.parametrize("name", ORDINARY)
def test_every_web_format_looks_as_it_does_the_slow_way_and_fails_when_cut(name):
    body = (FORMATS / name).read_bytes()
    expected = the_slow_way(body, 200)
    assert psnr(rendered(body, resize_mode="keep_ratio_largest", image_size=200), expected) > 35
    assert process(body, disable_all_reencoding=True, keep_private_exif=True).data == body
    for options in ({}, {"disable_all_reencoding": True}):
        assert process(body[: len(body) // 3], **options).reason == "corrupt_image"


def test_an_avif_with_two_property_lists_is_decoded_with_its_alpha():
    result = rendered((FORMATS / "alpha_pillow_rejects.avif").read_bytes(), resize_mode="border", image_size=100)
    red, green, blue = result[25, 50 - 8]
    assert distance(result[2, 2], WHITE) == 0
    assert red > 240 > green > 190, "a petal is pink"
    assert abs(green - blue) < 10


CASES = SHARED / "cases"


@pytest.mark.parametrize(
    "name",
    [
        *("large-profile.png", "text-after-pixels.png", "no-end-marker.jpg", "trailer-for-end-marker.jpg"),
        *("p3.avif", "bt2020.avif", "linear-gamma.png"),
        *("thumbnail-first.tif", "gray-12-bit.tif", "gray-white-is-zero.tif"),
    ],
)
def test_a_tricky_file_looks_like_the_plain_one(name):
    plain = Image.open(io.BytesIO((CASES / "plain.png").read_bytes())).convert("L" if "gray" in name else "RGB")
    assert (
        np.median(np.abs(rendered((CASES / name).read_bytes()) - np.asarray(plain.convert("RGB"))), (0, 1)).max() <= 2
    )


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("*cut*.jpg", "corrupt_image"),
        *((each, "unsupported_format") for each in ("hdr.*", "*32-bit.tif", "*float.tif", "planar*")),
    ],
)
def test_a_tricky_file_that_cannot_be_shown_fails(pattern, reason):
    assert {process(path.read_bytes()).reason for path in CASES.glob(pattern)} == {reason}


def test_svg_fails_by_name():
    outcome = process((FORMATS / "vector.svg").read_bytes())
    assert outcome == Failure("unsupported_format", "SVG images are not supported")


def test_saved_photos_have_a_median_psnr_of_35_db():
    scores = []
    for path in PHOTOS:
        body = path.read_bytes()
        result = pixels(process(body, resize_mode="keep_ratio_largest"))
        scores.append(psnr(result, Image.open(io.BytesIO(body)).resize(result.shape[1::-1], Image.Resampling.LANCZOS)))
    assert len(scores) > 200
    assert np.median(scores) >= 35


def test_a_cameras_exif_reads_as_in_img2datasets_output():
    theirs = json.loads(json.loads((SHARED / "img2dataset-output/files/00001/000015.json").read_text())["exif"])
    (photo,) = (path for path in PHOTOS if b"2005:01:30 13:40:31" in path.read_bytes())
    # img2dataset's reader turns every value made of raw bytes into zeros.
    raw = {
        "EXIF ExifVersion": "0221",
        "EXIF FlashPixVersion": "0100",
        "EXIF ComponentsConfiguration": "YCbCr",
        "EXIF FileSource": "Digital Camera",
    }
    assert json.loads(process(photo.read_bytes()).exif) == theirs | raw
