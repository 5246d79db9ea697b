"""ShardStream and open_dataset under torch's real DataLoader, and across real ranks."""

import copy
import importlib
import io
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
from PIL import Image

from img2shards import DamageError, TemporaryError, UsageError, open_dataset
from img2shards.dataset.read.presentation import Metadata
from tests.dataset.building import build, build_foreign, keys, overwrite_bytes, plain
from tests.running import environment, picture, started, write_list
from tests.slow.readers import ROOT, require

require("torch", "torchdata")
DataLoader = importlib.import_module("torch.utils.data").DataLoader
ShardStream = importlib.import_module("img2shards.torch").ShardStream
ShardLoader = importlib.import_module("img2shards.torch").ShardLoader
StatefulDataLoader = importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader

pytestmark = [
    pytest.mark.filterwarnings("ignore:.set_vital. is deprecated"),  # torchdata calls it.
    pytest.mark.filterwarnings("ignore:This DataLoader will create:UserWarning"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def no_inherited_rank(monkeypatch):
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def batches(loader):
    return [batch["key"] for batch in loader]


def _end(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def on_two_ranks(script, *words):
    """What each rank printed last. The word RANK stands for its number."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    env = environment({"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": 1})
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            command = [sys.executable, ROOT / "tests/slow" / script, *(rank if w == "RANK" else w for w in words)]
            process = stack.enter_context(
                subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True)
            )
            stack.callback(_end, process)
            processes.append(process)
        outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_two_ranks_train_on_a_download_as_it_grows_and_resume_exactly(tmp_path, server):
    def held_back(row):
        def answer(request):
            while not (tmp_path / f"wave-{row // 16}").exists():
                request.sleep(0.05)
            request.reply(picture(row))

        return answer

    url_list = write_list(tmp_path / "list.tsv", [server.route(f"/{row}.jpg", held_back(row)) for row in range(48)])
    flags = {"number_sample_per_shard": 8, "processes_count": 1, "timeout": 200, "image_size": 16}
    with started(url_list, output_folder=tmp_path / "shards", **flags) as download:
        ranks = on_two_ranks("growing_loop.py", tmp_path, "RANK")
        assert download.wait() == 0
    stored = keys(open_dataset(tmp_path / "shards"))
    for epoch, count in {"first": 16, "second": 32, "third": 48}.items():
        assert sorted(key for rank in ranks for batch in rank[epoch] for key in batch) == stored[:count]
    assert ranks[0]["state"] == ranks[1]["state"]
    for rank in ranks:
        assert rank["length"] == len(rank["second"]) == 8
        assert (rank["resumed"], rank["third"]) == (rank["second"][3:], rank["third, never stopped"])


@pytest.fixture
def growing(tmp_path):
    """A folder whose second shard of three is not finished, the keys that it will have, and what finishes it."""
    stored, marker = keys(build(tmp_path, [4, 6, 2])), tmp_path / "00001_stats.json"
    marker.rename(aside := tmp_path / "aside")
    return stored, lambda: aside.rename(marker)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_other_loaders_take_new_shards_at_set_epoch(tmp_path, growing, kind, workers):
    stored, finish = growing

    def open_loader():
        stream = ShardStream(tmp_path, allow_partial=True, batch_size=2, shuffle=True, where="width > 1")
        return kind(stream, 2, num_workers=workers, persistent_workers=bool(workers))

    loader = open_loader()
    loader.dataset.set_epoch(0)
    first = iter(loader)
    seen = next(first)["key"]
    state = copy.deepcopy(loader.state_dict()) if kind is StatefulDataLoader else loader.dataset.state_dict(step=1)
    finish()
    rest = [next(first)["key"] for _ in range(2)]
    assert (sorted(itertools.chain(seen, *rest)), next(first, None)) == (stored[:4] + stored[10:], None)
    resumed = open_loader()
    (resumed if kind is StatefulDataLoader else resumed.dataset).load_state_dict(state)
    assert batches(resumed) == rest
    for each in (loader, resumed):
        each.dataset.set_epoch(1)
        assert sorted(itertools.chain(*batches(each))) == stored


def test_a_checkpoint_of_a_partial_folder_resumes_in_the_complete_one_unless_its_shards_were_replaced(
    tmp_path, growing
):
    stored, finish = growing
    loader = ShardLoader(ShardStream(tmp_path, allow_partial=True), 3)
    next(iter(loader))
    finish()
    resumed = ShardLoader(ShardStream(tmp_path), 12)
    resumed.load_state_dict(loader.state_dict())
    assert batches(resumed) + batches(resumed) == [stored[3:4] + stored[10:], stored]
    (tmp_path / "00002_stats.json").unlink()
    with pytest.raises(UsageError, match="other samples"):
        ShardStream(tmp_path, allow_partial=True).load_state_dict(loader.state_dict())


def test_a_trainer_that_fixes_the_length_keeps_the_first_shards_and_is_told(tmp_path, growing):
    loader = ShardLoader(ShardStream(tmp_path, allow_partial=True), 2)
    assert len(loader) == 3
    growing[1]()
    with pytest.warns(UserWarning, match="keeps the shards that it began with"):
        loader.sampler.set_epoch(1)
    assert len(batches(loader)) == len(batches(loader)) == len(loader) == 3


def test_what_could_not_be_exact_on_a_growing_folder_is_refused(tmp_path, growing):
    with pytest.raises(UsageError, match="init_process_group"):
        len(ShardStream(tmp_path, allow_partial=True, rank=0, world_size=2))
    with pytest.raises(UsageError, match="Use load_state_dict"):
        ShardStream(tmp_path, allow_partial=True, batch_size=1).set_epoch(0, step=1)
    for marker in tmp_path.glob("*_stats.json"):
        marker.unlink()
    with pytest.raises(TemporaryError, match="no finished shard"):
        list(ShardStream(tmp_path, allow_partial=True))


def test_an_unknown_trainer_that_cuts_a_resumed_epoch_short_is_stopped(tmp_path):
    build(tmp_path)
    before, after = (ShardLoader(ShardStream(tmp_path, rank=0, world_size=ranks), 2) for ranks in (1, 2))
    next(iter(before))
    after.load_state_dict(before.state_dict())
    after.sampler.set_epoch(0)
    next(iter(after))
    with pytest.raises(UsageError, match="ended epoch 0 early"):
        after.sampler.set_epoch(1)


def test_images_come_at_their_buckets_size_cropped_at_the_centre(tmp_path):
    stored = build(
        tmp_path / "train", [4], resize_mode="no", size=lambda key: (96, 64) if key < "00000003" else (9, 20)
    )
    options = {"split": "train", "buckets": [(48, 32), (32, 64)], "batch_size": 2, "decode": True}
    assert {sample["image"].size for sample in ShardStream(tmp_path, **options)} == {(96, 64)}
    samples = list(ShardStream(tmp_path, resize_to_bucket=True, **options))
    assert [sample["image"].size for sample in samples] == [(48, 32)] * 2 + [(32, 64)] * 2
    assert samples[3]["image"].tobytes() == Image.open(io.BytesIO(stored[3]["image"])).crop((32, 0, 64, 64)).tobytes()


@pytest.mark.parametrize(("start_method", "leftover"), [("fork", "drop"), ("spawn", "repeat")])
def test_two_ranks_with_two_workers_each_run_three_exact_epochs_over_five_uneven_shards(
    tmp_path, start_method, leftover
):
    stored = keys(build(tmp_path / "shards", [17, 2, 11, 1, 6]))
    words = tmp_path / "shards", tmp_path / "rendezvous", "RANK", start_method, leftover
    epochs = list(zip(*on_two_ranks("training_loop.py", *words), strict=True))
    assert len({str(epoch) for epoch in epochs}) == len(epochs) == 3
    for ranks in epochs:
        assert [list(map(len, steps)) for steps in ranks] == [[4, 4, 4, 4, 2 if leftover == "drop" else 3]] * 2
        seen = Counter(key for steps in ranks for batch in steps for key in batch)
        assert seen.keys() <= set(stored)
        assert sorted(seen.values()) == [1] * 36 + [2] * (leftover == "repeat")


@pytest.mark.parametrize("make", [build, build_foreign])
@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_more_workers_than_shards_give_each_sample_once(tmp_path, make, format):
    expected, seen = plain(make(tmp_path, [11, 4], format)), []
    for rank in range(3):
        stream = ShardStream(tmp_path, shuffle=True, rank=rank, world_size=3)
        loader = DataLoader(stream, batch_size=None, num_workers=3)
        samples = list(loader)
        assert len(samples) == len(loader) == len(stream) == 5
        seen += samples
    assert sorted(map(repr, seen)) == sorted(map(repr, expected))


@pytest.mark.parametrize(("leftover", "length"), [("drop", 0), ("repeat", 1)])
def test_more_ranks_than_samples_still_agree(tmp_path, leftover, length):
    build(tmp_path, [2])
    streams = [ShardStream(tmp_path, shuffle=True, leftover=leftover, rank=rank, world_size=5) for rank in range(5)]
    assert [(len(stream), len(list(stream))) for stream in streams] == [(length, length)] * 5


def test_the_order_is_the_stored_one_or_else_depends_on_seed_and_epoch_alone(tmp_path):
    stored = keys(build(tmp_path))

    def order(epoch, **options):
        stream = ShardStream(tmp_path, **options)
        stream.set_epoch(epoch)
        return tuple(keys(stream))

    assert list(order(4)) == stored
    orders = [order(epoch, shuffle=True, seed=seed) for seed, epoch in ((0, 0), (0, 0), (0, 1), (1, 0))]
    assert orders[0] == orders[1]
    assert len(set(orders)) == 3
    assert all(sorted(each) == stored for each in orders)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_at_any_step_gives_the_rest_of_the_epoch(tmp_path, workers, shuffle):
    build(tmp_path)
    stream = ShardStream(
        tmp_path, batch_size=2, shuffle=shuffle, buffer_size=3, leftover="repeat", rank=1, world_size=2
    )
    # A copy, as some trainers make, must reach persistent workers too.
    stream = copy.deepcopy(stream)
    loader = DataLoader(stream, batch_size=2, num_workers=workers, persistent_workers=bool(workers))
    stream.set_epoch(5)
    whole = batches(loader)
    assert len(whole) == len(loader) == 8
    for step in range(9):
        stream.set_epoch(5, step=step)
        assert batches(loader) == whole[step:]
    stream.set_epoch(5)
    assert batches(loader) == whole


def test_the_launchers_variables_give_the_rank(tmp_path, monkeypatch):
    stored = keys(build(tmp_path))
    stream = pickle.loads(pickle.dumps(ShardStream(tmp_path)))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert keys(stream) == stored[14:28]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_open_dataset_is_a_map_style_dataset(tmp_path, start_method):
    expected = build(tmp_path)
    dataset = open_dataset(tmp_path)
    dataset[0]
    loader = DataLoader(dataset, batch_size=4, shuffle=True, num_workers=1, multiprocessing_context=start_method)
    seen = {key: image for batch in loader for key, image in zip(batch["key"], batch["image"], strict=True)}
    assert seen == {sample["key"]: sample["image"] for sample in expected}


def test_damage_in_a_worker_reaches_the_loop_with_its_shard_and_key(tmp_path):
    victim = build(tmp_path)[10]
    overwrite_bytes(tmp_path / "00002.tar", victim["image"])
    with pytest.raises(DamageError, match=rf"sample {victim['key']} of .*00002\.tar"):
        batches(DataLoader(ShardStream(tmp_path), num_workers=2))


@pytest.mark.parametrize(
    ("options", "position", "message"),
    [
        ({"leftover": "pad"}, {}, '"drop" or "repeat"'),
        ({"resize_to_bucket": True}, {}, "needs buckets and decode=True"),
        ({"rank": 1}, {}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, {}, "ranks count from 0"),
        ({"batch_size": 0}, {}, "batch_size must be a whole number of at least 1"),
        ({"buffer_size": 1.5}, {}, "buffer_size must be"),
        ({}, {"step": 1}, "Give it the DataLoader's batch_size"),
        ({"batch_size": 2}, {"step": 3}, "has 2 steps"),
    ],
)
def test_arguments_that_cannot_work_are_refused(tmp_path, options, position, message):
    build(tmp_path, [3])
    with pytest.raises(UsageError, match=message):
        ShardStream(tmp_path, **options).set_epoch(0, **position)


def test_the_loader_resumes_at_any_step_on_other_ranks_workers_and_batch_sizes(tmp_path):
    stored = keys(build(tmp_path, [17, 2, 11, 6]))

    def loaders(ranks, batch_size, workers):
        options = {"shuffle": True, "buffer_size": 4, "world_size": ranks}
        streams = [ShardStream(tmp_path, rank=rank, **options) for rank in range(ranks)]
        return [
            ShardLoader(each, batch_size, num_workers=workers, persistent_workers=bool(workers)) for each in streams
        ]

    before, after, seen = loaders(2, 3, 2), loaders(3, 2, 0) + loaders(1, 4, 3), []
    for step in zip(*before, strict=True):
        seen += [key for batch in step for key in batch["key"]]
        state = json.loads(json.dumps(before[0].state_dict()))
        assert state == before[1].state_dict() == before[1].dataset.state_dict()
        for loader in after:
            loader.load_state_dict(state)
            loader.set_epoch(0)
        for ranks in (after[:3], after[3:]):
            assert sorted(seen + [key for loader in ranks for batch in batches(loader) for key in batch]) == stored
    assert [loader.epoch for loader in before + after] == [1] * 6
    assert sorted(key for batch in batches(after[3]) for key in batch) == stored


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_whole_pass_of_the_loader_ends_the_epoch_and_a_look_at_one_batch_does_not(tmp_path, drop_last):
    build(tmp_path)
    loader, other = (ShardLoader(ShardStream(tmp_path, shuffle=True), 4, drop_last=drop_last) for _ in range(2))
    next(iter(loader))
    assert (loader.epoch, loader.step) == (0, 1)
    epochs = [batches(loader) for _ in range(3)]
    assert list(map(len, epochs)) == [len(loader)] * 3 == [8 - drop_last] * 3
    for epoch in (2, 0, 0):
        other.set_epoch(epoch)
        assert batches(other) == epochs[epoch]
    loader.load_state_dict(other.state_dict())
    assert (loader.epoch, loader.step, batches(loader)) == (1, 0, epochs[1])


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_torchdatas_loader_resumes_at_any_step_and_after_the_last(tmp_path, workers, persistent):
    build(tmp_path, [9, 5])

    def open_loader():
        stream = ShardStream(tmp_path, batch_size=4, shuffle=True, buffer_size=3)
        return StatefulDataLoader(stream, 4, num_workers=workers, persistent_workers=persistent)

    def epoch(loader, number):
        loader.dataset.set_epoch(number)
        return batches(loader)

    loader = open_loader()
    first, second = epoch(loader, 1), epoch(loader, 2)
    loader.dataset.set_epoch(1)
    states = [copy.deepcopy(loader.state_dict()) for _ in loader]
    for step, state in enumerate(states, 1):
        resumed = open_loader()
        resumed.load_state_dict(state)
        assert (epoch(resumed, 1), epoch(resumed, 2)) == (first[step:], second)
    resumed.load_state_dict(loader.state_dict())
    assert epoch(resumed, 2) == second


def test_torchdatas_workers_are_not_resumed_on_other_ranks(tmp_path):
    build(tmp_path)
    two, three = (
        StatefulDataLoader(ShardStream(tmp_path, batch_size=2, rank=0, world_size=ranks), 2, num_workers=2)
        for ranks in (2, 3)
    )
    next(iter(two))
    three.load_state_dict(two.state_dict())
    with pytest.raises(UsageError, match="ShardLoader resumes on any"):
        batches(three)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_streams_own_state_needs_the_step_only_where_workers_read_ahead(tmp_path, workers):
    stored = keys(build(tmp_path))
    stream, resumed = (ShardStream(tmp_path, batch_size=3, shuffle=True, buffer_size=4) for _ in range(2))
    seen = batches(itertools.islice(DataLoader(stream, 3, num_workers=workers), 4))
    if workers:
        with pytest.raises(UsageError, match=r"state_dict\(step=batches\)"):
            stream.state_dict()
    resumed.load_state_dict(stream.state_dict(step=4 if workers else None))
    seen += batches(DataLoader(resumed, 3, num_workers=3))
    assert sorted(key for batch in seen for key in batch) == stored


def test_setting_the_epoch_again_keeps_a_step_that_has_not_been_used(tmp_path):
    stored = keys(build(tmp_path))
    stream = ShardStream(tmp_path, batch_size=1)
    stream.set_epoch(2, step=20)
    stream.set_epoch(2)
    assert keys(stream) == stored[20:]
    stream.set_epoch(2, step=20)
    stream.set_epoch(2, step=0)
    assert keys(stream) == stored


@pytest.mark.parametrize("make", [build, build_foreign])
def test_metadata_goes_through_the_default_collation(tmp_path, make):
    stored = make(tmp_path, [4])
    for dataset in (ShardStream(tmp_path, metadata=True), open_dataset(tmp_path, metadata=True)):
        [batch] = DataLoader(dataset, 4, num_workers=1)
        assert batch["metadata"]["width"].tolist() == [96] * 4
        assert batch["metadata"]["url"] == [sample["url"] for sample in stored]
        assert batch["metadata"]["error_message"] == [None] * 4
    awkward = [{"tags": ["a"], "score": None, "id": 1 << 63}, {"tags": [], "score": 0.5, "id": 1, "late": 1}]
    collated = importlib.import_module("torch.utils.data").default_collate(list(map(Metadata, awkward)))
    assert collated == {"tags": [["a"], []], "score": [None, 0.5], "id": [1 << 63, 1], "late": [None, 1]}


def test_buckets_a_mix_a_subset_and_a_cache_reach_spawned_workers(tmp_path):
    for name in "ab":
        build(tmp_path / name, [24], size=lambda key: (40, 20 + 30 * (int(key) % 2)), resize_mode="no")
    stream = ShardStream(
        {tmp_path / "a": 2, tmp_path / "b": 1},
        where={tmp_path / "b": "height = 50"},
        epoch_size=18,
        buckets=[(64, 32), (32, 40)],
        batch_size=3,
        metadata=["height"],
        cache_dir=tmp_path,
    )
    found = list(ShardLoader(stream, num_workers=1, multiprocessing_context="spawn"))
    kinds = Counter(
        (*batch["source"].unique().tolist(), *batch["metadata"]["height"].unique().tolist(), int(batch["bucket"][0][0]))
        for batch in found
    )
    assert kinds == {(0, 20, 64): 2, (0, 50, 32): 2, (1, 50, 32): 2}
    with pytest.raises(UsageError, match="same batch_size"):
        ShardLoader(stream, 4)
