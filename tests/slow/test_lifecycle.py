"""A split set and a shared one, with other people's readers and on a real object store."""

import subprocess

import pyarrow as pa
import pytest

import img2shards
from tests.running import environment, metadata, serve_pictures
from tests.slow.readers import evaluate, require
from tests.slow.test_img2dataset import IMG2DATASET

require("datasets", "s3fs")

from tests.slow.test_s3 import s3  # noqa: E402, F401

QUIET = {"log_format": "none", "processes_count": 1}


def curated(server, raw, clean, output_format="webdataset", **options):
    """Gives the keys of each split."""
    table = pa.table({"url": serve_pictures(server, 20), "caption": list("ab" * 10), "kind": ["cat", "dog"] * 10})
    img2shards.download(table, output_folder=raw, caption_col="caption", label_col="kind", **QUIET, **options)
    img2shards.reshard(raw, clean, split="train=0.6,held-out=0.4", output_format=output_format, **QUIET, **options)
    return keys_of(clean, **options)


def keys_of(folder, **options):
    sql = "SELECT replace(split, '-', '_'), list(key ORDER BY key) FROM samples GROUP BY 1"
    return dict(zip(*img2shards.query(folder, sql, **options).table.to_pydict().values(), strict=True))


def test_datasets_gives_the_splits_with_no_further_command_and_img2dataset_reads_a_share(server, tmp_path):
    expected = curated(server, tmp_path / "raw", tmp_path / "clean")
    for format in ("parquet", "files"):
        img2shards.reshard(
            tmp_path / "raw", tmp_path / f"as-{format}", split="train=0.6,held-out=0.4", output_format=format, **QUIET
        )
    img2shards.share(tmp_path / "clean", tmp_path / "shared", log_format="none")
    img2shards.rebuild(tmp_path / "shared", tmp_path / "again", **QUIET)
    script = """
import datasets, pathlib
def key(row):
    return row.get("key") or row.get("__key__") or pathlib.Path(row["image"].filename).stem
def keys(folder):
    return {split: sorted(map(key, rows)) for split, rows in datasets.load_dataset(folder).items()}
"""
    folders = ["clean", "as-parquet", "as-files", "shared", "again"]
    assert evaluate(script, f"list(map(keys, {folders}))", tmp_path / "raw", finalize=False) == [expected] * 5

    words = ["--url_list", tmp_path / "shared", "--input_format", "parquet", "--caption_col", "caption"]
    words += ["--output_folder", tmp_path / "theirs", "--thread_count", "4"]
    quiet = environment({"NO_ALBUMENTATIONS_UPDATE": 1, "WANDB_MODE": "disabled"})
    subprocess.run([IMG2DATASET, *words], env=quiet, check=True, capture_output=True)
    assert [row["status"] for row in metadata(tmp_path / "theirs")] == ["success"] * 20


@pytest.mark.usefixtures("s3")
def test_a_sets_whole_life_on_s3(server, tmp_path, request):
    store = request.getfixturevalue("s3")
    options = {"storage_options": store.options, "work_dir": tmp_path / "work"}
    raw, clean, shared, again = (f"s3://{store.bucket}/life/{name}" for name in ("raw", "clean", "shared", "again"))
    expected = curated(server, raw, clean, **options)
    assert img2shards.verify(clean, **QUIET, **options).ok
    assert img2shards.report(clean, log_format="none", **options).problems == []
    (tmp_path / "takedown.txt").write_text(expected["train"].pop())
    assert img2shards.takedown(clean, tmp_path / "takedown.txt", **QUIET, **options).sources == [raw]
    assert img2shards.share(clean, shared, log_format="none", **options).rows == sum(map(len, expected.values()))
    assert img2shards.rebuild(shared, again, **QUIET, **options).success_rate == 1
    assert keys_of(again, **options) == expected
    assert img2shards.status(again, **options).complete
