"""--split, and split sets as sources."""

from collections import Counter

import pytest

import img2shards
from img2shards import UsageError
from img2shards.records import Failure
from tests.curate.pictures import chain
from tests.curate.scenes import COPIES, captions, download, dropped, rows, saved, scene
from tests.dataset.building import build, reshard
from tests.running import picture

HALVES = "a=0.5,b=0.5"


def sides(folder):
    found = [side for side in folder.iterdir() if (side / "sizes.json").exists()]
    return {caption: side.name for side in found for caption in captions(side)}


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


@pytest.mark.parametrize("later", [{}, {"compute_hash": "md5", "resize_mode": "center_crop"}])
def test_copies_in_a_later_source_go_to_their_originals_side_with_no_measures(tmp_path, later):
    download(tmp_path / "first", {f"{seed}": saved(scene(seed)) for seed in range(10)}, number_sample_per_shard=20)
    copies = {f"{seed} {name}": COPIES[name](scene(seed)) for seed in range(10) for name in ("halved", "brightened")}
    download(tmp_path / "later", copies, number_sample_per_shard=20, **later)
    reshard(tmp_path / "first", tmp_path / "before", split=HALVES)
    for names in (("first", "later"), ("later", "first")):
        reshard([tmp_path / name for name in names], new := tmp_path / "-".join(names), split=HALVES)
        assert len(after := sides(new)) == 30
        assert {(name.split()[0], side) for name, side in after.items()} == set(sides(tmp_path / "before").items())


def test_the_copies_that_a_retry_brings_move_no_sample_although_their_rows_come_first(tmp_path):
    failed = {f"{seed} copy": Failure("timeout", "no reply") for seed in range(10)}
    engine = download(raw := tmp_path / "raw", failed | {f"{seed}": saved(scene(seed)) for seed in range(10)})
    reshard(raw, tmp_path / "before", split=HALVES)
    for seeds in (range(5), range(5, 10)):
        engine.replies |= {f"http://images.test/{seed}-copy": COPIES["halved"](scene(seed)) for seed in seeds}
        assert engine.retry(raw).recovered == 5
    reshard(raw, tmp_path / "after", split=HALVES)
    assert len(after := sides(tmp_path / "after")) == 20
    assert {(name.split()[0], side) for name, side in after.items()} == set(sides(tmp_path / "before").items())


def test_a_new_copy_of_both_sides_is_left_out_and_counted(tmp_path):
    images = {name: saved(image) for name, image in chain().items()}
    middle = images.pop("middle")
    download(tmp_path / "old", images, {"split": ["a", "b"]})
    download(tmp_path / "more", {"middle": middle})
    assert reshard([tmp_path / "more", tmp_path / "old"], tmp_path / "new", split=HALVES).left_out == {"split": 1}
    assert sides(tmp_path / "new") == {"dark": "a", "bright": "b"}
    assert [(row["url"], row["rule"]) for row in dropped(tmp_path / "new")] == [("http://images.test/middle", "split")]


@pytest.mark.parametrize("when", ["download", "reshard"])
def test_each_class_gets_its_shares_and_neither_a_retry_nor_more_rows_move_a_sample(tmp_path, when):
    labels = ["cat", "dog", "dog", "dog", "owl", "owl"] * 10
    images = {f"{label} {n}": picture(n) for n, label in enumerate(labels)}
    options = {"number_sample_per_shard": 25, "resize_mode": "no"} | (
        {"label_col": "kind"} if when == "download" else {}
    )
    flags = {"split": "train=0.7,val=0.2,test=0.1"} | ({"label_col": "kind"} if when == "reshard" else {})
    early = dict(list(images.items())[:45]) | dict.fromkeys(list(images)[:6], Failure("timeout", "no reply"))
    download(tmp_path / "early", early, {"kind": labels[:45]}, **options)
    download(tmp_path / "whole", images, {"kind": labels}, **options)
    for name in ("early", "whole"):
        reshard(tmp_path / name, tmp_path / f"{name}-split", **flags)
    assert sides(tmp_path / "early-split").items() < (whole := sides(tmp_path / "whole-split")).items()
    assert Counter((caption.split()[0], side) for caption, side in whole.items()) == {
        (label, side): labels.count(label) * tenths // 10
        for label in labels
        for side, tenths in (("train", 7), ("val", 2), ("test", 1))
    }


def test_a_split_set_as_a_source_keeps_its_sides_and_keys_wherever_it_stands(tmp_path):
    build(tmp_path / "raw", [20])
    reshard(tmp_path / "raw", clean := tmp_path / "clean", split=HALVES, seed=3)
    reshard(clean, tmp_path / "same", where="split = 'b' OR key != '00000000'", output_format="parquet")
    assert sides(tmp_path / "same").items() >= {pair for pair in sides(clean).items() if "00000000" not in pair[0]}
    assert [row["key"] for row in rows(tmp_path / "same/b")] == [row["key"] for row in rows(clean / "b")]
    assert "source_index" not in rows(tmp_path / "same/b")[0]

    build(tmp_path / "grown", [20, 20])
    reshard([tmp_path / "grown", clean], tmp_path / "more", drop_duplicates=True)
    assert sides(clean).items() < sides(tmp_path / "more").items()

    reshard(clean, tmp_path / "anew", split="x=0.5,y=0.5", notice=(notices := []).append)
    assert "samples change sides" in notices[0]
    assert all(row["original_split"] == sides(clean)[row["caption"]] for row in rows(tmp_path / "anew/x"))
    assert reshard([clean / "a", clean / "b"], tmp_path / "joined").splits == {}


def test_a_split_set_is_written_to_an_object_store_and_read_from_there(tmp_path, store):
    build(tmp_path / "raw", [12], copies={"00000002": 0})
    flags = {"work_dir": tmp_path / "work", "drop_near_duplicates": True}
    reshard(f"store://{tmp_path}/raw", f"store://{tmp_path}/up", split=HALVES, **flags)
    assert [(row["key"], row["kept_key"]) for row in dropped(tmp_path / "up")] == [("00000002", "00000000")]
    reshard(f"store://{tmp_path}/up", tmp_path / "down", **flags)
    assert sides(tmp_path / "down") == sides(tmp_path / "up")


def test_a_set_of_downloads_stays_split(tmp_path):
    (tmp_path / "set").mkdir()
    download(tmp_path / "set/a", {f"a{n}": picture(n) for n in range(2)})
    download(tmp_path / "set/b", {f"b{n}": picture(n) for n in range(2, 7)})
    for path in tmp_path.glob("set/*.parquet"):
        path.unlink()
    reshard(tmp_path / "set", new := tmp_path / "new")
    assert [caption[0] == side for caption, side in sides(new).items()] == [True] * 7


@pytest.mark.parametrize("split", ["train=0.9", "train=0.9,val=0.2", "../up=0.5,val=0.5", "a=0.5,A=0.5"])
def test_a_split_needs_plain_names_and_shares_that_add_up(tmp_path, split):
    with pytest.raises(UsageError, match="shares that add up to 1"):
        img2shards.reshard(tmp_path, tmp_path / "new", split=split)


def test_a_labelled_set_is_split_alike_before_and_after_it_is_cleaned_or_merged(tmp_path):
    for name, numbers in (("first", range(30)), ("later", range(30, 45))):
        images = {f"{n % 3} {n}": picture(n) for n in numbers}
        download(tmp_path / name, images, {"kind": [caption[0] for caption in images]}, label_col="kind")
    reshard(tmp_path / "first", tmp_path / "fewer", where="caption != '0 0'", shuffle=True)
    reshard([tmp_path / "later", tmp_path / "fewer"], tmp_path / "merged")
    for name in ("first", "fewer", "merged"):
        reshard(tmp_path / name, tmp_path / f"{name}-split", split="train=0.8,val=0.2")
    first, fewer, merged = (sides(tmp_path / f"{name}-split") for name in ("first", "fewer", "merged"))
    assert first.items() > fewer.items() < merged.items()
    assert Counter(caption[0] for caption, side in (first | merged).items() if side == "val") == dict.fromkeys("012", 3)


def test_a_picture_that_was_given_two_sides_leads_to_the_copy_that_stays(tmp_path):
    images = {"whole": saved(scene(0)), "half": COPIES["halved"](scene(0)), "other": saved(scene(1))}
    download(tmp_path / "old", images, {"split": [*"abb"], "kind": ["cat", "dog", "dog"]}, label_col="kind")
    reshard(tmp_path / "old", tmp_path / "new", split=HALVES, notice=(notices := []).append)
    assert [(row["key"], row["rule"], row["kept_key"]) for row in dropped(tmp_path / "new")] == [
        ("000001", "split", "000000")
    ]
    assert "is 'dog', and 000000 is 'cat'" in notices[0]
