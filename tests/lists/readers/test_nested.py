import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.errors import ListError
from tests.lists.reading import A, B, C, opened, read, urls, write

RECORDS = [
    {"id": 1, "file": {"url": A, "size": {"w": 640}}, "more": [{"src": B}, {"src": C}]},
    {"id": 2, "file": None, "more": [{"src": A}]},
]


@pytest.fixture(params=["jsonl", "json", "parquet", "table"])
def given(request, tmp_path):
    def save(records):
        path = tmp_path / f"list.{request.param}"
        if request.param == "table":
            return pa.Table.from_pylist(records)
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
            return path
        document = {"tags": [{"name": "x"}], "posts": records}
        return write(path, json.dumps(document) if request.param == "json" else "\n".join(map(json.dumps, records)))

    return save


def test_a_dotted_name_reaches_into_objects_and_lists_of_them(given):
    first, second = read(given(RECORDS), url_col="file.url", save_additional_columns="file.size.w,id")
    assert (first, second.partition(" ")[2]) == ((640, 1, A), "2 has no URL")
    assert read(given(RECORDS), url_col="more.src", caption_col="id") == [("1", B), ("1", C), ("2", A)]


def test_the_only_nested_field_of_urls_is_detected_and_a_wrong_one_is_corrected(given):
    source = given([{"id": 1, "file": {"url": A, "ext": "jpg"}}, {"id": 2, "file": {"url": B, "ext": "jpg"}}])
    assert read(source) == [A, B]
    with pytest.raises(ListError, match=r"Try --url_col file\.url"):
        opened(source, url_col="file.uri")


def test_a_column_with_a_dot_in_its_name_wins_over_a_field(tmp_path):
    assert read(write(tmp_path / "a.jsonl", json.dumps({"a": {"b": A}, "a.b": B})), url_col="a.b") == [B]


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"info": {"year": 2020}, "images": rows}])
@pytest.mark.parametrize(
    "keys",
    [["a17"], ["a17", "b40"], ["7", "9"], ["img_1.jpg", "cat"], list(map(hex, range(12000)))],
    ids=lambda keys: f"{len(keys)} like {keys[0]}",
)
@pytest.mark.parametrize("indent", [None, 1])
def test_json_that_maps_ids_to_records_gives_the_ids_as_a_column(tmp_path, wrap, keys, indent):
    expected = [(key, f"caption {key}", url) for key, url in zip(keys, urls(len(keys)), strict=True)]
    rows = {key: {"url": url, "caption": caption, "tags": [{"a": 1}]} for key, caption, url in expected}
    path = write(tmp_path / "list.json", json.dumps(wrap(rows), indent=indent))
    assert read(path, caption_col="caption", save_additional_columns="id") == expected


@pytest.mark.parametrize(
    ("document", "settings", "expected"),
    [
        ({"x1": A, "x2": None, "x3": B}, {}, [("x1", A), "record 2 has no URL", ("x3", B)]),
        ({"1": A, "2": B}, {}, [("1", A), ("2", B)]),
        ({"data": {"x1": A, "x2": B}}, {}, [("x1", A), ("x2", B)]),
        ({"cat": [A, B], "dog": [C]}, {}, [("cat", A), ("cat", B), ("dog", C)]),
        ({"x": {"n": "a", "urls": [A, B]}, "y": {"n": "b", "urls": [C]}}, {}, [("x", A), ("x", B), ("y", C)]),
        ({"x": {"n": 1, "file": {"url": A}}, "y": {"n": 1, "file": {"url": B}}}, {}, [("x", A), ("y", B)]),
        ({"train": {"x1": A, "x2": B}, "val": {"x3": C}}, {"records_key": "val"}, [("x3", C)]),
        ({"x": {"id": 5, "url": A}}, {"save_additional_columns": "map_key,id"}, [("x", 5, A)]),
    ],
)
def test_json_that_maps_ids_to_urls_gives_a_row_for_each_url(tmp_path, document, settings, expected):
    path = write(tmp_path / "list.json", json.dumps(document))
    assert read(path, **{"save_additional_columns": "id"} | settings) == expected


@pytest.mark.parametrize(
    ("document", "settings"),
    [
        ({"page_url": B, "image_url": A}, {"url_col": "image_url"}),
        ({"small": [B], "large": [A]}, {"url_col": "large"}),
        ({"licenses": {"by": {"url": B}, "nc": {"url": C}}, "images": [{"url": A}]}, {}),
        ({"info": {"url": B}, "about": {"url": C}, "rows": [{"url": A}]}, {}),
        ({"info": {"home": B}, "urls": [A]}, {}),
    ],
)
def test_a_record_a_set_of_columns_and_metadata_are_no_maps(tmp_path, document, settings):
    assert read(write(tmp_path / "list.json", json.dumps(document)), **settings) == [A]


def test_maps_under_several_keys_need_records_key(tmp_path):
    document = {"train": {"x1": A, "x2": B}, "val": {"x3": C, "x4": A}}
    with pytest.raises(ListError, match=r"several keys: train, val.*--records_key"):
        opened(write(tmp_path / "list.json", json.dumps(document)))
