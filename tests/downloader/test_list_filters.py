"""download --where and --drop_duplicate_urls."""

import json
from collections import defaultdict
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import img2shards
from img2shards.dataset.query.condition import Condition
from img2shards.downloader.open_list import open_url_list
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Segment
from img2shards.folder.job.sharding import list_entries, list_stamps, split_list
from img2shards.options.settings import Settings
from img2shards.records import Failure
from tests.inline import Inline
from tests.running import fingerprints, metadata, run, serve_pictures

ROWS = [
    {"url": "http://a.test/0", "WIDTH": 1000, "height": 90, "similarity": 0.31, "safe": True, "text": "a cat"},
    {"url": "http://a.test/1", "WIDTH": 90, "height": 1000, "similarity": 0.5, "safe": False, "text": "x' OR 1=1 --"},
    {"url": "http://a.test/2", "WIDTH": 256, "height": 256, "similarity": None, "safe": True, "text": None},
    {"url": "http://a.test/3", "WIDTH": 300, "height": 20, "similarity": float("nan"), "safe": True, "text": "7"},
    {"url": "http://a.test/4", "WIDTH": 300, "height": 400, "similarity": 1e-05, "safe": False, "text": "a dog"},
]


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        lines = [rows[0], *(("" if cell is None else str(cell) for cell in row.values()) for row in rows)]
        path.write_text("".join(",".join(line) + "\r\n" for line in lines), encoding="utf-8-sig")
    return path


def opened(url_list, notify=print, **options):
    return closing(open_url_list(Settings.of({"url_list": url_list} | options), Folder("absent"), notify))


def taken(url_list, **options):
    """The ends of the URLs that would be fetched."""
    with opened(url_list, **options) as found:
        parts = split_list(found, [Segment(0, list_entries(found), {})], 1000)
        return [url and int(url.rpartition("/")[2]) for part in parts for url in part.rows["url"].to_pylist()]


@pytest.mark.parametrize("name", ["list.csv", "list.jsonl", "list.parquet"])
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("similarity > 0.3 AND width >= 256", [0]),
        ("width > height", [0, 3]),
        ("NOT safe", [1, 4]),
        ("text LIKE 'a %' OR text IS NULL", [0, 2, 4]),
        ("similarity IS NULL", [2, 3]),
        ("true", [0, 1, 2, 3, 4]),
    ],
)
def test_a_condition_means_the_same_in_every_format(tmp_path, name, where, expected):
    assert taken(save(tmp_path / name, ROWS), where=where) == expected


def test_a_wrong_condition_names_the_columns_and_writes_nothing(tmp_path):
    for where in ("widht > 3", "width >", "width", "text::INT > 3"):
        with pytest.raises(img2shards.UsageError, match="columns are: url, WIDTH, height, similarity, safe, text"):
            img2shards.download(save(tmp_path / "list.csv", ROWS), output_folder=tmp_path / "out", where=where)
    assert not (tmp_path / "out").exists()


def test_a_cell_that_is_no_number_is_null_and_named_and_a_broken_line_stays_a_failure(tmp_path):
    lines = ["url,width", *(f"http://a.test/{n},{n}" for n in range(4)), "http://a.test/4,wide", "http://a.test/5,6,7"]
    (path := tmp_path / "list.csv").write_text("\n".join(lines))
    with opened(path, where="width > 1") as found:
        assert any("'wide'" in notice for notice in found.notices)
    assert taken(path, where="width > 1") == [2, 3, None]


def test_folder_names_nested_fields_and_tables_can_be_filtered(tmp_path):
    for year in (2019, 2021):
        (folder := tmp_path / f"list/year={year}/lang=en").mkdir(parents=True)
        save(folder / "part.parquet", [{"url": f"http://a.test/{year + n}", "file": {"size": n}} for n in range(2)])
    assert taken(tmp_path / "list", where="year > 2020 AND lang = 'en' AND file.size > 0") == [2022]
    assert taken(pa.Table.from_pylist(ROWS), where="height > 300") == [1, 4]


@pytest.mark.parametrize("name", ["list.csv", "list.jsonl"])
def test_a_limit_counts_the_rows_that_the_filters_leave(tmp_path, name):
    path = save(tmp_path / name, [{"url": f"http://a.test/{n // 2}", "n": n} for n in range(40)])
    assert taken(path, where="n >= 10", drop_duplicate_urls=True, limit=3, save_additional_columns=["n"]) == [5, 6, 7]


def test_a_resumed_job_whose_condition_now_chooses_other_rows_is_refused(tmp_path, monkeypatch):
    flags = {"url_list": save(tmp_path / "list.csv", ROWS), "output_folder": tmp_path / "out", "where": "safe"}
    engine = Inline(defaultdict(lambda: Failure("http_404", "gone")))
    engine.download(**flags)
    monkeypatch.setattr(Condition, "mask", lambda self, database, rows: pa.array([True] * len(rows)))
    with pytest.raises(img2shards.UsageError, match="rows of shard 00000 differ"):
        engine.download(**flags)


def test_the_first_row_of_a_url_is_kept_across_files_after_the_condition(tmp_path):
    save(tmp_path / "a.csv", [{"url": f"http://a.test/{n}", "ok": n != 2} for n in (1, 2, 1, 3)])
    save(tmp_path / "b.csv", [{"url": f"http://a.test/{n}", "ok": True} for n in (3, 1)])
    save(tmp_path / "c.csv", [{"url": f" http://a.test/{n}", "ok": True} for n in (3, 2, 4, 4)])
    assert taken(tmp_path, drop_duplicate_urls=True) == [1, 2, 3, 4]
    assert taken(tmp_path, drop_duplicate_urls=True, where="ok") == [1, 3, 2, 4]
    with opened(tmp_path, drop_duplicate_urls=True) as before:
        save(tmp_path / "a.csv", [{"url": "http://a.test/4", "ok": True}])
        with opened(tmp_path, drop_duplicate_urls=True) as after:
            assert list_stamps(before)[2] != list_stamps(after)[2]


def test_left_out_rows_take_no_key_and_no_request_through_ranks_growth_and_repair(server, tmp_path):
    urls, out = serve_pictures(server, 14), tmp_path / "out"
    rows = [{"url": url, "n": n} for n, url in enumerate(urls) for _ in range(2)]
    path = save(tmp_path / "list.csv", rows[:24])
    options = {"output_folder": out, "number_sample_per_shard": 3, "processes_count": 1, "log_format": "none"}
    options |= {"where": "n % 2 = 1", "drop_duplicate_urls": True}
    run(path, rank=1, world_size=2, **options)
    img2shards.resume(out)
    assert [(row["key"], row["url"]) for row in metadata(out)] == [
        (f"{n // 3:05d}{n % 3}", url) for n, url in enumerate(urls[1:12:2])
    ]
    with pytest.raises(img2shards.UsageError, match="--where was n % 2 = 1, and is now n > 1"):
        img2shards.download(path, **options | {"where": "n > 1"})
    img2shards.download(save(path, rows + rows), **options)
    assert [row["url"] for row in metadata(out)] == urls[1::2]
    assert sorted(server.url(each.path) for each in server.requests if ".jpg" in each.path) == sorted(urls[1::2])

    before = fingerprints(out)
    for name in ("00001.tar", "00001.parquet"):
        (out / name).unlink()
    assert img2shards.verify(out, repair=True).ok
    assert fingerprints(out) == before


def test_a_dry_run_names_the_unsaved_columns_and_shows_no_password(tmp_path):
    path = save(tmp_path / "list.csv", [ROWS[0] | {"url": "http://me:hunter2@127.0.0.1:1/0?X-Amz-Signature=5ec2e7"}])
    text = run(path, dry_run=True, output_folder=tmp_path / "out", caption_col="").text
    assert "Not saved: WIDTH, height, similarity, safe, text." in text
    assert not any(secret in text for secret in ("hunter2", "5ec2e7"))
