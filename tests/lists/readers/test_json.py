import json

import pytest

from img2shards.errors import ListError
from tests.lists.reading import A, B, opened, read, urls, write


def test_ragged_and_broken_lines_cost_only_themselves(tmp_path):
    lines = ["{oops", json.dumps({"url": A}), "", json.dumps({"text": "b", "url": B}), "[1]", '{"url": null}']
    assert read(write(tmp_path / "list.jsonl", "\n".join(lines)), caption_col="text") == [
        "line 1 is not valid JSON",
        (None, A),
        ("b", B),
        "line 5 is not a JSON object",
        "line 6 has no URL",
    ]


@pytest.mark.parametrize("wrap", ["\n".join, lambda records: f"[{','.join(records)}]"], ids=["lines", "array"])
def test_a_column_of_mixed_values_is_kept_as_it_is_spelled(tmp_path, wrap):
    spelled = ["7", "1e5", "0.1234567890123456789", "9" * 30, "true", "[[0.10, 0, 1, 1]]", '{"é": [null, "x"]}']
    records = [f'{{"url": "{A}", "v": {value}}}' for value in [*spelled, '"007"', "null", "NaN", '"\\ud83d!"']]
    rows = read(write(tmp_path / "list.json", wrap(records)), save_additional_columns="v")
    assert [row[0] for row in rows] == [*spelled, "007", None, None, "\ufffd!"]


def test_a_key_that_first_appears_late_can_be_asked_for(tmp_path):
    records = [{"url": url} for url in urls(8000)] + [{"url": A, "text": "late"}]
    path = write(tmp_path / "list.jsonl", "\n".join(map(json.dumps, records)))
    assert read(path, caption_col="text")[-2:] == [(None, records[-2]["url"]), ("late", A)]


@pytest.mark.parametrize("shape", ["records", "nested", "arrays"])
def test_a_document_of_many_blocks_is_read_exactly(tmp_path, shape):
    records = [
        {"n": index * 1001, "url": url, "text": 'a", "b}, é' * (index % 3), "box": [{"x": index}, {"y": [1]}]}
        for index, url in enumerate(urls(9000))
    ]
    arrays = {name: [record[name] for record in records] for name in records[0]}
    document = {"records": records, "nested": {"rows": records}, "arrays": arrays}[shape]
    path = write(tmp_path / "list.json", json.dumps(document, ensure_ascii=False))
    assert read(path, caption_col="text", save_additional_columns="n,box") == [
        (each["n"], [{"x": index, "y": None}, {"x": None, "y": [1]}], each["text"], each["url"])
        for index, each in enumerate(records)
    ]
    assert opened(path).estimated_rows == pytest.approx(9000, rel=0.1)


def test_a_record_may_spell_a_key_in_another_case_unless_that_is_another_column(tmp_path):
    records = [{"url": A, "text": "a", "id": "1", "ID": "x"}, {"URL": B, "Text": "b", "ID": "y"}]
    path = write(tmp_path / "list.jsonl", "\n".join(map(json.dumps, records)))
    assert read(path, caption_col="text", save_additional_columns="id") == [("1", "a", A), (None, "b", B)]


def test_an_array_of_strings_is_a_list_of_urls(tmp_path):
    assert read(write(tmp_path / "list.json", json.dumps([A, None, B]))) == [A, "record 2 has no URL", B]


def test_a_lone_record_is_one_row(tmp_path):
    assert read(write(tmp_path / "list.json", json.dumps({"url": A, "tags": ["a", "b"]}))) == [A]


def test_records_under_several_keys_need_records_key(tmp_path):
    path = write(tmp_path / "list.json", json.dumps({"train": [{"url": A}], "more": {"test": [{"url": B}]}}))
    with pytest.raises(ListError, match=r"several keys: train, more\.test.*--records_key"):
        opened(path)
    assert read(path, records_key="more.test") == [B]
    with pytest.raises(ListError, match=r'no array under "val"\. Its arrays are: train, more\.test'):
        opened(path, records_key="val")


@pytest.mark.parametrize("settings", [{}, {"url_col": "coco_url"}])
def test_the_images_are_told_from_the_licences(tmp_path, settings):
    document = {"licenses": [{"url": "https://example.test/by"}], "images": [{"coco_url": A}], "notes": [{"id": 1}]}
    assert read(write(tmp_path / "list.json", json.dumps(document)), **settings) == [A]


def test_parallel_arrays_of_unequal_length_are_refused(tmp_path):
    path = write(tmp_path / "list.json", json.dumps({"urls": [A, B], "texts": ["a"]}))
    assert read(path) == [A, B]
    with pytest.raises(ListError, match='"urls" has 2 values and "texts" has 1'):
        opened(path, caption_col="texts")


@pytest.mark.parametrize("cut", [1, 2, 20])
def test_a_document_cut_short_is_an_error_not_an_early_end(tmp_path, cut):
    path = write(tmp_path / "list.json", json.dumps([{"url": url} for url in urls(9000)])[:-cut])
    with pytest.raises(ListError, match="is not valid JSON at line 1"):
        read(path)


def test_a_syntax_error_names_its_line(tmp_path):
    with pytest.raises(ListError, match="is not valid JSON at line 3"):
        opened(write(tmp_path / "list.json", f'[\n{{"url": "{A}"}},\n{{"url" "{B}"}}\n]'))


@pytest.mark.parametrize(
    ("content", "message"),
    [("[]", "has no rows"), ('{"rows": []}', "has no rows"), ('{"a": 1}', "Found no URLs"), ("[[1]]", "JSON objects")],
)
def test_json_that_holds_no_list_is_refused(tmp_path, content, message):
    with pytest.raises(ListError, match=message):
        opened(write(tmp_path / "list.json", content))


def test_a_key_that_first_appears_late_is_named_if_it_is_not_saved(tmp_path):
    records, later = [*({"url": url} for url in urls(8000)), {"url": A, "note": "late"}], []
    read(write(tmp_path / "list.jsonl", "\n".join(map(json.dumps, records))), notify=later.append)
    assert ['Not saved: "note"' in text for text in later] == [True]
