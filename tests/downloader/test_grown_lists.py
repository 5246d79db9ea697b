"""A list that grows, a --limit that rises, and lists that overlap: each URL is fetched and stored once."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import img2shards
from img2shards import UsageError
from tests.inline import Inline
from tests.running import fingerprints, metadata, picture, snapshot

URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(200)]
REPLIES = dict.fromkeys(URLS, picture(0, (8, 8)))
EXTEND = {"incremental_mode": "extend"}


class Job:
    def __init__(self, root):
        self.root, self.out = root, root / "out"

    def write(self, name, urls):
        path, captions = self.root / name, [f"of {url[19:]}" for url in urls]
        path.parent.mkdir(exist_ok=True)
        text = "url,caption\n" + "".join(f"{url},{caption}\n" for url, caption in zip(urls, captions, strict=True))
        if path.suffix == ".parquet":
            pq.write_table(pa.table({"url": urls, "caption": captions}), path)
        else:
            path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
        return path

    def fetch(self, url_list, replies=REPLIES, **flags):
        """The URLs that the download asked for, in the list's order."""
        usual = {"output_folder": self.out, "number_sample_per_shard": 8, "image_size": 8, "caption_col": "caption"}
        self.engine = Inline(replies)
        self.summary = self.engine.download(url_list=url_list, **usual | flags)
        return sorted(self.engine.asked, key=URLS.index)

    def refuses(self, url_list, message, **flags):
        before = snapshot(self.out), (self.out / "_img2shards/job.json").read_bytes()
        with pytest.raises(UsageError, match=message):
            self.fetch(url_list, **flags)
        assert (snapshot(self.out), (self.out / "_img2shards/job.json").read_bytes()) == before

    def stored(self):
        rows = metadata(self.out)
        assert all(row["caption"] == f"of {row['url'][19:]}" for row in rows)
        assert len({row["key"] for row in rows}) == sum(json.loads((self.out / "sizes.json").read_text()).values())
        assert img2shards.verify(self.out, processes_count=1, log_format="none").ok
        return [row["url"] for row in rows]

    def told(self):
        return " ".join(self.engine.notices)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "flags"),
    [("l.csv", "l.csv", {}), ("l.csv", "l.csv", EXTEND), ("l.csv.gz", "l.csv.gz", {}), ("l.csv", "v2.parquet", {})],
)
def test_a_grown_list_fetches_only_its_new_rows_and_leaves_the_shards_alone(job, first, second, flags):
    job.fetch(job.write(first, URLS[:20]))
    before = fingerprints(job.out)
    for old, new in ((20, 36), (36, 37), (37, 37)):
        assert job.fetch(job.write(second, URLS[:new]), **flags) == URLS[old:new]
        assert (job.summary.rows, job.summary.complete) == (new, True)
    assert job.stored() == URLS[:37]
    assert before.items() <= fingerprints(job.out).items()


def test_a_table_in_python_may_grow_too(job):
    rows = [{"url": url, "caption": f"of {url[19:]}"} for url in URLS[:12]]
    job.fetch(rows[:10])
    assert job.fetch(rows) == URLS[10:12]


def test_a_rising_limit_fetches_only_the_further_rows_and_a_falling_one_is_refused(job):
    for name, urls in (("a", URLS[:10]), ("b", URLS[10:25]), ("c", URLS[25:30])):
        job.write(f"lists/{name}.csv", urls)
    for old, limit in ((0, 3), (3, 10), (10, 10), (10, 20), (20, 100)):
        assert job.fetch(job.root / "lists", limit=limit) == URLS[old : min(limit, 30)]
    assert job.fetch(job.root / "lists") == []
    assert job.stored() == URLS[:30]
    job.refuses(job.root / "lists", "--limit was None, and is now 20", limit=20)


@pytest.mark.parametrize("urls", [URLS[:19], URLS[1:30], [*URLS[:10], URLS[99], *URLS[10:30]], URLS[:19] + URLS[20:30]])
def test_a_list_that_changed_in_any_other_way_is_refused(job, urls):
    job.fetch(job.write("l.csv", URLS[:20]))
    job.refuses(job.write("l.csv", urls), "another list")


def test_a_grown_list_with_other_settings_is_refused(job):
    job.fetch(job.write("l.csv", URLS[:20]))
    job.refuses(job.write("l.csv", URLS[:30]), "--image_size was 8", image_size=16)


def test_a_folder_of_lists_may_gain_files_and_rows_anywhere(job):
    job.write("lists/b.csv", URLS[:10])
    job.write("lists/d.csv", URLS[10:20])
    job.fetch(job.root / "lists")
    job.fetch(job.write("lists/e.csv", URLS[20:23]), **EXTEND)
    job.write("lists/a.csv", URLS[23:26])
    job.write("lists/b.csv", URLS[:10] + URLS[26:30])
    assert job.fetch(job.root / "lists") == URLS[23:30]
    assert (job.summary.rows, job.stored()) == (30, URLS[:30])


def test_a_list_may_grow_after_another_was_added_and_repair_finds_its_rows(job):
    job.fetch(job.write("a.csv", URLS[:10]))
    job.fetch(job.write("b.csv", URLS[10:15]), **EXTEND)
    for old, new in ((15, 20), (20, 30)):
        assert job.fetch(job.write("a.csv", URLS[:10] + URLS[15:new])) == URLS[old:new]
    assert job.stored() == URLS[:30]
    before = fingerprints(job.out)
    for path in (*job.out.glob("*.tar"), *job.out.glob("*.parquet")):
        path.unlink()
    assert Inline(REPLIES).repair(job.out).ok
    assert fingerprints(job.out) == before


@pytest.mark.parametrize("seed", range(6))
def test_any_history_of_growth_limits_ranks_and_stops_gives_each_row_once(job, seed):
    choose, files, unused, limit = random.Random(seed), {}, iter(URLS), 2
    for _ in range(6):
        files.setdefault(name := choose.choice("abc"), []).extend(next(unused) for _ in range(choose.randint(1, 12)))
        job.write(f"lists/{name}.csv", files[name])
        limit += choose.choice((0, 3, 20))
        # A rank that has no shard still reads the list, so the other one's shards stay unfinished.
        job.fetch(job.root / "lists", limit=limit, rank=0, world_size=choose.choice((1, 2)))
    job.fetch(job.root / "lists")
    assert sorted(job.stored()) == sorted(url for urls in files.values() for url in urls)


def test_a_list_may_grow_while_its_download_is_stopped(job):
    with pytest.raises(KeyError):
        job.fetch(job.write("l.csv", URLS[:30]), {url: REPLIES[url] for url in URLS[:8] + URLS[12:16]})
    assert job.fetch(job.write("l.csv", URLS[:40])) == URLS[8:12] + URLS[16:40]
    assert job.stored() == URLS[:40]


def test_a_list_that_the_folder_mostly_has_is_refused_until_the_flag_says_what_to_do(job):
    job.fetch(job.write("a.csv", URLS[:30]))
    shuffled = job.write("b.csv", URLS[:40][::-1])
    job.refuses(shuffled, r"already has 30 of the 40 URLs.*--skip_existing_urls True", **EXTEND)
    assert job.fetch(shuffled, skip_existing_urls=True, **EXTEND) == URLS[30:40]
    assert "Leaving out 30 rows" in job.told()
    assert job.fetch(shuffled) == []
    assert job.stored() == URLS[:30] + URLS[30:40][::-1]

    before = fingerprints(job.out)
    for path in job.out.glob("00005*"):
        path.unlink()
    assert Inline(REPLIES).repair(job.out).ok
    assert fingerprints(job.out) == before
    assert job.fetch(job.write("c.csv", URLS[5:25]), skip_existing_urls=False, **EXTEND) == URLS[5:25]


def test_a_small_overlap_is_told_before_any_request_and_the_flag_can_still_be_added(job):
    job.fetch(job.write("a.csv", URLS[:10]))
    second = job.write("b.csv", URLS[7:30])
    with pytest.raises(KeyError):
        job.fetch(second, {URLS[14]: REPLIES[URLS[14]]}, **EXTEND)
    assert "already has 3 of the 23 URLs" in job.told()
    assert job.fetch(second, skip_existing_urls=True, **EXTEND) == URLS[10:30]
    assert job.stored() == URLS[:30]


def test_a_list_that_joins_two_earlier_ones_is_not_taken_for_growth(job):
    job.fetch(job.write("a.csv", URLS[:10]))
    job.fetch(job.write("b.csv", URLS[10:30]), **EXTEND)
    job.refuses(job.write("a.csv", URLS[:32]), "already has 20 of the 22 URLs")
    assert job.fetch(job.root / "a.csv", skip_existing_urls=True) == URLS[30:32]


def test_extend_takes_its_settings_from_the_folder(job):
    job.fetch(job.write("a.csv", URLS[:5]), encode_format="png", compute_hash="md5", timeout=3)
    flags = {"output_folder": job.out, **EXTEND}
    (engine := Inline(REPLIES)).download(url_list=job.write("b.csv", URLS[5:15]), **flags)
    assert "--encode_format png" in engine.notices[0]
    (job.root / "c.tsv").write_text(f"{URLS[15]}\tof 15.jpg\n")
    Inline(REPLIES).download(url_list=job.root / "c.tsv", **flags)
    assert job.stored() == URLS[:16]
    assert {(row["width"], row["format"], len(row["md5"])) for row in metadata(job.out)} == {(8, "png", 32)}
    assert json.loads((job.out / "_img2shards/job.json").read_text())["remembered"]["timeout"] == 3
    job.refuses(job.write("d.csv", URLS[16:18]), "--compute_hash was md5", compute_hash=None, **EXTEND)
