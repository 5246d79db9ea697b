"""estimate: a sample foretells the download."""

import itertools
import json
import random
import tempfile
from collections import Counter
from unittest.mock import patch

import pyarrow as pa
import pytest

import img2shards
from img2shards.downloader.estimate.run import seconds_per_row, success_interval, timed
from img2shards.downloader.estimate.sample import RowPool
from img2shards.execution.engine import Engine
from img2shards.records import Failure
from tests.inline import Inline
from tests.running import picture, run, write_list


def chunks_of(urls, rows=7000):
    return (pa.table({"url": pa.array(urls[at : at + rows], pa.string_view())}) for at in range(0, len(urls), rows))


def test_a_long_list_is_sampled_evenly_and_the_seed_decides_how():
    urls = [str(number) for number in random.Random(0).sample(range(10**6), 100_000)]
    place = {url: index for index, url in enumerate(urls)}
    pools = [RowPool(chunks_of(urls), 10_000, seed) for seed in (1, 1, 2)]
    drawn, again, other = (pool.draw(400)["url"].to_pylist() + pool.draw(1600)["url"].to_pylist() for pool in pools)
    assert (pools[0].list_rows, drawn == again, drawn == other) == (100_000, True, False)
    tenths = Counter(place[url] // 10_000 for url in drawn)
    assert (len(set(drawn)), len(tenths)) == (2000, 10)
    assert sum((count - 200) ** 2 / 200 for count in tenths.values()) < 21.7  # Chi-squared, at 1%.


def test_each_host_gets_its_share_of_the_sample():
    urls = [f"http://{host}.test/{n}" for host, count in (("a", 700), ("b", 200), ("c", 100)) for n in range(count)]
    pool = RowPool(chunks_of(urls), 1000, 0)
    pool.draw(50)
    assert pool.host_shares() == {"a.test": 0.7, "b.test": 0.2, "c.test": 0.1}
    assert Counter(pool.drawn_hosts) == {"a.test": 35, "b.test": 10, "c.test": 5}


def test_the_interval_is_wilsons_and_closes_on_a_whole_list():
    assert success_interval(81, 263, 10**12) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe's, of 1998.
    assert success_interval(0, 20, 10**12) == pytest.approx((0, 0.1611), abs=1e-4)
    assert success_interval(3, 4, 4) == (0.75, 0.75)


def round_of(ends):
    """`ends` has the time at which each row was done, and whether it gave an image."""
    images = itertools.accumulate(saved for _, saved in sorted(ends))
    return timed([(0, 0, 0), *zip(sorted(at for at, _ in ends), itertools.count(1), images)])


WORLDS = {
    # The seconds that a row costs in the long run, and the end of a run's nth row.
    "a slow start": (0.01, lambda n: (5 + 0.01 * n, True)),
    "a burst before a rate limit": (0.02, lambda n: (1 + 0.02 * max(0, n - 300), True)),
    "timeouts at the end": (0.01, lambda n: (0.01 * n + 30 * (n % 10 == 0), n % 10 > 0)),
    "a slow host with a tenth of the rows": (0.05, lambda n: (1 + n * (0.001 if n % 10 else 0.05), True)),
    "only dead links": (0.01, lambda n: (2 + 0.01 * n, False)),
}


@pytest.mark.parametrize("world", WORLDS)
def test_the_pace_is_that_of_a_long_run(world):
    truth, end = WORLDS[world]
    pace, least, most = seconds_per_row([round_of(list(map(end, range(rows)))) for rows in (800, 4000)])
    assert pace == pytest.approx(truth, rel=0.1)
    assert least < truth < most


@pytest.mark.parametrize("output_format", ["webdataset", "parquet"])
def test_yield_and_size_of_a_sorted_list_come_within_a_tenth(tmp_path, output_format):
    """Its dead rows come first and its large images last, so its first rows would tell nothing."""
    small, large = picture(0, (64, 64)), picture(1, (400, 400))
    urls = [f"http://127.0.0.1:1/{name}" for name in sorted(map(str, range(1000, 2500)))]
    replies = dict(zip(urls, [Failure("http_404", "gone")] * 450 + [small] * 900 + [large] * 150, strict=True))
    replies = {url: reply + url.encode() * 100 if isinstance(reply, bytes) else reply for url, reply in replies.items()}
    options = {"output_folder": tmp_path / "out", "output_format": output_format, "disable_all_reencoding": True}
    with patch.object(Engine, "run", inline := Inline(replies)):
        found = img2shards.estimate(urls, sample_size=200, processes_count=1, log_format="none", **options)
    assert (len(inline.asked), list(tmp_path.iterdir())) == (200, [])
    real = Inline(replies).download(url_list=urls, **options)
    assert found.success_interval[0] < real.success_rate < found.success_interval[1]
    assert (found.images, found.disk_bytes) == pytest.approx((real.saved, real.bytes), rel=0.1)
    assert found.reasons == pytest.approx(real.reasons, rel=0.1)


@pytest.mark.parametrize(("rows", "sampled"), [(3, 3), (1500, 1000), (40_000, 3000)])
def test_a_quick_sample_grows_up_to_a_twentieth_of_the_list(rows, sampled):
    replies = {f"http://127.0.0.1:1/{number}": Failure("http_404", "gone") for number in range(rows)}
    with patch.object(Engine, "run", inline := Inline(replies)):
        found = img2shards.estimate(list(replies), processes_count=1, log_format="none")
    assert found.sampled == len(inline.asked) == len(set(inline.asked)) == sampled


def test_the_command_tells_all_of_it_and_leaves_nothing(server, tmp_path):
    image, scratch = picture(0), tmp_path / "tmp"
    alive = [server.add("/a.jpg", image) + f"?{number}" for number in range(600)]
    dead = [server.url(f"/{number}.jpg", "localhost") for number in range(200)]
    write_list(tmp_path / "list.tsv", [*alive, *dead, *["never asked"] * 500])
    scratch.mkdir()
    flags = {"sample_size": 20, "limit": 800, "max_bandwidth": "100kB", "cwd": tmp_path, "env": {"TMPDIR": scratch}}
    text = run("estimate", "list.tsv", **flags).stdout
    assert "20 of 800 rows" in text
    assert all(part in text for part in ("Images:   600, or 75.0% (95% interval: 53.", "200  http_404", "Time:"))
    assert f"75.0%  127.0.0.1:{server.port} (15 of 15 saved)" in text
    assert server.count() == 20
    found = json.loads(run("estimate", "list.tsv", "--json", min_success_rate=0.9, expect=3, **flags).stdout)
    assert found["download_bytes"] == 600 * len(image)
    assert found["seconds_interval"][0] < found["seconds"] < found["seconds_interval"][1]
    assert found["seconds"] >= found["least_seconds"] > 0.95 * found["download_bytes"] / 100_000
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"list.tsv"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_size": 0}, "--sample_size must be"),
        ({"caption_col": "text"}, 'no column "text"'),
        ({"blocked_domains": "absent.txt"}, "Cannot read --blocked_domains"),
        ({"dry_run": True}, "--dry_run forbids"),
    ],
)
def test_bad_input_is_refused_before_any_request(server, tmp_path, monkeypatch, options, message):
    url_list = write_list(tmp_path / "list.tsv", [server.url("/a.jpg")])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(img2shards.UsageError, match=message):
        img2shards.estimate(url_list, **options)
    assert (server.count(), list(tmp_path.iterdir())) == (0, [url_list])
