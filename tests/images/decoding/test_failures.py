import errno
import io
import os
import random
import subprocess
import sys

import pytest
import simplejpeg
from PIL import Image, ImageCms, PngImagePlugin, TiffImagePlugin

from img2shards.images.decoding import decoders
from img2shards.images.pipeline import Pipeline, decodes
from img2shards.options.images import ImageOptions
from img2shards.records import Failure, Picture
from tests.images.pictures import RED, SWAPPED, distance, noise, oriented, png_file, process, rendered, saved

SMALL = noise((32, 24))
ANIMATED = {"save_all": True, "append_images": [noise((32, 24), seed=1)]}
FILES = {
    "jpg": saved(SMALL, exif=oriented(1)),
    "jpg progressive": saved(SMALL, progressive=True),
    "jpg with a whole thumbnail": saved(SMALL, comment=saved(SMALL.reduce(4))),
    "png": saved(SMALL, "PNG"),
    "png animated": saved(SMALL, "PNG", **ANIMATED),
    "gif": saved(SMALL, "GIF"),
    "gif animated": saved(SMALL, "GIF", **ANIMATED),
    "webp": saved(SMALL, "WEBP"),
    "webp animated": saved(SMALL, "WEBP", **ANIMATED),
    "avif": saved(SMALL, "AVIF"),
    "bmp": saved(SMALL, "BMP"),
    "tiff": saved(SMALL, "TIFF"),
    "ico": saved(SMALL, "ICO", sizes=[(16, 16)]),
}
WAYS = {
    "resized": {"image_size": 8},
    "skip_reencode": {"resize_mode": "no", "skip_reencode": True},
    "disable_all_reencoding": {"disable_all_reencoding": True},
}
every_way = pytest.mark.parametrize("way", WAYS)


def pipeline_for(name, way):
    format = name.split()[0]
    stored = format if format in ("png", "webp") else "jpg"
    # Damage can declare a huge image, which would be slow rather than wrong.
    return Pipeline(ImageOptions(encode_format=stored, max_pixels=100_000, **WAYS[way]))


@every_way
@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_anywhere_in_its_pixels_fails(name, way):
    body, pipeline = FILES[name], pipeline_for(name, way)
    assert isinstance(pipeline.process(body), Picture)
    assert decodes(body)
    for length in [*range(20, len(body) - 30, 37), len(body) - 30]:
        assert pipeline.process(body[:length]) == Failure(
            "corrupt_image", f"truncated or damaged {name.split()[0]} image"
        )
        assert not decodes(body[:length])


@every_way
@pytest.mark.parametrize("filler", [b"\0", b"<html>502 Bad Gateway</html>"])
@pytest.mark.parametrize("name", ["jpg", "jpg progressive", "png"])
def test_a_cut_file_filled_up_with_something_else_fails(name, filler, way):
    body = FILES[name][:-200] + filler * 5000
    assert pipeline_for(name, way).process(body).reason == "corrupt_image"


@every_way
def test_a_jpeg_that_ends_properly_but_has_no_quantization_tables_fails(way):
    assert process(FILES["jpg"].replace(b"\xff\xdb", b"\xff\xfe"), **WAYS[way]).reason == "corrupt_image"


@every_way
@pytest.mark.parametrize("name", FILES)
def test_random_damage_gives_a_picture_or_a_failure_and_no_warning(name, way):
    chance, pipeline = random.Random(name), pipeline_for(name, way)
    for _ in range(40):
        body = bytearray(FILES[name])
        for _ in range(chance.randint(1, 3)):
            body[chance.randrange(min(len(body), chance.choice([200, 5000])))] = chance.randrange(256)
        outcome = pipeline.process(bytes(body))
        if isinstance(outcome, Picture) and (way != "disable_all_reencoding" or name.startswith("jpg")):
            assert decodes(outcome.data)


@every_way
@pytest.mark.parametrize(
    ("body", "reason", "message"),
    [
        (b"", "not_an_image", "not an image: the body is empty"),
        (b"\n<!DOCTYPE html><body><svg></svg>", "not_an_image", "not an image: the body is an HTML page"),
        (b'<?xml version="1.0"?><Error>', "not_an_image", "not an image: the body is XML"),
        (b'{"error": 404}', "not_an_image", "not an image: the body is JSON"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0isom", "not_an_image", "not an image: the body is a video"),
        (b"BMW parts, sold out since May", "not_an_image", "not an image: the body has no known format"),
        (b'<?xml version="1.0"?><!-- a > b --><svg/>', "unsupported_format", "SVG images are not supported"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "unsupported_format", "PostScript images are not supported"),
        (b"\xff\x0a\xfa\x7f", "unsupported_format", "JPEG XL images are not supported"),
    ],
)
def test_a_body_that_cannot_be_decoded_is_named(body, reason, message, way):
    assert process(body, **WAYS[way]) == Failure(reason, message)


def test_a_12_bit_jpeg_is_unsupported_rather_than_corrupt():
    assert process(FILES["jpg"].replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c")).reason == "unsupported_format"


@every_way
@pytest.mark.parametrize(
    ("option", "passes", "fails", "failure"),
    [
        ("min_image_size", 24, 25, Failure("filtered", "image too small")),
        ("max_image_area", 768, 767, Failure("filtered", "image area too large")),
        ("max_aspect_ratio", 4 / 3, 1.33, Failure("filtered", "aspect ratio too large")),
        ("max_pixels", 768, 767, Failure("too_many_pixels", "image has too many pixels")),
    ],
)
def test_size_limits_include_their_bound(option, passes, fails, failure, way):
    assert isinstance(process(FILES["jpg"], **WAYS[way], **{option: passes}), Picture)
    assert process(FILES["jpg"], **WAYS[way], **{option: fails}) == failure


def in_an_icon(png):
    return b"\0\0\1\0\1\0\x10\x10\0\0\1\0\x20\0" + len(png).to_bytes(4, "little") + b"\x16\0\0\0" + png


@pytest.mark.parametrize(
    "body",
    [
        png_file((20_000, 20_000), []),
        png_file((170_000_000, 1), []),
        in_an_icon(png_file((20_000, 20_000), [])),
        FILES["jpg"].replace(b"\x08\0\x18\0\x20", b"\x08\xf0\0\xf0\0"),
        FILES["gif"][:6] + b"\xff" * 4 + FILES["gif"][10:],
    ],
    ids=["png", "one long row", "ico", "jpg", "gif"],
)
def test_a_huge_image_is_refused_from_its_header(body):
    assert process(body) == Failure("too_many_pixels", "image has too many pixels")


def test_max_pixels_overrules_pillows_own_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert isinstance(process(FILES["tiff"], [[0, 0, 1, 1]], max_pixels=768), Picture)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (MemoryError(), MemoryError),
        (OSError("out of memory when reading image file"), MemoryError),
        (OSError(errno.EMFILE, "Too many open files"), OSError),
        (TypeError("load() got an unexpected keyword argument"), TypeError),
        (AttributeError("no attribute 'tile'"), AttributeError),
        (KeyError("transparency"), KeyError),
        (RuntimeError("can't start new thread"), RuntimeError),
    ],
)
def test_our_own_faults_are_raised_and_not_blamed_on_the_image(monkeypatch, fault, raised):
    def fail(_):
        raise fault

    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", fail)
    with pytest.raises(raised):
        process(FILES["png"])
    with pytest.raises(raised):
        decodes(FILES["png"])


@pytest.mark.parametrize(
    ("name", "owner", "function"),
    [
        ("jpg", simplejpeg, "decode_jpeg"),
        ("png", Image.core, "zip_decoder"),
        ("png", PngImagePlugin.PngImageFile, "_open"),
        ("tiff", TiffImagePlugin.TiffImageFile, "load"),
        ("jpg with a profile", ImageCms.core, "buildTransform"),
    ],
)
def test_a_changed_argument_in_pillow_is_raised_and_not_blamed_on_the_image(monkeypatch, name, owner, function):
    body = FILES.get(name) or saved(SMALL, icc_profile=SWAPPED + b"seen by no other test")
    monkeypatch.setattr(owner, function, lambda: None)
    with pytest.raises((TypeError, SyntaxError), match="argument"):
        process(body)


def test_encoding_needs_no_spare_descriptor(monkeypatch):
    def fail(_):
        raise OSError(errno.EMFILE, "Too many open files")

    expected = process(FILES["jpg"], image_size=400)
    monkeypatch.setattr(os, "memfd_create", fail, raising=False)
    assert process(FILES["jpg"], image_size=400) == expected


SHORT_OF_MEMORY = r"""
import re, resource, sys
from pathlib import Path
from img2shards.images.pipeline import Pipeline
from img2shards.options.images import ImageOptions

pipeline, bodies = Pipeline(ImageOptions(image_size=2000)), [path.read_bytes() for path in Path(sys.argv[1]).iterdir()]
used = 1024 * int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1])
for spare in range(4, 130, 9):
    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), resource.RLIM_INFINITY))
    for body in bodies:
        try:
            print(getattr(pipeline.process(body), "reason", "saved"))
        except MemoryError:
            print("no_memory")
"""


def test_a_lack_of_memory_is_never_the_images_fault(tmp_path):
    image = Image.new("RGB", (2500, 2500), RED)
    progressive = saved(image, progressive=True, subsampling=0)
    files = [progressive, progressive[:-2], saved(image, "WEBP", method=0), saved(image, "AVIF", speed=10)]
    for number, body in enumerate([*files, saved(image, "TIFF", compression="tiff_lzw", strip_size=1 << 30)]):
        (tmp_path / str(number)).write_bytes(body)
    output = subprocess.check_output([sys.executable, "-c", SHORT_OF_MEMORY, tmp_path], text=True)
    assert set(output.split()) == {"saved", "no_memory"}


@pytest.fixture
def heic():
    file = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 48), RED)).save(file, quality=90)
    decoders._heif_opener.cache_clear()
    yield file.getvalue()
    decoders._heif_opener.cache_clear()


def test_heic_is_decoded_with_its_extra(heic):
    assert distance(rendered(heic), RED) <= 4


@every_way
def test_a_cut_heic_fails(heic, way):
    assert process(heic[:-5], **WAYS[way]) == Failure("corrupt_image", "truncated or damaged heic image")


def test_a_heic_whose_header_gives_another_size_than_its_pixels_fails(heic, monkeypatch):
    def load(image):
        image._size = 32, 48

    monkeypatch.setattr(sys.modules["pillow_heif"].HeifImageFile, "load", load)
    assert process(heic).reason == "corrupt_image"


def test_a_png_that_lacks_its_palette_fails():
    assert process(png_file((1, 1), [b"\0"], color_type=3)).reason == "corrupt_image"


def test_heic_without_its_extra_fails_by_name(heic, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert process(heic) == Failure("unsupported_format", 'HEIC images need the "heif" extra')


def test_a_heif_library_that_cannot_load_for_want_of_descriptors_is_our_fault(heic, monkeypatch, tmp_path):
    (tmp_path / "pillow_heif.py").write_text(f"raise ImportError('libheif.so: {os.strerror(errno.EMFILE)}')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pillow_heif")
    with pytest.raises(ImportError, match=os.strerror(errno.EMFILE)):
        process(heic)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("side", [0, 3, 20, 100])
def test_a_plain_jpeg_that_lacks_only_its_end_marker_is_whole(side, progressive):
    for seed in range(8):
        image = Image.new("RGB", (600, 600), RED if seed % 2 else "white")
        image.paste(Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side * side)), (50, 50))
        body = saved(image, progressive=progressive, quality=60 + 5 * seed)
        assert process(body[:-2]) == process(body)
