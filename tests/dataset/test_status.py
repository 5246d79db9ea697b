import hashlib
import json
import shlex

import pytest

from img2shards import query, takedown
from img2shards import status as status_of
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import read_job
from img2shards.folder.shard.spool import count_spooled
from tests.curate.scenes import download
from tests.dataset.building import build, build_foreign, reshard
from tests.running import fingerprints, picture, run, serve_pictures, snapshot, started, wait_until, write_list
from tests.servers.web import stall


@pytest.mark.parametrize(
    ("make", "advice", "command"),
    [
        (build, "Look at the result.", "report"),
        (build_foreign, "Check the shards, since img2dataset's markers can be wrong.", "verify"),
    ],
)
def test_a_finished_folder_is_counted_and_left_untouched(tmp_path, make, advice, command):
    make(tmp_path)
    before, names = snapshot(tmp_path), sorted(tmp_path.rglob("*"))
    size = sum(path.stat().st_size for pattern in ("*.tar", "*.parquet") for path in tmp_path.glob(pattern))
    assert json.loads(run("status", tmp_path, "--json").stdout) == {
        "folder": str(tmp_path),
        "format": "webdataset",
        "progress": None,
        "open_samples": 0,
        "open_reasons": {},
        "repeats": [],
        "splits": {},
        "complete": True,
        "shards": 5,
        "shards_done": 5,
        "shards_open": 0,
        "shards_damaged": 0,
        "rows": 34,
        "samples": 29,
        "bytes": size,
        "reasons": {"http_404": 5},
        "running": False,
        "runs": [],
        "advice": advice,
        "next_command": f"img2shards {command} {tmp_path}",
    }
    assert (snapshot(tmp_path), sorted(tmp_path.rglob("*"))) == (before, names)


def test_it_follows_a_run_that_is_killed_and_its_next_command_finishes_the_job(tmp_path, server):
    urls = [*serve_pictures(server, 6), server.route("/slow.jpg", stall()), server.add("/busy.jpg", b"", 503)]
    folder, url_list = tmp_path / "my shards", write_list(tmp_path / "list.tsv", urls)
    flags = {"caption_col": "caption", "number_sample_per_shard": 4, "image_size": 32, "compute_hash": None}
    with started(url_list, output_folder=folder, processes_count=1, retries=0, timeout=200, **flags) as process:
        wait_until(lambda: (folder / "00000_stats.json").exists() and server.count("/slow.jpg"))
        status = status_of(folder)
        assert (status.running, status.shards_done, status.shards_open, status.samples) == (True, 1, 1, 4)
        assert f"download, process {process.pid}" in run("status", folder).stdout
    wait_until(lambda: not status_of(folder).running)

    server.add("/slow.jpg", picture(6))
    text = run("status", folder).stdout
    assert "unfinished" in text
    run(*shlex.split(text.splitlines()[-1])[1:])
    status = status_of(folder)
    assert (status.complete, status.samples, status.reasons) == (True, 7, {"http_503": 1})
    assert shlex.split(status.next_command) == ["img2shards", "retry", str(folder)]


def test_a_job_that_stopped_before_its_first_shard_shows_what_it_has(tmp_path, server):
    urls = [*serve_pictures(server, 3), server.url("/gone.jpg"), server.route("/slow.jpg", stall())]
    folder, url_list = tmp_path / "out", write_list(tmp_path / "list.tsv", urls)
    with started(url_list, output_folder=folder, processes_count=1, timeout=200):
        wait_until(lambda: server.count("/slow.jpg"))
        spool, job = folder / "_img2shards/spools/00000.spool", read_job(Folder(folder))
        wait_until(lambda: count_spooled(spool, job.job_id).total() == 4)
    wait_until(lambda: not status_of(folder).running)
    text = run("status", folder).stdout
    assert "3 more of 4 rows" in text
    assert "Failures: 1\n  1  http_404" in text
    assert "0 of 0" not in text
    sql = "SELECT count(url), max(width), (SELECT count(host) FROM failures) FROM samples"
    assert [column.to_pylist() for column in query(folder, sql, allow_partial=True).table] == [[0], [None], [0]]


def test_a_picture_that_a_host_gave_for_many_urls_is_named_until_it_is_taken_down(tmp_path):
    download(
        folder := tmp_path / "raw", {f"{n}": picture(n if n < 2 else 2) for n in range(9)}, number_sample_per_shard=10
    )
    assert "images.test gave the same picture for 7 URLs" in run("status", folder).stdout
    (tmp_path / "hash.txt").write_text(hashlib.sha256(picture(2)).hexdigest())
    takedown(folder, tmp_path / "hash.txt", log_format="none")
    assert (status_of(folder).samples, status_of(folder).repeats) == (2, [])


def test_a_file_of_the_wrong_size_leads_to_repair(tmp_path):
    build(tmp_path)
    (tmp_path / "00002.tar").write_bytes(b"cut")
    status = status_of(tmp_path)
    assert (status.shards_damaged, status.next_command) == (1, f"img2shards verify --repair {tmp_path}")


def test_an_interrupted_img2dataset_run_leads_to_a_takeover(tmp_path):
    build_foreign(tmp_path)
    (tmp_path / "00004_stats.json").unlink()
    status = status_of(tmp_path)
    assert (status.complete, status.shards_done, status.shards_open, status.samples) == (False, 4, 1, 20)
    assert "img2shards in place of img2dataset" in status.advice


def test_a_large_folder_of_img2datasets_files_is_not_measured_file_by_file(tmp_path):
    build(tmp_path, [2], "files")
    (tmp_path / "_img2shards/job.json").unlink()
    size = sum(path.stat().st_size for path in (*tmp_path.glob("00000/*"), tmp_path / "00000.parquet"))
    for count, expected in ((2, size), (200_000, None)):
        stats = {"count": count, "successes": count, "status_dict": {"success": count}}
        (tmp_path / "00000_stats.json").write_text(json.dumps(stats))
        assert status_of(tmp_path).bytes == expected


def test_the_next_command_finishes_a_reshard(tmp_path):
    samples = build(tmp_path / "old")
    (tmp_path / "drop.txt").write_text(samples[0]["key"])
    reshard(tmp_path / "old", tmp_path / "new", shard_count=3, shuffle=True, seed=5, drop=tmp_path / "drop.txt")
    whole = fingerprints(tmp_path / "new")
    for path in tmp_path.glob("new/00001*"):
        path.unlink()
    run(*shlex.split(status_of(tmp_path / "new").next_command)[1:])
    assert fingerprints(tmp_path / "new") == whole


def test_a_folder_without_shards_is_a_usage_error(tmp_path):
    assert "missing or empty" in run("status", tmp_path / "typo", expect=2).stderr
    assert not (tmp_path / "typo").exists()
