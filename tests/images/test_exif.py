import io
import json
import random
import struct

import pytest
from PIL import Image, PngImagePlugin
from PIL.TiffImagePlugin import IFDRational

from img2shards.images.exif import exif_json, public_exif, read_orientation
from tests.images.pictures import noise, process, saved

EXPECTED = {
    "Image Make": "Acme",
    "Image Orientation": "Rotated 90 CW",
    "Image XResolution": "72",
    "Image Tag 0xEA99": "7",
    "EXIF DateTimeOriginal": "2020:02:29 12:00:00",
    "EXIF ExposureTime": "1/250",
    "EXIF ExposureBiasValue": "-2/3",
    "EXIF ExifVersion": "0231",
    "EXIF ComponentsConfiguration": "YCbCr",
    "EXIF Flash": "Flash fired, auto mode, return light detected, red-eye reduction mode",
    "EXIF MeteringMode": "77",
    "EXIF ExifImageLength": "64",
    "GPS GPSLatitudeRef": "N",
    "GPS GPSLatitude": "[48, 51, 617/50]",
}


def camera_exif(order="<"):
    exif = Image.Exif()
    exif.endian = order
    exif.update({0x010F: "Acme  ", 0x0112: 6, 0x011A: IFDRational(720, 10), 0xEA99: 7})
    exif[0x8769] = {
        0x9003: "2020:02:29 12:00:00",
        0x829A: IFDRational(10, 2500),
        0x9204: IFDRational(-2, 3),
        0x9000: b"0231",
        0x9101: b"\1\2\3\0",
        0x9209: 95,
        0x9207: 77,
        0xA003: 64,
        0x927C: b"the maker's note",
    }
    exif[0x8825] = {1: "N", 2: (IFDRational(48), IFDRational(51), IFDRational(1234, 100))}
    return exif.tobytes()


def block(*entries, tail=b""):
    """One directory of (tag, type, count, value or offset), with `tail` at offset 14 + 12 * len(entries)."""
    packed = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + packed + bytes(4) + tail


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_tags_are_spelled_as_img2dataset_spells_them(format, order):
    tags = json.loads(process(saved(noise(), format, exif=camera_exif(order)), keep_private_exif=True).exif)
    assert tags.pop("Image ExifOffset").isdigit()
    assert tags.pop("Image GPSInfo").isdigit()
    assert tags == EXPECTED


def private_exif(order="<"):
    exif = Image.Exif()
    exif.endian = order
    exif.update({0x013B: "An artist", 0x8298: "Her copyright", 0xC62F: "Secret 1"})
    exif[0x8769] = {
        0xA430: "Secret owner",
        0xA431: "Secret 2",
        0xA435: "Secret 3",
        0x927C: b"Secret note",
        0xA434: "Lens",
    }
    exif[0x8825] = {1: "N", 2: (IFDRational(0x53656372), IFDRational(51), IFDRational(12)), 18: "Secret datum"}
    return exif.tobytes()


XMP = (
    b'<x:xmpmeta><rdf:RDF><rdf:Description exif:GPSLatitude="Secret" aux:SerialNumber=\'Secret\' dc:format="kept">'
    b"<exif:GPSLongitude>Secret</exif:GPSLongitude></rdf:Description></rdf:RDF></x:xmpmeta>"
)


def test_place_serial_numbers_and_owner_are_left_out_and_credit_stays():
    body = saved(noise(), exif=private_exif())
    text, whole = process(body).exif, process(body, keep_private_exif=True).exif
    assert json.loads(text).keys() == {"Image Artist", "Image Copyright", "Image ExifOffset", "EXIF LensModel"}
    assert (whole.count("Secret"), public_exif(whole)) == (5, text)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_kept_bytes_lose_what_is_private_and_nothing_else(format, order):
    body = saved(noise(), format, exif=private_exif(order), xmp=XMP)
    assert process(body, disable_all_reencoding=True, keep_private_exif=True).data == body
    kept = process(body, disable_all_reencoding=True).data
    assert (b"Secr" in body, b"Secr" in kept, b"rceS" in kept, len(kept)) == (True, False, False, len(body))
    assert (b"Her copyright" in kept, b'dc:format="kept"' in kept) == (True, b'dc:format="kept"' in body)
    with Image.open(io.BytesIO(kept)) as image, Image.open(io.BytesIO(body)) as original:
        assert (image.getexif().get_ifd(0x8825), image.tobytes()) == ({}, original.tobytes())


def test_what_is_appended_to_a_kept_jpeg_loses_its_place_too():
    body = saved(noise()) + saved(noise(), exif=private_exif()) + b"\xa9xyz\0\x12\x15\xc7+48.8577+002.2950/"
    kept = process(body, resize_mode="no", skip_reencode=True).data
    assert (b"Secr" in kept, b"48.85" in kept, len(kept)) == (False, False, len(body))


def test_a_kept_png_loses_the_texts_that_hide_exif():
    texts = PngImagePlugin.PngInfo()
    texts.add_text("Raw profile type exif", private_exif().hex(), zip=True)
    texts.add_itxt("XML:com.adobe.xmp", XMP.decode(), zip=True)
    texts.add_text("exif:GPSLatitude", "48/1")
    texts.add_text("Author", "An artist")
    kept = process(saved(noise(), "PNG", pnginfo=texts), disable_all_reencoding=True).data
    assert Image.open(io.BytesIO(kept)).info == {"Author": "An artist"}


def test_a_bigtiff_file_is_not_kept_with_metadata_that_cannot_be_blanked():
    body = saved(noise(), "TIFF", big_tiff=True)
    assert process(body, disable_all_reencoding=True).reason == "unsupported_format"
    assert process(body, disable_all_reencoding=True, keep_private_exif=True).data == body


def test_a_private_tag_that_points_beyond_its_block_blanks_no_pixel():
    body = saved(noise(), exif=b"Exif\0\0" + block((0xA431, 2, 3000, 26), tail=b"Secret"))
    assert process(body, disable_all_reencoding=True).data == body.replace(b"Secret", bytes(6))


def test_no_tags_is_an_empty_object_and_no_extraction_is_null():
    assert process(saved(noise())).exif == "{}"
    assert process(saved(noise(), exif=camera_exif()), extract_exif=False).exif is None


def test_orientation_is_applied_without_extraction():
    picture = process(saved(noise(), exif=camera_exif()), extract_exif=False, resize_mode="no")
    assert (picture.width, picture.height) == (64, 96)


@pytest.mark.parametrize(
    ("kind", "count", "data", "text"),
    [
        (2, 6, "Zoë\0x".encode(), "Zoë"),
        (2, 6, b"Caf\xe9s\0", "Cafés"),
        (5, 1, bytes(8), "0/0"),
        (12, 1, struct.pack("<d", float("nan")), "nan"),
        (3, 60, b"\1\0" * 60, "[" + "1, " * 20 + "... ]"),
    ],
)
def test_odd_values_become_text(kind, count, data, text):
    assert json.loads(exif_json(block((0x013B, kind, count, 26), tail=data))) == {"Image Artist": text}


def test_sound_tags_survive_their_damaged_neighbours_and_loops():
    exif = block((0x010F, 2, 2**31, 8), (0x0110, 99, 1, 0), (0x0112, 3, 1, 8), (0x8769, 4, 1, 8))
    assert read_orientation(exif) == 8
    assert json.loads(exif_json(exif))["Image Orientation"] == "Rotated 90 CCW"


@pytest.mark.parametrize("entry", [(3, 1, 0), (3, 1, 9), (2, 1, 6), (3, 500, 6)])
def test_a_meaningless_orientation_is_upright(entry):
    assert read_orientation(block((0x0112, *entry))) == 1


def test_a_small_block_cannot_give_a_huge_text():
    entries = [(tag, 2, 30_000, 14 + 12 * 2500) for tag in range(1000, 3500)]
    assert len(exif_json(block(*entries, tail=b"x" * 30_000))) < 500_000


def test_any_damage_still_gives_an_object_of_texts():
    chance, sound = random.Random(1), camera_exif()[6:]
    for _ in range(2000):
        exif = bytearray(sound[: chance.randint(1, 2 * len(sound))])
        for _ in range(4):
            exif[chance.randrange(len(exif))] = chance.randrange(256)
        assert all(isinstance(value, str) for value in json.loads(exif_json(bytes(exif))).values())
        assert 1 <= read_orientation(bytes(exif)) <= 8
