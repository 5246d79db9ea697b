"""A rank reads only its own rows of a long list, and gives the shards that one reader of it all would."""

import json
from collections import defaultdict

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import img2shards
from img2shards.downloader import open_list
from img2shards.folder.job.record import Segment
from img2shards.folder.job.sharding import list_entries, split_list
from img2shards.lists import url_list
from img2shards.records import Failure
from tests.inline import Inline
from tests.lists.reading import opened, urls, write
from tests.running import metadata

ROWS = 30_000
TABLE = pa.table(
    {
        "url": [None if number % 1000 == 7 else url for number, url in enumerate(urls(ROWS))],
        "caption": [f"a café, {number} {'long ' * 20}" for number in range(ROWS)],
        "Score": pa.array([number / 7 for number in range(ROWS)], pa.float32()),
        "score": pa.array(range(ROWS), pa.uint16()),
        "boxes": [[[0.5, number]] if number % 3 else [] for number in range(ROWS)],
        "when": pa.array(range(ROWS), pa.timestamp("ms")),
    }
)


def shards(path, owned, monkeypatch, **settings):
    """The rows of the shards that are owned, the number of all shards, and how many rows were converted."""
    converted, convert = [], url_list.to_table
    with monkeypatch.context() as patch:
        patch.setattr(url_list, "to_table", lambda b, *rest: converted.append(len(b.numbers)) or convert(b, *rest))
        found = opened(path, split_urls=False, **settings)
        segment = Segment(0, list_entries(found), {}, list_rules=found.rules)
        parts = {part.shard: part.rows for part in split_list(found, [segment], 700, lambda s: any(map(owned, s)))}
    return parts, segment.shard_count, sum(converted)


@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize("columns", ["Score,boxes", "score", "when"])
def test_a_rank_gets_the_same_shards_of_a_folder_of_parquet_files(tmp_path, monkeypatch, columns, ranks):
    pq.write_table(TABLE[:20_000], tmp_path / "0.parquet", row_group_size=12_345, data_page_size=10_000)
    pq.write_table(TABLE[20_000:], tmp_path / "1.parquet", row_group_size=500)
    whole, count, _ = shards(tmp_path, lambda shard: True, monkeypatch, save_additional_columns=columns)
    own, own_count, converted = shards(tmp_path, lambda s: s % ranks == 1, monkeypatch, save_additional_columns=columns)
    assert (own, own_count) == ({shard: rows for shard, rows in whole.items() if shard % ranks == 1}, count)
    if (columns, ranks) == ("Score,boxes", 16):
        assert converted < 1.5 * sum(map(len, own.values()))


@pytest.mark.parametrize("name", ["list.txt", "list.tsv", "list.csv", "list.jsonl"])
def test_a_rank_counts_plain_lines_of_text_unread_and_gets_the_same_shards(tmp_path, monkeypatch, name):
    def line(url):
        forms = {"txt": url, "tsv": f"{url}\tplain", "csv": f"{url},plain", "jsonl": json.dumps({"url": url})}
        return forms[name.partition(".")[2]]

    lines = list(map(line, urls(ROWS)))
    lines[9000:9000] = ["", "# a comment", "junk", *[f'{urls(1)[0]},"two\nlines"'] * name.endswith("csv")]
    path = write(tmp_path / name, "\n".join(lines))
    whole, count, _ = shards(path, lambda shard: True, monkeypatch)
    own, own_count, converted = shards(path, lambda shard: shard == 40, monkeypatch)
    assert (own, own_count) == ({40: whole[40]}, count)
    assert converted < ROWS / 2


@pytest.fixture
def download(tmp_path, monkeypatch):
    monkeypatch.setattr(open_list, "QUICKLY_READ_ROWS", 10)

    def run(cells, **flags):
        pq.write_table(pa.table({"url": cells}), path := tmp_path / "list.parquet", compression="none")
        engine = Inline(defaultdict(lambda: Failure("http_404", "gone")))
        engine.download(url_list=path, output_folder=tmp_path / "out", number_sample_per_shard=100, **flags)
        return engine

    return run


def test_a_job_that_ranks_begin_says_how_it_reads_and_is_finished_by_any_run(tmp_path, download):
    first = download(urls(1000), rank=9, world_size=10)
    assert sorted(first.asked) == sorted(urls(1000)[900:])
    assert any("--split_urls True" in notice for notice in first.notices)
    assert len(download(urls(1000)).asked) == 900
    assert [row["url"] for row in metadata(tmp_path / "out")] == urls(1000)


def test_ranks_still_split_a_list_that_starts_with_several_urls_in_a_cell(download):
    cells = [" ".join(urls(2)), *urls(1000)[2:]]
    assert sorted(download(cells, rank=9, world_size=10).asked) == sorted(urls(1000)[900:])


def test_a_rank_notices_a_change_within_its_own_rows(download):
    download(urls(6000), rank=30, world_size=60)
    changed = [url.replace("host", "HOST") if number == 3050 else url for number, url in enumerate(urls(6000))]
    with pytest.raises(img2shards.UsageError, match="another list"):
        download(changed, rank=30, world_size=60)


def test_a_rank_decodes_only_its_share_of_a_file_in_a_bucket(tmp_path, monkeypatch):
    with fsspec.open(url := f"memory://{tmp_path.name}.parquet", "wb") as file:
        pq.write_table(TABLE, file, data_page_size=10_000)
    own, count, converted = shards(url, lambda shard: shard == 40, monkeypatch)
    fsspec.filesystem("memory").rm(url)
    assert (own[40]["caption"].to_pylist(), count, converted) == (TABLE["caption"][28_000:28_700].to_pylist(), 43, 700)
