"""resume: a folder's download goes on with nothing retyped."""

import json
import os
from unittest.mock import patch

import pytest

import img2shards
from img2shards.downloader.download import resumed_settings
from img2shards.execution.engine import Engine
from img2shards.folder.folder import Folder
from img2shards.options.settings import OPTIONS, REMEMBERED, Settings
from tests.dataset.building import build
from tests.folder.img2dataset_output import write_output
from tests.inline import Inline
from tests.running import fingerprints, metadata, picture, run, serve_pictures, snapshot, write_list

URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(6)]
REPLIES = {url: picture(number) for number, url in enumerate(URLS)}


def stop_after_a_shard(**options):
    with pytest.raises(KeyError):
        Inline(dict(list(REPLIES.items())[:2])).download(number_sample_per_shard=2, **options)


def resume(folder, **options):
    with patch.object(Engine, "run", inline := Inline(REPLIES)):
        return img2shards.resume(folder, log_format="none", **options), inline.asked


def test_it_finishes_from_another_directory_with_every_option_of_the_last_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_list(tmp_path / "list.tsv", URLS)
    (tmp_path / "blocked.txt").write_text("example.test")
    options = {"url_list": "list.tsv", "caption_col": "caption", "image_size": 32, "compute_hash": None}
    options |= {"max_per_host": 3, "blocked_domains": "blocked.txt", "disallowed_header_directives": []}
    options |= {"processes_count": 3, "min_success_rate": 0.5, "work_dir": "spools"}
    stop_after_a_shard(output_folder="out", incremental_mode="overwrite", **options)
    Inline(REPLIES).download(output_folder="whole", number_sample_per_shard=2, **options)

    monkeypatch.chdir("/")
    paths = {"blocked_domains": str(tmp_path / "blocked.txt"), "work_dir": str(tmp_path / "spools")}
    resumed, typed = resumed_settings(Folder(tmp_path / "out"), {}), Settings.of(options | paths)
    assert all(getattr(resumed, group) == getattr(typed, group) for group in ("fetch", "run", "download", "storage"))
    summary, asked = resume(tmp_path / "out")
    assert (summary.complete, sorted(asked)) == (True, URLS[2:])
    assert fingerprints(tmp_path / "out") == fingerprints(tmp_path / "whole")


def test_every_option_is_stored_or_belongs_to_one_run():
    left = {name for name, declared in OPTIONS.items() if not declared.shapes} - set(REMEMBERED)
    of_the_list = set(Settings.of({}).lists.declarations())
    assert left - of_the_list == {"output_folder", "incremental_mode", "dry_run", "rank", "log_format"}


def test_it_names_the_secrets_that_it_needs_and_stores_none(tmp_path):
    secrets = {"header": ["Authorization: hunter2", "a.test=X-Key: hunter2"], "storage_options": {"key": "hunter2"}}
    stop_after_a_shard(url_list=write_list(tmp_path / "list.tsv", URLS), output_folder=tmp_path / "out", **secrets)
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    before = snapshot(tmp_path)
    with pytest.raises(img2shards.UsageError, match=r"--header \(Authorization, a.test=X-Key\).*_options \(key\)"):
        resume(tmp_path / "out")
    with pytest.raises(img2shards.UsageError, match=r"stored: --storage_options \(key\)"):
        resume(tmp_path / "out", header=secrets["header"])
    assert snapshot(tmp_path) == before
    assert resume(tmp_path / "out", header=secrets["header"], storage_options=None)[0].complete


def test_a_list_that_has_moved_or_came_from_python_is_asked_for(tmp_path):
    stop_after_a_shard(url_list=URLS, output_folder=tmp_path / "a")
    with pytest.raises(img2shards.UsageError, match="--url_list, since the list came from a pipe or from Python"):
        resume(tmp_path / "a")
    assert resume(tmp_path / "a", url_list=URLS)[0].saved == 6

    stop_after_a_shard(url_list=write_list(tmp_path / "list.tsv", URLS), output_folder=tmp_path / "b")
    os.rename(tmp_path / "list.tsv", tmp_path / "moved.tsv")
    with pytest.raises(img2shards.UsageError, match=r"list\.tsv.*--url_list"):
        resume(tmp_path / "b")
    assert resume(tmp_path / "b", url_list=tmp_path / "moved.tsv")[0].saved == 6


def test_it_goes_on_with_a_raised_limit_and_with_an_extension(tmp_path):
    first, second = write_list(tmp_path / "first.tsv", URLS[:4]), write_list(tmp_path / "second.tsv", URLS[2:])
    options = {"output_folder": tmp_path / "out", "number_sample_per_shard": 2}
    Inline(REPLIES).download(url_list=first, limit=2, **options)
    extension = {"url_list": second, "incremental_mode": "extend", "skip_existing_urls": True}
    for stopped, left in (({"url_list": first}, URLS[2:4]), (extension, URLS[4:])):
        with pytest.raises(KeyError):
            Inline({}).download(**stopped | options)
        assert sorted(resume(tmp_path / "out")[1]) == left


def test_a_rank_needs_only_its_number_and_no_rank_takes_all_that_is_left(tmp_path):
    stop_after_a_shard(url_list=write_list(tmp_path / "list.tsv", URLS), output_folder=tmp_path / "out", world_size=2)
    assert sorted(resume(tmp_path / "out", rank=1)[1]) == URLS[2:4]
    assert sorted(resume(tmp_path / "out")[1]) == URLS[4:]


def test_a_folder_without_a_download_is_told_what_it_needs(tmp_path):
    build(tmp_path / "ours")
    img2shards.reshard(tmp_path / "ours", tmp_path / "even", shard_count=1, log_format="none")
    advice = {"absent": "missing or empty", "even": "with: img2shards reshard", "files": "in place of img2dataset"}
    write_output(tmp_path)
    for name, words in advice.items():
        with pytest.raises(img2shards.UsageError, match=words):
            resume(tmp_path / name)
    assert not (tmp_path / "absent").exists()


def test_the_command_keeps_relative_paths_in_the_list_and_sends_the_secret(server, tmp_path):
    (tmp_path / "a.jpg").write_bytes(picture(9))
    write_list(tmp_path / "list.tsv", [*serve_pictures(server, 2), "a.jpg"])
    flags = {"number_sample_per_shard": 1, "allow_local_files": True, "header": "X-Key: 1", "processes_count": 1}
    run("list.tsv", output_folder="out", cwd=tmp_path, world_size=3, **flags)
    run("resume", tmp_path / "out", header="X-Key: 2", cwd="/")
    assert [row["status"] for row in metadata(tmp_path / "out")] == ["success"] * 3
    assert [request.headers["X-Key"] for request in server.requests] == ["1", "2"]
    assert json.loads((tmp_path / "out/sizes.json").read_text()).keys() == {"00000.tar", "00001.tar", "00002.tar"}
