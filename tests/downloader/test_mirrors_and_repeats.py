import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import img2shards
from img2shards.downloader.worker.fallback import next_step
from img2shards.records import Failure, Picture, Row, Sample
from tests.running import fingerprints, members, metadata, picture, run

GOOD = Sample(Picture(b"", "jpg", 1, 1, 1, 1))
DRIFTED = Sample(GOOD.picture, hash_mismatch=True)
GONE, SILENT = Failure("http_404", "gone"), Failure("timeout", "silent")
NO_NETWORK = Failure("dns_not_found", "no name", unconfirmed=True)
OPTED_OUT = Failure("opted_out", "no")


def follow(*outcomes):
    """The URLs asked for and the outcome recorded, if own, a and b give these."""
    replies, asked = dict(zip(("own", "a", "b"), outcomes, strict=False)), []
    step = Row(0, "own", fallback_urls=("a", "b"))
    while isinstance(step, Row):
        asked.append(step.url)
        step = next_step(step, replies[step.url])
    return " ".join(asked), step if isinstance(step, Failure) else (step.served_url, step.hash_mismatch)


@pytest.mark.parametrize(
    ("outcomes", "asked", "recorded"),
    [
        ([GOOD], "own", (None, False)),
        ([GONE, SILENT, GOOD], "own a b", ("b", False)),
        ([GONE, Failure("http_410", ""), Failure("tls", "")], "own a b", GONE),
        ([GONE, SILENT, GONE], "own a b", SILENT),
        ([SILENT, NO_NETWORK, GONE], "own a b", NO_NETWORK),
        ([GONE, OPTED_OUT], "own a", OPTED_OUT),
        ([DRIFTED, GOOD], "own a", ("a", False)),
        ([DRIFTED, GONE, DRIFTED], "own a b own", ("own", True)),
        ([GONE, GONE, DRIFTED], "own a b", ("b", True)),
    ],
)
def test_mirrors_are_tried_in_order_until_one_serves(outcomes, asked, recorded):
    assert follow(*outcomes) == (asked, recorded)


@pytest.mark.parametrize(
    "reason", ["opted_out", "robots_txt", "blocked_domain", "blocked_address", "blocked_by_host", "filtered"]
)
def test_no_mirror_is_asked_after_a_refusal(reason):
    assert follow(Failure(reason, "")) == ("own", Failure(reason, ""))


def test_a_download_says_which_url_served_and_retry_and_repair_know_the_mirrors(tmp_path, server):
    body, url = picture(1), server.url
    for name in ("own", "mirror", "unasked"):
        server.add(name, body)
    server.add("drifted", picture(2))
    server.add("page", b"<html>")
    server.add("noai", body, headers={"X-Robots-Tag": "noai"})
    server.add("busy", b"", 500)
    rows = [
        (url("own"), url("unasked"), ""),
        (url("gone"), "", url("mirror")),
        (url("drifted"), f"{url('page')} {url('mirror')}", url("unasked")),
        (url("noai"), url("unasked"), ""),
        (url("gone"), url("busy"), url("gone")),
    ]
    lines = [f"{b},{own},{a},{hashlib.md5(body).hexdigest()},x\n" for own, a, b in rows]
    (tmp_path / "l.csv").write_text("b,link,a,md5,served_url\n" + "".join(lines))
    out = tmp_path / "out"
    flags = {"fallback_url_col": "a,b", "verify_hash": "[md5,md5]", "save_additional_columns": "b,served_url"}
    run(tmp_path / "l.csv", output_folder=out, retries=0, processes_count=1, **flags)
    found = [row["served_url"] or row["reason"] for row in metadata(out)]
    assert found == [url("own"), url("mirror"), url("mirror"), "opted_out", "http_500"]
    assert [(row["url"], row["input_served_url"]) for row in metadata(out)] == [(row[0], "x") for row in rows]
    assert (server.count("unasked"), server.count("gone")) == (0, 1)

    (tmp_path / "l.csv").unlink()
    server.add("busy", body)
    assert img2shards.retry(out, processes_count=1, log_format="none").recovered == 1
    assert [row["served_url"] for row in metadata(out)] == [*found[:3], None, url("busy")]
    assert json.loads(members(out / "00000.tar")["000000001.json"])["served_url"] == url("mirror")
    before = fingerprints(out)
    (out / "00000.tar").unlink()
    img2shards.verify(out, repair=True, processes_count=1, log_format="none")
    assert fingerprints(out) == before


@pytest.mark.parametrize(
    ("column", "message"),
    [("mirorr", 'no column "mirorr".*--fallback_url_col mirror'), ("url", "Leave it out"), ("id", "int64.*not URLs")],
)
def test_a_wrong_fallback_column_is_refused_before_any_request(tmp_path, server, column, message):
    pq.write_table(pa.table({"url": [server.url("a")], "mirror": [server.url("b")], "id": [1]}), tmp_path / "l.parquet")
    with pytest.raises(img2shards.UsageError, match=message):
        img2shards.download(tmp_path / "l.parquet", output_folder=tmp_path / "out", fallback_url_col=column)
    assert not server.requests


def test_rows_that_share_a_url_share_a_request_and_keep_their_own_boxes_and_hashes(tmp_path, server):
    image, gone = server.add("a", picture(1)), server.url("gone")
    mirror, box = server.add("b", picture(1)), [[0.0, 0.0, 1.0, 1.0]]
    table = {
        "url": [image, gone, image, image, gone, image, image],
        "caption": list("abcdefg"),
        "boxes": [None, None, box, None, None, None, box],
        "md5": [None, None, None, None, None, "0" * 32, None],
        "mirrors": [[], [mirror], None, None, [gone, mirror], None, None],
    }
    flags = {"caption_col": "caption", "bbox_col": "boxes", "verify_hash": ["md5", "md5"], "log_format": "none"}
    img2shards.download(pa.table(table), output_folder=tmp_path, processes_count=1, fallback_url_col="mirrors", **flags)
    assert [server.count(name) for name in ("a", "b", "gone")] == [1, 1, 1]
    assert [row["reason"] for row in metadata(tmp_path)] == [None] * 5 + ["hash_mismatch", None]
    stored = members(tmp_path / "00000.tar")
    images = {stored[f"00000000{n}.txt"].decode(): stored[f"00000000{n}.jpg"] for n in (0, 1, 2, 3, 4, 6)}
    assert images["a"] == images["b"] == images["d"] == images["e"] != images["c"] == images["g"]
