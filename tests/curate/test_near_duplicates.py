import numpy as np
import pyarrow as pa
import pytest

from img2shards.curate import near_duplicates
from img2shards.curate.near_duplicates import group_numbers, hash_values
from img2shards.errors import UsageError


def families(seed, count, varying=64):
    """Random hashes, each with relatives that are 0 to 9 bits away."""
    chance = np.random.default_rng(seed)
    hashes = np.repeat(chance.integers(0, 2**varying, count // 4, np.uint64), 4)
    for _ in range(9):
        hashes ^= chance.integers(0, 2, len(hashes), np.uint64) << chance.integers(0, varying, len(hashes), np.uint64)
    return chance.permutation(hashes)


def all_pairs(hashes, others, distance):
    return np.bitwise_count(hashes[:, None] ^ others) <= distance


def groups_by_all_pairs(hashes, distance):
    near, numbers = all_pairs(hashes, hashes, distance), np.arange(len(hashes))
    while not np.array_equal(numbers, lower := np.where(near, numbers, len(hashes)).min(axis=1)):
        numbers = lower
    return numbers


@pytest.mark.parametrize("direct_gain", [1, 32], ids=["mostly sorting", "as it is"])
@pytest.mark.parametrize("distance", [0, 1, 4, 7, 12])
@pytest.mark.parametrize("varying", [64, 24, 6])
def test_the_search_finds_what_comparing_all_pairs_finds(distance, varying, direct_gain, monkeypatch):
    monkeypatch.setattr(near_duplicates, "_DIRECT_GAIN", direct_gain)
    monkeypatch.setattr(near_duplicates, "_SLICE", 300)
    monkeypatch.setattr(near_duplicates, "_CROWDED", 40)
    hashes = np.concatenate([families(distance, 400, varying), families(1, 200)])
    assert np.array_equal(group_numbers(hashes, distance), groups_by_all_pairs(hashes, distance))


def test_a_chain_is_one_group():
    chain = np.array([2**bits - 1 for bits in range(0, 65, 4)], np.uint64)
    assert group_numbers(chain, 4).tolist() == [0] * 17
    assert group_numbers(chain, 3).tolist() == list(range(17))


def test_no_hashes_are_no_trouble():
    assert group_numbers(np.array([], np.uint64), 4).tolist() == []


@pytest.mark.parametrize("crowd", ["equal", "half alike"])
def test_a_crowd_of_alike_hashes_is_not_compared_pair_by_pair(crowd, monkeypatch):
    chance, compared, count = np.random.default_rng(0), [], np.bitwise_count
    alike = {
        "equal": np.full(1_000_000, 2**63, np.uint64),
        "half alike": chance.integers(0, 2**36, 20_000, np.uint64),
    }[crowd]
    monkeypatch.setattr(np, "bitwise_count", lambda values: compared.append(len(values)) or count(values))
    numbers = group_numbers(np.concatenate([alike, chance.integers(0, 2**64, 5000, np.uint64)]), 2)
    assert numbers[len(alike) :].tolist() == list(range(len(alike), len(numbers)))
    assert numbers[: len(alike)].any() == (crowd == "half alike")
    assert sum(compared) < len(alike) ** 2 / 2 / 10


@pytest.mark.parametrize(("flips", "distance"), [(3, 4), (6, 4), (10, 4), (6, 12)])
def test_one_tight_cluster_costs_no_more_comparisons_than_all_pairs(flips, distance, monkeypatch):
    chance, compared, count = np.random.default_rng(0), [], np.bitwise_count
    hashes = np.bitwise_xor.reduce(np.uint64(1) << chance.integers(0, 64, (flips, 5000), np.uint64))
    monkeypatch.setattr(np, "bitwise_count", lambda values: compared.append(len(values)) or count(values))
    group_numbers(hashes, distance)
    assert sum(compared) <= len(hashes) ** 2 / 2 * 1.05


def test_hashes_are_read_as_hex_and_anything_else_is_refused():
    texts = pa.chunked_array([["ffffffffffffffff"], ["000000000000001F"]])
    assert hash_values(texts).tolist() == [2**64 - 1, 31]
    for wrong in ("12345", None, "x" * 16):
        with pytest.raises(UsageError, match="not 16 hex digits"):
            hash_values(pa.array(["0" * 16, wrong]))
