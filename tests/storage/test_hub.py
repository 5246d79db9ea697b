"""Hugging Face repositories, through the real client and a stand-in that has the Hub's limits."""

import hashlib
import json
import socket
import threading
import time
from collections import Counter
from types import SimpleNamespace

import huggingface_hub.constants
import pytest

import img2shards
from img2shards import TemporaryError, UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.locks import run_lock
from img2shards.options.job import StorageOptions
from img2shards.records import Failure
from img2shards.storage import hub as hub_storage
from img2shards.storage import remote, retry
from tests.dataset.building import build, plain
from tests.inline import Inline
from tests.running import fingerprints, picture, run, serve_pictures, write_list
from tests.servers.hub import READ_TOKEN, REPOSITORY, Hub, Refusal
from tests.storage.storage_suite import StorageSuite, publish

pytestmark = [
    pytest.mark.usefixtures("no_waiting"),
    # The client's own use of httpx.
    pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning"),
]

OUT = f"hf://datasets/{REPOSITORY}/data"
URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(8)]
REPLIES = {url: picture(number) for number, url in enumerate(URLS)}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"The client was about to ask {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    # The stand-in takes large files by Git LFS, as the Hub does from a client without Xet.
    for name in ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(huggingface_hub.constants, name, True)
    with Hub() as hub:
        for name, value in {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "*"}.items():
            monkeypatch.setenv(name, value)
        yield hub
        huggingface_hub.close_session()


@pytest.fixture
def flags(hub, tmp_path):
    flags = {"url_list": write_list(tmp_path / "list.tsv", URLS), "output_folder": OUT, "number_sample_per_shard": 2}
    return flags | {"storage_options": hub.options, "work_dir": tmp_path / "work", "image_size": 16}


def machine(hub, path):
    folder = Folder(OUT, StorageOptions(hub.options, str(path)))
    folder.prepare()
    return folder


def tars(hub):
    files = {path.removeprefix("data/"): data for path, data in hub.files.items()}
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items() if name.endswith(".tar")}


class TestStorageDuringARun(StorageSuite):
    @pytest.fixture
    def folder(self, hub, tmp_path):
        with run_lock(folder := machine(hub, tmp_path), "test"):
            yield folder

    def test_a_folder_whose_name_begins_alike_stays_apart(self, folder, hub):
        hub.commit({"data2/00000.tar": b"theirs"})
        assert (folder.storage.list(), folder.storage.read("00000.tar")) == ({}, None)


def test_a_job_of_more_files_than_an_hour_has_commits_takes_three_and_leaves_no_files(hub, server, tmp_path):
    flags = {"url_list": write_list(tmp_path / "l.tsv", serve_pictures(server, 44)), "number_sample_per_shard": 1}
    (temporary := tmp_path / "tmp").mkdir()
    hub_flags = {"storage_options": json.dumps(hub.options), "env": {"TMPDIR": temporary}}
    started = time.monotonic()
    run(**flags, **hub_flags, output_folder=OUT, processes_count=2)
    assert len(hub.files) == 44 * 3 + 2 > hub.commits_an_hour
    assert hub.commits[0] == ["data/_img2shards/job.json"]
    assert "data/sizes.json" in hub.commits[-1]
    for names in hub.commits:
        assert set(Counter(name[:10] for name in names if name[5].isdecimal()).values()) <= {3}, "A shard was parted."
    assert 3 <= len(hub.commits) <= 3 + (time.monotonic() - started) // hub_storage.SECONDS_PER_COMMIT
    left = {path.name for path in temporary.rglob("*") if path.is_file() and path.stat().st_size > 10}
    assert left == {"run.log"}
    run(**flags, output_folder=tmp_path / "local", processes_count=1)
    assert tars(hub) == fingerprints(tmp_path / "local")
    assert "44 samples" in run("verify", OUT, **hub_flags).stdout


def test_a_long_run_commits_as_it_goes_and_ranks_share_the_hour(hub, tmp_path, monkeypatch):
    now = time.time()
    with run_lock(folder := machine(hub, tmp_path), "download", 0, 4):
        for number, seconds in enumerate((0, 100, 170, 200)):
            monkeypatch.setattr(time, "time", lambda: now + seconds)  # noqa: B023
            folder.write(f"{number}.json", b"{}")
        assert hub.commits == [["data/0.json"], ["data/1.json", "data/2.json", "data/3.json"]]


def test_writers_without_a_run_on_their_machine_take_turns(hub, tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    for number in range(2):
        publish(node := machine(hub, tmp_path / str(number)), f"0000{number}.tar", b"tar")
        node.write(f"0000{number}_stats.json", b"{}", exclusive=True)
    assert list(map(len, hub.commits)) == [2, 2]
    assert waits[0] == 0 < waits[1] <= hub_storage.SECONDS_PER_COMMIT


def test_a_spent_hour_is_exit_75_and_nothing_is_fetched_again(hub, flags):
    hub.commits_an_hour = 1
    with pytest.raises(TemporaryError, match=r"exceeded the rate limit.*wait in --work_dir"):
        Inline(REPLIES).download(**flags)
    place = {name: flags[name] for name in ("storage_options", "work_dir")}
    assert img2shards.status(OUT, **place).shards_done == 0
    hub.commits_an_hour = 128
    assert (engine := Inline(REPLIES)).download(**flags).saved == 8
    assert (engine.asked, len(tars(hub)), img2shards.status(OUT, **place).complete) == ([], 4, True)


@pytest.mark.parametrize("moment", ["before_request", "before_commit"])
@pytest.mark.parametrize("header", [("RateLimit", '"api";r=0;t={}'), ("Retry-After", "{}"), None])
def test_a_spent_window_of_five_minutes_is_waited_out(hub, tmp_path, monkeypatch, moment, header):
    folder, waits = machine(hub, tmp_path), []

    def refuse():
        if (left := 300 - int(sum(waits))) > 0:
            raise Refusal(429, "Too many requests", headers=header and {header[0]: header[1].format(left)})

    setattr(hub, moment, refuse)
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.25)
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr(hub_storage, "SECONDS_PER_COMMIT", 0)
    folder.write("0.json", b"{}", exclusive=moment == "before_request")
    assert hub.files == {"data/0.json": b"{}"}
    assert 300 <= sum(waits) <= (301 if header else 360)


def test_retry_index_and_overwrite_each_take_one_commit(hub, flags, tmp_path):
    place = {name: flags[name] for name in ("storage_options", "work_dir")}
    Inline(REPLIES | dict.fromkeys(URLS[::2], Failure("http_503", "busy"))).download(**flags)
    commits = len(hub.commits)
    assert Inline(REPLIES).retry(OUT, **place).recovered == 4
    img2shards.index(OUT, dali=True, processes_count=1, **place)
    assert {"data/00003.idx", "data/README.md"} <= hub.files.keys()
    Inline(REPLIES).download(**flags | {"output_folder": tmp_path / "local"})
    assert tars(hub) == fingerprints(tmp_path / "local")
    Inline(REPLIES).download(**flags, incremental_mode="overwrite", limit=2)
    names = ("00000.parquet", "00000.tar", "00000_stats.json", "_img2shards/job.json", "sizes.json")
    assert (sorted(hub.files), len(hub.commits)) == ([f"data/{name}" for name in names], commits + 3)


def test_a_retry_that_ends_in_an_error_still_commits_the_other_shards(hub, flags):
    Inline(REPLIES | dict.fromkeys(URLS[::2], Failure("http_503", "busy"))).download(**flags)
    hub.commit({"data/00000.tar": b"cut"})
    with pytest.raises(img2shards.DamageError, match="The others were retried"):
        Inline(REPLIES).retry(OUT, storage_options=hub.options, work_dir=flags["work_dir"])
    assert list(json.loads(hub.files["data/sizes.json"]).values()) == [1, 2, 2, 2]


def test_a_commit_whose_reply_was_lost_is_not_taken_for_another_runs(hub, flags):
    hub.replies_to_lose = 2
    assert Inline(REPLIES).download(**flags).saved == 8
    assert (hub.replies_to_lose, len(hub.commits), len(tars(hub))) == (0, 2, 4)


def test_a_shard_that_another_machine_commits_first_is_kept(hub, flags):
    theirs = {f"data/00001{suffix}": b"theirs" for suffix in (".tar", "_stats.json")}
    hub.before_commit = lambda: len(hub.commits) == 1 and hub.commit(theirs)
    with pytest.raises(TemporaryError, match=r"another run has written .*00001\.tar"):
        Inline(REPLIES).download(**flags)
    assert {path: data for path, data in hub.files.items() if "00001" in path} == theirs
    assert len(tars(hub)) == 4


def test_a_job_of_more_files_than_a_folder_holds_is_refused_before_any_download(hub, flags, tmp_path):
    flags["url_list"] = write_list(tmp_path / "long.tsv", URLS * 1000)
    with pytest.raises(UsageError, match=r"at most 10,000 files, or 3,330 shards.*--number_sample_per_shard"):
        (engine := Inline(REPLIES)).download(**flags)
    assert (engine.asked, hub.commits) == ([], [])


def test_the_hubs_own_refusal_of_a_full_folder_is_passed_on(hub, flags):
    hub.files_in_a_folder = 5
    with pytest.raises(UsageError, match="too many files per directory"):
        Inline(REPLIES).download(**flags)


@pytest.mark.parametrize(
    ("token", "url", "message"),
    [
        (READ_TOKEN, OUT, "Not allowed to write"),
        ("hf_wrong", OUT, "Check the credentials"),
        (None, "hf://datasets/acme/typo", "Create the repository first"),
    ],
)
def test_a_wrong_token_or_repository_is_exit_2_before_any_download(hub, flags, token, url, message):
    flags |= {"output_folder": url, "storage_options": hub.options | ({"token": token} if token else {})}
    with pytest.raises(UsageError, match=message):
        (engine := Inline(REPLIES)).download(**flags)
    assert engine.asked == []


def test_a_hub_that_never_answers_a_commit_is_exit_75(hub, flags, monkeypatch):
    monkeypatch.setattr(hub_storage, "_TIMEOUT", 0.2)
    monkeypatch.setattr(retry, "ATTEMPTS", 2)
    hub.before_commit = (released := threading.Event()).wait
    try:
        with pytest.raises(TemporaryError, match="timed out"):
            Inline(REPLIES).download(**flags)
    finally:
        released.set()


def test_an_old_client_is_refused(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "__version__", "1.7.2")
    with pytest.raises(UsageError, match=r"needs huggingface_hub 1\.8 or later"):
        Folder(OUT, StorageOptions(hub.options))


def test_one_sample_or_one_piece_of_a_list_costs_a_small_read(hub, tmp_path):
    expected = plain(build(tmp_path, [200]))
    names = [*(path.name for path in tmp_path.glob("0*")), "_img2shards/job.json"]
    hub.commit({f"data/{name}": (tmp_path / name).read_bytes() for name in names})
    assert img2shards.open_dataset(OUT, storage_options=hub.options)[100] == expected[100]
    assert hub.bytes_read.pop("data/00000.tar") <= 64 << 10 < len(hub.files["data/00000.tar"]) / 10
    filesystem, path = remote.connect(f"{OUT}/00000.tar", hub.options)
    assert len(filesystem.cat_file(path, start=1000, end=2000)) == 1000
    assert hub.bytes_read["data/00000.tar"] < 1100


def test_a_listing_of_several_pages_is_whole(hub, tmp_path):
    hub.commit({f"data/{number:05d}.tar": b"x" for number in range(1010)})
    assert len(machine(hub, tmp_path).storage.list()) == 1010
