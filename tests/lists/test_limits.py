import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.errors import ListError
from img2shards.lists import url_list
from img2shards.lists.files.text import CELL_LIMIT
from img2shards.lists.readers.reader import BATCH_BYTES
from tests.lists.files.test_archives import packed
from tests.lists.reading import A, opened, read, urls, write

FORMATS = ["parquet", "csv", "jsonl", "records", "arrays", "table"]


def saved(folder, format, texts):
    columns = {"url": urls(len(texts)), "text": texts}
    table, path = pa.table(columns), folder / f"list.{format}"
    if format == "parquet":
        pq.write_table(table, path)
    elif format == "csv":
        write(path, "\n".join(map(",".join, [columns, *zip(*columns.values(), strict=True)])))
    elif format == "jsonl":
        write(path, "\n".join(map(json.dumps, table.to_pylist())))
    elif format != "table":
        write(path, json.dumps(columns if format == "arrays" else table.to_pylist()))
    return table if format == "table" else path


@pytest.mark.parametrize("format", FORMATS)
def test_a_batch_of_wide_rows_is_bounded_in_bytes(tmp_path, format):
    sizes = list(map(len, opened(saved(tmp_path, format, ["twenty kB " * 2000] * 600)).tables(0)))
    assert sum(sizes) == 600
    assert max(sizes) * 20_000 < 1.1 * BATCH_BYTES


@pytest.mark.parametrize("format", FORMATS)
def test_a_cell_past_the_limit_is_never_stored(tmp_path, format):
    source = saved(tmp_path, format, ["a cat", "x" * (CELL_LIMIT + 300_000)])
    if format == "jsonl":
        assert read(source)[1] == "line 2 is longer than 8,000,000 characters"
        return
    with pytest.raises(ListError, match="longer than 8,000,000 characters, the limit"):
        read(source)


def test_rows_that_share_a_long_caption_are_refused_before_they_fill_the_memory(tmp_path, monkeypatch):
    texts = pa.DictionaryArray.from_arrays([0] * 200 + [1] * 2000, ["short", "x" * 2_000_000])
    pq.write_table(pa.table({"url": urls(2200), "text": texts}), tmp_path / "list.parquet", store_schema=False)
    monkeypatch.setattr(url_list, "SHARD_LIMIT", 20_000_000)
    before = pa.total_allocated_bytes()
    with pytest.raises(ListError, match=r"more than 20 MB.*--number_sample_per_shard") as caught:
        next(opened(tmp_path / "list.parquet").chunks(0, 10_000))
    # The traceback keeps what was read alive.
    assert caught.traceback
    assert pa.total_allocated_bytes() - before < 200_000_000


@pytest.mark.parametrize("name", ["list.txt.zst", "list.csv.zst", "list.json.zst", "list.zip"])
def test_a_flood_of_empty_lines_is_refused(tmp_path, name):
    data = (f'["{A}"' if "json" in name else A).encode() + b"\n" * 20_000_000
    content = packed(name, {"a.txt": data}) if name.endswith("zip") else pa.compress(data, "zstd", asbytes=True)
    with pytest.raises(ListError, match="over 2,000,000 empty lines"):
        read(write(tmp_path / name, content))


@pytest.mark.parametrize("name", ["list.txt.zst", "list.csv.zst"])
def test_a_flood_of_comments_is_refused(tmp_path, name):
    with pa.CompressedOutputStream(str(tmp_path / name), "zstd") as file:
        file.write(f"{A}\n".encode() + b"# a note\n" * 2_200_000)
    with pytest.raises(ListError, match="2,000,000 empty lines and comments"):
        read(tmp_path / name)


def test_a_lone_json_line_past_the_limit_is_refused_with_the_limit(tmp_path):
    with pytest.raises(ListError, match="longer than 8,000,000 characters"):
        opened(saved(tmp_path, "jsonl", ["x" * (CELL_LIMIT + 300_000)]))
