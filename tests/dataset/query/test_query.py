"""The query command, and a dataset's metadata and keys."""

import csv

import pyarrow.parquet as pq
import pytest

from img2shards import UsageError, open_dataset, query
from tests.dataset.building import build, build_foreign, keys, reshard
from tests.running import run


def test_the_command_prints_a_table_in_which_a_caption_stays_text(tmp_path):
    build(tmp_path, caption="a\x1b[2J\nb")
    done = run("query", tmp_path, "SELECT key, caption, width FROM samples ORDER BY key", max_rows=1)
    assert done.stdout.splitlines() == ["key       caption      width", "00000000  a\\x1b[2J\\nb     96"]
    assert "1 of 29 rows" in done.stderr


@pytest.mark.parametrize("make", [build, build_foreign])
def test_the_table_has_the_samples_and_no_failed_row(tmp_path, make):
    samples = make(tmp_path)
    assert query(tmp_path, "SELECT key FROM samples").table["key"].to_pylist() == keys(samples)
    assert query(tmp_path, "FROM samples", output=tmp_path / "all.parquet").rows == 29
    assert pq.read_table(tmp_path / "all.parquet")["url"].to_pylist() == [each["url"] for each in samples]
    assert "sha256" in query(tmp_path, "DESCRIBE samples").table["column_name"].to_pylist()


@pytest.mark.parametrize("make", [build, build_foreign])
def test_the_failed_rows_have_a_table_of_their_own(tmp_path, make):
    make(tmp_path, [1, 1])
    first, second = query(tmp_path, "FROM failures").table.to_pylist()
    assert "404" in first.pop("message")
    assert first == {
        "key": "00000001",
        "url": "http://host0.test/00000001.jpg",
        "host": "host0.test",
        "reason": "http_404",
    }
    assert second["host"] == "host1.test"
    with pytest.raises(UsageError, match=r"The columns are: key, url, host.*The tables are: samples, failures\."):
        query(tmp_path, "SELECT hots FROM failures")


@pytest.mark.parametrize("caption", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_csv_has_no_formula_and_keeps_its_numbers(tmp_path, caption):
    build(tmp_path, [1], caption=caption)
    sql = "SELECT caption AS \"=a\", -sum(width), -1.5::DOUBLE, [1, 2], 'a;=1' FROM samples GROUP BY ALL"
    query(tmp_path, sql, output=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        header, row = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert (header[0], row) == ("'=a", [f"'{caption}", -96, -1.5, "[1, 2]", "a;=1"])


@pytest.mark.parametrize(
    ("sql", "output", "message"),
    [
        ("SELECT widht FROM samples", "a.csv", "widht.*The columns are: caption, url, key"),
        ("SELEC 1", "a.csv", "syntax error"),
        ("SELECT if(range < 2e6, '1', 'x')::INT FROM range(3000000)", "a.parquet", "Could not convert"),
        ("SELECT 1; SELECT 2", "a.csv", "one SELECT"),
        ("COPY samples TO 'a.csv'", "a.csv", "one SELECT"),
        ("FROM samples", "00000.parquet", "name of a shard"),
        ("FROM samples", "a.xlsx", "must end in"),
    ],
)
def test_a_query_that_cannot_work_says_why_and_leaves_no_file(tmp_path, sql, output, message):
    build(tmp_path / "shards")
    with pytest.raises(UsageError, match=message):
        query(tmp_path / "shards", sql, output=tmp_path / output)
    assert [path.name for path in tmp_path.iterdir()] == ["shards"]


@pytest.mark.parametrize("kind", ["ours", "foreign", "shuffled"])
def test_a_dataset_gives_its_metadata_in_its_order_and_a_sample_by_key(tmp_path, kind):
    samples = (build_foreign if kind == "foreign" else build)(folder := tmp_path / "old")
    if kind == "shuffled":
        reshard(folder, folder := tmp_path / "new", shuffle=True)
    dataset = open_dataset(folder)
    assert dataset.metadata()["key"].to_pylist() == keys(dataset)
    assert dataset.metadata(["url", "width"]).column_names == ["url", "width"]
    assert [dataset[each["key"]]["image"] for each in samples] == [each["image"] for each in samples]
    for absent in ("00001000", "2", "99999999", "", "cat"):
        with pytest.raises(KeyError, match="has no sample with the key"):
            dataset[absent]
    with pytest.raises(UsageError, match="The columns are"):
        dataset.metadata(["widht"])
