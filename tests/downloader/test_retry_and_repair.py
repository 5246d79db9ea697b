"""verify, verify --repair and retry, through the real command."""

import json
import shutil

import pytest

import img2shards
from img2shards.folder.folder import Folder
from img2shards.folder.locks import read_progress
from tests.running import fingerprints, metadata, picture, run, snapshot, started, wait_until


@pytest.fixture
def finished(site):
    img2shards.download(**site.flags(processes_count=1))
    site.server.requests.clear()
    return site


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)


def sample_offset(folder, row):
    return metadata(folder)[row]["sample_offset"]


def test_verify_names_each_damaged_and_missing_shard_and_repair_fetches_only_what_was_lost(finished):
    out = finished.out
    original = fingerprints(out) | fingerprints(out, "*.parquet") | fingerprints(out, "sizes.json")
    assert "Sound: 5 of 5 shards, with 120 samples" in run("verify", out).stdout
    cut, image, header = sample_offset(out, 20), sample_offset(out, 30) + 900, sample_offset(out, 40) + 3
    (out / "00000.tar").write_bytes((out / "00000.tar").read_bytes()[:cut])
    flip(out / "00001.tar", image)
    flip(out / "00001.tar", header)
    (out / "00002.parquet").write_bytes(b"PAR1")
    for path in out.glob("00004*"):
        path.unlink()

    text = run("verify", out, expect=1).stdout
    assert all(f"Shard 0000{shard} is damaged" in text for shard in (0, 1, 2))
    assert "Missing: 1 shard: 00004" in text
    quick = json.loads(run("verify", "--quick", "--json", out, expect=1).stdout)
    assert (quick["ok"], list(quick["damaged"]), quick["missing"]) == (False, ["00000", "00002"], ["00004"])

    untouched = snapshot(out)["00003.tar"]
    assert "Repaired 4 shards" in run("verify", "--repair", out).stdout
    asked = sorted(int(request.path[1:-4]) for request in finished.server.requests if request.method == "GET")
    assert asked == [*range(20, 25), 30, 40, *range(100, 120)]
    assert fingerprints(out) | fingerprints(out, "*.parquet") | fingerprints(out, "sizes.json") == original
    assert snapshot(out)["00003.tar"] == untouched
    run("verify", out)


def test_repair_says_what_it_could_not_restore(finished):
    out = finished.out
    for row in (3, 4):
        flip(out / "00000.tar", sample_offset(out, row) + 900)
    finished.server.add("/3.jpg", b"", status=404)
    finished.server.add("/4.jpg", picture(1000))
    (out / "00002.parquet").unlink()
    moved = finished.list.rename(finished.root / "moved.tsv")

    text = run("verify", "--repair", out, expect=1).stdout
    assert "Could not restore 1 sample, now recorded as failed: 0000003 (http_404)" in text
    assert "another image for 1 sample: 0000004" in text
    assert "whose rows are lost: 00002. Pass the list with --url_list" in text
    run("verify", "--repair", out, url_list=moved)
    assert "119 samples" in run("verify", out).stdout


def test_repair_never_counts_a_lost_sample_as_saved(finished):
    (finished.out / "00000.tar").unlink()
    finished.hold_after(5)
    with started("verify", "--repair", finished.out):
        live = wait_until(lambda: (now := read_progress(Folder(finished.out))) and now.rows and now)
    assert live.saved == live.rows <= 5


def test_repair_counts_the_samples_that_were_lost_with_their_rows(finished):
    for name in ("00001.tar", "00001.parquet"):
        (finished.out / name).unlink()
    finished.server.add("/30.jpg", b"", status=404)
    result = img2shards.verify(finished.out, repair=True, log_format="none")
    assert (result.short, result.lost, result.ok) == ({"00001": 1}, [], False)


def test_repair_with_no_network_changes_nothing(finished):
    flip(finished.out / "00000.tar", 900)
    before = snapshot(finished.out)
    finished.server.stop()
    run("verify", "--repair", finished.out, retries=0, expect=75)
    assert snapshot(finished.out) == before


def test_download_fetches_again_what_a_deleted_file_held(finished):
    original = fingerprints(finished.out)
    (finished.out / "00001.tar").unlink()
    assert "00001.tar is missing" in run(**finished.flags()).text
    assert (fingerprints(finished.out), finished.server.count()) == (original, 25)


def test_retry_asks_only_for_transient_failures_and_needs_no_list(site):
    reference, server = site.reference(), site.server
    for row, status in ((3, 500), (30, 404), (55, 502)):
        server.add(f"/{row}.jpg", b"", status=status)
    server.add("/80.jpg", picture(80), delay=3)
    run(**site.flags(retries=0, timeout=2))
    assert [row["reason"] for row in metadata(site.out) if row["reason"]] == [
        "http_500",
        "http_404",
        "http_502",
        "timeout",
    ]
    site.list.unlink()
    moved = shutil.move(site.out, site.root / "moved")
    before = snapshot(moved)

    for row in (3, 30):
        server.add(f"/{row}.jpg", picture(row))
    server.requests.clear()
    assert "Recovered 2 images, and rewrote 2 shards" in run("retry", moved, timeout=60).stdout
    asked = {request.path for request in server.requests}
    # One URL that has served may be asked for too, to see whether the host is up.
    assert "/30.jpg" not in asked >= {"/3.jpg", "/55.jpg", "/80.jpg"}
    assert len(asked) <= 4
    changed = {name[:5] for name, state in snapshot(moved).items() if state != before[name]}
    assert changed == {"00000", "00003", "sizes"}

    server.add("/55.jpg", picture(55))
    run("retry", moved, reasons="http_404,transient")
    assert fingerprints(moved) == reference
    assert sum(json.loads((moved / "sizes.json").read_text()).values()) == 120
    assert "some of" in run("retry", moved, reasons="flaky", expect=2).text


def test_relative_paths_mean_the_same_in_a_repair_from_another_directory(tmp_path):
    (tmp_path / "a.jpg").write_bytes(picture(0))
    (tmp_path / "l.txt").write_text("a.jpg\n")
    run("l.txt", "--allow_local_files", output_folder="out", cwd=tmp_path)
    original = fingerprints(tmp_path / "out")
    (tmp_path / "out/00000.tar").unlink()
    run("verify", "--repair", tmp_path / "out")
    assert fingerprints(tmp_path / "out") == original
