"""Accelerate, Lightning and Hugging Face's Trainer, each on real ranks. `trainers.py` makes all the runs at once."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.dataset.building import build, keys
from tests.running import environment
from tests.slow.readers import OFFLINE, ROOT, require

require("torch", "accelerate", "lightning", "transformers")

TRAINERS = ("accelerate", "lightning", "transformers")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    stored = sorted(map(int, keys(build(folder / "shards", [23, 0, 2, 19, 16]))))
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    env = environment(OFFLINE | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": 1, "HF_HOME": folder / "cache"})
    script = [sys.executable, ROOT / "tests/slow/trainers.py"]
    with subprocess.Popen(script, cwd=folder, env=env, start_new_session=True) as process:
        try:
            process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    return json.loads((folder / "results.json").read_text()) | {"stored": stored}


def in_order(ranks):
    """The keys of all ranks, step by step."""
    for steps in ranks:
        assert not isinstance(steps, str), steps
    return [key for step in zip(*ranks, strict=True) for batch in step for key in batch]


def epochs_of(seen):
    return [seen[start : start + 60] for start in range(0, len(seen), 60)]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_epoch_has_every_sample_once_in_a_new_order(runs, trainer):
    epochs = epochs_of(in_order(runs[trainer]["whole"]))
    assert list(map(sorted, epochs)) == [runs["stored"]] * 3
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_trainers_own_checkpoint_goes_on_as_if_it_had_never_stopped(runs, trainer):
    whole, stopped, resumed = (in_order(runs[trainer][name]) for name in ("whole", "stopped", "same"))
    assert len(stopped) == 84
    assert stopped + resumed == whole


@pytest.mark.parametrize(
    ("trainer", "run"),
    [*((trainer, run) for trainer in TRAINERS for run in ("more", "fewer")), ("transformers", "accumulating")],
)
def test_it_resumes_on_other_ranks_and_workers_with_no_sample_repeated_or_missed(runs, trainer, run):
    seen = in_order(runs[trainer]["stopped"]) + in_order(runs[trainer][run])
    assert list(map(sorted, epochs_of(seen))) == [runs["stored"]] * 3


@pytest.mark.parametrize(
    ("run", "remedy"),
    [
        ("dispatched", "only 1/2 of the samples. Use img2shards.torch.ShardLoader"),
        ("split", "only 1/2 of the samples. Use img2shards.torch.ShardLoader"),
        ("trainer", "img2shards.torch.ShardTrainer in its place"),
        ("skipped twice", "Remove that call"),
        ("saved behind", "Use img2shards.torch.ShardLoader"),
    ],
)
def test_what_would_lose_samples_stops_on_every_rank_with_the_fix(runs, run, remedy):
    for error in runs["refused"][run]:
        assert "UsageError" in error
        assert remedy in error


def test_a_plain_loader_is_exact_where_it_is_not_refused(runs):
    assert list(map(sorted, epochs_of(in_order(runs["plain"]["lightning"])))) == [runs["stored"]] * 3
    assert sorted(in_order(runs["plain"]["left to accelerate"])) == runs["stored"]


def test_accelerate_keeps_a_resumed_step_and_counts_epochs_on_from_it(runs):
    [(found, expected)] = runs["plain"]["step"]
    assert found == expected
    assert len(found) == 18 + 30


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_with_an_epoch_size_a_trainer_gets_the_shards_that_have_come_since(runs, trainer):
    seen, first = in_order(runs["growing"][trainer]), set(runs["stored"][:25])
    assert len(seen) == 3 * 24
    assert set(seen[:24]) < first
    assert set(seen[24:48]) - first
