import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.errors import ListError
from img2shards.lists.side_tables import files_at, read_lines, read_table, with_types
from tests.lists.reading import A, write


def source(path, content=None):
    [found] = files_at(str(path if content is None else write(path, content)), None)
    return found


def rows(file):
    return [row for table in file.read(file.schema.names) for row in table.to_pylist()]


@pytest.mark.parametrize(
    "content",
    [
        'uid,score,note\n007,1,"a, b"\n8,0.5,\n',
        '# scores\r\nsep=;\r\n"uid";"score";"note";\r\n007;1;a, b;\r\n;;;\r\n8;0.5;;\r\n'.encode("utf-16"),
        gzip.compress(b"uid\tscore\tnote\n007\t1\ta, b\n8\t0.5\t\n"),
        '{"uid": "007", "score": 1, "note": "a, b"}\n{"uid": 8, "score": 0.5}\n',
    ],
    ids=["csv", "excel", "gzip", "jsonl"],
)
def test_a_table_is_text_until_it_is_given_the_types_that_fit_every_cell(tmp_path, content):
    file = read_table(source(tmp_path / "table", content))
    assert rows(file)[1] == {"uid": "8", "score": "0.5", "note": None}
    [typed] = with_types([file], file.schema.names)
    assert rows(typed) == [{"uid": "007", "score": 1.0, "note": "a, b"}, {"uid": "8", "score": 0.5, "note": None}]


def test_parquet_keeps_its_types(tmp_path):
    pq.write_table(pa.table({"n": [1], "kind": pa.array(["x"]).dictionary_encode()}), tmp_path / "table")
    assert rows(read_table(source(tmp_path / "table"), lambda cells: False)) == [{"n": 1, "kind": "x"}]


def test_a_malformed_row_is_never_passed_over(tmp_path):
    with pytest.raises(ListError, match=r"Line 3 of .* has 3 fields, expected 2"):
        rows(read_table(source(tmp_path / "table", "key,why\n1,a\n2,b,c\n")))


def test_text_without_a_header_is_read_as_lines(tmp_path):
    lines = source(tmp_path / "lines", f'"URL",,\r\n\r\n# May\r\n"{A}#top",,\r\n17 # by mail\r\n')
    assert read_table(lines, lambda cells: cells != ["URL"]) is None
    assert list(read_lines(lines, ["url"])) == [(4, f"{A}#top"), (5, "17")]
