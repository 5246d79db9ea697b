import datetime
import decimal
import json
import math
import pickle
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.errors import ListError
from img2shards.lists import JobHistory
from tests.lists.reading import A, B, C, opened, read, rows_of, urls, write


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def test_a_chunk_has_its_columns_in_order_under_free_names(tmp_path):
    cells = {name: [name] for name in ("Text", "width", "input_width", "md5", "uid")}
    path = parquet(tmp_path / "list.parquet", URL=[A], key=[[[0.0, 0.0, 1.0, 1.0]]], digest=[b"\xab" * 16], **cells)
    url_list = opened(
        path,
        caption_col="text",
        bbox_col="key",
        save_additional_columns="UID,width,input_width,md5",
        hash_column="digest",
        computed_hash="md5",
    )
    assert list(rows_of(url_list)[0].items()) == [
        ("uid", "uid"),
        ("input_input_width", "width"),
        ("input_width", "input_width"),
        ("input_md5", "md5"),
        ("input_key", [[0.0, 0.0, 1.0, 1.0]]),
        ("caption", "Text"),
        ("expected_hash", "ab" * 16),
        ("url", A),
        ("_problem", None),
    ]
    options = url_list.options
    assert (options.url_col, options.caption_col, options.save_additional_columns[0]) == ("URL", "Text", "uid")
    assert (url_list.boxes_column, len(url_list.notices)) == ("input_key", 3)


def test_the_url_and_the_caption_may_be_listed_as_additional():
    table = pa.table({"url": [A], "text": ["a"]})
    assert rows_of(opened(table, caption_col="text", save_additional_columns="url,text,text")) == [
        {"text": "a", "caption": "a", "url": A, "_problem": None}
    ]


def test_extra_columns_keep_their_arrow_type(tmp_path):
    columns = {
        "day": pa.array([datetime.date(2024, 1, 2)]),
        "price": pa.array([decimal.Decimal("1.50")]),
        "blob": pa.array([b"\xff"]),
        "nested": pa.array([{"a": [1]}]),
        "id": pa.array([b"0123456789abcdef"], pa.uuid()),
        "nothing": pa.nulls(1),
    }
    path = parquet(
        tmp_path / "list.parquet", url=[A], kind=pa.array(["x"]).dictionary_encode(), n=[math.nan], **columns
    )
    (chunk,) = opened(path, save_additional_columns=[*columns, "kind", "n"]).chunks(0, 10)
    assert chunk.select(list(columns)).equals(pa.table(columns))
    assert chunk["kind"].equals(pa.chunked_array([["x"]]))
    assert math.isnan(chunk["n"][0].as_py())


def test_the_files_of_a_folder_share_one_schema(tmp_path):
    parquet(tmp_path / "0.parquet", url=[A], n=pa.array([1], pa.int32()), boxes=[[]])
    parquet(tmp_path / "1.parquet", boxes=[[[0.5]]], N=[2**40], URL=pa.array([B], pa.large_string()))
    assert read(tmp_path, save_additional_columns="n", bbox_col="boxes") == [(1, [], A), (2**40, [[0.5]], B)]
    parquet(tmp_path / "2.parquet", url=[C], n=["text"])
    with pytest.raises(ListError, match=r'"n" is string in .*2\.parquet, but int64'):
        opened(tmp_path, save_additional_columns="n")
    with pytest.raises(ListError, match=r'2\.parquet has no column "boxes"'):
        opened(tmp_path, bbox_col="boxes")


@pytest.mark.parametrize("kind", [pa.string(), pa.binary(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_a_missing_url_is_a_failed_row(kind):
    table = pa.table({"link": pa.array([f" {A}\n", None, " "], kind), "n": [1, 2, 3]})
    assert read(table, caption_col="n") == [("1", A), "row 2 has no URL", "row 3 has no URL"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "several columns of URLs: page, image. Choose one, as in --url_col image"),
        ({"url_col": "imgae"}, 'no column "imgae". Its columns are: page, image, text, n. Try --url_col image'),
        ({"url_col": "image", "caption_col": "caption"}, "Try --caption_col text"),
        ({"url_col": "image", "hash_column": "md5"}, "Check --verify_hash"),
        ({"url_col": "n"}, 'int64 in its column "n"'),
    ],
)
def test_a_wrong_or_unclear_column_is_refused_with_advice(tmp_path, settings, message):
    with pytest.raises(ListError, match=message):
        opened(parquet(tmp_path / "list.parquet", page=[A], image=[B], text=["a"], n=[1]), **settings)


def test_a_data_frame_is_a_list_even_with_a_column_of_mixed_objects():
    frame = pd.DataFrame({"url": [A, B, None], "text": ["a", None, "c"], 5: [1, "b", None]}, index=[7, 8, 9])
    assert read(frame, caption_col="text", save_additional_columns=["5"]) == [
        ("1", "a", A),
        ("b", None, B),
        "row 3 has no URL",
    ]


def test_a_table_is_identified_by_its_urls_however_it_is_chunked():
    whole, split, other = (
        opened(pa.table({"url": pa.chunked_array(chunks)})).files[0] for chunks in ([[A, B]], [[A], [], [B]], [[B, A]])
    )
    assert whole == split != other
    assert (whole.location, whole.size, whole.version) == ("<table>", 2, None)


@pytest.mark.parametrize("given", [None, 7, [], b"list.txt", pa.table({"url": pa.array([], pa.string())})])
def test_what_is_no_list_is_refused(given):
    with pytest.raises(ListError, match="url_list"):
        opened(given)


@pytest.mark.parametrize("size", [7, 4096, 5000, 20000])
def test_chunks_have_the_exact_size_and_carry_nothing_more(tmp_path, size):
    expected = urls(10000)
    pq.write_table(pa.table({"url": expected}), tmp_path / "list.parquet", row_group_size=4500)
    for path in (tmp_path / "list.parquet", write(tmp_path / "list.txt", "\n".join(expected))):
        chunks = list(opened(path).chunks(0, size))
        assert [len(chunk) for chunk in chunks] == [min(size, 10000 - start) for start in range(0, 10000, size)]
        assert pa.concat_tables(chunks)["url"].to_pylist() == expected
        assert len(pickle.dumps(chunks[0])) < 1000 + 60 * size


def test_a_local_list_is_read_without_the_slow_imports(tmp_path):
    paths = [parquet(tmp_path / "list.parquet", url=[A], n=[1]), write(tmp_path / "list.csv", f"url,n\n{A},1\n,2\n")]
    script = """
import sys
sys.modules["numpy"] = None
from img2shards.lists import open_list
from img2shards.options.lists import ListOptions
for path in sys.argv[1:]:
    print(len(next(open_list(ListOptions(url_list=path, save_additional_columns="n")).chunks(0, 5))))
print(*{"pandas", "pyarrow.compute", "pyarrow.dataset", "fsspec"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["1", "2"]


def test_all_saves_every_column_but_the_url_and_the_caption(tmp_path):
    path = write(tmp_path / "list.csv", f"id,link,text,width\n7,{A},a cat,640\n")
    url_list = opened(path, caption_col="text", save_additional_columns="all")
    assert rows_of(url_list) == [{"id": "7", "input_width": "640", "caption": "a cat", "url": A, "_problem": None}]
    assert url_list.options.save_additional_columns == ("id", "width")
    assert read(write(tmp_path / "list.txt", A), save_additional_columns="all") == [A]
    assert read(write(tmp_path / "own.csv", f"url,all,id\n{A},x,7\n"), save_additional_columns="all") == [("x", A)]


@pytest.mark.parametrize(
    ("header", "settings", "caption", "unsaved"),
    [
        ("TEXT,other", {}, "a", "other"),
        ("text,Caption", {}, "b", "text"),
        ("caption,other", {"caption_col": "other"}, "b", "caption"),
        ("caption,other", {"caption_col": ""}, None, "caption, other"),
        ("caption,other", {"history": JobHistory(["url"])}, None, "caption, other"),
        ("title,other", {}, None, "title, other"),
        ("caption,other", {"save_additional_columns": "all"}, "a", None),
    ],
)
def test_a_caption_is_found_by_its_name_and_every_unsaved_column_is_named(tmp_path, header, settings, caption, unsaved):
    url_list = opened(write(tmp_path / "list.csv", f"url,{header}\n{A},a,b\n"), **settings)
    assert rows_of(url_list)[0].get("caption") == caption
    assert [text.partition(".")[0] for text in url_list.notices] == ([f"Not saved: {unsaved}"] if unsaved else [])


@pytest.mark.parametrize("settings", [{}, {"input_format": "txt"}])
def test_caption_col_with_a_txt_list_is_ignored_with_a_warning(tmp_path, settings):
    lines = ["https://example.test/w_1,h_2/a.jpg", "https://example.test/w_1,h_2/b.jpg"]
    url_list = opened(write(tmp_path / "list.txt", "\n".join(lines)), caption_col="caption", **settings)
    assert rows_of(url_list) == [{"url": url, "_problem": None} for url in lines]
    assert "--caption_col is ignored" in url_list.notices[0]


def test_the_other_columns_that_look_like_images_are_named_the_likeliest_first(tmp_path):
    page = "https://example.test/page/1"
    record = {"url": page, "license": page, "thumbnail": B, "photo": page, "image_url": f"{A}?w=1", "big": {"u": [C]}}
    for given in (write(tmp_path / "list.jsonl", json.dumps(record)), pa.Table.from_pylist([record])):
        assert opened(given).other_image_columns() == ["image_url", "thumbnail", "big.u", "photo"]
    assert opened(write(tmp_path / "list.txt", A)).other_image_columns() == []


def test_the_url_as_an_additional_column_shifts_no_other_in_a_file_that_spells_it_differently(tmp_path):
    write(tmp_path / "1.csv", f"url,id\n{A},1\n")
    write(tmp_path / "2.csv", f"URL,id\n{B},2\n")
    assert read(tmp_path, save_additional_columns="url,id") == [("1", A), ("2", B)]
