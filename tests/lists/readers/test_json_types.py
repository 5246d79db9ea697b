import itertools
import json
import math

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from img2shards import open_dataset
from img2shards.errors import ListError
from img2shards.lists import JobHistory
from tests.lists.reading import A, opened, read, rows_of, write
from tests.running import picture, run

SHAPES = {
    "lines": lambda values: "\n".join(f'{{"url": "{A}", "v": {value}}}' for value in values),
    "array": lambda values: "[" + ",".join(f'{{"url": "{A}", "v": {value}}}' for value in values) + "]",
    "columns": lambda values: f'{{"url": {json.dumps([A] * len(values))}, "v": [{",".join(values)}]}}',
}


def column(path, **settings):
    kind = opened(path, save_additional_columns="v", **settings).schema.field("v").type
    return kind, [row[0] for row in read(path, save_additional_columns="v", **settings)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("spelled", "kind", "values"),
    [
        (["null", "7", str(2**63 - 1)], pa.int64(), [None, 7, 2**63 - 1]),
        (["1", "0.5", "1e5", "NaN", "Infinity"], pa.float64(), [1.0, 0.5, 1e5, None, math.inf]),
        (["true", "false"], pa.bool_(), [True, False]),
        (['"007"', '"1e5"'], pa.string(), ["007", "1e5"]),
        (["[]"], pa.list_(pa.string()), [[]]),
        (["[]", "[[0.1, 0, 1, 1]]"], pa.list_(pa.list_(pa.float64())), [[], [[0.1, 0, 1, 1]]]),
        (['["\\ud83d!", null]'], pa.list_(pa.string()), [["\ufffd!", None]]),
        (
            ['{"a": 1}', '{"b": "x"}'],
            pa.struct({"a": pa.int64(), "b": pa.string()}),
            [{"a": 1, "b": None}, {"a": None, "b": "x"}],
        ),
    ],
)
def test_a_column_of_one_kind_keeps_its_type(tmp_path, shape, spelled, kind, values):
    assert column(write(tmp_path / "list.json", SHAPES[shape](spelled))) == (kind, values)


@pytest.mark.parametrize(
    "spelled",
    [
        ["1", "true"],
        [str(2**63)],
        [str(2**53 + 1), "0.5"],
        ["[1]", '["x"]'],
        ["[1]", "1"],
        ['{"a": 1}', "[1]"],
        ["{}"],
        ["[" * 9 + "1" + "]" * 9],
        [f'{{"k{number}": 1}}' for number in range(201)],
    ],
)
def test_what_no_type_would_hold_exactly_is_text(tmp_path, spelled):
    assert column(write(tmp_path / "list.jsonl", SHAPES["lines"](spelled))) == (pa.string(), spelled)


def test_one_value_anywhere_in_a_folder_decides_the_type(tmp_path):
    for number in range(30):
        write(tmp_path / f"{number:02}.jsonl", SHAPES["lines"](["1"] * 9000 + ["0.5"] if number == 4 else ["1"]))
    kind, values = column(tmp_path)
    assert (kind, len(values), set(values)) == (pa.float64(), 9030, {1, 0.5})
    assert column(tmp_path, json_as_text=True)[0] == pa.string()


def test_what_lies_far_past_the_limit_does_not_count(tmp_path):
    path = write(tmp_path / "list.jsonl", SHAPES["lines"](["1"] * 9000 + ['"n/a"']))
    (chunk, *_) = itertools.islice(opened(path, save_additional_columns="v", limit=2).chunks(0, 2), 1)
    assert chunk["v"].to_pylist() == [1, 1]


def test_files_that_the_folder_knows_take_no_second_pass_and_a_changed_value_is_an_error(tmp_path):
    path = write(tmp_path / "list.jsonl", SHAPES["lines"](["1", '"n/a"']))
    known = JobHistory(["v"], pa.schema({"v": pa.int64()}), frozenset(file.fingerprint for file in opened(path).files))
    url_list = opened(path, save_additional_columns="v", history=known)
    assert url_list.schema.field("v").type == pa.int64()
    with pytest.raises(ListError, match=r'"v" of .* does not fit int64'):
        rows_of(url_list)


def test_a_piped_list_and_an_extension_get_the_types_of_the_folder(tmp_path, server):
    url, out = server.add("/a", picture(1)), tmp_path / "out"
    flags = {"output_folder": out, "save_additional_columns": "m,v", "incremental_mode": "extend"}
    run("-", stdin=json.dumps({"url": url, "m": {"a": 1, "b": 2}, "v": [0.5]}), input_format="jsonl", **flags)
    run(write(tmp_path / "b.jsonl", json.dumps({"url": url, "m": {"b": 3, "a": 4}, "v": []})), **flags)
    stored = [(sample["metadata"]["m"], sample["metadata"]["v"]) for sample in open_dataset(out, metadata=True)]
    assert stored == [({"a": 1, "b": 2}, [0.5]), ({"a": 4, "b": 3}, [])]
    misfit = write(tmp_path / "c.jsonl", json.dumps({"url": url, "m": None, "v": "x"}))
    assert "v (string)" in run(misfit, **flags, expect=2).text
    run(misfit, **flags | {"incremental_mode": "overwrite"})


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(member) for key, member in value.items() if member is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=4
)


@given(values=st.lists(VALUES, min_size=1, max_size=3))
def test_no_value_is_lost_or_changed(tmp_path_factory, values):
    path = write(tmp_path_factory.getbasetemp() / "values.jsonl", SHAPES["lines"](map(json.dumps, values)))
    kind, stored = column(path)
    if kind == pa.string():
        pairs = zip(values, stored, strict=True)
        stored = [text if isinstance(value, str | None) else json.loads(text) for value, text in pairs]
    assert without_nulls(stored) == without_nulls(values)
