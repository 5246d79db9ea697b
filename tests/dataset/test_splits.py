"""A split set is one dataset to every command."""

import shlex
import shutil

import pytest

import img2shards
from img2shards import TemporaryError, UsageError
from tests.dataset.building import build, keys
from tests.others import another_rewrite
from tests.running import fingerprints, run

QUIET = {"log_format": "none", "processes_count": 1}


@pytest.fixture
def clean(tmp_path):
    build(tmp_path / "raw")
    img2shards.reshard(tmp_path / "raw", tmp_path / "clean", split="train=0.6,val=0.4", shard_count=2, **QUIET)
    return tmp_path / "clean"


def test_status_and_query_take_the_whole_set(clean):
    sides = {name: keys(img2shards.open_dataset(clean / name)) for name in ("train", "val")}
    status = img2shards.status(clean)
    assert (status.complete, status.samples, status.next_command) == (True, 29, f"img2shards report {clean}")
    assert {name: each.samples for name, each in status.splits.items()} == {name: len(sides[name]) for name in sides}
    assert f"  val: {len(sides['val'])} samples" in run("status", clean).stdout
    rows = img2shards.query(clean, "SELECT split, list(key ORDER BY key) FROM samples GROUP BY split").table
    assert dict(zip(*rows.to_pydict().values(), strict=True)) == sides
    assert img2shards.query(clean, "SELECT split FROM failures").rows == 0


def test_damage_is_named_with_its_split_and_repaired(clean):
    whole = fingerprints(clean / "val")
    (clean / "val/00000.tar").write_text("cut")
    found = img2shards.verify(clean, **QUIET)
    assert (list(found.damaged), found.advice) == (["val/00000"], f"img2shards verify --repair {clean}")
    assert img2shards.status(clean).shards_damaged == 1
    assert img2shards.verify(clean, repair=True, **QUIET).repaired == ["val/00000"]
    assert fingerprints(clean / "val") == whole
    found = img2shards.verify(clean, **QUIET)
    assert (found.ok, found.samples) == (True, 29)


def test_a_split_that_is_missing_is_never_passed_over(clean):
    shutil.rmtree(clean / "val")
    assert not img2shards.verify(clean, **QUIET).ok
    with pytest.raises(UsageError, match="val is missing"):
        img2shards.query(clean, "FROM samples")
    status = img2shards.status(clean)
    assert not status.complete
    run(*shlex.split(status.next_command)[1:])
    assert img2shards.status(clean).samples == 29


@pytest.mark.parametrize("command", ["verify", "report", "query", "share"])
def test_no_split_is_read_while_it_is_rewritten(clean, command):
    more = {"query": ["FROM samples"], "share": [clean.with_name("shared")]}.get(command, [])
    with another_rewrite(clean / "val"), pytest.raises(TemporaryError, match="being rewritten"):
        getattr(img2shards, command)(clean, *more)


def test_a_split_that_was_renamed_goes_by_its_new_name(clean):
    (clean / "val").rename(clean / "validation")
    assert list(img2shards.status(clean).splits) == ["train", "validation"]


def test_the_set_has_a_card_of_its_splits_and_index_and_annotate_cover_them(clean):
    card = (clean / "README.md").read_text()
    assert 'path: ["val/[0-9][0-9][0-9][0-9][0-9].tar"]' in card
    (clean / "README.md").unlink()
    assert img2shards.index(clean, **QUIET).samples == 29
    assert (clean / "README.md").read_text() == card
    assert len(list(clean.glob("*/shardindex.json"))) == 2
    img2shards.annotate(clean, step="measures", **QUIET)
    assert img2shards.query(clean, "FROM samples WHERE phash IS NOT NULL").rows == 29
