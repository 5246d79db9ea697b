"""What a download checks and says before its first request, and what a dry run has in common with it."""

import json
from collections import defaultdict
from dataclasses import replace

import pytest

import img2shards
from img2shards.folder.shard.open_shard import OpenShard
from img2shards.records import Failure
from tests.inline import Inline
from tests.running import picture, snapshot, write_list

URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(30)]
REPLIES = dict.fromkeys(URLS, picture(0, (8, 8)))


@pytest.fixture
def flags(tmp_path):
    return {"url_list": write_list(tmp_path / "l.tsv", URLS[:20]), "output_folder": tmp_path / "out", "image_size": 8}


@pytest.mark.parametrize(
    "changes",
    [
        lambda root: {"image_size": 16},
        lambda root: {"url_list": write_list(root / "other.tsv", URLS[::-1])},
        lambda root: {"url_list": write_list(root / "other.tsv", URLS[::-1]), "incremental_mode": "extend"},
        lambda root: {"output_folder": root / "l.tsv"},
        lambda root: {"output_folder": root / "l.tsv/below"},
        lambda root: {"output_folder": root / "theirs"},
        lambda root: {"blocked_domains": root / "absent.txt"},
    ],
)
def test_a_dry_run_refuses_what_the_real_run_refuses_in_the_same_words(tmp_path, flags, changes):
    Inline(REPLIES).download(**flags)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/00000.tar").write_text("mine")
    errors = []
    for dry_run in (True, False):
        with pytest.raises(img2shards.UsageError) as error:
            img2shards.download(**flags | changes(tmp_path), dry_run=dry_run)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_a_dry_run_writes_nothing_and_says_what_is_left(tmp_path, flags, capsys):
    img2shards.download(**flags, dry_run=True)
    assert not flags["output_folder"].exists()
    Inline(REPLIES).download(**flags)
    write_list(flags["url_list"], URLS)
    before = snapshot(tmp_path), [path.read_bytes() for path in sorted(tmp_path.glob("out/_img2shards/*.*"))]
    assert img2shards.download(**flags, dry_run=True).rows == 30
    assert "20 of the rows are committed already" in capsys.readouterr().out
    assert img2shards.download(**flags, dry_run=True, incremental_mode="overwrite").shards == 1
    assert (snapshot(tmp_path), [path.read_bytes() for path in sorted(tmp_path.glob("out/_img2shards/*.*"))]) == before


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_dry_run_shortens_a_long_url(tmp_path, capsys, log_format):
    urls = [f"http://127.0.0.1:1/{'a' * 100_000}.jpg"]
    img2shards.download(urls, output_folder=tmp_path / "out", dry_run=True, log_format=log_format)
    assert 100 < len("".join(capsys.readouterr())) < 5000


def test_the_default_format_and_the_captions_column_are_told_before_the_first_request(flags):
    with pytest.raises(KeyError):
        (first := Inline({})).download(**flags)
    assert "--output_format files" in " ".join(first.notices)
    assert 'captions in "caption"' in " ".join(first.notices)
    (second := Inline(REPLIES)).download(**flags)
    (named := Inline(REPLIES)).download(**flags, output_format="webdataset", incremental_mode="overwrite")
    assert "--output_format" not in " ".join(second.notices + named.notices)


@pytest.mark.parametrize(("url_col", "times"), [(None, 1), ("image_url", 0)])
def test_when_the_first_rows_all_fail_the_column_that_looks_right_is_named(tmp_path, url_col, times):
    rows = [{"url": f"http://127.0.0.1:1/page/{number}", "image_url": URLS[0]} for number in range(450)]
    (path := tmp_path / "l.jsonl").write_text("\n".join(map(json.dumps, rows)))
    engine = Inline(defaultdict(lambda: Failure("not_an_image", "a web page")))
    engine.download(url_list=path, output_folder=tmp_path / "out", url_col=url_col, number_sample_per_shard=100)
    assert sum("pass --url_col image_url" in notice for notice in engine.notices) == times


def test_a_shard_with_other_than_the_planned_rows_stops_the_run(flags, monkeypatch):
    seal = OpenShard._seal
    monkeypatch.setattr(
        OpenShard, "_seal", lambda shard: replace(done := seal(shard), marker=replace(done.marker, count=1))
    )
    with pytest.raises(img2shards.Img2ShardsError, match="has 1 rows, not the 20"):
        Inline(REPLIES).download(**flags)


def test_a_planned_shard_that_no_worker_reports_stops_the_run(flags, monkeypatch):
    monkeypatch.setattr(Inline, "__call__", lambda self, work, stream, report: list(stream.tasks))
    with pytest.raises(img2shards.TemporaryError, match="ended without shard 0"):
        Inline(REPLIES).download(**flags)
