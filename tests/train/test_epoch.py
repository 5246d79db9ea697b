"""The arithmetic of epochs, on numbers alone."""

import itertools
from collections import Counter
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from img2shards.train.epoch import Epoch, LoaderShape, Phase
from img2shards.train.lines import BucketLine, Mix, SampleLine, Seed, apportion
from tests.dataset.building import UNEVEN
from tests.train.loading import flat, in_turn

SHAPES = st.builds(LoaderShape, st.integers(1, 5), st.integers(1, 4), st.integers(1, 5))
SEEDS = st.sampled_from([None, "0/0", "1/0"])
numbers = itertools.chain.from_iterable


def loaders(epoch, shape, taken=0):
    phase = Phase(LoaderShape.of(*shape), taken)
    return [
        in_turn([epoch.read(phase, rank, worker, numbers) for worker in range(shape.workers)], shape.batch_size)
        for rank in range(shape.ranks)
    ]


def places(visits):
    return ((shard, number) for shard, wanted in visits for number in wanted)


def test_the_order_is_that_of_the_first_release():
    epoch, line, stored = (
        Epoch(29, True, "7/3", 3),
        SampleLine(UNEVEN, Seed(7)),
        list(places(enumerate(map(range, UNEVEN)))),
    )

    def read_line(ranges):
        return Mix([29]).read(3, ranges, lambda source, wanted: line.read(wanted, places))

    workers = [
        epoch.read(Phase(LoaderShape(2, 2, 4), 0), rank, worker, read_line) for rank in (0, 1) for worker in (0, 1)
    ]
    assert [list(map(stored.index, each)) for each in workers] == [
        [21, 22, 24, 23, 20, 27, 26, 25],
        [28, 7, 10, 11, 8, 12, 9],
        [15, 13, 17, 16, 14, 18, 19, 0],
        [3, 1, 4, 5, 2, 6, 20],
    ]


@given(st.integers(1, 150), SHAPES, st.booleans(), SEEDS)
def test_each_item_comes_once_and_every_rank_takes_the_same_steps(total, shape, repeat, seed):
    epoch = Epoch(total, repeat, seed, 6)
    ranks = loaders(epoch, shape)
    assert {len(batches) for batches in ranks} == {-(-epoch.per_rank(shape.ranks) // shape.batch_size)}
    assert all(len(batch) == shape.batch_size for batches in ranks for batch in batches[:-1])
    seen = flat(ranks)
    assert sorted(seen) == sorted(number % total for number in range(len(seen)))
    assert 0 <= (len(seen) - total if repeat else total - len(seen)) < shape.ranks


@given(st.integers(1, 40), SHAPES, SEEDS, st.integers(1, 50))
def test_resuming_at_any_step_gives_the_remaining_batches_in_order(total, shape, seed, buffer_size):
    epoch = Epoch(total, True, seed, buffer_size)
    whole = loaders(epoch, shape)
    for step in range(len(whole[0]) + 1):
        assert loaders(epoch, shape, sum(map(len, whole[0][:step]))) == [batches[step:] for batches in whole]


@given(st.integers(1, 200), st.lists(st.tuples(SHAPES, st.integers(0, 6)), max_size=4), SHAPES, st.booleans(), SEEDS)
def test_changes_of_layout_in_mid_epoch_neither_repeat_nor_miss(total, stops, last, repeat, seed):
    past, seen = (), []
    for shape, steps in [*stops, (last, total)]:
        ranks = [batches[:steps] for batches in loaders(Epoch(total, repeat, seed, 7, past), shape)]
        assert len({tuple(map(len, batches)) for batches in ranks}) == 1
        seen += flat(ranks)
        past += (Phase(LoaderShape.of(*shape), sum(map(len, ranks[0]))),)
    if repeat:
        assert set(seen) == set(range(total))
        assert len(seen) - total <= sum(phase.shape.ranks - 1 for phase in past)
    else:
        assert len(seen) == len(set(seen)) > total - last.ranks


def test_the_buffer_holds_no_more_than_its_size_and_resuming_reads_only_what_is_left():
    read = []

    def read_line(ranges):
        for number in numbers(ranges):
            read.append(number)
            yield number

    for given_out, _ in enumerate(Epoch(10_000, False, "0", 50).read(Phase(LoaderShape(1, 1, 1), 0), 0, 0, read_line)):
        assert len(read) - given_out <= 50
    read.clear()
    epoch = Epoch(10_000, False, "0", 50, (Phase(LoaderShape(3, 2, 10), 3000),))
    rest = list(epoch.read(Phase(LoaderShape(1, 1, 1), 0), 0, 0, read_line))
    assert sorted(read) == sorted(rest)
    assert len(rest) == 1000


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(1, 150), st.integers(0, 150))
def test_a_mix_has_its_proportions_at_every_point_and_goes_on_where_the_last_epoch_ended(weights, total, cut):
    counts = apportion(total, list(map(Fraction, weights)))
    assert sum(counts) == total
    assert all(abs(count - total * weight / sum(weights)) < 1 for count, weight in zip(counts, weights, strict=True))

    def read(epoch, *ranges):
        return list(Mix(counts).read(epoch, ranges, lambda source, wanted: ((source, n) for n in numbers(wanted))))

    cut = min(cut, total)
    both = read(0, range(total)) + read(1, range(cut)) + read(1, range(cut, total))
    assert read(0, range(cut, total), range(cut)) == both[cut:total] + both[:cut]
    so_far = Counter(source for source, _ in both[:cut])
    for source, count in enumerate(counts):
        assert [number for each, number in both if each == source] == list(range(2 * count))
        assert abs(so_far[source] - cut * count / total) < len(counts)


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=15).map(bytes), min_size=1, max_size=4),
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from([None, Seed(1)]),
)
def test_batches_hold_one_bucket_and_any_stretch_of_them_reads_only_its_own_samples(members, size, repeat, seed):
    line, totals = BucketLine(members, 3, size, repeat, seed, 4), Counter(b"".join(members))
    per_bucket = {bucket: -(-total // size) if repeat else total // size for bucket, total in totals.items()}
    assert line.length == sum(per_bucket.values())
    whole = list(line.read([range(line.length, 2 * line.length)], places))
    assert Counter(bucket for bucket, _ in whole) == +Counter(per_bucket)
    assert all([members[shard][number] for shard, number in batch] == [bucket] * size for bucket, batch in whole)
    different = {place for _, batch in whole for place in batch}
    assert len(different) == (totals.total() if repeat else size * line.length)
    for start in range(line.length):
        visits = []
        stretch = range(line.length + start, min(line.length + start + 2, 2 * line.length))
        part = list(line.read([stretch], lambda planned, visits=visits: places(visits.extend(planned) or visits)))
        assert part == whole[start : start + 2]
        assert len(list(places(visits))) == size * len(part)


def test_a_shuffle_gives_other_batches_and_other_leftovers_in_each_lap():
    line = BucketLine([bytes([0, 1] * 21)], 2, 4, False, Seed(0), 1000)
    first, second = (
        {frozenset(batch) for _, batch in line.read([each], places)} for each in (range(10), range(10, 20))
    )
    assert not first & second
    assert frozenset.union(*first) != frozenset.union(*second)
