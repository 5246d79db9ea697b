"""`download()` takes the real objects of polars, DuckDB and Hugging Face's datasets."""

import pytest

from img2shards import download
from img2shards.errors import ListError
from tests.running import metadata, serve_pictures
from tests.slow.readers import require

require("polars", "duckdb", "datasets")

import datasets  # noqa: E402
import duckdb  # noqa: E402
import polars  # noqa: E402


def filtered(columns, folder):
    """Its table still has the rows that the filter and the selection leave out, in another order."""
    doubled = datasets.Dataset.from_dict({name: (values * 2)[::-1] for name, values in columns.items()})
    return doubled.with_format("numpy").select([3, 2])


def saved_to_disk(columns, folder):
    datasets.Dataset.from_dict(columns).save_to_disk(folder, num_shards=2)
    return folder


def relation(columns, folder):
    return duckdb.from_arrow(polars.DataFrame(columns).to_arrow()).order("n")


def partitioned(columns, folder):
    polars.DataFrame(columns).write_parquet(folder, partition_by="text")
    return folder


def feather(columns, folder):
    polars.DataFrame(columns).write_ipc(folder)
    return folder


MAKERS = {
    "polars": lambda columns, folder: polars.DataFrame(columns),
    "DuckDB": relation,
    "Dataset": filtered,
    "IterableDataset": lambda columns, folder: datasets.Dataset.from_dict(columns).to_iterable_dataset(),
    "save_to_disk": saved_to_disk,
    "hive partitions": partitioned,
    "Feather": feather,
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_librarys_table_is_downloaded_and_a_second_call_finds_it_done(tmp_path, server, name):
    urls = serve_pictures(server, 3)
    columns = {"file": [{"urls": urls[:2]}, {"urls": urls[2:]}], "text": ["a", "b"], "n": [1, 2], "tag": ["x", "y"]}
    given = MAKERS[name](columns, tmp_path / "list")
    options = {"url_col": "file.urls", "caption_col": "text", "save_additional_columns": ["n", "tag"]}
    for _ in range(2):
        download(given, output_folder=tmp_path / "out", processes_count=1, log_format="none", **options)
    rows = [(row["url"], row["caption"], row["n"], row["tag"], row["status"]) for row in metadata(tmp_path / "out")]
    assert rows == list(zip(urls, "aab", [1, 1, 2], "xxy", ["success"] * 3, strict=True))
    assert len(server.requests) == 3


def test_a_polars_series_is_a_list_of_urls(tmp_path, server):
    urls = serve_pictures(server, 2)
    download(polars.Series(urls), output_folder=tmp_path, processes_count=1, log_format="none")
    assert [row["url"] for row in metadata(tmp_path)] == urls


def test_a_dataset_with_splits_is_refused_with_their_names(tmp_path):
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"url": ["a.jpg"]}))
    with pytest.raises(ListError, match=r"has splits: train.*dataset\['train'\]"):
        download(splits, output_folder=tmp_path, log_format="none")
