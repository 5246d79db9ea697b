import json

import pytest
from PIL import Image

from img2shards import UsageError
from img2shards.images.decoding.jpeg import JpegImage
from img2shards.records import Failure
from tests.images.pictures import SRGB, SWAPPED, noise, oriented, pixels, process, saved
from tests.inline import Inline
from tests.running import members, write_list

AS_IT_IS = {"resize_mode": "no"}
BASELINE, PROGRESSIVE = saved(noise((160, 120))), saved(noise((160, 120)), progressive=True)
END = b"\xff\xd9"


def without_segments(body, unwanted):
    for marker, start, end in reversed(JpegImage(body).header):
        body = body[: start - 4] + body[end:] if marker == unwanted else body
    return body


def camera():
    exif = oriented(1)
    exif[0x010F] = "Secret maker"
    return exif


KEPT = {
    "baseline": BASELINE,
    "progressive": PROGRESSIVE,
    "optimized": saved(noise(), optimize=True),
    "4:4:4": saved(noise(), subsampling=0),
    "4:2:2": saved(noise(), subsampling=1),
    "gray": saved(noise().convert("L")),
    "plain": saved(Image.new("RGB", (300, 200), "white"), optimize=True),
    "plain and progressive": saved(Image.new("RGB", (300, 200), "white"), progressive=True),
    "one pixel": saved(noise((1, 1))),
    "restart markers": saved(noise(), restart_marker_blocks=1),
    "progressive with restart markers": saved(noise(), restart_marker_rows=1, progressive=True),
    "of the same quality": saved(noise(), quality=95),
}
ENCODED_ANEW = {
    "finer": saved(noise(), quality=96),
    "finer in colour": saved(noise(), qtables=[[20] * 64, [1] * 64]),
    "16-bit steps": saved(noise(), qtables=[[300] * 64]),
    "rotated": saved(noise(), exif=oriented(3)),
    "profiled": saved(noise(), icc_profile=SWAPPED),
    "CMYK": saved(noise().convert("CMYK")),
    "coded as RGB": saved(noise(), keep_rgb=True, qtables=[[20] * 64]),
    "without Huffman tables": without_segments(BASELINE, 0xC4),
    "without an end marker": BASELINE[:-2],
    "with data to spare": BASELINE[:-2] + b"\1" * 20 + END,
}


@pytest.mark.parametrize("case", KEPT)
def test_a_jpeg_that_needs_no_change_keeps_its_coded_data(case):
    assert process(KEPT[case], **AS_IT_IS).data == KEPT[case]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_kept_jpeg_loses_its_metadata_and_trailer_and_still_fills_the_exif_field(progressive):
    metadata = {"exif": camera(), "comment": "Secret", "xmp": b"Secret", "icc_profile": SRGB, "dpi": (300, 300)}
    picture = process(saved(noise(), progressive=progressive, **metadata) + b"Secret" + BASELINE, **AS_IT_IS)
    assert picture.data == saved(noise(), progressive=progressive)
    assert json.loads(picture.exif)["Image Make"] == "Secret maker"


@pytest.mark.parametrize("case", ENCODED_ANEW)
def test_any_other_jpeg_is_encoded_anew(case):
    picture = process(ENCODED_ANEW[case], **AS_IT_IS)
    assert picture == process(ENCODED_ANEW[case], always_reencode=True, **AS_IT_IS)
    assert pixels(picture).shape[2] == 3


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"resize_only_if_bigger": True}, True),
        ({"encode_quality": 75, **AS_IT_IS}, True),
        ({"encode_quality": 74, **AS_IT_IS}, False),
        ({"always_reencode": True, **AS_IT_IS}, False),
        ({"boxes": [[0, 0, 0.5, 0.5]], **AS_IT_IS}, False),
        ({"encode_format": "png", **AS_IT_IS}, False),
        ({"image_size": 160}, False),
    ],
)
def test_the_options_decide_whether_a_jpeg_needs_a_change(options, kept):
    assert (process(BASELINE, **options).data == BASELINE) is kept


def test_a_job_from_before_the_option_goes_on_encoding_anew(tmp_path):
    urls = [f"http://127.0.0.1:1/{number}.jpg" for number in range(3)]
    flags = {"url_list": write_list(tmp_path / "list.tsv", urls), "number_sample_per_shard": 1, **AS_IT_IS}
    engine = Inline(dict.fromkeys(urls, BASELINE) | {urls[2]: Failure("http_503", "HTTP 503")})
    engine.download(output_folder=tmp_path / "old", always_reencode=True, **flags)
    job = json.loads((path := tmp_path / "old/_img2shards/job.json").read_text())
    del job["settings"]["always_reencode"]
    path.write_text(json.dumps(job))
    for path in tmp_path.glob("old/00001*"):
        path.unlink()

    engine.download(output_folder=tmp_path / "old", **flags)
    engine.replies[urls[2]] = BASELINE
    engine.retry(tmp_path / "old")
    engine.download(output_folder=tmp_path / "new", **flags)

    def images(folder):
        return [
            data for tar in tmp_path.glob(f"{folder}/*.tar") for name, data in members(tar).items() if "jpg" in name
        ]

    assert images("old") == [process(BASELINE, always_reencode=True, **AS_IT_IS).data] * 3
    assert images("new") == [BASELINE] * 3
    with pytest.raises(UsageError, match="--always_reencode was True, and is now False"):
        engine.download(output_folder=tmp_path / "old", always_reencode=False, **flags)
