"""Whole streams over real folders: subsets, mixes, buckets and checkpoints."""

import json
import pickle
from collections import Counter
from fractions import Fraction

import pytest

from img2shards import UsageError, open_dataset
from img2shards.train import plan as arguments
from img2shards.train.epoch import Position
from img2shards.train.plan import Bucketing, Plan
from tests.dataset.building import FORMATS, build, build_foreign, keys, plain
from tests.train.loading import batches, flat, plan_of, samples, source

KINDS = [(build, format) for format in FORMATS] + [(build_foreign, "webdataset"), (build_foreign, "parquet")]
SIZES = [(30, 90), (64, 60), (200, 90), (90, 70)]
BUCKETS = arguments.sorted_buckets([(128, 64), (64, 64), (64, 128)])
NEAREST = [(64, 128), (64, 64), (128, 64), (64, 64)]


@pytest.mark.parametrize(("make", "format"), KINDS)
def test_where_gives_the_matching_samples_and_an_exact_length(tmp_path, make, format):
    stored = make(tmp_path, format=format)
    assert samples(plan_of(tmp_path)) == plain(stored)
    expected = plain(sample for sample in stored if int(sample["key"]) % 3 == 0)
    plan = pickle.loads(pickle.dumps(plan_of(tmp_path, "key::INT % 3 = 0", seed=1)))
    assert plan.per_rank(1) == len(expected)
    assert sorted(map(repr, samples(plan, workers=3, batch_size=2))) == sorted(map(repr, expected))


def test_a_mix_repeats_a_small_folder_evenly_and_gets_through_a_large_one_in_several_epochs(tmp_path):
    large, small = keys(build(tmp_path / "large", [20, 10])), keys(build(tmp_path / "small", [3, 1]))
    _, weights = arguments.weighted_folders({"large": 0.3, "small": 0.2})
    plan = Plan([source(tmp_path / "large"), source(tmp_path / "small")], weights, epoch_size=10, seed=0)
    epochs = [samples(plan, epoch, ranks=2, workers=2, batch_size=2) for epoch in range(5)]
    assert [Counter(sample["source"] for sample in epoch) for epoch in epochs] == [{0: 6, 1: 4}] * 5
    seen = Counter((sample["source"], sample["key"]) for epoch in epochs for sample in epoch)
    assert seen == {(0, key): 1 for key in large} | {(1, key): 5 for key in small}


@pytest.mark.parametrize(("repeat", "steps"), [(False, 4), (True, 6)])
def test_every_rank_gets_as_many_batches_each_of_its_nearest_bucket(tmp_path, repeat, steps):
    build(tmp_path, [13, 0, 17], size=lambda key: SIZES[int(key) % 4])
    plan = Plan([source(tmp_path, metadata=["width", "height"])], seed=0, repeat=repeat, buckets=Bucketing(BUCKETS, 3))
    ranks = batches(plan, Position(), ranks=2, workers=2, batch_size=3)
    totals = Counter(NEAREST[int(key) % 4] for key in keys(open_dataset(tmp_path)))
    assert sorted(totals.values()) == [7, 9, 14]
    assert [list(map(len, each)) for each in ranks] == [[3] * steps] * 2
    assert plan.per_rank(2) == 3 * steps
    for batch in ranks[0] + ranks[1]:
        sizes = [tuple(sample["metadata"].values()) for sample in batch]
        assert {NEAREST[SIZES.index(size)] for size in sizes} == {batch[0]["bucket"]}
    assert len(set(keys(flat(ranks)))) == (30 if repeat else 24)


@pytest.mark.parametrize("ranks", [1, 2])
def test_by_default_a_bucket_that_has_no_whole_batch_still_comes(tmp_path, ranks):
    build(tmp_path, [9], size=lambda key: (64, 128) if int(key) == 4 else (128, 64))
    plan = Plan([source(tmp_path)], seed=0, repeat=None, buckets=Bucketing(BUCKETS, 2))
    assert set(keys(samples(plan, ranks=ranks, batch_size=2))) == set(keys(open_dataset(tmp_path)))


@pytest.mark.parametrize("buckets", [None, Bucketing(BUCKETS, 2)])
def test_a_checkpoint_of_a_filtered_mix_resumes_on_other_ranks_and_workers(tmp_path, buckets):
    for name, counts in {"a": [25, 9, 30], "b": [11, 8]}.items():
        build(tmp_path / name, counts, size=lambda key: SIZES[int(key) % 4])

    def open_plan():
        sources = [source(tmp_path / "a", "width < 200"), source(tmp_path / "b")]
        return Plan(sources, [Fraction(1)] * 2, epoch_size=60, seed=5, buffer_size=6, buckets=buckets)

    def names(found):
        return Counter((sample["source"], sample["key"]) for sample in found)

    plan, seen = open_plan(), []
    state = Position(2).to_state(plan.identity)
    for ranks, workers, steps in [(3, 2, 2), (3, 2, 1), (2, 3, 3), (1, 1, 99)]:
        position = Position.from_state(json.loads(json.dumps(state)), open_plan().identity)
        assert not position.finished
        taken = [each[:steps] for each in batches(plan, position, ranks, workers, 2)]
        seen += flat(taken)
        state = plan.advanced(position, plan.shape(ranks, workers, 2), len(flat(taken[:1]))).to_state(plan.identity)
    assert names(seen) == names(samples(plan, 2))
    assert len(seen) == 60
    assert state["finished"]


def test_a_checkpoint_of_another_stream_is_refused_within_an_epoch_and_taken_between_two(tmp_path):
    build(tmp_path)
    plan = plan_of(tmp_path, seed=0)
    middle, end = (plan.advanced(Position(4), plan.shape(1, 1, 1), n).to_state(plan.identity) for n in (5, 29))
    for other, message in [
        (plan_of(tmp_path, seed=1), "seed=0, not 1"),
        (plan_of(tmp_path, "key < '00004'", seed=0), "other samples"),
    ]:
        with pytest.raises(UsageError, match=rf"middle of epoch 4 .*{message}.*set_epoch\(5\)"):
            Position.from_state(middle, other.identity)
        assert Position.from_state(end, other.identity) == Position(5)
    with pytest.raises(UsageError, match="not a state_dict"):
        Position.from_state({"epoch": 1}, plan.identity)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: source(folder, "width > 999"), "None of the samples .* meets"),
        (lambda folder: source(folder, "wide"), "The columns are: caption"),
        (lambda folder: source(folder, metadata=["wide"]), "no column 'wide'.* width"),
        (lambda folder: Plan([source(folder)], buckets=Bucketing(BUCKETS, 4)), "No bucket .* whole batch of 4"),
        (lambda folder: arguments.weighted_folders({folder: float("nan")}), "number above 0, not nan"),
        (lambda folder: arguments.weighted_folders({folder: 0}), "number above 0"),
        (lambda folder: arguments.weighted_folders([]), "at least one folder"),
        (lambda folder: arguments.conditions({"b": "true"}, ["a"]), "where names b"),
        (lambda folder: arguments.sorted_buckets([1.5, 2]), r"\(width, height\) pairs"),
        (lambda folder: arguments.sorted_buckets([(1, 0)]), "height must be"),
        (lambda folder: arguments.sorted_buckets([(2, 2), (3, 3)]), "same aspect ratio"),
        (lambda folder: arguments.open_cache(folder, "lots"), "cache_size must be a number of bytes"),
        (lambda folder: arguments.open_cache(folder / "00000.tar", "1TB"), "Cannot keep a cache"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, call, message):
    build(tmp_path, [3], resize_mode="no")
    with pytest.raises(UsageError, match=message):
        call(tmp_path)


def test_buckets_say_that_they_can_do_nothing_for_padded_squares(tmp_path):
    build(tmp_path, [4], size=lambda key: (64, 64))
    with pytest.warns(UserWarning, match=r"can do nothing .* bucket \(64, 64\).*--resize_mode keep_ratio"):
        Plan([source(tmp_path)], buckets=Bucketing(BUCKETS, 2))


def test_buckets_need_recorded_sizes(tmp_path):
    build(tmp_path, [3], size=lambda key: (None, None) if key.endswith("2") else (9, 9), resize_mode="no")
    with pytest.raises(UsageError, match="width IS NOT NULL"):
        Plan([source(tmp_path)], buckets=Bucketing(BUCKETS, 2))
    assert len(samples(Plan([source(tmp_path, "width IS NOT NULL")], buckets=Bucketing(BUCKETS, 2)), batch_size=2)) == 2
