import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from img2shards import DamageError
from img2shards.folder.shard.spool import MAGIC, Spool, SpoolHeader, read_header
from img2shards.records import Failure, Picture, Sample

HEADER = SpoolHeader("digest", None)
images = st.lists(st.binary(max_size=40) | st.just(MAGIC), max_size=5).map(b"".join)
samples = st.builds(
    lambda data, exif: Sample(Picture(data, "jpg", 1, 2, 3, 4, exif), "hash"), images, st.text(max_size=9)
)
failures = st.builds(Failure, st.just("timeout"), st.text(max_size=20))
shards = st.lists(samples | failures, min_size=1, max_size=8)


def write(path, outcomes):
    """Gives the offset at which the header, and then each record, ends."""
    with closing(Spool(path, "job", HEADER)) as spool:
        ends = [path.stat().st_size]
        for row, outcome in outcomes.items():
            spool.append(row, outcome)
            ends.append(path.stat().st_size)
    return ends


def read(path, job="job", header=HEADER):
    with closing(Spool(path, job, header)) as spool:
        found = {row: spool.outcome(row) for row in spool}
        return {
            row: replace(each, picture=replace(each.picture, data=spool.image(row)))
            if isinstance(each, Sample)
            else each
            for row, each in found.items()
        }


@given(shards, st.data())
def test_any_cut_leaves_exactly_the_records_before_it_and_the_rest_can_follow(outcomes, data):
    with tempfile.TemporaryDirectory() as folder:
        path, wanted = Path(folder, "0.spool"), dict(enumerate(outcomes))
        ends = write(path, wanted)
        cut = data.draw(st.integers(0, ends[-1]))
        path.write_bytes(path.read_bytes()[:cut])
        left = read(path)
        assert left == {row: outcome for row, outcome in wanted.items() if ends[row + 1] <= cut}
        write(path, {row: outcome for row, outcome in wanted.items() if row not in left})
        assert read(path) == wanted


@given(shards, st.data())
def test_any_flipped_byte_costs_exactly_its_own_record(outcomes, data):
    with tempfile.TemporaryDirectory() as folder:
        path, wanted = Path(folder, "0.spool"), dict(enumerate(outcomes))
        ends = write(path, wanted)
        damaged, offset = bytearray(path.read_bytes()), data.draw(st.integers(0, ends[-1] - 1))
        damaged[offset] ^= data.draw(st.integers(1, 255))
        path.write_bytes(damaged)
        assert read(path) == {
            row: outcome for row, outcome in wanted.items() if not ends[row] <= offset < ends[row + 1]
        }


SAMPLE = Sample(Picture(b"image", "jpg", 1, 1, 1, 1))


def test_records_of_another_job_or_list_never_pass(tmp_path):
    write(tmp_path / "0.spool", {0: SAMPLE})
    assert (read_header(tmp_path / "0.spool", "job"), read_header(tmp_path / "0.spool", "other")) == (HEADER, None)
    assert read(tmp_path / "0.spool", job="other") == read(tmp_path / "0.spool", header=SpoolHeader("x", None)) == {}


def test_a_sample_beats_a_failure_in_either_order(tmp_path):
    write(tmp_path / "0.spool", {0: SAMPLE, 1: Failure("timeout", "slow")})
    write(tmp_path / "0.spool", {0: Failure("timeout", "slow"), 1: SAMPLE})
    assert read(tmp_path / "0.spool") == {0: SAMPLE, 1: SAMPLE}


def test_a_record_that_rots_after_it_was_written_is_forgotten(tmp_path):
    with closing(Spool(tmp_path / "0.spool", "job", HEADER)) as spool:
        spool.append(0, SAMPLE)
        (tmp_path / "0.spool").write_bytes((tmp_path / "0.spool").read_bytes().replace(b"image", b"imagE"))
        with pytest.raises(DamageError):
            spool.image(0)
        assert 0 not in spool
