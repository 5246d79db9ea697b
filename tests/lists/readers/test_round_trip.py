"""Any table, written in any supported dialect, reads back the same."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lists.reading import opened, rows_of, write

COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
PIECES = ['"', '""', ",", ";", "|", " ", "\\", "'", "007", "NA", "1e5", "cat", "é", "猫", "🙂", "\u2028", "{", "url"]


def cells(*more):
    return st.lists(st.sampled_from([*PIECES, *more]), max_size=6).map("".join)


@st.composite
def tables(draw, cell, names=("url", "caption", "id")):
    order = draw(st.permutations(names))
    paths = st.sampled_from(["a.jpg", "w_1,h_2/a", "a;b=1|2", "é?x=%2C&y"])
    rows = draw(st.lists(st.fixed_dictionaries(dict.fromkeys(names, cell) | {"url": paths}), min_size=1, max_size=8))
    return [
        {name: f"https://example.test/{index}/{row[name]}" if name == "url" else row[name] for name in order}
        for index, row in enumerate(rows)
    ]


@st.composite
def storage(draw):
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    suffix = draw(st.sampled_from(list(COMPRESSORS)))
    return lambda path, text: write(path.with_name(path.name + suffix), COMPRESSORS[suffix](text.encode(encoding)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lists")


def assert_reads_back(path, table, size):
    url_list = opened(path, caption_col="caption", save_additional_columns=[name for name in table[0] if name == "id"])
    assert rows_of(url_list, size) == [row | {"_problem": None} for row in table], url_list.description


@settings(max_examples=300)
@given(
    table=tables(cells("\n", "\r\n", "\t")),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "Our pictures\n\n"]),
    save=storage(),
    size=st.integers(1, 5),
)
def test_a_quoted_table_reads_back_the_same(folder, table, separator, quoting, newline, title, save, size):
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, list(table[0]), delimiter=separator, quoting=quoting, lineterminator=newline)
    writer.writeheader()
    writer.writerows(table)
    assert_reads_back(save(folder / "list.csv", title + text.getvalue()), table, size)


def is_valid_quoting(cell):
    """Such a cell is what a CSV writer makes of a text with a quote in it, so no reader can tell the two apart."""
    inner = cell.strip(" ")
    return inner[:1] == inner[-1:] == '"' and any(
        escape in inner[1:-1] and '"' not in inner[1:-1].replace(escape, "") for escape in ('""', '\\"')
    )


@settings(max_examples=300)
@given(
    table=tables(cells().filter(lambda cell: not is_valid_quoting(cell)), ("url", "caption")),
    header=st.booleans(),
    save=storage(),
    size=st.integers(1, 5),
)
def test_a_raw_tsv_reads_back_the_same(folder, table, header, save, size):
    lines = [list(table[0])] * header + [list(row.values()) for row in table]
    assert_reads_back(save(folder / "list.tsv", "".join("\t".join(line) + "\n" for line in lines)), table, size)


@settings(max_examples=150)
@given(
    table=tables(st.none() | cells("\n", "\t", "},", "],", '",')),
    shape=st.sampled_from(["lines", "records", "nested", "arrays", "pandas"]),
    indent=st.sampled_from([None, 1]),
    ascii_only=st.booleans(),
    save=storage(),
    size=st.integers(1, 5),
)
def test_json_of_any_shape_reads_back_the_same(folder, table, shape, indent, ascii_only, save, size):
    documents = {
        "records": table,
        "nested": {"info": {"tags": ["a"]}, "data": {"annotations": table}, "count": len(table)},
        "arrays": {name: [row[name] for row in table] for name in table[0]},
        "pandas": {name: {index: row[name] for index, row in enumerate(table)} for name in table[0]},
    }
    if shape == "lines":
        text = "".join(json.dumps(row, ensure_ascii=ascii_only) + "\n" for row in table)
    else:
        text = json.dumps(documents[shape], indent=indent, ensure_ascii=ascii_only)
    assert_reads_back(save(folder / "list", text), table, size)
