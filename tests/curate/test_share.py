"""Publish a set without its images, and make it again."""

import base64
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import img2shards
from img2shards import UsageError
from tests.curate.scenes import download
from tests.dataset.building import build, build_foreign
from tests.running import picture, run, serve_pictures
from tests.servers.hub import REPOSITORY
from tests.storage.test_hub import hub  # noqa: F401

QUIET = {"log_format": "none", "processes_count": 1}


def contents(folder):
    samples = img2shards.open_dataset(folder, metadata=["score"])
    return [(each["key"], each["caption"], each["label"], each["metadata"], each["image"]) for each in samples]


def shared_rows(folder):
    return [row for path in sorted(folder.glob("*.parquet")) for row in pq.read_table(path).to_pylist()]


def test_a_curated_split_set_comes_back_with_its_keys_splits_and_labels(tmp_path, server):
    urls = [server.url("/gone.jpg"), *serve_pictures(server, 24)]
    # The first class is filtered out, and the others must still keep their numbers.
    labels = ["ant"] * 3 + ["cat", "dog"] * 11
    columns = {"url": urls, "caption": [f"number {n}" for n in range(25)], "kind": labels, "score": list(range(25))}
    pq.write_table(pa.table(columns | {"key": list("abcde" * 5)}), url_list := tmp_path / "list.parquet")
    raw, clean, shared, again = (tmp_path / name for name in ("raw", "clean", "shared [1]", "again"))
    options = {"caption_col": "caption", "label_col": "kind", "save_additional_columns": "all", "image_size": 48}
    img2shards.download(url_list, output_folder=raw, number_sample_per_shard=10, **options, **QUIET)
    img2shards.reshard(raw, clean, where="score > 2", split="train=0.7,val=0.3", shuffle=True, **QUIET)
    assert "Wrote 22 rows" in run("share", clean, shared).stdout
    names = sorted(path.name for path in shared.iterdir())
    assert names == ["README.md", "img2shards.json", "train-00000.parquet", "val-00000.parquet"]

    before = {name: contents(clean / name) for name in ("train", "val")}
    changed, busy = (int(before[name][0][1].split()[1]) - 1 for name in before)
    server.add(f"/{changed}.jpg", picture(99))
    server.add(f"/{busy}.jpg", b"", 500)
    assert "90.9% of the set came back" in run("rebuild", shared, again, retries=0, processes_count=1).stdout
    assert {name: contents(again / name) for name in before} == {name: each[1:] for name, each in before.items()}
    failures = img2shards.query(again, "SELECT split, key, reason FROM failures ORDER BY split").table.to_pylist()
    expected = [("train", before["train"][0][0], "hash_mismatch"), ("val", before["val"][0][0], "http_500")]
    assert [tuple(row.values()) for row in failures] == expected
    assert '"val/' in (again / "README.md").read_text()

    requests = server.count("/5.jpg")
    assert img2shards.rebuild(shared, again, **QUIET).fetched_rows == 0
    server.add(f"/{busy}.jpg", picture(busy))
    assert img2shards.retry(again, **QUIET).saved == 21
    assert contents(again / "val") == before["val"]
    assert server.count("/5.jpg") == requests + (busy == 5)
    key = before["val"][-1][0]
    assert img2shards.open_dataset(again / "val")[key]["key"] == key

    img2shards.share(again, tmp_path / "twice", log_format="none")
    assert all(row in shared_rows(shared) for row in shared_rows(tmp_path / "twice"))
    assert "Rebuild into a new folder" in run("rebuild", tmp_path / "twice", again, expect=2).text
    img2shards.download(url_list, output_folder=tmp_path / "tiny", image_size=16, **QUIET)
    assert "kept no originals" in run("rebuild", shared, tmp_path / "third", reuse=tmp_path / "tiny", expect=2).text


def test_a_download_comes_back_with_its_boxes_blurred_again(tmp_path, server):
    table = pa.table(
        {"url": [server.url("/gone.jpg"), *serve_pictures(server, 2)], "faces": [[[0.1, 0.1, 0.9, 0.9]]] * 3}
    )
    img2shards.download(table, output_folder=tmp_path / "raw", bbox_col="faces", image_size=64, **QUIET)
    img2shards.reshard(tmp_path / "raw", tmp_path / "even", **QUIET)
    img2shards.share(tmp_path / "even", tmp_path / "shared", log_format="none")
    assert img2shards.rebuild(tmp_path / "shared", tmp_path / "again", **QUIET).success_rate == 1
    assert list(img2shards.open_dataset(tmp_path / "again")) == list(img2shards.open_dataset(tmp_path / "raw"))


def test_nothing_private_is_shared(tmp_path):
    embedded = "data:image/jpeg;base64," + base64.b64encode(picture(5)).decode()
    columns = {
        "file": [str(tmp_path / "a.jpg"), "/m/01g317"],
        "thumbnail": [picture(3), picture(4)],
        "others": [[embedded], ["https://me:hunter2@mirror.test/b.jpg"]],
        "exif": ["GPS 1", "GPS 2"],
    }
    download(folder := tmp_path / "raw", {"a": picture(1), "b": picture(2)}, columns)
    img2shards.report(folder, log_format="none")
    # As an earlier release stored them.
    table = pq.read_table(folder / "00000.parquet")
    urls = pa.array(["https://bucket.test/a.jpg?X-Amz-Signature=hunter2", "http://images.test/b"])
    pq.write_table(table.set_column(table.column_names.index("url"), "url", urls), folder / "00000.parquet")
    result = img2shards.share(folder, shared := tmp_path / "shared", log_format="none")
    rows = shared_rows(shared)
    assert set(rows[0]) == {"url", "caption", "key", "file", "others", "original_width", "original_height", "sha256"}
    assert [(row["file"], row["others"]) for row in rows] == [
        (None, [None]),
        ("/m/01g317", ["https://REDACTED@mirror.test/b.jpg"]),
    ]
    text = repr(rows) + (shared / "README.md").read_text() + (shared / "img2shards.json").read_text()
    assert not [secret for secret in ("hunter2", str(tmp_path), "GPS") if secret in text]
    assert "cannot be fetched: 1" in result.notes[0]


def test_samples_from_local_files_are_left_out_and_counted(tmp_path, server):
    (tmp_path / "a.jpg").write_bytes(picture(7))
    urls = [str(tmp_path / "a.jpg"), *serve_pictures(server, 1)]
    img2shards.download(urls, output_folder=tmp_path / "raw", allow_local_files=True, public_only=False, **QUIET)
    result = img2shards.share(tmp_path / "raw", tmp_path / "shared", log_format="none")
    assert [row["url"] for row in shared_rows(tmp_path / "shared")] == urls[1:]
    assert "local file" in result.notes[0]


def test_a_share_replaces_an_earlier_one_and_nothing_else(tmp_path, store):
    build(tmp_path / "raw")
    build_foreign(tmp_path / "foreign", [3])
    img2shards.reshard(tmp_path / "raw", tmp_path / "clean", split="a=0.5,b=0.5", **QUIET)
    options = {"log_format": "none", "work_dir": tmp_path / "work"}
    for name in ("clean", "foreign"):
        img2shards.share(f"store://{tmp_path}/{name}", f"store://{tmp_path}/shared", **options)
    assert [row["key"] for row in shared_rows(tmp_path / "shared")] == ["00000002", "00000001", "00000000"]
    for taken in ("raw", "clean"):
        with pytest.raises(UsageError, match="Give a new folder"):
            img2shards.share(tmp_path / "raw", tmp_path / taken, **options)
    for taken in ("raw", "clean"):
        with pytest.raises(UsageError):
            img2shards.rebuild(tmp_path / "shared", tmp_path / taken, **QUIET)


@pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")
def test_a_set_is_shared_on_the_hub_and_rebuilt_from_there(tmp_path, server, hub):  # noqa: F811
    img2shards.download(serve_pictures(server, 3), output_folder=tmp_path / "raw", **QUIET)
    options = {"storage_options": hub.options, "work_dir": tmp_path / "work"}
    img2shards.share(tmp_path / "raw", f"hf://datasets/{REPOSITORY}", log_format="none", **options)
    assert sorted(hub.files) == ["README.md", "img2shards.json", "train-00000.parquet"]
    assert img2shards.rebuild(f"hf://datasets/{REPOSITORY}", tmp_path / "again", **QUIET, **options).saved == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda splits: splits["train"]["settings"].update(allow_local_files=True), "unknown option"),
        (lambda splits: splits.update({"../up": splits["train"]}), "is damaged"),
        (lambda splits: splits["train"]["files"].append("train-00001.parquet"), "lacks train-00001"),
    ],
)
def test_a_shared_set_chooses_only_how_its_images_are_stored(tmp_path, change, message):
    build(tmp_path / "raw", [2])
    img2shards.share(tmp_path / "raw", shared := tmp_path / "shared", log_format="none")
    document = json.loads((shared / "img2shards.json").read_text())
    change(document["splits"])
    (shared / "img2shards.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match=message):
        img2shards.rebuild(shared, tmp_path / "again", **QUIET)
    assert not (tmp_path / "again").exists()
