"""One folder, one job: refusals, overwrite, extend and ranks."""

import json
import os
import shutil
import signal
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import img2shards
from tests.running import fingerprints, members, metadata, run, snapshot, started, write_list


def download(site, **changes):
    return img2shards.download(**site.flags(processes_count=1, **changes))


def test_another_list_or_setting_is_refused_by_name_and_changes_nothing(site):
    download(site)
    before = snapshot(site.out)
    assert "--image_size was 48, and is now 64" in run(**site.flags(image_size=64), expect=2).text
    other = write_list(site.root / "other.tsv", site.urls[::-1])
    assert "made from another list" in run(**site.flags(url_list=other), expect=2).text
    for changes, message in (
        ({"caption_col": ""}, "--caption_col was caption, and is now"),
        ({"limit": 5}, "--limit was None, and is now 5"),
        ({"output_format": "parquet", "encode_quality": 80}, "--output_format was webdataset.*--encode_quality was 95"),
    ):
        with pytest.raises(img2shards.UsageError, match=message):
            download(site, **changes)
    assert snapshot(site.out) == before


def test_an_edit_in_the_middle_of_a_long_list_is_found_before_any_fetch(site):
    site.list.write_text(
        "url\tcaption\n" + "".join(f"{url}\t{n:03d}{' long' * 500}\n" for n, url in enumerate(site.urls))
    )
    download(site)
    for path in site.out.glob("00000*"):
        path.unlink()
    site.list.write_text(site.list.read_text().replace("\t060 ", "\t999 "))
    site.server.requests.clear()
    with pytest.raises(img2shards.UsageError, match="rows of shard 00002 differ"):
        download(site)
    assert site.server.requests == []


def test_a_folder_from_a_later_release_asks_for_an_upgrade(site):
    download(site, limit=1)
    path = site.out / "_img2shards/job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    assert "Upgrade img2shards" in run("verify", site.out, expect=2).text


@pytest.mark.parametrize("first_format", ["webdataset", "files"])
def test_overwrite_removes_only_our_files_and_spares_a_list_inside_the_folder(site, first_format):
    site.out.mkdir()
    inside = write_list(site.out / "list.tsv", site.urls[:30])
    download(site, output_format=first_format)
    theirs = ["notes.txt", "README.md", "20240.tar", "7.parquet", "2024/photo.jpg", "00003/mine.txt"]
    for name in theirs:
        (site.out / name).parent.mkdir(exist_ok=True)
        (site.out / name).write_text("mine")
    run(**site.flags(url_list=inside, image_size=32, incremental_mode="overwrite"))
    ours = [f"0000{shard}{suffix}" for shard in (0, 1) for suffix in (".tar", ".parquet", "_stats.json")]
    assert sorted(snapshot(site.out)) == sorted([*theirs, *ours, "list.tsv", "sizes.json"])
    assert set(pq.read_table(site.out / "00001.parquet")["width"].to_pylist()) == {32}


def test_an_interrupted_overwrite_resumes_and_a_finished_one_starts_again(site):
    download(site, image_size=32)
    flags = site.flags(incremental_mode="overwrite")
    site.server.requests.clear()
    site.hold_after(70)
    with started(**flags) as process:
        site.wait_until_held()
        os.killpg(process.pid, signal.SIGKILL)
    site.hold_after(None)
    assert download(site, incremental_mode="overwrite").fetched_rows <= 50 + 2 * 2 * 4
    assert download(site, incremental_mode="overwrite").fetched_rows == 120
    assert fingerprints(site.out) == site.reference()


def test_the_output_folder_may_be_the_lists_folder(site):
    site.out.mkdir()
    pq.write_table(pa.table({"url": site.urls[:30], "caption": ["x"] * 30}), site.out / "list.parquet")
    for mode in ("incremental", "incremental", "overwrite"):
        assert download(site, url_list=site.out, incremental_mode=mode).rows == 30


@pytest.mark.parametrize("mode", ["incremental", "overwrite"])
@pytest.mark.parametrize("is_the_list", [True, False])
def test_a_file_with_a_shards_name_is_never_replaced(site, mode, is_the_list):
    site.out.mkdir()
    pq.write_table(pa.table({"url": site.urls, "caption": site.urls}), site.out / "00000.parquet")
    before = snapshot(site.out)
    with pytest.raises(img2shards.UsageError, match="would be replaced"):
        download(site, url_list=site.out if is_the_list else site.list, incremental_mode=mode)
    assert snapshot(site.out) == before


def test_extend_adds_a_list_after_the_last_shard_and_resumes(site):
    first, second = write_list(site.root / "a.tsv", site.urls[:30]), write_list(site.root / "b.tsv", site.urls[30:])
    download(site, url_list=first)
    before = fingerprints(site.out)
    site.hold_after(40)
    with started(**site.flags(url_list=second, incremental_mode="extend")):
        site.wait_until_held()
    site.hold_after(None)
    assert not (site.out / "sizes.json").exists()
    third = write_list(site.root / "c.tsv", site.urls[::-1])
    with pytest.raises(img2shards.UsageError, match="cannot be extended before it is complete"):
        download(site, url_list=third, incremental_mode="extend")
    for url_list, rows in ((second, 90), (second, 90), (first, 30)):
        assert download(site, url_list=url_list, incremental_mode="extend").rows == rows
    assert [row["url"] for row in metadata(site.out)] == site.urls
    assert before.items() <= fingerprints(site.out).items()
    assert list(json.loads((site.out / "sizes.json").read_text()).values()) == [25, 5, 25, 25, 25, 15]
    assert "0000200.jpg" in members(site.out / "00002.tar")


def test_ranks_that_start_together_give_the_bytes_of_one_run(site):
    with ExitStack() as stack:
        ranks = [stack.enter_context(started(**site.flags(rank=n, world_size=3, processes_count=1))) for n in range(3)]
        assert [process.wait() for process in ranks] == [0, 0, 0]
    assert site.server.count() == site.rows
    assert len(json.loads((site.out / "sizes.json").read_text())) == 5
    assert fingerprints(site.out) == site.reference()


def test_ranks_may_start_apart_and_resume_with_another_world_size(site):
    summary = download(site, rank=1, world_size=3)
    assert (summary.shards, summary.complete, list(fingerprints(site.out))) == (2, False, ["00001.tar", "00004.tar"])
    assert not (site.out / "sizes.json").exists()
    assert download(site, rank=6, world_size=7).exit_code == 0
    moved = shutil.copy(site.list, site.root / "copy.tsv")
    assert [download(site, url_list=moved, rank=n, world_size=2).complete for n in (0, 1)] == [False, True]
    assert site.server.count() == site.rows
    assert fingerprints(site.out) == site.reference()


def test_planning_warns_when_shard_names_will_outgrow_their_digits(site, capsys):
    summary = download(site, oom_shard_count=1, number_sample_per_shard=10)
    assert "will outgrow --oom_shard_count 1" in capsys.readouterr().err
    assert (summary.complete, metadata(site.out)[-1]["status"]) == (True, "success")
    assert "110.jpg" in members(site.out / "11.tar")


def test_planning_warns_when_the_spools_may_not_fit(site, capsys, monkeypatch):
    usage = shutil.disk_usage(site.root)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    download(site, limit=3)
    assert "the spools may need" in capsys.readouterr().err
