import functools
import hashlib
import io
import random

import pytest
from PIL import Image

import img2shards
from img2shards.downloader.worker.decoders import Processor
from img2shards.options.images import ImageOptions
from img2shards.options.job import HashOptions
from img2shards.records import Failure, Row
from tests.fetch.driver import fetch
from tests.running import metadata
from tests.servers.web import reply_head, stall

ROW = Row(0, "")
PAGE = b"<!DOCTYPE html>" + b"<p>gone</p>" * 10_000
TOO_WIDE = Failure("filtered", "aspect ratio too large")
KINDS = {
    "jpeg": {"format": "JPEG"},
    "jpeg with long metadata": {"format": "JPEG", "icc_profile": bytes(100_000), "progressive": True},
    "png": {"format": "PNG"},
    "webp": {"format": "WEBP"},
    "lossless webp": {"format": "WEBP", "lossless": True, "method": 0},
    "extended webp": {"format": "WEBP", "xmp": b"<x/>"},
    "gif": {"format": "GIF"},
    "bmp": {"format": "BMP"},
}


@functools.cache
def noise(kind="jpeg", size=(300, 100)):
    Image.frombytes("L", size, random.Random(0).randbytes(size[0] * size[1])).save(file := io.BytesIO(), **KINDS[kind])
    return file.getvalue()


def processor(hashes=None, **images):
    return Processor(ImageOptions(**images), hashes or HashOptions())


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_bytes_give_the_outcome_of_the_whole_or_none(kind):
    body = noise(kind)
    at_the_limit = {"min_image_size": 100, "max_image_area": 30_000, "max_aspect_ratio": 3, "max_pixels": 30_000}
    for change in [{}, {"min_image_size": 101}, {"max_image_area": 29_999}, {"max_pixels": 29_999}]:
        process = processor(**at_the_limit | change)
        verdicts = [process.check_start([ROW], body[:end]) for end in range(0, len(body) - 4000, 499)]
        assert set(verdicts) == {False, verdicts[-1]}
        assert verdicts[-1] == (process(ROW, body) if change else True)


def test_a_row_that_would_fail_for_another_reason_first_is_not_cut_short():
    start, hashed = noise()[:4000], Row(0, "", expected_hash=hashlib.md5(b"").hexdigest())
    verified = {"verify_hash": ["md5", "md5"]}
    strict = processor(HashOptions(**verified), max_aspect_ratio=2)
    assert [strict.check_start(rows, start) for rows in ([ROW], [ROW, hashed])] == [TOO_WIDE, True]
    lenient = processor(HashOptions(**verified, keep_hash_mismatches=True), max_aspect_ratio=2)
    assert lenient.check_start([hashed], start) == TOO_WIDE
    boxed = Row(0, "", boxes="nonsense")
    assert lenient.check_start([boxed], start) == lenient(boxed, noise())
    assert lenient.check_start([ROW, boxed], start) is True


def test_a_short_rest_is_read_to_keep_the_connection(server):
    def in_two_parts(request):
        request.send(reply_head(length=20_000) + PAGE[:10_000])
        request.sleep(0.05)
        request.send(PAGE[10_000:20_000])

    urls = [server.route("/a", in_two_parts)] * 2
    assert fetch(urls, thread_count=1, check_start=lambda ticket, start: TOO_WIDE) == [PAGE[:20_000]] * 2
    assert server.connections == 1


def test_a_download_does_not_wait_for_the_rest_of_a_useless_body(server, tmp_path):
    """These servers never send the rest, so only stopping early can give the right reason."""
    starts = [noise(), noise("jpeg with long metadata")]
    urls = [server.route(f"/{n}", stall(reply_head(length=3_000_000) + start)) for n, start in enumerate(starts)]
    urls += [server.route("/page", stall(reply_head() + PAGE)), server.add("/good", noise("bmp", (700, 700)))]
    img2shards.download(urls, output_folder=str(tmp_path / "out"), max_aspect_ratio=2, retries=0, processes_count=1)
    messages = [row["error_message"] for row in metadata(tmp_path / "out")]
    assert messages == [TOO_WIDE.message] * 2 + ["not an image: the body is an HTML page", None]
