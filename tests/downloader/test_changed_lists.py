"""A list that is damaged, replaced or read another way."""

import gzip
import hashlib
import json
from collections import defaultdict

import pytest

import img2shards
from img2shards.records import Failure
from tests.inline import Inline
from tests.running import fingerprints, metadata, picture, write_list

LONG = [f"http://127.0.0.1:1/{hashlib.sha512(str(number).encode()).hexdigest() * 8}" for number in range(12_000)]


def engine():
    return Inline(defaultdict(lambda: Failure("http_404", "gone"), {LONG[0]: picture(0)}))


def write_archive(path, urls, lacking=0):
    data = gzip.compress("\n".join(urls).encode(), 1, mtime=0)
    path.write_bytes(data[: len(data) - lacking])
    return path


def test_a_list_that_proves_cut_may_be_replaced_by_a_whole_copy_but_not_by_another_list(tmp_path):
    path = tmp_path / "l.txt.gz"
    flags = {"url_list": path, "output_folder": tmp_path / "out", "number_sample_per_shard": 2000}
    write_archive(path, LONG, lacking=1000)
    with pytest.raises(img2shards.UsageError, match="again"):
        engine().download(**flags)
    committed = len(fingerprints(tmp_path / "out"))
    assert committed

    write_archive(path, LONG[::-1])
    with pytest.raises(img2shards.UsageError, match="another list"):
        engine().download(**flags)
    write_archive(path, LONG)
    resumed = engine()
    assert resumed.download(**flags).rows == len(LONG)
    assert len(resumed.asked) == len(LONG) - 2000 * committed
    write_archive(path, LONG[:-1])
    with pytest.raises(img2shards.UsageError, match="another list"):
        engine().download(**flags)


@pytest.mark.parametrize(("rows_per_shard", "exit_code"), [(20_000, 2), (2000, 1)])
def test_an_overwrite_from_a_cut_list_exits_2_only_if_the_old_shards_are_still_there(
    tmp_path, rows_per_shard, exit_code
):
    engine().download(url_list=write_list(tmp_path / "old.tsv", LONG[:1]), output_folder=tmp_path / "out")
    before = fingerprints(tmp_path / "out")
    flags = {"url_list": write_archive(tmp_path / "l.txt.gz", LONG, lacking=1000), "incremental_mode": "overwrite"}
    with pytest.raises(img2shards.Img2ShardsError) as error:
        engine().download(output_folder=tmp_path / "out", number_sample_per_shard=rows_per_shard, **flags)
    assert error.value.exit_code == exit_code
    assert (fingerprints(tmp_path / "out") == before) == (exit_code == 2)


def test_an_interrupted_overwrite_starts_again_if_the_list_is_now_read_another_way(tmp_path):
    (tmp_path / "l.tsv").write_bytes(f"{LONG[0]}\tкот\n{LONG[1]}\tпёс\n".encode("windows-1251"))
    flags = {"url_list": tmp_path / "l.tsv", "output_folder": tmp_path / "out", "number_sample_per_shard": 1}
    with pytest.raises(KeyError):
        Inline({LONG[0]: picture(0)}).download(**flags, incremental_mode="overwrite", encoding="latin-1")
    engine().download(**flags, incremental_mode="overwrite", encoding="windows-1251")
    assert [row["caption"] for row in metadata(tmp_path / "out")] == ["кот", "пёс"]


def as_an_earlier_release_left_it(folder, lost="00001*", **settings):
    """Unfinished, with no note of the rules, and with these settings left unsaid."""
    job = json.loads((record := folder / "_img2shards" / "job.json").read_text())
    segment = job["segments"][0]
    del segment["list_rules"]
    segment["settings"] = {name: value for name, value in segment["settings"].items() if name not in settings}
    record.write_text(json.dumps(job))
    for file in folder.glob(lost):
        file.unlink()


def test_a_job_of_an_earlier_release_keeps_its_columns_and_resumes(tmp_path):
    flags = {"url_list": write_list(tmp_path / "l.tsv", LONG[:4]), "output_folder": tmp_path / "out"}
    engine().download(**flags, number_sample_per_shard=2, caption_col="")
    as_an_earlier_release_left_it(tmp_path / "out")
    assert engine().download(**flags, number_sample_per_shard=2).rows == 4
    assert not any("caption" in row for row in metadata(tmp_path / "out"))


def test_a_job_of_an_earlier_release_whose_rows_now_read_differently_is_refused_with_the_way_on(tmp_path):
    (tmp_path / "l.txt").write_text("\n".join([f"{LONG[0]},{LONG[1]}", *LONG[2:5]]))
    flags = {"url_list": tmp_path / "l.txt", "output_folder": tmp_path / "out", "number_sample_per_shard": 2}
    engine().download(**flags, split_urls=False)
    as_an_earlier_release_left_it(tmp_path / "out", split_urls=False)
    with pytest.raises(img2shards.UsageError, match=r"An earlier release.*--reuse"):
        engine().download(**flags)
    assert engine().download(**flags, incremental_mode="overwrite").rows == 5


@pytest.mark.parametrize("lost", ["00001*", "00002*", "0000[01]*", "00001.[tp]*"])
def test_repair_fills_no_lost_shard_from_a_list_that_now_reads_differently(tmp_path, lost):
    (tmp_path / "l.txt").write_text("\n".join([*LONG[:2], f"{LONG[2]},{LONG[3]}", *LONG[4:7]]))
    out = tmp_path / "out"
    engine().download(url_list=tmp_path / "l.txt", output_folder=out, number_sample_per_shard=2, split_urls=False)
    as_an_earlier_release_left_it(out, lost, split_urls=False)
    repair = engine()
    assert repair.repair(out).repaired == []
    assert repair.asked == []
    assert any("An earlier release" in notice and "--reuse" in notice for notice in repair.notices)


def test_repair_fills_a_lost_shard_of_an_earlier_release_whose_list_reads_the_same(tmp_path):
    out = tmp_path / "out"
    engine().download(url_list=write_list(tmp_path / "l.tsv", LONG[:6]), output_folder=out, number_sample_per_shard=2)
    as_an_earlier_release_left_it(out)
    assert engine().repair(out).repaired == ["00001"]
    assert [row["url"] for row in metadata(out)] == LONG[:6]
