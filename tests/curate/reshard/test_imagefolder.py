"""reshard --output_format imagefolder. tests/slow loads the result with torchvision and datasets."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import img2shards
from img2shards.curate.reshard.imagefolder import folder_name
from tests.dataset.building import build, keys, reshard
from tests.running import snapshot

LABELS = [
    *("cat", "../../escaped", "/etc/x", "..", ".", "a\\b", "a\nb\0", "_img2shards", "metadata.jsonl", "a/b", "a%2Fb"),
    *("train", "train+", "bullet train", "猫" * 300, "猫" * 301, "7"),
]


def labelled(tmp_path, labels=LABELS):
    """Gives the samples with their labels, and the options that export them."""
    samples = [each | {"label": labels[n % len(labels)]} for n, each in enumerate(build(tmp_path / "old"))]
    names = [each["label"] for each in samples]
    pq.write_table(pa.table({"key": keys(samples), "kind": names, "file_name": names}), tmp_path / "labels.parquet")
    return samples, {"join": tmp_path / "labels.parquet", "label_col": "kind", "output_format": "imagefolder"}


def lines(folder):
    return list(map(json.loads, (folder / "metadata.jsonl").read_text().splitlines()))


def test_each_label_gets_one_folder_inside_the_destination(tmp_path):
    samples, options = labelled(tmp_path)
    new = tmp_path / "a/b/new"
    assert reshard(tmp_path / "old", new, **options).complete
    found = [(row["key"], row["label"], row["caption"], (new / row["file_name"]).read_bytes()) for row in lines(new)]
    assert found == [(each["key"], each["label"], each["caption"], each["image"]) for each in samples]
    assert {path.parent.parent for path in tmp_path.rglob("*.jpg")} == {new}
    assert len([path for path in new.iterdir() if path.is_dir()]) == len(LABELS)
    assert [folder_name(name) for name in ("cat", "great white shark", "猫", "a/b", "train", "trainer")] == [
        *("cat", "great white shark", "猫", "a%2Fb", "train+", "trainer")
    ]


def test_ranks_share_the_work_and_the_metadata_comes_last(tmp_path):
    samples, options = labelled(tmp_path, [3, 14])
    old, new = tmp_path / "old", tmp_path / "new"
    assert not img2shards.reshard(old, new, rank=1, world_size=2, **options).complete
    assert not (new / "metadata.jsonl").exists()
    assert reshard(old, new, **options).written == 3
    assert [row["file_name"] for row in lines(new)] == [f"{each['label']}/{each['key']}.jpg" for each in samples]
    before = snapshot(new)
    assert reshard(old, new, **options).written == 0
    assert snapshot(new) == before
    with pytest.raises(img2shards.UsageError, match="is an imagefolder"):
        img2shards.verify(new, repair=True)


def test_a_split_resumes_and_names_the_classes_that_a_side_lacks(tmp_path):
    _, options = labelled(tmp_path)
    for _ in range(2):
        notices = []
        reshard(tmp_path / "old", tmp_path / "new", split="train=0.7,val=0.3", notice=notices.append, **options)
        assert any(notice.startswith("val gets no sample of") for notice in notices)
    assert len(lines(tmp_path / "new/train")) + len(lines(tmp_path / "new/val")) == 29


def test_a_missing_label_or_a_used_folder_is_refused_and_no_labels_at_all_give_one_folder(tmp_path):
    _, options = labelled(tmp_path, ["cat", None])
    with pytest.raises(img2shards.UsageError, match="Sample 00000002 has no label"):
        reshard(tmp_path / "old", tmp_path / "new", **options)
    with pytest.raises(img2shards.UsageError, match="would pass for part of the dataset"):
        reshard(tmp_path / "old", tmp_path, output_format="imagefolder")
    assert reshard(tmp_path / "old", tmp_path / "cats", where="label::VARCHAR != ''", **options).samples == 15
    reshard(tmp_path / "old", tmp_path / "new", output_format="imagefolder")
    assert len(list(tmp_path.glob("new/images/*.jpg"))) == 29
