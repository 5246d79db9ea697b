import datetime
import hashlib
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from img2shards.errors import StorageError
from img2shards.folder.folder import Folder
from img2shards.options.job import StorageOptions
from img2shards.storage import retry
from img2shards.storage.objects import PART_SIZE
from tests.running import (
    environment,
    fingerprints,
    members,
    picture,
    run,
    serve_pictures,
    started,
    wait_until,
    write_list,
)
from tests.slow.s3_proxy import FAULTS, EveryTenth, Exchange, S3Proxy
from tests.slow.s3_server import KEY, SECRET, VARIABLES, s3_server
from tests.storage.storage_suite import StorageSuite, publish

ROWS, PER_SHARD = 60, 10
THREE_PARTS = 2 * PART_SIZE + 1


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        with s3_server(tmp_path_factory.mktemp("s3")) as server:
            yield server


@pytest.fixture
def proxy(s3):
    with S3Proxy(s3) as proxy:
        yield proxy


class Place:
    """A prefix of the test's own in the bucket, and the flags that reach it."""

    def __init__(self, s3, options, tmp_path):
        self.s3, self.prefix, self.work = s3, uuid.uuid4().hex, tmp_path / "work"
        self.url, self.options = f"s3://{s3.bucket}/{self.prefix}", options
        self.flags = {"storage_options": json.dumps(options), "work_dir": self.work}

    def objects(self):
        return self.s3.objects(self.prefix)

    def tars(self):
        found = self.objects()
        return {name: hashlib.sha256(found[name]).hexdigest() for name in found if name.endswith(".tar")}

    def folder(self):
        folder = Folder(self.url, StorageOptions(self.options, str(self.work)))
        folder.prepare()
        return folder


@pytest.fixture
def place(s3, proxy, tmp_path):
    return Place(s3, proxy.options, tmp_path)


@pytest.fixture
def listed(server, tmp_path):
    """The flags of a small job with one dead link."""
    urls = serve_pictures(server, ROWS)
    server.add("/7.jpg", b"", 404)
    flags = {"url_list": write_list(tmp_path / "list.tsv", urls), "caption_col": "caption"}
    return flags | {"number_sample_per_shard": PER_SHARD, "processes_count": 1}


@pytest.fixture
def local(listed, server, tmp_path):
    """That job's folder on local disk."""
    run(**listed, output_folder=tmp_path / "local")
    server.requests.clear()
    return tmp_path / "local"


class TestStorageOnS3(StorageSuite):
    @pytest.fixture
    def folder(self, s3, tmp_path):
        return Place(s3, s3.options, tmp_path).folder()


def test_retry_after_is_obeyed_before_any_other_attempt(place, proxy, monkeypatch):
    waits, storage = [], place.folder().storage
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=waits.append))
    proxy.rule = lambda exchange: exchange.relay() if waits else exchange.ask_to_wait()
    assert storage.read("job.json") is None
    assert (len(proxy.seen), list(map(int, waits))) == (2, [40])


class TestUploads:
    @pytest.fixture(autouse=True)
    def _no_waits(self, monkeypatch):
        monkeypatch.setattr(retry, "FIRST_WAIT", 0)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

    @staticmethod
    def once(proxy, matches, fault):
        """Returns a list that holds the fault until it is dealt."""
        pending = [fault]
        proxy.rule = lambda exchange: (pending.pop() if pending and matches(exchange) else Exchange.relay)(exchange)
        return pending

    @pytest.mark.parametrize(
        ("step", "fault"),
        [
            (("POST", "?uploads"), Exchange.lose_reply),
            (("PUT", "partNumber=2"), Exchange.cut_request),
            (("POST", "uploadId="), Exchange.lose_reply),
            (("POST", "uploadId="), lambda exchange: exchange.fail(404, "NoSuchUpload")),
        ],
        ids=["start", "part", "completion", "forgotten"],
    )
    def test_a_fault_in_a_multipart_upload_leaves_the_whole_object_and_no_parts(self, place, proxy, s3, step, fault):
        pending = self.once(proxy, lambda exchange: exchange.method == step[0] and step[1] in exchange.target, fault)
        data = random.Random(0).randbytes(THREE_PARTS)
        publish(place.folder(), "00000.tar", data)
        assert not pending
        assert place.tars() == {"00000.tar": hashlib.sha256(data).hexdigest()}
        assert s3.uploads(place.prefix) == []

    def test_a_multipart_upload_that_keeps_failing_is_aborted_and_the_old_object_stays(self, place, proxy, s3):
        publish(place.folder(), "00000.tar", b"old")
        proxy.rule = lambda exchange: exchange.fail() if "partNumber=2" in exchange.target else exchange.relay()
        with pytest.raises(StorageError, match=f"Could not write {place.url}/00000.tar"):
            publish(place.folder(), "00000.tar", bytes(THREE_PARTS))
        assert place.objects() == {"00000.tar": b"old"}
        assert s3.uploads(place.prefix) == []

    def test_a_marker_whose_reply_was_lost_is_not_taken_for_another_runs(self, place, proxy):
        pending = self.once(proxy, lambda exchange: exchange.method == "PUT", Exchange.lose_reply)
        place.folder().write("00000_stats.json", b"ours", exclusive=True)
        assert (pending, place.objects()) == ([], {"00000_stats.json": b"ours"})

    def test_a_marker_that_lands_between_our_look_and_our_write_is_kept(self, place, proxy, s3):
        def overtaken(exchange):
            s3.put(f"{place.prefix}/00000_stats.json", b"theirs")
            exchange.relay()

        self.once(proxy, lambda exchange: exchange.method == "PUT", overtaken)
        with pytest.raises(FileExistsError):
            place.folder().write("00000_stats.json", b"ours", exclusive=True)
        assert place.objects() == {"00000_stats.json": b"theirs"}

    @pytest.mark.parametrize("size", [10, THREE_PARTS], ids=["whole", "in parts"])
    def test_a_tar_that_lands_between_our_look_and_our_write_is_kept(self, place, proxy, s3, size):
        def overtaken(exchange):
            s3.put(f"{place.prefix}/00000.tar", b"theirs")
            exchange.relay()

        self.once(proxy, lambda exchange: exchange.method == "PUT", overtaken)
        with pytest.raises(FileExistsError):
            publish(place.folder(), "00000.tar", bytes(size), exclusive=True)
        assert (place.objects(), s3.uploads(place.prefix)) == ({"00000.tar": b"theirs"}, [])

    @pytest.mark.parametrize("size", [10, THREE_PARTS], ids=["whole", "in parts"])
    @pytest.mark.parametrize("endpoint_from", ["endpoint_url", "client_kwargs", "AWS_ENDPOINT_URL"])
    def test_a_store_that_refuses_the_newer_checksums_takes_uploads(
        self, place, proxy, monkeypatch, endpoint_from, size
    ):
        def refuse_checksums(exchange):
            headers = " ".join(f"{name}: {value}" for name, value in exchange.headers.items()).lower()
            is_newer = any(word in headers for word in ("checksum", "aws-chunked", "x-amz-trailer"))
            return exchange.fail(400, "InvalidArgument") if is_newer else exchange.relay()

        proxy.rule, options = refuse_checksums, place.options
        if endpoint_from == "client_kwargs":
            options["client_kwargs"] = {"endpoint_url": options.pop("endpoint_url")}
        elif endpoint_from == "AWS_ENDPOINT_URL":
            monkeypatch.setenv(endpoint_from, options.pop("endpoint_url"))
        publish(place.folder(), "00000.tar", bytes(size))
        assert place.folder().storage.read("00000.tar") == bytes(size)
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
        with pytest.raises(StorageError):
            publish(place.folder(), "00001.tar", b"the user's own setting counts")

    def test_a_store_without_conditional_writes_still_takes_markers(self, place, proxy):
        proxy.rule = lambda each: each.fail(501, "NotImplemented") if "If-None-Match" in each.headers else each.relay()
        place.folder().write("00000_stats.json", b"first", exclusive=True)
        with pytest.raises(FileExistsError):
            place.folder().write("00000_stats.json", b"second", exclusive=True)
        assert place.objects() == {"00000_stats.json": b"first"}

    def test_a_listing_of_several_pages_repeats_only_the_page_that_failed(self, place, proxy, s3):
        names = [f"{number:05d}.tar" for number in range(1010)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: s3.put(f"{place.prefix}/{name}", b"x"), names))
        self.once(proxy, lambda exchange: "continuation-token" in exchange.target, Exchange.cut_reply)
        assert place.folder().storage.list() == dict.fromkeys(names, 1)
        assert len(proxy.seen) == 3


def test_a_proxy_that_spoils_a_tenth_of_the_requests_changes_nothing(place, proxy, s3, listed, local, server, tmp_path):
    lines = [line.split("\t") for line in listed["url_list"].read_text().splitlines()[1:]]
    for part, rows in enumerate((lines[:30], lines[30:])):
        data = io.BytesIO()
        pq.write_table(pa.table(list(zip(*rows, strict=True)), names=["url", "caption"]), data, row_group_size=7)
        s3.put(f"{place.prefix}-list/{part}.parquet", data.getvalue())
    footers, rule = set(), EveryTenth()

    def also_cut_each_first_read_of_the_list(exchange):
        first = exchange.method == "GET" and exchange.path.endswith(("-list/0.parquet", "-list/1.parquet"))
        first = first and (exchange.path, exchange.headers["Range"]) not in footers
        footers.add((exchange.path, exchange.headers["Range"]))
        (Exchange.cut_reply if first else rule)(exchange)

    proxy.rule = also_cut_each_first_read_of_the_list
    done = run(
        **listed | {"url_list": f"{place.url}-list", "processes_count": 2}, output_folder=place.url, **place.flags
    )
    assert "Sound: 6 of 6 shards" in run("verify", place.url, **place.flags).text
    assert all(rule.dealt[fault] for fault in FAULTS)
    found = place.objects()
    assert place.tars() == fingerprints(local)
    assert found.keys() == {path.name for path in local.glob("*.*")} | {"_img2shards/job.json"}
    assert all(found[path.name] == path.read_bytes() for path in [*local.glob("*.parquet"), local / "sizes.json"])
    assert server.count() == ROWS
    kept = [done.text.encode(), *found.values(), *(path.read_bytes() for path in place.work.rglob("*.log"))]
    assert not any(SECRET.encode() in data for data in kept)


def test_a_kill_mid_upload_shows_no_partial_object_and_a_new_machine_resumes(place, proxy, s3, server, tmp_path):
    noise = io.BytesIO()
    Image.frombytes("L", (3000, 3000), random.Random(0).randbytes(9_000_000)).save(noise, "PNG", compress_level=0)
    urls = [*serve_pictures(server, 4), *(server.add(f"/big/{number}.png", noise.getvalue()) for number in range(4))]
    flags = {"url_list": write_list(tmp_path / "list.tsv", urls), "number_sample_per_shard": 4}
    flags |= {"disable_all_reencoding": True, "processes_count": 1}
    landed = threading.Event()

    def hold_all_but_the_first_part(exchange):
        if "partNumber=" in exchange.target and "partNumber=1" not in exchange.target:
            exchange.sleep(600)
        exchange.relay()
        if "partNumber=1" in exchange.target:
            landed.set()

    proxy.rule = hold_all_but_the_first_part
    with started(**flags, output_folder=place.url, **place.flags) as process:
        wait_until(lambda: landed.is_set() and "00000_stats.json" in place.objects())
        os.killpg(process.pid, signal.SIGKILL)
    assert place.objects().keys() == {"00000.tar", "00000.parquet", "00000_stats.json", "_img2shards/job.json"}
    assert s3.uploads(place.prefix) == [f"{place.prefix}/00001.tar"]

    shutil.rmtree(place.work)
    server.requests.clear()
    proxy.rule = Exchange.relay
    run(**flags, output_folder=place.url, **place.flags)
    assert sorted(each.path for each in server.requests if each.method == "GET") == [f"/big/{n}.png" for n in range(4)]
    assert s3.uploads(place.prefix) == []
    run(**flags, output_folder=tmp_path / "local")
    assert place.tars() == fingerprints(tmp_path / "local")


def test_a_lasting_error_is_exit_75_and_the_spools_spare_a_second_fetch(place, proxy, listed, local, server):
    def fail_one_object(exchange):
        if exchange.method == "PUT" and exchange.path.endswith("00002.parquet"):
            wait_until(lambda: "00005_stats.json" in place.objects())
            return exchange.fail()
        return exchange.relay()

    proxy.rule = fail_one_object
    done = run(**listed, output_folder=place.url, **place.flags, env={"AWS_MAX_ATTEMPTS": 1}, expect=75)
    assert f"Could not write {place.url}/00002.parquet" in done.text
    assert not {"00002_stats.json", "sizes.json"} & place.objects().keys()
    proxy.rule = Exchange.relay
    run(**listed, output_folder=place.url, **place.flags)
    assert place.tars() == fingerprints(local)
    assert server.count() == ROWS


def test_fetching_goes_on_while_every_upload_is_stuck(place, proxy, listed, server):
    def hold_tars(exchange):
        while exchange.method == "PUT" and exchange.path.endswith(".tar"):
            exchange.sleep(1)
        exchange.relay()

    proxy.rule = hold_tars
    with started(**listed, output_folder=place.url, **place.flags, thread_count=2):
        wait_until(lambda: server.count() == ROWS)
        assert place.tars() == {}


def test_the_closing_listing_notices_an_upload_that_the_store_lost(place, proxy, listed, local):
    def swallow_one_tar(exchange):
        swallowed = exchange.method == "PUT" and exchange.path.endswith("00003.tar")
        return exchange.pretend() if swallowed else exchange.relay()

    proxy.rule = swallow_one_tar
    assert "00003.tar" in run(**listed, output_folder=place.url, **place.flags, expect=75).text
    proxy.rule = Exchange.relay
    run(**listed, output_folder=place.url, **place.flags)
    assert place.tars() == fingerprints(local)


def test_ranks_on_separate_machines_start_together_and_give_one_runs_tars(place, listed, local, server, tmp_path):
    with ExitStack() as stack:
        flags = listed | place.flags | {"output_folder": place.url, "world_size": 3}
        ranks = [
            stack.enter_context(started(**flags | {"work_dir": tmp_path / f"machine-{rank}"}, rank=rank))
            for rank in range(3)
        ]
        for rank in ranks:
            text = rank.stdout.read()
            assert rank.wait() == 0, text
    assert place.tars() == fingerprints(local)
    assert place.objects()["sizes.json"] == (local / "sizes.json").read_bytes()
    assert server.count() == ROWS


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"secret": "wrong-secret"}, {}, "Check the credentials"),
        ({"key": None, "secret": None}, {}, "Check the credentials"),
        ({"endpont_url": "typo"}, {}, "--storage_options"),
        ({}, {"output_folder": "s3://not a bucket/x"}, "Check the URL"),
        ({}, {"output_format": "files"}, "Use webdataset"),
    ],
)
def test_a_mistake_is_reported_before_any_download(place, s3, listed, server, options, flags, message):
    flags = listed | place.flags | {"output_folder": place.url} | flags
    with s3.checking_keys():
        done = run(**flags | {"storage_options": json.dumps(s3.options | options)}, expect=2)
    assert message in done.text
    assert "wrong-secret" not in done.text
    assert (server.requests, place.objects()) == ([], {})


@pytest.mark.parametrize("resuming", [False, True], ids=["a new job", "a begun job"])
def test_keys_that_can_only_read_are_reported_before_any_download(place, proxy, listed, server, resuming):
    flags = listed | place.flags | {"output_folder": place.url}
    if resuming:
        run(**flags, rank=0, world_size=2)
    asked, objects = server.count(), place.objects()
    reads = ("GET", "HEAD")
    proxy.rule = lambda exchange: exchange.relay() if exchange.method in reads else exchange.fail(403, "AccessDenied")
    assert "Check the credentials" in run(**flags, expect=2).text
    assert (server.count(), place.objects()) == (asked, objects)


@pytest.mark.parametrize(("status", "code"), [(401, "Unauthorized"), (403, "Forbidden"), (403, "NoSuchVendorCode")])
def test_a_401_or_403_at_the_start_is_exit_2_whatever_its_code(place, proxy, listed, server, status, code):
    proxy.rule = lambda exchange: exchange.fail(status, code)
    assert "Check the credentials" in run(**listed, output_folder=place.url, **place.flags, expect=2).text
    assert (server.requests, len(proxy.seen)) == ([], 1)


def test_keys_that_are_revoked_in_mid_run_are_exit_75_and_nothing_is_fetched_again(place, proxy, listed, local, server):
    proxy.rule = lambda exchange: (
        exchange.fail(403, "InvalidAccessKeyId") if server.count() == ROWS else exchange.relay()
    )
    run(**listed, output_folder=place.url, **place.flags, expect=75)
    proxy.rule = Exchange.relay
    run(**listed, output_folder=place.url, **place.flags)
    assert place.tars() == fingerprints(local)
    assert server.count() < ROWS + PER_SHARD


def test_credentials_that_cannot_be_refreshed_in_mid_run_are_exit_75(place, s3, listed, server, tmp_path):
    # Keys that are about to expire make botocore run the program again before each request.
    keys = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "SessionToken": ""}
    keys["Expiration"] = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)).isoformat()
    (source := tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {source}\n")
    server.route("/0.jpg", lambda request: (source.unlink(missing_ok=True), request.reply(picture(0))))
    flags = listed | place.flags | {"storage_options": json.dumps({"endpoint_url": s3.endpoint})}
    done = run(**flags, output_folder=place.url, env={"AWS_CONFIG_FILE": tmp_path / "config"}, expect=75)
    assert "retrieving credentials" in done.text
    assert server.count("/0.jpg") == 1


def test_a_missing_bucket_is_reported_before_any_download(place, proxy, listed, server):
    # SeaweedFS would make the bucket for an administrator.
    proxy.rule = lambda exchange: exchange.fail(404, "NoSuchBucket")
    assert "Create the bucket first" in run(**listed, output_folder=place.url, **place.flags, expect=2).text
    assert server.requests == []


def test_every_other_command_works_on_a_bucket(place, s3, listed, local, server, tmp_path):
    def both(command, *words, **flags):
        run(command, local, *words, **flags)
        return run(command, place.url, *words, **flags, **place.flags)

    run(**listed, output_folder=place.url, **place.flags)
    server.add("/7.jpg", picture(7))
    both("retry", reasons="all", processes_count=1)
    assert "000007.jpg" in members(local / "00000.tar")
    assert place.tars() == fingerprints(local)

    s3.put(f"{place.prefix}/00001.tar", (local / "00001.tar").read_bytes()[:30_000])
    assert "00001.tar" in run("verify", place.url, **place.flags, expect=1).text
    run("verify", place.url, repair=True, processes_count=1, **place.flags)
    assert place.tars() == fingerprints(local)

    status = json.loads(run("status", place.url, json=True, **place.flags).stdout)
    assert (status["rows"], status["samples"]) == (ROWS, ROWS)
    both("index", dali=True)
    assert place.objects()["00004.idx"] == (local / "00004.idx").read_bytes()
    run("report", place.url, samples=ROWS, **place.flags)
    assert b"caption 59" in place.objects()["report.html"]

    even = Place(s3, place.options, tmp_path)
    resharding = {"shard_count": 4, "shuffle": True, "processes_count": 1}
    run("reshard", place.url, even.url, **resharding, **place.flags)
    run("reshard", local, tmp_path / "even", **resharding)
    assert even.tars() == fingerprints(tmp_path / "even")

    run(**listed, output_folder=place.url, **place.flags, incremental_mode="overwrite", limit=PER_SHARD)
    assert place.tars() == {"00000.tar": fingerprints(local)["00000.tar"]}


def test_forked_loader_workers_read_every_sample_in_every_epoch(s3, listed, local, tmp_path, subtests):
    place = Place(s3, s3.options, tmp_path)
    run(**listed, output_folder=place.url, **place.flags)
    files = {name: data for tar in local.glob("*.tar") for name, data in members(tar).items()}
    keys = sorted(name.removesuffix(".jpg") for name in files if name.endswith(".jpg"))
    expected = [[key, hashlib.sha256(files[f"{key}.jpg"]).hexdigest(), files[f"{key}.txt"].decode()] for key in keys]
    assert len(expected) == ROWS - 1
    variables = environment({"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET})
    for reader in ("open_dataset", "shard_stream", "s3torchconnector"):
        with subtests.test(reader):
            command = [sys.executable, Path(__file__).with_name("s3_epochs.py"), reader, place.url]
            done = subprocess.run(
                [*command, json.dumps(s3.options)], env=variables, capture_output=True, text=True, check=False
            )
            assert done.returncode == 0, done.stderr
            assert list(map(json.loads, done.stdout.splitlines())) == [expected] * 3
