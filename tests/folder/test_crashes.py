"""Fail every storage call in turn, during download and retry. tests/slow has repair, overwrite and other formats."""

import itertools
import json
import os
import re
import shutil
from contextlib import suppress

import pyarrow.parquet as pq
import pytest

from img2shards import TemporaryError
from img2shards.records import Failure
from img2shards.storage import disk
from tests.folder.faulty_disk import Crash, FaultyDisk
from tests.inline import Inline
from tests.running import members, picture, snapshot, write_list

URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(5)]
HEALTHY = {url: picture(number, (16, 16)) for number, url in enumerate(URLS)} | {URLS[4]: Failure("http_404", "gone")}
FLAKY = HEALTHY | {URLS[1]: Failure("http_503", "busy")}


class Scenario:
    def __init__(self, tmp_path, operation, output_format):
        self.out, self._operation, self._format = tmp_path / "out", operation, output_format
        self._start = tmp_path / "start"
        self._flags = {"url_list": write_list(tmp_path / "l.tsv", URLS), "output_folder": self.out, "image_size": 16}
        self._flags |= {"caption_col": "caption", "number_sample_per_shard": 3, "output_format": output_format}
        self.out.mkdir()
        if operation != "download":
            size = 8 if operation == "overwrite" else 16
            Inline(FLAKY if operation == "retry" else HEALTHY).download(**self._flags | {"image_size": size})
        if operation == "repair":
            self._damage()
        shutil.copytree(self.out, self._start)

    def _damage(self):
        if self._format == "files":
            (self.out / "00000/000001.jpg").write_bytes(b"rot")
        else:
            data = bytearray((self.out / "00000.tar").read_bytes())
            data[pq.read_table(self.out / "00000.parquet")["sample_offset"][1].as_py() + 700] ^= 1
            (self.out / "00000.tar").write_bytes(data)

    def reset(self):
        shutil.rmtree(self.out)
        shutil.copytree(self._start, self.out)

    def run(self):
        engine = Inline(HEALTHY)
        if self._operation in ("retry", "repair"):
            getattr(engine, self._operation)(self.out)
        else:
            engine.download(
                **self._flags, incremental_mode="overwrite" if self._operation == "overwrite" else "incremental"
            )
        return engine.asked

    def visible(self):
        """Markers hold times, so only what they say of the files is compared."""
        files = {name: data for name, (data, _) in snapshot(self.out).items()}
        return {
            name: json.loads(data)["files"] if name.endswith("_stats.json") else data for name, data in files.items()
        }


def by_entry(files):
    """A folder of files is one entry, whole or not at all."""
    entries = {}
    for name, data in files.items():
        entries.setdefault(name.partition("/")[0], {})[name] = data
    return entries


FAULTS = ("error", "crash", "crash and names")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("operation", ["download", "retry"])
def test_after_any_failed_call_files_are_whole_nothing_is_lost_and_a_rerun_gives_the_reference(
    tmp_path, monkeypatch, operation, fault
):
    fail_each_call(tmp_path, monkeypatch, operation, "webdataset", fault)


def fail_each_call(tmp_path, monkeypatch, operation, output_format, fault):
    monkeypatch.setattr(disk, "sync", lambda path: None)
    monkeypatch.setattr(disk, "sync_tree", lambda path: None)
    scenario = Scenario(tmp_path, operation, output_format)
    old = by_entry(scenario.visible())
    needed = scenario.run()
    reference = scenario.visible()
    new = by_entry(reference)
    assert old != new

    for call in itertools.count(1):
        scenario.reset()
        with monkeypatch.context() as patch:
            faulty = FaultyDisk(scenario.out, patch, call, fault)
            with suppress(Crash, TemporaryError):
                scenario.run()
        faulty.power_on()
        if not faulty.fired:
            assert call > 15
            break
        where = faulty.calls[call - 1]
        left = by_entry(scenario.visible())
        for name, entry in left.items():
            assert entry in (old.get(name), new.get(name)), (where, name)
            if name.endswith("_stats.json") and operation != "repair":
                version = new if entry == new[name] else old
                assert all(left[file] == version[file] for file in entry[name]), (where, name)
        asked = scenario.run()
        assert scenario.visible() == reference, where
        assert set(asked) <= set(needed), where


def test_files_are_synced_before_their_rename_and_the_marker_comes_last(tmp_path, monkeypatch):
    scenario = Scenario(tmp_path, "retry", "webdataset")
    faulty = FaultyDisk(scenario.out, monkeypatch)
    scenario.run()
    faulty.power_on()
    temporaries = {call[1]: f"new {call[2]}" for call in faulty.calls if call[0] == "rename"}
    assert not any(re.search(r"\.(tar|parquet|json)$", name) for name in temporaries)
    lasting = [call for call in faulty.calls if call[0] != "write" and not call[-1].endswith(".progress")]
    story = [f"{call[0]} {temporaries.get(call[1], call[1])}" for call in lasting]
    assert story == [
        *("sync new 00000.tar", "sync new 00000.parquet"),
        *("remove sizes.json", "sync .", "remove 00000_stats.json", "sync ."),
        *("rename new 00000.tar", "sync .", "rename new 00000.parquet", "sync ."),
        *("sync new 00000_stats.json", "rename new 00000_stats.json", "sync ."),
        "remove _img2shards/spools/00000.spool",
        *("sync new sizes.json", "rename new sizes.json", "sync ."),
    ]
    assert len(members(scenario.out / "00000.tar")) == 9


def test_sync_reaches_the_kernel(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr("os.fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path):
        disk.sync(path)
    assert synced == [(tmp_path / "file").stat().st_ino, tmp_path.stat().st_ino]


def test_a_read_error_during_salvage_is_a_fault_and_not_the_end_of_the_data(tmp_path, monkeypatch):
    scenario = Scenario(tmp_path, "retry", "webdataset")
    before = scenario.visible()

    def unreadable(file, on_damage):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr("img2shards.formats.builtin.webdataset._members", unreadable)
    with pytest.raises(TemporaryError, match="Input/output error"):
        scenario.run()
    assert scenario.visible() == before
