"""Streams from an object store, and their cache on disk."""

import errno
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from img2shards import DamageError
from img2shards.train import source
from img2shards.train.epoch import Position
from img2shards.train.source import DiskCache
from tests.dataset.building import build, build_foreign, overwrite_bytes, plain
from tests.train.loading import plan_of, samples

KINDS = [(make, format) for make in (build, build_foreign) for format in ("webdataset", "parquet")]
BLOCK = 1 << 13


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(source, "BLOCK", BLOCK)


def ordered(found):
    return sorted(found, key=lambda sample: sample["key"])


def cached(folder):
    return sorted(folder.glob("*/*.cached"))


@pytest.mark.parametrize(("make", "format"), [*KINDS, (build, "tfrecord")])
def test_a_second_epoch_fetches_nothing_however_it_is_divided(tmp_path, store, monkeypatch, make, format):
    expected = ordered(plain(make(tmp_path / "shards", format=format)))
    plan = plan_of(f"store://{tmp_path}/shards", seed=0, cache=DiskCache(tmp_path, 1 << 30))
    assert ordered(samples(plan, 0, workers=2)) == expected
    (tmp_path / "shards").rename(tmp_path / "gone")
    assert ordered(samples(plan, 1, workers=3)) == expected


def test_each_byte_is_fetched_once_and_a_sparse_subset_fetches_only_its_blocks(tmp_path, store):
    expected, size = plain(build(tmp_path, [100])), (tmp_path / "00000.tar").stat().st_size
    assert samples(plan_of(f"store://{tmp_path}")) == expected
    assert size - 2 * BLOCK <= store.bytes_read.pop("00000.tar") <= size
    assert len(samples(plan_of(f"store://{tmp_path}", "key::INT IN (7, 90)"))) == 2
    assert store.bytes_read["00000.tar"] <= 4 * BLOCK < size / 10


def test_the_next_shards_are_fetched_side_by_side_before_the_first_is_read(tmp_path, store):
    expected, together = plain(build(tmp_path, [1, 1, 1])), threading.Barrier(3, timeout=60)
    store.tamper = lambda name, data: (name.endswith(".tar") and together.wait(), data)[1]
    assert samples(plan_of(f"store://{tmp_path}")) == expected
    assert not together.broken


def test_a_stream_that_is_left_early_ends_its_threads(tmp_path, store):
    build(tmp_path, [40, 40])
    plan, before = plan_of(f"store://{tmp_path}"), set(threading.enumerate())
    stream = plan.read(Position(), plan.shape(1, 1, 1), 0, 0)
    next(stream)
    assert set(threading.enumerate()) - before
    stream.close()
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize("mishap", [lambda data: data[:9], lambda data: bytes(len(data))], ids=["short", "zeros"])
@pytest.mark.parametrize(("make", "format"), KINDS)
def test_bad_replies_and_torn_cache_files_change_nothing(tmp_path, store, make, format, mishap):
    expected, reads = plain(make(tmp_path / "shards", format=format)), Counter()

    def spoil_a_read(name, data):
        reads[name] += 1
        return mishap(data) if reads[name] == 2 else data

    plan = plan_of(f"store://{tmp_path}/shards", cache=DiskCache(tmp_path, 1 << 30))
    store.tamper = spoil_a_read
    assert samples(plan) == samples(plan) == expected
    for path in cached(tmp_path)[::2]:
        path.write_bytes(mishap(path.read_bytes()))
    assert samples(plan) == expected


def test_damage_in_the_store_is_named_and_the_cache_does_not_outlive_its_repair(tmp_path, store):
    expected, tar = plain(build(tmp_path / "shards", [9])), tmp_path / "shards/00000.tar"
    sound, plan = tar.read_bytes(), plan_of(f"store://{tmp_path}/shards", cache=DiskCache(tmp_path, 1 << 30))
    overwrite_bytes(tar, expected[4]["image"])
    with pytest.raises(DamageError, match=rf"sample {expected[4]['key']} of store://.*00000\.tar"):
        samples(plan)
    tar.write_bytes(sound)
    assert samples(plan) == expected


def test_new_shards_of_the_same_names_are_not_served_from_the_cache(tmp_path):
    for caption in ("old", "new"):
        expected = plain(build(tmp_path / "shards", [3], caption=caption))
        assert samples(plan_of(tmp_path / "shards", cache=DiskCache(tmp_path, 1 << 30))) == expected
        (tmp_path / "shards").rename(tmp_path / caption)


def test_writers_at_once_keep_the_bound_and_get_only_right_bytes(tmp_path):
    def use(writer):
        cache = DiskCache(tmp_path, 10_000)
        for turn in range(100):
            data = bytes([number := (turn * 7 + writer) % 40]) * (500 + number)
            assert cache.get(str(number), lambda data=data: data) == data
            with cache._locked():
                assert sum(path.stat().st_size for path in cached(tmp_path)) <= 10_000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    assert len(cached(tmp_path)) > 10


def test_the_least_recently_used_goes_first_and_no_other_file_is_touched(tmp_path):
    cache, notes = DiskCache(tmp_path, 3500), tmp_path / "img2shards-cache/notes.txt"
    notes.write_text("mine")
    for key in "abc":
        cache.get(key, lambda: bytes(1000))
        os.utime(cache._path(key), (ord(key), ord(key)))
    for key in "ad":
        cache.get(key, lambda: bytes(1000))
    cache.get("too large", lambda: bytes(4000))
    assert cached(tmp_path) == sorted(map(cache._path, "acd"))
    assert notes.exists()


def test_a_full_disk_only_turns_the_cache_off(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", fail)
    assert DiskCache(tmp_path, 100).get("key", lambda: b"data") == b"data"
