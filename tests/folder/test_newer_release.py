"""A folder that a later img2shards wrote is not damaged, and this one leaves it as it is."""

import json

import pytest

from img2shards import UsageError, open_dataset
from img2shards.folder.shard.spool import Spool, SpoolHeader
from img2shards.records import Failure
from tests.inline import Inline
from tests.running import picture, run, snapshot, write_list

URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(3)]
REPLIES = {url: picture(0) for url in URLS} | {URLS[0]: Failure("http_503", "busy")}
JOB, MARKER = "_img2shards/job.json", "00000_stats.json"
CHANGES = {
    "format version 2": (JOB, lambda job: job.update(format_version=2)),
    'option "sharpen"': (JOB, lambda job: job["settings"].update(sharpen=True)),
    'option "http3"': (JOB, lambda job: job["remembered"].update(http3=True)),
    'option "sheet_name"': (JOB, lambda job: job["segments"][0]["settings"].update(sheet_name="a")),
    "'seam_carving'": (JOB, lambda job: job["settings"].update(resize_mode="seam_carving")),
    'format "lance"': (JOB, lambda job: job["settings"].update(output_format="lance")),
    'field "novelty"': (JOB, lambda job: job.update(novelty=1)),
    'field "etag"': (JOB, lambda job: job["segments"][0]["files"][0].update(etag="")),
    "rules 99": (JOB, lambda job: job["segments"][0].update(list_rules=99)),
    'reason "paywall"': (MARKER, lambda marker: marker.update(reasons={"paywall": 1})),
    "format version 3": (MARKER, lambda marker: marker.update(format_version=3)),
}


def newer_folder(tmp_path, finding):
    flags = {"url_list": write_list(tmp_path / "list.tsv", URLS), "output_folder": tmp_path / "out"}
    Inline(REPLIES).download(**flags)
    path, change = tmp_path / "out" / CHANGES[finding][0], CHANGES[finding][1]
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    return flags


def test_a_list_that_was_read_by_newer_rules_is_not_read_by_ours(tmp_path):
    with pytest.raises(UsageError, match=r"needs a newer img2shards.*rules 99"):
        Inline(REPLIES).download(**newer_folder(tmp_path, "rules 99"))


@pytest.mark.parametrize("finding", [finding for finding in CHANGES if finding != "rules 99"])
def test_it_says_that_it_needs_a_newer_release_and_changes_nothing(tmp_path, finding):
    flags, out, engine = newer_folder(tmp_path, finding), tmp_path / "out", Inline(REPLIES)
    other = write_list(tmp_path / "other.tsv", URLS[1:])
    calls = [
        lambda: engine.download(**flags),
        lambda: engine.download(**flags | {"url_list": other}, incremental_mode="extend"),
        lambda: engine.retry(out),
        lambda: engine.repair(out),
        lambda: open_dataset(out),
    ]
    if CHANGES[finding][0] == JOB:
        calls.append(lambda: engine.download(**flags, incremental_mode="overwrite"))
    before = snapshot(out), (out / JOB).read_bytes()
    for call in calls:
        with pytest.raises(UsageError, match=f"needs a newer img2shards.*{finding}"):
            call()
    assert (snapshot(out), (out / JOB).read_bytes(), engine.asked) == (*before, [])


@pytest.mark.parametrize("command", ["status", "verify"])
def test_a_command_exits_2_and_speaks_of_no_damage(tmp_path, command):
    newer_folder(tmp_path, 'reason "paywall"')
    text = run(command, tmp_path / "out", expect=2).text
    assert "needs a newer img2shards" in text
    assert "damaged" not in text


def test_a_spool_with_an_unknown_reason_is_kept(tmp_path):
    path, header, failure = tmp_path / "00000.spool", SpoolHeader("digest", None), Failure("timeout", "")
    object.__setattr__(failure, "reason", "paywall")
    spool = Spool(path, "job", header)
    spool.append(0, failure)
    spool.close()
    before = path.read_bytes()
    with pytest.raises(UsageError, match="needs a newer img2shards"):
        Spool(path, "job", header)
    assert path.read_bytes() == before
