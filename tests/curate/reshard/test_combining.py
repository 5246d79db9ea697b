"""Merging, splitting and resizing, and rebuilding what they made."""

import io
import shutil

import pytest
from PIL import Image, ImageChops, ImageStat

import img2shards
from img2shards import UsageError, open_dataset
from tests.curate.scenes import COPIES, captions, download, rows, saved, scene
from tests.dataset.building import build, build_foreign, keys, reshard
from tests.running import fingerprints, run


def sides(folder):
    return {caption: side.name for side in folder.iterdir() for caption in captions(side)}


def test_merged_folders_lose_no_sample_and_share_no_key(tmp_path):
    samples = build(tmp_path / "ours") + build_foreign(tmp_path / "theirs", format="parquet")
    reshard([tmp_path / "ours", tmp_path / "theirs"], tmp_path / "both")
    merged = list(open_dataset(tmp_path / "both"))
    assert [sample["image"] for sample in merged] == [sample["image"] for sample in samples]
    assert len(set(keys(merged))) == 58
    origins = [(row["source_index"], row["source_key"]) for row in rows(tmp_path / "both")]
    assert origins == [(number // 29, key) for number, key in enumerate(keys(samples))]


@pytest.mark.parametrize("format", ["webdataset", "files"])
def test_a_folder_that_repeats_keys_loses_no_sample(tmp_path, format):
    build_foreign(tmp_path / "source", [5])
    for path in list((tmp_path / "source").iterdir()):
        shutil.copy(path, path.with_name(path.name.replace("00000", "00001")))
    reshard(tmp_path / "source", tmp_path / "new", shard_count=1, output_format=format)
    assert len(set(keys(open_dataset(tmp_path / "new")))) == 10


def test_a_split_has_its_shares_and_no_sample_changes_side_as_the_data_grows(tmp_path):
    build(tmp_path / "small", [200])
    build(tmp_path / "grown", [200, 400])
    for name, seed in (("small", 0), ("grown", 0), ("grown", 1)):
        reshard(tmp_path / name, tmp_path / f"{name}-{seed}", split="train=0.8,val=0.2", seed=seed)
    small, grown, other = (sides(tmp_path / name) for name in ("small-0", "grown-0", "grown-1"))
    assert small.items() < grown.items()
    assert len(grown) == 600
    assert 90 < list(grown.values()).count("val") < 150
    assert grown != other


def test_a_split_keeps_near_duplicates_on_one_side(tmp_path):
    images = {f"{seed} {name}": copy(scene(seed)) for seed in range(10) for name, copy in COPIES.items()}
    download(tmp_path / "source", images, measure=True, number_sample_per_shard=20)
    reshard(tmp_path / "source", tmp_path / "split", split="a=0.5,b=0.5")
    placed = {(caption.split()[0], side) for caption, side in sides(tmp_path / "split").items()}
    assert (len(placed), {side for _, side in placed}) == (10, {"a", "b"})


@pytest.mark.parametrize("split", ["train=0.9", "train=0.9,val=0.2", "../up=0.5,val=0.5", "a=0.5,A=0.5"])
def test_a_split_needs_plain_names_and_shares_that_add_up(tmp_path, split):
    with pytest.raises(UsageError, match="shares that add up to 1"):
        img2shards.reshard(tmp_path, tmp_path / "new", split=split)


@pytest.mark.parametrize(
    ("options", "size", "format"),
    [
        ({"image_size": 64}, (64, 64), "JPEG"),
        ({"image_size": 64, "resize_mode": "keep_ratio"}, (128, 64), "JPEG"),
        ({"image_size": 64, "resize_mode": "center_crop", "encode_format": "webp"}, (64, 64), "WEBP"),
        ({"encode_format": "png"}, (256, 256), "PNG"),
    ],
)
def test_resizing_gives_what_a_new_download_would(tmp_path, options, size, format):
    images = {"wide": saved(scene(0, (600, 300)))}
    download(tmp_path / "source", images)
    download(tmp_path / "direct", images, **options)
    reshard(tmp_path / "source", tmp_path / "new", **options)
    new, direct = (Image.open(io.BytesIO(open_dataset(tmp_path / name)[0]["image"])) for name in ("new", "direct"))
    [row] = rows(tmp_path / "new")
    assert (new.size, new.format, (row["width"], row["height"]), row["original_width"]) == (size, format, size, 600)
    assert max(ImageStat.Stat(ImageChops.difference(new, direct)).mean) < 6


def test_repair_rebuilds_a_shard_from_the_recorded_sources_and_rules(tmp_path):
    for name, seeds in (("a", range(8)), ("b", range(6, 14))):
        download(tmp_path / name, {f"scene {seed}": saved(scene(seed)) for seed in seeds}, measure=True)
    (tmp_path / "scores.csv").write_text("caption,score\n" + "".join(f"scene {n},{n}\n" for n in range(14)))
    rules = {"join": "scores.csv", "on": "caption", "where": "score > 0", "drop_near_duplicates": True, "shuffle": True}
    run("reshard", "a", "b", "clean", split="train=0.7,val=0.3", image_size=64, shard_count=2, cwd=tmp_path, **rules)
    train = tmp_path / "clean/train"
    before = fingerprints(train)
    (train / "00001.tar").unlink()
    run("verify", train, repair=True)
    assert fingerprints(train) == before

    (train / "00001.tar").unlink()
    (tmp_path / "scores.csv").write_text("caption,score\nscene 1,1\n")
    assert "cannot be rebuilt" in run("verify", train, repair=True, expect=2).text
