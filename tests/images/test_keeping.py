import pytest
from PIL import Image

from img2shards.records import Failure, Picture
from tests.images.pictures import SRGB, SWAPPED, noise, oriented, process, saved

SKIP = {"resize_mode": "no", "skip_reencode": True, "extract_exif": False}
ANIMATED = {"save_all": True, "append_images": [noise(seed=1)]}
KEPT = {
    "baseline": ("jpg", saved(noise())),
    "progressive": ("jpg", saved(noise(), progressive=True)),
    "restart markers": ("jpg", saved(noise(), restart_marker_rows=1)),
    "gray": ("jpg", saved(noise().convert("L"))),
    "sRGB": ("jpg", saved(noise(), icc_profile=SRGB)),
    "upright": ("jpg", saved(noise(), exif=oriented(1))),
    "bytes after the end": ("jpg", saved(noise()) + b"\n<!-- served in 3 ms -->"),
    "stray bytes between segments": ("jpg", saved(noise()).replace(b"\xff\xdb", b"\0\1\xff\xff\xdb", 1)),
    "png": ("png", saved(noise(), "PNG")),
    "webp": ("webp", saved(noise(), "WEBP")),
}
REWRITTEN = {
    "another format": ("jpg", saved(noise(), "PNG")),
    "rotated": ("jpg", saved(noise(), exif=oriented(3))),
    "profiled": ("jpg", saved(noise(), icc_profile=SWAPPED)),
    "CMYK": ("jpg", saved(noise().convert("CMYK"))),
    "transparent": ("png", saved(Image.new("RGBA", (9, 9)), "PNG")),
    "16-bit": ("png", saved(Image.new("I;16", (9, 9), 999), "PNG")),
    "animated": ("webp", saved(noise(), "WEBP", **ANIMATED)),
}


@pytest.mark.parametrize("case", KEPT)
def test_skip_reencode_keeps_the_bytes(case):
    format, body = KEPT[case]
    assert process(body, encode_format=format, **SKIP) == Picture(body, format, 96, 64, 96, 64)


@pytest.mark.parametrize("case", REWRITTEN)
def test_skip_reencode_rewrites_what_a_plain_reader_would_get_wrong(case):
    format, body = REWRITTEN[case]
    picture = process(body, encode_format=format, **SKIP)
    assert picture.data != body
    assert picture == process(body, encode_format=format, **SKIP | {"skip_reencode": False})


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"resize_mode": "keep_ratio_largest", "image_size": 96}, True),
        ({"resize_mode": "border", "resize_only_if_bigger": True}, True),
        ({"resize_mode": "border", "image_size": 96}, False),
        ({"resize_mode": "center_crop", "image_size": 64}, False),
        ({"resize_mode": "keep_ratio", "image_size": 32}, False),
    ],
)
def test_skip_reencode_keeps_the_bytes_only_if_resizing_changes_nothing(options, kept):
    body = saved(noise())
    assert (process(body, skip_reencode=True, **options).data == body) is kept


def test_a_rotated_image_is_kept_when_orientation_is_not_applied():
    body = saved(noise(), exif=oriented(6))
    assert process(body, apply_exif_orientation=False, **SKIP) == Picture(body, "jpg", 96, 64, 96, 64)


@pytest.mark.parametrize("format", ["jpg", "png", "gif", "webp", "bmp", "tiff", "avif"])
def test_without_reencoding_the_bytes_stay_and_the_header_gives_format_and_size(format):
    body = saved(noise(), format.replace("jpg", "jpeg"), exif=oriented(6))
    picture = process(body, disable_all_reencoding=True, image_size=16, extract_exif=False)
    assert picture == Picture(body, format, 96, 64, 96, 64)


def test_boxes_are_never_left_sharp_for_want_of_reencoding():
    outcome = process(saved(noise()), [[0, 0, 1, 1]], disable_all_reencoding=True)
    assert outcome == Failure("invalid_boxes", "boxes cannot be blurred without re-encoding")
