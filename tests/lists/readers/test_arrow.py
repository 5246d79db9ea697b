import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from img2shards.errors import ListError
from tests.lists.reading import A, B, C, opened, read, urls, write

TABLE = pa.table({"link": urls(300), "n": range(300)})
ROWS = list(zip(range(300), urls(300), strict=True))


def ipc(table, new=pa.ipc.new_stream, compression=None):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=100)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize(("name", "compression"), [("list.arrow", None), ("list.feather", "lz4"), ("list", "zstd")])
def test_arrow_files_and_streams_are_read_and_a_cut_one_is_refused(tmp_path, new, name, compression):
    data = ipc(TABLE, new, compression)
    assert read(write(tmp_path / name, data), save_additional_columns="n") == ROWS
    between_batches = len(ipc(TABLE[:200], new, compression)) - 8
    for length in (between_batches, len(data) - 20):
        with pytest.raises(ListError, match="cut short or damaged"):
            read(write(tmp_path / name, data[:length]))


def test_a_folder_from_save_to_disk_gives_its_rows_and_not_its_caches(tmp_path):
    names = [f"data-0000{index}-of-00002.arrow" for index in range(2)]
    for name, table in {names[0]: TABLE[:100], names[1]: TABLE[100:], "cache-1f.arrow": TABLE}.items():
        write(tmp_path / "train" / name, ipc(table))
    write(tmp_path / "train" / "state.json", json.dumps({"_data_files": [{"filename": name} for name in names]}))
    write(tmp_path / "train" / "dataset_info.json", json.dumps({"homepage": A}))
    write(tmp_path / "dataset_dict.json", '{"splits": ["train"]}')
    assert read(tmp_path / "train", save_additional_columns="n") == ROWS
    with pytest.raises(ListError, match=r"splits\. Name the subfolder"):
        opened(tmp_path)


class Stream:
    """Offers nothing but Arrow's stream interface."""

    def __init__(self, data):
        self.__arrow_c_stream__ = data.__arrow_c_stream__


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        set,
        iter,
        np.array,
        pd.Series,
        pa.array,
        lambda values: Stream(pa.chunked_array([values])),
        lambda values: Stream(pa.table({"link": values})),
        lambda values: pa.table({"link": values}).to_reader(),
        lambda values: [{"link": value} for value in values],
        lambda values: list(enumerate(values)),
    ],
)
def test_python_objects_of_urls_are_lists(make):
    assert read(make([A, B, C])) == [A, B, C]


def test_python_records_may_differ_in_their_keys_and_types():
    records = [{"url": A, "v": 1}, {"url": [B, C], "v": "x", "text": "late"}, {"url": float("nan")}]
    assert read(records, caption_col="text", save_additional_columns="v") == [
        ("1", None, A),
        ("x", "late", B),
        ("x", "late", C),
        "row 3 has no URL",
    ]
    assert read([(A, "a cat")], columns="url,text", caption_col="text") == [("a cat", A)]


def test_a_python_list_of_list_files_is_not_taken_for_urls(tmp_path):
    with pytest.raises(ListError, match="names list files"):
        opened([write(tmp_path / name, A) for name in ("a.txt", "b.txt")])
