"""Folders that img2dataset wrote."""

import csv
import json
import shutil
import tarfile

import pyarrow.parquet as pq
import pytest

import img2shards
from tests.folder.img2dataset_output import write_output
from tests.inline import Inline
from tests.running import fingerprints, members, metadata, picture, run, snapshot, write_list
from tests.shared_data import SHARED, needs_shared


@pytest.fixture(scope="module", params=["made here", pytest.param("real", marks=needs_shared)])
def theirs(request, tmp_path_factory):
    return SHARED / "img2dataset-output" if request.param == "real" else write_output(tmp_path_factory.mktemp("theirs"))


def copy_of(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / source.name, copy_function=shutil.copyfile)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    return folder


def cut_between_samples(path, kept):
    with tarfile.open(path) as archive:
        offset = archive.getmembers()[3 * kept].offset
    path.write_bytes(path.read_bytes()[:offset])


@pytest.fixture
def flags(theirs, server, monkeypatch):
    """Their list names a port that may be anyone's here, so its requests go to our server, as their proxy."""
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, server.url(""))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server.fallback = lambda request: request.reply(picture(0)) if "/n/" in request.target else request.reply(b"", 404)
    columns = {"caption_col": "caption", "save_additional_columns": ["synset"]}
    return {"url_list": theirs / "list.csv", "number_sample_per_shard": 10, "processes_count": 1} | columns


@pytest.mark.parametrize("name", ["webdataset", "parquet", "files"])
def test_verify_reads_their_folders_through(theirs, name):
    assert "Sound: 3 of 3 shards, with 25 samples" in run("verify", theirs / name).stdout


def test_verify_finds_their_tar_cut_between_two_members(theirs, tmp_path):
    folder = copy_of(theirs / "webdataset", tmp_path)
    cut_between_samples(folder / "00001.tar", 5)
    verdict = json.loads(run("verify", "--json", folder, expect=1).stdout)
    assert list(verdict["damaged"]) == ["00001"]
    assert "00001.tar has 5 whole samples, not 8" in verdict["damaged"]["00001"]
    assert "takes the folder over" in run("retry", folder, expect=2).text


def test_download_keeps_finished_shards_and_the_samples_of_truncated_tars(theirs, tmp_path, server, flags):
    folder = copy_of(theirs / "webdataset", tmp_path)
    originals = members(folder / "00001.tar") | members(folder / "00002.tar")
    cut_between_samples(folder / "00001.tar", 5)
    kept = {name for name in members(folder / "00001.tar") if name.endswith(".jpg")}
    with tarfile.open(folder / "00002.tar") as archive:
        kept |= {member.name for member in archive.getmembers()[:12:3]}
        end = archive.getmembers()[12].offset_data + 1000
    (folder / "00002.tar").write_bytes((folder / "00002.tar").read_bytes()[:end])
    (folder / "00002.parquet").write_bytes(b"PAR1")
    (folder / "00002_stats.json").unlink()
    first = {name: state for name, state in snapshot(folder).items() if name.startswith("00000")}

    summary = img2shards.download(output_folder=folder, **flags)
    assert (summary.saved, summary.rows, summary.complete) == (25, 30, True)
    assert server.count() == (8 - 5) + (10 - 4)
    assert first.items() <= snapshot(folder).items()
    now = members(folder / "00001.tar") | members(folder / "00002.tar")
    assert len(kept) == 9
    assert all(now[name] == originals[name] for name in kept)
    assert "25 samples" in run("verify", folder).stdout


@pytest.mark.parametrize("name", ["webdataset", "parquet", "files"])
def test_a_taken_over_folder_keeps_its_format_and_can_be_retried(theirs, tmp_path, server, flags, name):
    folder = copy_of(theirs / name, tmp_path)
    before = snapshot(folder)
    del flags["number_sample_per_shard"]
    for _ in range(2):
        assert img2shards.download(output_folder=folder, **flags).saved == 25
    assert before.items() <= snapshot(folder).items()
    assert server.requests == []

    server.fallback = lambda request: request.reply(picture(0))
    assert "Recovered 1 image" in run("retry", folder, env={"http_proxy": server.url("")}).stdout
    with (theirs / "list.csv").open() as file:
        listed = [(row["url"], row["caption"], row["synset"]) for row in csv.DictReader(file)]
    assert [(row["url"], row["caption"], row["synset"]) for row in metadata(folder)[10:20]] == listed[10:20]
    assert "26 samples" in run("verify", folder).stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_size": 128}, "is 256 x 256, which --image_size 128"),
        ({"resize_mode": "no"}, "--resize_mode no does not give"),
        ({"output_format": "parquet"}, "--output_format was webdataset"),
        ({"encode_format": "png"}, "--encode_format was jpg"),
        ({"caption_col": ""}, "they have captions"),
        ({"save_additional_columns": None}, "--save_additional_columns was"),
        ({"compute_hash": "md5"}, "--compute_hash was sha256"),
        ({"number_sample_per_shard": 100}, "keys have 1 digits"),
        ({"number_sample_per_shard": 8}, "number_sample_per_shard"),
        ({"limit": 20}, "another list"),
    ],
)
def test_flags_that_their_shards_contradict_are_refused(theirs, tmp_path, flags, changes, message):
    folder = copy_of(theirs / "webdataset", tmp_path)
    before = snapshot(folder)
    with pytest.raises(img2shards.UsageError, match=message):
        img2shards.download(output_folder=folder, **flags | changes)
    assert snapshot(folder) == before
    assert not (folder / "_img2shards/job.json").exists()


def test_another_list_is_refused_unless_it_extends_or_overwrites_their_folder(theirs, tmp_path, flags):
    folder = copy_of(theirs / "webdataset", tmp_path)
    other = tmp_path / "other.csv"
    other.write_text("url,caption,synset\nhttp://127.0.0.1:1/n/new.jpg,new,n0\n")
    flags |= {"url_list": other, "output_folder": folder}
    with pytest.raises(img2shards.UsageError, match="another list"):
        img2shards.download(**flags)
    img2shards.download(**flags, incremental_mode="extend")
    assert list(json.loads((folder / "sizes.json").read_text()).values()) == [9, 8, 8, 1]
    img2shards.download(**flags, incremental_mode="overwrite")
    assert sorted(snapshot(folder)) == ["00000.parquet", "00000.tar", "00000_stats.json", "sizes.json"]


def test_our_shards_are_taken_over_when_job_json_was_not_copied_with_them(tmp_path):
    replies = {f"http://127.0.0.1:1/{number}.jpg": picture(number) for number in range(10)}
    flags = {"url_list": write_list(tmp_path / "list.tsv", replies), "number_sample_per_shard": 3}
    Inline(replies).download(**flags, output_folder=tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "copy", ignore=shutil.ignore_patterns("_img2shards", "00001*"))
    (engine := Inline(replies)).download(**flags, output_folder=tmp_path / "copy")
    assert sorted(engine.asked) == list(replies)[3:6]
    assert fingerprints(tmp_path / "copy") == fingerprints(tmp_path / "first")


def test_another_caption_column_is_refused(theirs, tmp_path, flags):
    with pytest.raises(img2shards.UsageError, match=r"a caption is 'a photo of \w+', where --caption_col gives 'n0"):
        img2shards.download(output_folder=copy_of(theirs / "webdataset", tmp_path), **flags | {"caption_col": "synset"})


def test_retry_never_takes_their_short_parquet_file_for_the_shards_rows(theirs, tmp_path, server, flags):
    folder = copy_of(theirs / "webdataset", tmp_path)
    img2shards.download(output_folder=folder, **flags)
    pq.write_table(pq.read_table(folder / "00001.parquet").slice(0, 0), folder / "00001.parquet")
    (folder / "00001_stats.json").unlink()
    before = {name: data for name, data in members(folder / "00001.tar").items() if name.endswith(".jpg")}
    assert "25 of 30 rows" in run("retry", folder, env={"http_proxy": server.url("")}).stdout
    assert before.items() <= members(folder / "00001.tar").items()


def test_retry_of_their_shards_verifies_hashes_that_only_the_list_has(theirs, tmp_path, server, flags):
    folder = copy_of(theirs / "webdataset", tmp_path)
    lines = (theirs / "list.csv").read_text().splitlines()
    (tmp_path / "l.csv").write_text("".join(f"{line},{'0' * 32 if n else 'sum'}\n" for n, line in enumerate(lines)))
    img2shards.download(output_folder=folder, **flags | {"url_list": tmp_path / "l.csv", "verify_hash": ["sum", "md5"]})
    server.fallback = lambda request: request.reply(picture(0))
    run("retry", folder, env={"http_proxy": server.url("")})
    assert metadata(folder)[11]["reason"] == "hash_mismatch"
