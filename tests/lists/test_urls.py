import base64
import csv
import io
import json
import random

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.lists.urls import split_urls
from tests.lists.reading import A, B, C, opened, read, rows_of, urls, write

WITH_COMMA = "https://example.test/w_80,h_80/c.jpg"
DATA = "data:image/png;base64,//" + base64.b64encode(random.Random(1).randbytes(30)).decode()
LONG_DATA = "data:image/jpeg;charset=utf-8;base64," + base64.b64encode(random.Random(1).randbytes(450_000)).decode()


@pytest.mark.parametrize("second", [B, WITH_COMMA, "s3://bucket/b", "gs://bucket/my b.jpg", DATA])
@pytest.mark.parametrize(
    "spelling",
    ["A,B", "A, B,", "A B", "A|B", "A | B", "A;B", "A\r\nB", '["A", null, "B"]', "['A', 'B']", "['A'\n 'B']", "{A,B}"],
)
def test_a_cell_of_several_urls_is_split_however_they_are_joined(spelling, second):
    assert split_urls(spelling.replace("A", A).replace("B", second)) == [A, second]


@pytest.mark.parametrize(
    "cell",
    [
        WITH_COMMA,
        f"https://cdn.test/fetch/w_80,h_80/{A}",
        f"https://cdn.test/collage?of={A},{B}",
        "https://example.test:8080/my photo, 2 | final.jpg",
        "[2020] a.jpg",
        "(copy)",
        f"https://cdn.test/filters:watermark({A})/b.jpg",
        "https://example.test/x/../img\\a\\1.jpg?w=1&amp;s=2",
        "http:/example.test/1.jpg",
        DATA,
        "data:image/svg+xml,<svg xmlns= http://www.w3.org/2000/svg/>",
    ],
)
def test_one_url_stays_whole(cell):
    assert split_urls(cell) == [cell]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "views"])
def test_each_url_of_a_row_becomes_a_row_with_the_other_columns_repeated(tmp_path, kind):
    columns = {"sku": ["1", "2", "3", "4"], "photos": [[A, B], [], [WITH_COMMA], [C, A]], "name": list("abcd")}
    table, given = pa.table(columns), tmp_path / f"list.{kind}"
    if kind == "csv":
        rows = zip(columns["sku"], map(json.dumps, columns["photos"]), columns["name"], strict=True)
        csv.writer(text := io.StringIO()).writerows([columns, *rows])
        write(given, text.getvalue())
    elif kind == "jsonl":
        write(given, "\n" + "\n".join(map(json.dumps, table.to_pylist())))
    elif kind == "parquet":
        pq.write_table(table, given)
    else:
        given = table.cast(pa.schema(dict.fromkeys(columns, pa.string_view()) | {"photos": pa.large_list(pa.string())}))
    assert read(given, caption_col="name", save_additional_columns="sku") == [
        ("1", "a", A),
        ("1", "a", B),
        "line 3 has no URL" if kind in ("csv", "jsonl") else "row 2 has no URL",
        ("3", "c", WITH_COMMA),
        ("4", "d", C),
        ("4", "d", A),
    ]


@pytest.mark.parametrize("gap", [",", ", ", " ", "|", " | "])
def test_a_txt_line_may_have_several_urls_which_is_said_once_and_can_be_turned_off(tmp_path, gap):
    path, later = write(tmp_path / "list.txt", f"{A}{gap}{B}\n{C}\n{B}{gap}{A}\n"), []
    assert read(path, notify=later.append) == [A, B, C, B, A]
    assert ["--split_urls False" in text for text in later] == [True]
    assert read(path, split_urls=False) == [f"{A}{gap}{B}", C, f"{B}{gap}{A}"]


def test_split_rows_fill_chunks_of_the_exact_size():
    expected = urls(9000)
    chunks = list(opened([{"url": expected[:1]}, {"url": expected[1:]}]).chunks(0, 4000))
    assert [chunk["url"].to_pylist() for chunk in chunks] == [expected[:4000], expected[4000:8000], expected[8000:]]


def quoted(rows):
    csv.writer(text := io.StringIO()).writerows([("url", "caption"), *rows])
    return text.getvalue()


def records(rows):
    return [{"url": url, "caption": caption} for url, caption in rows]


TEXTS = {
    "quoted.csv": quoted,
    "unquoted.csv": lambda rows: "url,caption\n" + "\n".join(map(",".join, rows)),
    "semicolons.csv": lambda rows: "\n".join(map(";".join, rows)),
    "headerless.csv": lambda rows: "\n".join(",".join(row[::-1]) for row in rows),
    "list.tsv": lambda rows: "\n".join(map("\t".join, rows)),
    "spaces.txt": lambda rows: "\n".join(map(" ".join, rows)),
    "list.jsonl": lambda rows: "\n".join(map(json.dumps, records(rows))),
    "list.json": lambda rows: json.dumps(records(rows)),
    "ids.json": lambda rows: json.dumps(dict(zip("abc", records(rows), strict=True))),
}


@pytest.mark.parametrize("first", [LONG_DATA, DATA, "s3://bucket/a", "gs://bucket/a"], ids=["long", "data", "s3", "gs"])
@pytest.mark.parametrize("name", [*TEXTS, "list.parquet"])
def test_data_and_bucket_urls_pass_through_every_reader_whole(tmp_path, name, first):
    rows = [(first, "one"), (DATA, "two"), (first, "three")]
    if name in TEXTS:
        write(tmp_path / name, TEXTS[name](rows))
    else:
        pq.write_table(
            pa.table({"u": [url for url, _ in rows], "caption": [text for _, text in rows]}), tmp_path / name
        )
    assert read(tmp_path / name, caption_col="caption") == [row[::-1] for row in rows]


@pytest.mark.parametrize("name", ["list.txt", "list.csv", "list", "list.xlsx"])
def test_a_list_of_nothing_but_data_urls_is_no_table(tmp_path, name):
    expected = [DATA, DATA if name == "list.xlsx" else LONG_DATA]
    write(tmp_path / name, "\n".join(expected))
    if name == "list.xlsx":
        workbook = openpyxl.Workbook()
        workbook.active["A1"], workbook.active["A2"] = expected
        workbook.save(tmp_path / name)
    assert rows_of(opened(tmp_path / name)) == [{"url": url, "_problem": None} for url in expected]


@pytest.mark.parametrize(
    "spelling",
    [
        "a.jpg (A),b (2).jpg (B)",
        '"A" "B"',
        "<A> <B>",
        "<img src=\"A\"><img src='B'>",
        "![a](A) ![b](B)",
        "see A, or B.",
    ],
)
def test_a_cells_urls_are_the_urls_that_it_holds(tmp_path, spelling):
    second = "https://example.test/w_80,h_80/b_(1).jpg"
    cell = spelling.replace("A", A).replace("B", second)
    assert read([{"name": "lamp", "url": cell}], caption_col="name") == [("lamp", A), ("lamp", second)]


def test_quoted_urls_and_named_attachments_need_no_flag(tmp_path):
    assert read(write(tmp_path / "list.txt", f"\"{A}\"\n'{B}',\n")) == [A, B]
    assert read(write(tmp_path / "list.csv", f'Name,Photos\nlamp,"a.jpg ({A}),b.jpg ({B})"\n')) == [A, B]


@pytest.mark.parametrize(
    "cell", ["http:/host.test/1", "http:\\\\host.test\\a\\1", "www.host.test/1", "cdn.host.test/x/../1?a=1&amp;b=2"]
)
@pytest.mark.parametrize("text", ["{}\n{}\n", "id,source\n1,{}\n2,{}\n", "a cat\t{}\na dog\t{}\n"])
def test_what_a_browser_takes_for_a_url_is_found_and_passed_on_unchanged(tmp_path, cell, text):
    assert [row["url"] for row in rows_of(opened(write(tmp_path / "list", text.format(cell, cell))))] == [cell] * 2
