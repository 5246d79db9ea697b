import json
import os
import shutil
import signal
import tracemalloc

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards import TemporaryError, UsageError, open_dataset, verify
from img2shards.curate.reshard.order import Permutation
from tests.dataset import building
from tests.dataset.building import FORMATS, build, build_foreign, keys, overwrite_bytes, plain, reshard
from tests.others import another_run
from tests.running import fingerprints, members, metadata, picture, run, snapshot, started, wait_until
from tests.shared_data import SHARED, needs_shared


def sizes(folder):
    assert verify(folder).ok
    return list(json.loads((folder / "sizes.json").read_text()).values())


def by_key(samples):
    return sorted(plain(samples), key=lambda sample: sample["key"])


class Stop(Exception):
    pass


def stopping(stage, after):
    def count(name, done, total):
        if (name, done) == (stage, after):
            raise Stop

    return count


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [6, 6, 6, 6, 5]),
        ({"shard_count": 4}, [8, 7, 7, 7]),
        ({"shard_count": 4, "drop_remainder": True}, [7] * 4),
        ({"shard_count": 4, "multiple_of": 3}, [5, 5, 5, 5, 5, 4]),
        ({"number_sample_per_shard": 12}, [10, 10, 9]),
        ({"number_sample_per_shard": 12, "drop_remainder": True}, [12, 12]),
        ({"number_sample_per_shard": 12, "multiple_of": 4, "drop_remainder": True}, [7] * 4),
        ({"number_sample_per_shard": 100, "drop_remainder": True}, [29]),
    ],
)
def test_shards_come_out_even_and_in_the_stored_order(tmp_path, options, expected):
    samples = plain(build(tmp_path / "old"))
    reshard(tmp_path / "old", tmp_path / "new", **options)
    assert sizes(tmp_path / "new") == expected
    assert list(open_dataset(tmp_path / "new")) == samples[: sum(expected)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("make", "old", "new"),
    [
        *((build, "webdataset", new) for new in FORMATS),
        *((build, old, "webdataset") for old in FORMATS[1:]),
        (build_foreign, "webdataset", "files"),
        (build_foreign, "parquet", "webdataset"),
    ],
)
def test_keys_images_and_metadata_survive_any_change_of_format(tmp_path, make, old, new, shuffle):
    samples = make(tmp_path / "old", format=old)
    before = snapshot(tmp_path / "old")
    reshard(tmp_path / "old", tmp_path / "new", shard_count=2, output_format=new, shuffle=shuffle)
    assert sizes(tmp_path / "new") == [15, 14]
    read = list(open_dataset(tmp_path / "new", metadata=True))
    assert by_key(read) == by_key(samples)
    assert {each["key"]: each["metadata"]["url"] for each in read} == {each["key"]: each["url"] for each in samples}
    assert snapshot(tmp_path / "old") == before
    assert not list(tmp_path.glob("new/_img2shards/spools/*"))


def test_the_members_of_a_tar_are_the_same_bytes(tmp_path):
    build(tmp_path / "old")
    reshard(tmp_path / "old", tmp_path / "new", shard_count=1, shuffle=True)
    before = {name: data for tar in tmp_path.glob("old/*.tar") for name, data in members(tar).items()}
    assert members(tmp_path / "new/00000.tar") == before


@needs_shared
@pytest.mark.parametrize("format", ["webdataset", "parquet", "files"])
def test_folders_that_img2dataset_wrote_are_resharded(tmp_path, format):
    source = SHARED / "img2dataset-output" / format
    reshard(source, tmp_path, shard_count=4, shuffle=True, drop_duplicates=True)
    assert sizes(tmp_path) == [7, 6, 6, 6]
    old, new = ({s["key"]: s for s in open_dataset(folder, metadata=True)} for folder in (source, tmp_path))
    assert new == old


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_folder_with_both_schemas_gets_one(tmp_path, shuffle):
    ours, theirs = build(tmp_path / "old", [3, 4]), build_foreign(tmp_path / "theirs", [3])
    shutil.copytree(tmp_path / "theirs", tmp_path / "old", dirs_exist_ok=True)
    reshard(tmp_path / "old", tmp_path / "new", shard_count=1, shuffle=shuffle)
    assert by_key(open_dataset(tmp_path / "new")) == by_key(theirs + ours[3:])
    assert sorted(str(row["format"]) for row in metadata(tmp_path / "new")) == ["None"] * 3 + ["jpg"] * 4


@pytest.mark.parametrize("shuffle", [False, True])
def test_saved_columns_of_any_type_keep_their_values(tmp_path, shuffle):
    build(tmp_path / "old", [3, 3])
    for path in tmp_path.glob("old/*.parquet"):
        table = pq.read_table(path)
        texts = table["key"].to_pylist()
        columns = {
            "category": pa.array(texts).dictionary_encode(),
            "view": pa.array(texts, pa.string_view()),
            "views": pa.array([[text] for text in texts], pa.list_(pa.string_view())),
            "pairs": pa.array([[(text, 1)] for text in texts], pa.map_(pa.string(), pa.int64())),
            "nothing": pa.nulls(len(texts)),
        }
        pq.write_table(pa.table(columns | dict(zip(table.column_names, table.columns, strict=True))), path)
    reshard(tmp_path / "old", tmp_path / "new", shard_count=1, shuffle=shuffle, drop_duplicates=True)
    old, new = (
        {row["key"]: [row[name] for name in columns] for row in metadata(tmp_path / name) if row["status"] == "success"}
        for name in ("old", "new")
    )
    assert new == old


def test_a_shuffle_mixes_every_shard_and_depends_on_the_seed_alone(tmp_path):
    samples = build(tmp_path / "old", [40] * 4)
    for name, seed in (("a", 1), ("other", 2)):
        reshard(tmp_path / "old", tmp_path / name, shuffle=True, seed=seed)
    done = run("reshard", tmp_path / "old", tmp_path / "b", "--shuffle", seed=1, processes_count=2)
    assert done.stdout == f"{tmp_path / 'b'} has 160 samples in 4 shards of 40.\n"
    assert fingerprints(tmp_path / "a") == fingerprints(tmp_path / "b") != fingerprints(tmp_path / "other")
    order = keys(open_dataset(tmp_path / "a"))
    assert sorted(order) == keys(samples)
    assert all(len({key[:5] for key in order[at : at + 40]}) == 4 for at in range(0, 160, 40))


@pytest.mark.parametrize("count", [1, 2, 255, 256, 257, 1000])
def test_the_permutation_is_one(count):
    assert sorted(Permutation(count, 3).positions(np.arange(count))) == list(range(count))


def test_the_permutation_shows_no_pattern():
    order = Permutation(10_000, 0).positions(np.arange(10_000)).tolist()
    for pairs in (enumerate(order), zip(order, order[1:] + order[:1], strict=True)):
        cells = [0] * 100
        for first, second in pairs:
            cells[first // 1000 * 10 + second // 1000] += 1
        # Chi-squared with 81 degrees of freedom.
        assert 45 < sum((cell - 100) ** 2 / 100 for cell in cells) < 125


@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_a_remote_source_is_read_once_and_a_remote_destination_is_written(tmp_path, store, monkeypatch, format):
    # As large as real ones, beside which the passes over the metadata are small.
    monkeypatch.setattr(building, "image", lambda seed: seed.to_bytes(4) * 5_000)
    samples = build(tmp_path / "old", [150, 150], format)
    reshard(tmp_path / "old", tmp_path / "local", shard_count=10, shuffle=True, output_format="webdataset")
    reshard(f"store://{tmp_path}/old", tmp_path / "new", shard_count=10, shuffle=True, output_format="webdataset")
    assert fingerprints(tmp_path / "new") == fingerprints(tmp_path / "local")
    name = "00000.tar" if format == "webdataset" else "00000.parquet"
    assert store.bytes_read[name] < 1.5 * (tmp_path / "old" / name).stat().st_size
    reshard(tmp_path / "old", f"store://{tmp_path}/up", work_dir=tmp_path / "work", shard_count=2, shuffle=True)
    assert sizes(tmp_path / "up") == [150, 150]
    assert by_key(open_dataset(tmp_path / "up")) == by_key(samples)


@pytest.mark.parametrize("shuffle", [False, True])
def test_memory_does_not_hold_a_shards_images(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(building, "image", lambda seed: seed.to_bytes(4) * 50_000)
    build(tmp_path / "old", [60, 60])
    tracemalloc.start()
    try:
        reshard(tmp_path / "old", tmp_path / "new", shard_count=1, shuffle=shuffle)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "new/00000.tar").stat().st_size / 4


@pytest.mark.parametrize(("stage", "shuffle"), [("Writing", False), ("Writing", True), ("Reading", True)])
def test_the_same_call_resumes_and_leaves_committed_shards_alone(tmp_path, stage, shuffle):
    build(tmp_path / "old", format="parquet")
    options = {"shard_count": 4, "shuffle": shuffle, "output_format": "webdataset"}
    reshard(tmp_path / "old", tmp_path / "whole", **options)
    with pytest.raises(Stop):
        reshard(tmp_path / "old", tmp_path / "new", stopping(stage, 2), **options)
    before = snapshot(tmp_path / "new")
    (tmp_path / "old").rename(tmp_path / "moved")
    assert reshard(tmp_path / "moved", tmp_path / "new", **options).written == (2 if stage == "Writing" else 4)
    assert before.items() <= snapshot(tmp_path / "new").items()
    assert fingerprints(tmp_path / "new") == fingerprints(tmp_path / "whole")
    assert sizes(tmp_path / "new") == [8, 7, 7, 7]


def test_a_shard_with_a_torn_marker_or_a_cut_file_is_written_again(tmp_path):
    build(tmp_path / "old")
    reshard(tmp_path / "old", tmp_path / "new", shuffle=True)
    whole = fingerprints(tmp_path / "new")
    (tmp_path / "new/00001_stats.json").write_text("{")
    (tmp_path / "new/00003.tar").write_text("cut")
    assert reshard(tmp_path / "old", tmp_path / "new", shuffle=True).written == 2
    assert fingerprints(tmp_path / "new") == whole
    assert sizes(tmp_path / "new") == [6, 6, 6, 6, 5]


def test_a_damaged_working_copy_is_made_again(tmp_path):
    samples = build(tmp_path / "old", format="parquet")
    with pytest.raises(Stop):
        reshard(tmp_path / "old", tmp_path / "new", stopping("Reading", 1), shuffle=True)
    overwrite_bytes(next(tmp_path.glob("new/_img2shards/spools/*/0.copy")), samples[0]["image"])
    with pytest.raises(TemporaryError, match="working copy of shard 00000"):
        reshard(tmp_path / "old", tmp_path / "new", shuffle=True)
    reshard(tmp_path / "old", tmp_path / "new", shuffle=True)
    assert by_key(open_dataset(tmp_path / "new")) == by_key(samples)


@pytest.mark.parametrize(
    ("stop", "exit_code"),
    [
        (lambda process: process.kill(), -9),
        (lambda process: os.killpg(process.pid, signal.SIGINT), 130),
    ],
    ids=["kill", "ctrl-c"],
)
def test_a_stopped_command_leaves_no_worker_and_resumes(tmp_path, stop, exit_code):
    build(tmp_path / "old", [5, 5])
    reshard(tmp_path / "old", tmp_path / "whole", shard_count=2)
    # Opening a pipe blocks, which holds one worker in the middle of its shard.
    tar = tmp_path / "old/00001.tar"
    tar.rename(tmp_path / "aside")
    os.mkfifo(tar)
    command = ("reshard", tmp_path / "old", tmp_path / "new", "--shard_count", 2, "--processes_count", 2)
    with started(*command) as process:
        wait_until(lambda: (tmp_path / "new/00000_stats.json").exists() and any(tmp_path.glob("new/*/locks/00001*")))
        workers = psutil.Process(process.pid).children()
        stop(process)
        text = process.communicate()[0]
        assert process.returncode == exit_code
        wait_until(lambda: all(map(_has_ended, workers)))
    assert [line[:7] for line in text.splitlines() if not line.startswith("Writing")] == ["Stopped"] * (exit_code > 0)
    assert sorted(snapshot(tmp_path / "new")) == ["00000.parquet", "00000.tar", "00000_stats.json"]
    (tmp_path / "aside").replace(tar)
    assert reshard(tmp_path / "old", tmp_path / "new", shard_count=2).written == 1
    assert fingerprints(tmp_path / "new") == fingerprints(tmp_path / "whole")
    assert not any(tmp_path.glob("new/*/tmp/*"))


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_damaged_sample_stops_the_copy_unless_it_is_dropped(tmp_path):
    samples = build(tmp_path / "old", [4])
    overwrite_bytes(tmp_path / "old/00000.tar", samples[2]["image"])
    done = run("reshard", tmp_path / "old", tmp_path / "new", shard_count=2, processes_count=2, expect=1)
    assert f"sample {samples[2]['key']} of {tmp_path}/old/00000.tar" in done.stderr
    assert not any(tmp_path.glob("new/00001*"))
    (tmp_path / "drop.txt").write_text(samples[2]["key"])
    assert reshard(tmp_path / "old", tmp_path / "rest", drop=tmp_path / "drop.txt").samples == 3


def test_the_advice_on_damage_in_the_source_or_the_copy_leads_to_a_sound_copy(tmp_path, server):
    old, new = tmp_path / "old", tmp_path / "new"
    (tmp_path / "list.txt").write_text("\n".join(server.add(f"/{row}", picture(row)) for row in range(4)))
    run(tmp_path / "list.txt", output_folder=old, number_sample_per_shard=2)
    image = open_dataset(old)[3]["image"]
    overwrite_bytes(old / "00001.tar", image)
    run("reshard", old, new, processes_count=1, expect=1)
    run("verify", old, repair=True)
    assert reshard(old, new).written == 1

    overwrite_bytes(new / "00001.tar", image)
    assert "Repaired 1 shard: 00001." in run("verify", new, repair=True).text
    run("verify", new)


def test_a_flag_for_the_size_wins_over_the_downloads_variable(tmp_path):
    build(tmp_path / "old", [6])
    run("reshard", tmp_path / "old", tmp_path / "new", shard_count=2, env={"IMG2SHARDS_NUMBER_SAMPLE_PER_SHARD": 1})
    assert sizes(tmp_path / "new") == [3, 3]


def test_other_options_or_another_source_are_refused(tmp_path):
    build(tmp_path / "old")
    build(tmp_path / "other", [9, 9])
    reshard(tmp_path / "old", tmp_path / "new", shard_count=2)
    before = snapshot(tmp_path / "new")
    done = run("reshard", tmp_path / "old", tmp_path / "new", shard_count=3, expect=2)
    assert "--shard_count was 2, and is now 3" in done.stderr
    with pytest.raises(UsageError, match="other shards"):
        reshard(tmp_path / "other", tmp_path / "new", shard_count=2)
    assert reshard(tmp_path / "old", tmp_path / "new", shard_count=2, output_format="webdataset").written == 0
    assert snapshot(tmp_path / "new") == before


@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        ("old", {}, "never works in place"),
        ("link", {}, "never works in place"),
        ("ours", {}, "already holds"),
        ("theirs", {}, "already holds"),
        ("new", {"shard_count": 4}, "4 shards cannot be filled with 3 samples"),
        ("new", {"shard_count": 2, "number_sample_per_shard": 2}, "only one"),
        ("new", {"seed": 4}, "without --shuffle"),
        ("new", {"output_format": "dummy"}, "must be one of"),
    ],
)
def test_a_request_that_cannot_work_changes_nothing(tmp_path, destination, options, message):
    build(tmp_path / "old", [3])
    build(tmp_path / "ours", [1])
    build_foreign(tmp_path / "theirs", [1])
    (tmp_path / "link").symlink_to(tmp_path / "old")
    before = snapshot(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=message):
        reshard(tmp_path / "old", tmp_path / destination, **options)
    assert (snapshot(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_an_incomplete_source_is_taken_only_on_request(tmp_path):
    build(tmp_path / "old", [2, 3])
    (tmp_path / "old/00000_stats.json").unlink()
    with pytest.raises(UsageError, match="--allow_partial"):
        reshard(tmp_path / "old", tmp_path / "new")
    assert reshard(tmp_path / "old", tmp_path / "new", allow_partial=True).samples == 3


def test_a_destination_in_use_is_refused(tmp_path):
    build(tmp_path / "old", [2])
    with another_run(tmp_path / "new", "reshard"), pytest.raises(TemporaryError, match="in use"):
        reshard(tmp_path / "old", tmp_path / "new")
