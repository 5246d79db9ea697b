"""Folders that refuse us, lose their locks' handles, or have a second writer."""

import errno
import fcntl
import os

import pytest

from img2shards import TemporaryError, UsageError
from img2shards.folder import locks
from img2shards.folder.folder import Folder
from img2shards.records import Failure
from img2shards.storage import disk
from tests.inline import Inline
from tests.running import fingerprints, picture, run, snapshot, write_list

URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(4)]
REPLIES = {url: picture(number) for number, url in enumerate(URLS)}


def refuse(number):
    def call(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return call


class Interrupting(dict):
    """Replies that call `interruption` when the last URL is asked for."""

    def __init__(self, replies, interruption):
        super().__init__(replies)
        self._interruption = interruption

    def __getitem__(self, url):
        if url == URLS[-1]:
            self._interruption()
        return super().__getitem__(url)


@pytest.fixture
def flags(tmp_path):
    return {"url_list": write_list(tmp_path / "list.tsv", URLS), "output_folder": tmp_path / "out"}


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.EPERM])
@pytest.mark.parametrize("call", ["write", "create", "rename"])
@pytest.mark.parametrize("mode", ["incremental", "overwrite"])
def test_a_folder_that_turns_read_only_in_mid_run_is_exit_75(flags, monkeypatch, mode, call, number):
    if mode == "overwrite":
        Inline(REPLIES).download(**flags, image_size=8)
    with monkeypatch.context() as patch, pytest.raises(TemporaryError, match=os.strerror(number)):
        Inline(Interrupting(REPLIES, lambda: patch.setattr(disk, call, refuse(number)))).download(
            **flags, incremental_mode=mode
        )
    assert Inline(REPLIES).download(**flags, incremental_mode=mode).saved == 4


def test_a_workers_refusal_reaches_the_command_as_exit_75(tmp_path, server):
    temporaries = tmp_path / "out/_img2shards/tmp"

    def block_and_reply(request):
        # Root ignores permissions, but not a file where a folder should be.
        temporaries.rename(temporaries.with_name("moved"))
        temporaries.touch()
        request.reply(picture(0))

    url_list = write_list(tmp_path / "list.tsv", [server.route("/a.jpg", block_and_reply)])
    assert "Access was lost" in run(url_list, output_folder=tmp_path / "out", processes_count=1, expect=75).text


def test_a_folder_that_is_read_only_from_the_start_is_exit_2(flags, monkeypatch):
    monkeypatch.setattr(os, "mkdir", refuse(errno.EROFS))
    with pytest.raises(UsageError, match="Read-only file system"):
        Inline(REPLIES).download(**flags)


@pytest.mark.parametrize(("module", "name"), [(fcntl, "flock"), (os, "fstat"), (os, "open")])
def test_a_stale_nfs_handle_on_a_lock_is_retried(tmp_path, monkeypatch, module, name):
    folder = Folder(tmp_path)
    folder.prepare()
    real, calls = getattr(module, name), [refuse(errno.ESTALE)] * 3

    def stale_at_first(*arguments):
        return (calls.pop() if calls else real)(*arguments)

    monkeypatch.setattr(module, name, stale_at_first)
    with locks.run_lock(folder, "download"):
        assert (calls, len(locks.live_runs(folder))) == ([], 1)


def test_a_handle_that_stays_stale_is_exit_75(flags, monkeypatch):
    monkeypatch.setattr(locks, "_STALE_TIMEOUT", 0)
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ESTALE))
    with pytest.raises(TemporaryError, match="Stale"):
        Inline(REPLIES).download(**flags)


@pytest.mark.parametrize("operation", ["download", "retry"])
def test_a_second_writer_on_an_object_store_cannot_replace_a_committed_shard(flags, tmp_path, store, operation):
    out = flags["output_folder"]
    flags["output_folder"] = f"store://{out}"
    if operation == "retry":
        Inline(REPLIES | {URLS[-1]: Failure("http_503", "busy")}).download(**flags, work_dir=tmp_path / "first")
    committed = {}

    def work(replies, machine):
        if operation == "retry":
            return Inline(replies).retry(flags["output_folder"], work_dir=tmp_path / machine)
        return Inline(replies).download(**flags, work_dir=tmp_path / machine)

    def overtake():
        work(REPLIES, "first")
        committed.update(snapshot(out))

    with pytest.raises(TemporaryError, match="Another run wrote shard 00000"):
        work(Interrupting(dict.fromkeys(URLS, picture(9)), overtake), "second")
    assert snapshot(out) == committed
    assert list(fingerprints(out)) == ["00000.tar"]
