import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from img2shards.dataset.read.epoch import Share, read_share, samples_per_rank, through_buffer, worker_share
from img2shards.dataset.read.reader import open_for_reading
from tests.dataset.building import build, build_foreign, keys


def loader(per_rank, rank, workers, batch_size, step=0):
    """The batches of places on the line that a DataLoader would give: one from each worker in turn."""
    queues = []
    for worker in range(workers):
        share = worker_share(per_rank, rank, worker, workers, batch_size, step)
        places = range(share.start + share.delivered, share.start + share.count)
        queues.append([list(places[at : at + batch_size]) for at in range(0, len(places), batch_size)])
    return [batch for turn in itertools.zip_longest(*queues) for batch in turn if batch]


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_each_sample_comes_once_and_every_rank_takes_the_same_steps(total, ranks, workers, batch_size, repeat):
    per_rank = samples_per_rank(total, ranks, repeat)
    loaders = [loader(per_rank, rank, workers, batch_size) for rank in range(ranks)]
    assert {len(batches) for batches in loaders} == {-(-per_rank // batch_size)}
    assert all(len(batch) == batch_size for batches in loaders for batch in batches[:-1])
    places = sorted(place for batches in loaders for batch in batches for place in batch)
    assert places == list(range(len(places)))
    assert 0 <= (len(places) - total if repeat else total - len(places)) < ranks


@given(st.integers(0, 60), st.integers(1, 7), st.integers(1, 7))
def test_resuming_at_any_step_gives_the_remaining_batches_in_order(per_rank, workers, batch_size):
    whole = loader(per_rank, 1, workers, batch_size)
    for step in range(len(whole) + 1):
        assert loader(per_rank, 1, workers, batch_size, step) == whole[step:]


@given(st.integers(0, 60), st.integers(1, 70), st.integers(0, 9))
def test_the_buffer_permutes_and_resumes_exactly(count, size, seed):
    def shuffled(skip):
        return list(through_buffer(lambda first: iter(range(first, count)), count, size, random.Random(seed), skip))

    whole = shuffled(0)
    assert sorted(whole) == list(range(count))
    assert all(shuffled(skip) == whole[skip:] for skip in range(count + 1))


def test_the_buffer_holds_no_more_than_its_size_and_resumes_without_reading_from_the_start():
    read = []

    def read_from(first):
        for number in range(first, 10_000):
            read.append(number)
            yield number

    for given_out, _ in enumerate(through_buffer(read_from, 10_000, 50, random.Random(0), 0)):
        assert len(read) - given_out <= 50
    read.clear()
    assert len(list(through_buffer(read_from, 10_000, 50, random.Random(0), 9000))) == 1000
    assert len(read) < 1600


@pytest.mark.parametrize("make", [build, build_foreign])
@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_shares_cross_shards_and_wrap_around_the_end(tmp_path, make, format):
    stored = keys(make(tmp_path, format=format))
    manifest = open_for_reading(tmp_path, False, None)

    def read(share, shuffle=None):
        return [sample.key for sample in read_share(manifest, share, shuffle, 4)]

    assert read(Share(5, 17, 1)) == stored[6:22]
    assert read(Share(25, 6, 0)) == stored[25:] + stored[:2]
    epochs = [[key for start in (0, 10, 20) for key in read(Share(start, 10, 0), f"0/{epoch}")] for epoch in (0, 1, 0)]
    assert epochs[0] == epochs[2] != epochs[1]
    assert sorted(Counter(epochs[1]).values()) == [1] * 28 + [2]
