"""verify --repair on a resharded folder."""

import shutil
from pathlib import Path

import pytest

import img2shards
from img2shards import UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.takedowns import Takedowns, add_takedowns
from tests.curate.scenes import captions, download, saved, scene
from tests.dataset.building import build, reshard
from tests.running import fingerprints

OLD_RULES = Path(__file__).with_name("old-rules")
"""Made by a release that went by the pHash alone: `reshard raw clean --drop_near_duplicates --shuffle`, on 8 cards."""


def repair(folder, *lost):
    for name in lost:
        (folder / name).unlink()
    return img2shards.verify(folder, repair=True, processes_count=1, log_format="none")


def test_a_shard_comes_back_from_its_own_metadata_or_else_from_the_rules(tmp_path):
    for name, seeds in (("a", range(8)), ("b", range(6, 14))):
        download(tmp_path / name, {f"scene {seed}": saved(scene(seed)) for seed in seeds}, measure=True)
    (scores := tmp_path / "scores.csv").write_text("caption,score\n" + "".join(f"scene {n},{n}\n" for n in range(14)))
    rules = {"join": scores, "on": "caption", "where": "score > 0", "drop_near_duplicates": True, "shuffle": True}
    reshard(
        [tmp_path / "a", tmp_path / "b"],
        tmp_path / "clean",
        split="train=0.7,val=0.3",
        image_size=64,
        shard_count=2,
        **rules,
    )
    before = fingerprints(train := tmp_path / "clean/train")
    repair(train, "00001.tar", "00001.parquet")
    assert fingerprints(train) == before

    scores.write_text("caption,score\nscene 1,1\n")
    repair(train, "00001.tar", "00000.parquet")
    assert fingerprints(train) == before
    with pytest.raises(UsageError, match="cannot be rebuilt"):
        repair(train, "00001.tar", "00001.parquet")


@pytest.mark.parametrize("lost", ["00000.tar", "00001.parquet", "00001_stats.json"])
def test_a_set_that_was_made_under_the_old_rules_gets_its_own_samples(tmp_path, monkeypatch, lost):
    shutil.copytree(OLD_RULES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = list(img2shards.open_dataset("clean", metadata=True))
    assert len(before) < reshard("raw", "today", drop_near_duplicates=True).samples == 8
    repair(tmp_path / "clean", lost)
    assert list(img2shards.open_dataset("clean", metadata=True)) == before


def test_a_source_may_have_grown_but_not_have_other_pictures_under_its_keys(tmp_path):
    build(raw := tmp_path / "raw", [4])
    reshard(raw, new := tmp_path / "new", shuffle=True)
    before = fingerprints(new)
    shutil.rmtree(raw)
    build(raw, [4, 3])
    repair(new, "00000.tar")
    assert fingerprints(new) == before
    shutil.rmtree(raw)
    build(raw, [4], copies={"00000002": -1})
    with pytest.raises(UsageError, match="no longer has its sample 00000002"):
        repair(new, "00000.tar")


@pytest.mark.parametrize("lost", [["00000.tar"], ["00000.tar", "00000.parquet"]])
def test_a_repair_does_not_bring_back_what_was_taken_down(tmp_path, lost):
    samples = build(tmp_path / "raw", [3])
    reshard(tmp_path / "raw", new := tmp_path / "new")
    add_takedowns(Folder(new), Takedowns(urls=frozenset([samples[1]["url"]])))
    for _ in range(2):
        repair(new, *lost)
        assert captions(new) == [samples[0]["caption"], samples[2]["caption"]]
        assert img2shards.verify(new).ok
