"""A job that the first release began goes on reading its list as that release did."""

import json

import pytest

from img2shards.lists import JobHistory
from tests.lists.reading import A, B, C, opened, read, write
from tests.running import fingerprints, metadata, run, serve_pictures


@pytest.mark.parametrize(
    ("name", "content", "settings", "rows"),
    [
        ("a.csv", f'url\n"{A}, {B}"\n', {}, [f"{A}, {B}"]),
        ("a.jsonl", (json.dumps({"url": [A]}) + "\n") * 2, {}, [f'["{A}"]'] * 2),
        ("a.txt", f"1 {A}\n2 {B}\n", {}, [f"1 {A}", f"2 {B}"]),
        ("a.tsv", f"{A}\ta\tb\n{B}\tc\n", {}, ["line 1 has 3 fields, expected 2", ("c", B)]),
        ("a.tsv", f"{A}\t窗台\n".encode("gbk"), {}, [("´°̨", A)]),
        ("a.tsv", f"{A}\t".encode() + b"\x93caf\xe9\x94 \x81\n", {}, [("“café” \x81", A)]),
        ("a.tsv", f"{A}\té\n{B}\t".encode() + b"\xe9\n", {"encoding": "utf-8"}, [("é", A), ("é", B)]),
        ("a.tsv", f"{C}\t猫\n".encode("utf-16"), {}, [("猫", C)]),
    ],
)
def test_a_known_file_gives_the_rows_that_it_gave_then(tmp_path, name, content, settings, rows):
    path = write(tmp_path / name, content)
    assert read(path, history=JobHistory(first_release_files=frozenset({str(path)})), **settings) == rows


def test_a_moved_file_is_known_by_its_fingerprint_and_another_file_is_read_by_todays_rules(tmp_path):
    history = JobHistory(first_release_files=frozenset({opened(write(tmp_path / "a.txt", A)).files[0].fingerprint}))
    assert opened(write(tmp_path / "moved.txt", A), history=history).rules == 1
    assert opened(write(tmp_path / "other.txt", B), history=history).rules == 2


def test_an_unfinished_job_with_several_urls_in_a_cell_resumes_and_an_overwrite_splits_them(tmp_path, server):
    served, out = serve_pictures(server, 4), tmp_path / "out"
    lines = [f"{served[0]},{served[1]}", *served[2:]]
    path = write(tmp_path / "list.txt", "\n".join(lines))
    flags = {"output_folder": out, "number_sample_per_shard": 2, "processes_count": 1}
    run(path, split_urls=False, **flags)
    whole = fingerprints(out)
    job = json.loads((record := out / "_img2shards" / "job.json").read_text())
    del job["segments"][0]["list_rules"], job["segments"][0]["settings"]["split_urls"]
    record.write_text(json.dumps(job))
    for file in out.glob("00001*"):
        file.unlink()

    run(path, **flags)
    assert ([row["url"] for row in metadata(out)], fingerprints(out)) == (lines, whole)
    for mode in ("overwrite", "incremental"):
        run(path, incremental_mode=mode, **flags)
        assert [row["url"] for row in metadata(out)] == served
