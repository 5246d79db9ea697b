"""A finished folder in the files format must load in torchvision's ImageFolder."""

import json
import os
import shutil
import zipfile

import pytest

import img2shards
from img2shards.folder import packing
from img2shards.records import Failure
from tests.folder.img2dataset_output import write_output
from tests.inline import Inline
from tests.others import another_run
from tests.running import picture, run, serve_pictures, snapshot, write_list

URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(4)]
REPLIES = {url: picture(number) for number, url in enumerate(URLS)}
FLAKY = REPLIES | {URLS[0]: Failure("http_503", "busy")}


def image_folder_length(root):
    """ImageFolder's rule: each subfolder, hidden or linked too, is a class, and must have an image at some depth."""
    classes = [entry.path for entry in os.scandir(root) if entry.is_dir()]
    counts = {path: sum(name.endswith(".jpg") for _, _, names in os.walk(path) for name in names) for path in classes}
    assert counts
    assert all(counts.values()), counts
    return sum(counts.values())


@pytest.fixture
def flags(tmp_path):
    flags = {"url_list": write_list(tmp_path / "list.tsv", URLS), "output_folder": tmp_path / "out"}
    return flags | {"output_format": "files", "number_sample_per_shard": 2, "image_size": 16}


def test_the_command_leaves_only_folders_of_images_and_keeps_its_log(flags, server, tmp_path):
    run(**flags | {"url_list": write_list(tmp_path / "l.tsv", serve_pictures(server, 4))}, processes_count=1)
    assert image_folder_length(tmp_path / "out") == 4
    with zipfile.ZipFile(tmp_path / "out/_img2shards.state") as archive:
        assert archive.namelist() == ["_img2shards/job.json", "_img2shards/run.log"]
        assert b"4 of 4 rows" in archive.read("_img2shards/run.log")


def test_every_command_still_knows_the_job_and_leaves_the_folder_loadable(flags, tmp_path):
    out = flags["output_folder"]
    Inline(FLAKY).download(**flags)
    assert (image_folder_length(out), len(img2shards.open_dataset(out))) == (3, 3)
    assert img2shards.status(out).next_command == f"img2shards retry {out}"
    with pytest.raises(img2shards.UsageError, match="--image_size was 16"):
        Inline(REPLIES).download(**flags | {"image_size": 32})
    assert image_folder_length(out) == 3
    Inline(REPLIES).retry(out)
    assert image_folder_length(out) == 4
    (out / "00000/000000.jpg").unlink()
    assert Inline(REPLIES).repair(out).ok
    img2shards.index(out)
    img2shards.report(out)
    img2shards.reshard(out, tmp_path / "even", shard_count=1, processes_count=1)
    assert image_folder_length(out) == image_folder_length(tmp_path / "even") == 4


def test_a_folder_of_the_first_release_is_packed_by_its_next_run(flags, monkeypatch):
    out = flags["output_folder"]
    with monkeypatch.context() as patch:
        patch.setattr(packing, "should_pack", lambda folder: False)
        Inline(REPLIES).download(**flags)
    with pytest.raises(AssertionError, match="_img2shards"):
        image_folder_length(out)
    before = snapshot(out)
    (engine := Inline(REPLIES)).download(**flags)
    assert (image_folder_length(out), snapshot(out), engine.asked) == (4, before, [])


def test_a_folder_of_img2datasets_stays_loadable_when_it_is_taken_over(tmp_path):
    out = write_output(tmp_path) / "files"
    flags = {"url_list": tmp_path / "list.csv", "caption_col": "caption", "save_additional_columns": ["synset"]}
    Inline({}).download(**flags, output_folder=out)
    assert image_folder_length(out) == 25
    assert img2shards.verify(out, quick=True).unchecked == 0


def test_only_the_last_run_to_leave_packs(flags):
    out = flags["output_folder"]
    with another_run(out, "download", 2, 3):
        for rank in range(2):
            Inline(REPLIES).download(**flags, rank=rank, world_size=3)
        assert json.loads((out / "_img2shards/job.json").read_text())["segments"][0]["shard_count"] == 2
    assert image_folder_length(out) == 4


def test_an_unknown_file_in_the_subfolder_is_kept(flags):
    out = flags["output_folder"]
    (out / "_img2shards").mkdir(parents=True)
    (out / "_img2shards/notes.txt").write_text("mine")
    for _ in range(2):
        Inline(REPLIES).download(**flags)
    assert (out / "_img2shards/notes.txt").read_text() == "mine"


def test_a_damaged_state_file_is_named_with_its_remedy(flags, tmp_path):
    out = flags["output_folder"]
    Inline(REPLIES).download(**flags)
    shutil.copy(tmp_path / "list.tsv", out / "_img2shards.state")
    with pytest.raises(img2shards.DamageError, match=r"_img2shards\.state is damaged.*delete it"):
        Inline(REPLIES).download(**flags)
    (out / "_img2shards.state").unlink()
    assert ((engine := Inline(REPLIES)).download(**flags).saved, engine.asked) == (4, [])
