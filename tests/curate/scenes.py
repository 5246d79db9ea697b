"""Folders that were downloaded from some pictures."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import img2shards
from tests.curate.pictures import COPIES, FASHION, saved, scene
from tests.inline import Inline

__all__ = ["COPIES", "annotate", "captions", "download", "dropped", "needs_fashion", "rows", "saved", "scene"]

needs_fashion = pytest.mark.skipif(not FASHION.exists(), reason="needs the Debian package dataset-fashion-mnist")


def download(folder, images, columns=None, **options):
    """`images` maps each row's caption to its reply. Gives the Inline, whose replies a test may change."""
    inline = Inline({f"http://images.test/{name.replace(' ', '-')}": reply for name, reply in images.items()})
    table = pa.table({"url": list(inline.replies), "caption": list(images)} | (columns or {}))
    pq.write_table(table, url_list := folder.with_suffix(".parquet"))
    options = {"caption_col": "caption", "number_sample_per_shard": 4, "save_additional_columns": "all"} | options
    inline.download(url_list=url_list, output_folder=folder, **options)
    return inline


def rows(folder):
    return img2shards.open_dataset(folder).metadata().to_pylist()


def dropped(folder):
    return pq.read_table(folder / "dropped.pq").to_pylist()


def captions(folder):
    return [sample["caption"] for sample in img2shards.open_dataset(folder)]


def annotate(folder, step="measures", **options):
    return img2shards.annotate(folder, step=step, **{"processes_count": 1, "log_format": "none"} | options)
