"""Images that a list names by s3:// and gs:// URLs, read with the real clients from servers on loopback."""

import hashlib
import json
import random
import re
import socket
from collections import Counter
from urllib.parse import unquote

import pytest

from tests.running import metadata, picture, run, write_list
from tests.slow.s3_server import VARIABLES, s3_server
from tests.slow.test_other_stores import VARIABLES as GOOGLE_VARIABLES

MIB = 1 << 20
OBJECTS = {
    "a.jpg": picture(0),
    "a folder/caf\xe9 [1]%20*.jpg": picture(1),
    "whole-pieces.jpg": picture(2).ljust(2 * MIB, b"\0"),
    "long.jpg": picture(3) + random.Random(0).randbytes(2 * MIB + 5),
    "too-long.jpg": picture(4).ljust(4 * MIB, b"\0"),
    "empty.jpg": b"",
}
REASONS = [None] * 4 + ["too_large", "not_an_image"]


def download(tmp_path, urls, options, variables, expect=0, **more):
    flags = {"storage_options": json.dumps(options), "max_download_size": 3 * MIB, "processes_count": 1}
    flags |= {"output_folder": tmp_path / "out", "allow_bucket_urls": True, "max_per_host": 3}
    return run(write_list(tmp_path / "l.tsv", urls), **flags, **more, env=variables, expect=expect).text


def assert_outcomes(tmp_path, more_reasons):
    rows = metadata(tmp_path / "out")
    assert [row["reason"] for row in rows] == REASONS + more_reasons
    assert [row["sha256"] for row in rows[:4]] == [hashlib.sha256(body).hexdigest() for body in OBJECTS.values()][:4]


def test_s3_objects_are_saved_and_bad_credentials_stop_the_run(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        with s3_server(tmp_path) as s3:
            for key, body in OBJECTS.items():
                s3.put(key, body)
            urls = [f"s3://{s3.bucket}/{key}" for key in (*OBJECTS, "missing.jpg")] + ["s3://no-such-bucket/a.jpg"]
            with s3.checking_keys():
                for options in ({"endpoint_url": s3.endpoint}, s3.options | {"key": "wrong"}):
                    assert "Check the credentials" in download(tmp_path, urls, options, VARIABLES, expect=2)
            download(tmp_path, urls, s3.options, VARIABLES)
    assert_outcomes(tmp_path, ["http_404"] * 2)


@pytest.fixture
def google(server):
    """The options that lead to a stand-in for the store, and the requests that each key has had."""
    asked = Counter()

    def answer(request):
        asked[key := unquote(request.path.partition("/o/")[2])] += 1
        if key not in OBJECTS:
            status = 403 if key == "private.jpg" else 404
            request.reply(json.dumps({"error": {"code": status, "message": "No."}}).encode(), status)
        elif "alt=media" not in request.target:
            request.reply(json.dumps({"name": key, "bucket": "images", "size": str(len(OBJECTS[key]))}).encode())
        else:
            first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
            part = OBJECTS[key][first : last + 1]
            request.reply(part, 206 if part else 416)

    server.fallback = answer
    return {"token": "anon", "project": "test", "endpoint_url": server.url("").rstrip("/")}, asked


def test_google_objects_are_saved_and_one_that_is_too_long_is_not_read_on(tmp_path, google):
    options, asked = google
    urls = [f"gs://images/{key}" for key in (*OBJECTS, "missing.jpg", "private.jpg")]
    download(tmp_path, urls, options, GOOGLE_VARIABLES)
    assert_outcomes(tmp_path, ["http_404", "http_403"])
    assert (asked["a.jpg"], asked["too-long.jpg"]) == (1, 2)


def test_a_bucket_that_answers_shows_that_a_silent_host_is_dead(tmp_path, google):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = ["gs://images/a.jpg", f"http://127.0.0.1:{closed.getsockname()[1]}/a.jpg"]
        download(tmp_path, urls, google[0], GOOGLE_VARIABLES, outage_patience=10)
    assert [row["reason"] for row in metadata(tmp_path / "out")] == [None, "connect"]
