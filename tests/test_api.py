"""The public functions, as a program calls them."""

import dataclasses
import inspect
import os
import pkgutil
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import img2shards
from img2shards.cli.flags import Flag
from img2shards.cli.main import load_command
from tests.dataset.building import build
from tests.running import picture, serve_pictures, wait_until, write_list

FUNCTIONS = (
    *("annotate", "download", "estimate", "index", "query", "rebuild", "report"),
    *("reshard", "resume", "retry", "share", "status", "takedown", "verify"),
)
FIELDS = {
    "AnnotateResult": "step columns samples undecodable shards_written shards_skipped removed",
    "Estimate": "rows sampled success_rate success_interval reasons download_bytes disk_bytes seconds hosts",
    "IndexResult": "samples notes complete",
    "QueryResult": "rows table",
    "RepairResult": "before repaired rowless lost short altered",
    "ReportResult": "location problems",
    "ReshardResult": "destination shards written samples smallest largest left_out unmatched complete",
    "ShareResult": "destination rows columns notes",
    "Status": "folder format complete shards shards_done rows samples bytes reasons running advice next_command",
    "Summary": "output_folder shards rows saved reasons bytes recovered seconds complete exit_code",
    "TakedownResult": "samples unmatched shards_written sources notes",
    "VerifyResult": "shards samples damaged missing unfinished unchecked advice",
}


def test_the_public_names_are_pinned_and_no_module_hides_one():
    others = ("DamageError", "Img2ShardsError", "TemporaryError", "UsageError", "__version__", "open_dataset")
    assert img2shards.__all__ == sorted((*FUNCTIONS, *FIELDS, *others))
    assert all(getattr(img2shards, name) for name in img2shards.__all__)
    assert not {module.name for module in pkgutil.iter_modules(img2shards.__path__)} & set(img2shards.__all__)
    for name, fields in FIELDS.items():
        assert set(fields.split()) <= {field.name for field in dataclasses.fields(getattr(img2shards, name))}


def test_the_functions_are_imported_without_anything_heavy_or_the_command_line():
    program = f"import sys; from img2shards import {', '.join(FUNCTIONS)}; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pyarrow", "aiohttp", "PIL", "fsspec", "click", "img2shards.cli"} & set(modules)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_the_flags_of_its_command_and_no_other_keyword(name, tmp_path):
    function = getattr(img2shards, name)
    flags = {each.name for each in load_command(name).params if isinstance(each, Flag)} - {"json"}
    assert set(inspect.signature(function).parameters) - {"folder", "source", "destination", "sql", "file"} == flags
    with pytest.raises(img2shards.UsageError, match="Did you mean work_dir"):
        function(*[tmp_path] * (1 + (name in ("query", "rebuild", "reshard", "share", "takedown"))), workdir="scratch")


def test_the_example_in_the_manual_runs(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_list(tmp_path / "urls.tsv", [*serve_pictures(server, 5), server.url("/gone.jpg")])
    manual = (Path(__file__).parents[1] / "docs/python.md").read_text()
    threads = set(threading.enumerate())
    exec(re.search(r"(?s)```python\n(.*?)```", manual)[1], {})
    printed = capsys.readouterr().out
    assert printed.startswith("Saved 5 of 6 rows")
    assert "Recovered 0 images" in printed
    assert printed.endswith("5 2 even/report.html\n")
    assert ours() <= threads


def ours():
    """Without the threads of the test's web server, or Python's lasting records of native ones that have called it."""
    return {thread for thread in threading.enumerate() if not re.search("serve|_handle|^Dummy", thread.name)}


def test_damage_is_a_result_with_advice_and_nothing_is_printed(tmp_path, capsys):
    build(tmp_path)
    (tmp_path / "00002.tar").write_text("cut")
    result = img2shards.verify(tmp_path)
    assert (result.ok, list(result.damaged), result.samples) == (False, ["00002"], 17)
    assert result.advice == f"img2shards verify --repair {tmp_path}"
    assert img2shards.status(tmp_path).shards_damaged == 1
    assert capsys.readouterr() == ("", "")


def test_an_interrupted_download_leaves_no_thread_waiting_on_its_pipe(server, tmp_path):
    os.mkfifo(pipe := tmp_path / "list.txt")
    # Open for reading too, so that it never ends. The first block is enough for some shards, and no more comes.
    writer = os.open(pipe, os.O_RDWR)
    line = f"{server.add('/' + 'a' * 2000, picture(0))}\n".encode()
    options = {"output_folder": tmp_path / "out", "number_sample_per_shard": 100, "processes_count": 1}

    def feed_and_interrupt():
        os.write(writer, line * 1500)
        wait_until((tmp_path / "out/00001_stats.json").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threads, feeder = set(threading.enumerate()), threading.Thread(target=feed_and_interrupt)
    feeder.start()
    with pytest.raises(KeyboardInterrupt):
        img2shards.download(pipe, input_format="txt", log_format="none", **options)
    feeder.join()
    assert ours() <= threads
    os.close(writer)
