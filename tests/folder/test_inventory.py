import json
import pickle

import pytest

from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, ShardState
from img2shards.folder.shard.soundness import Depth, check_shard
from tests.dataset.building import build, build_foreign, overwrite_bytes

pytestmark = pytest.mark.usefixtures("no_waiting")


def shards_of(path):
    return list(Inventory.open(Folder(path)).shards())


def test_each_shard_has_one_state_and_its_faults(tmp_path):
    build(tmp_path, [1] * 8)
    for path in (*tmp_path.glob("0000[12]*"), tmp_path / "00003_stats.json", tmp_path / "00005.parquet"):
        path.unlink()
    (tmp_path / "_img2shards/spools/00002.spool").touch()
    (tmp_path / "00004_stats.json").write_text('{"count": ')
    (tmp_path / "00006.tar").write_text("cut")
    (tmp_path / "00007_stats.json").write_bytes((tmp_path / "00000_stats.json").read_bytes())
    shards = shards_of(tmp_path)
    assert [(shard.state.name, *shard.faults) for shard in shards] == [
        ("COMMITTED",),
        ("MISSING",),
        ("STARTED",),
        ("STARTED", "00003_stats.json is missing, so the shard was never finished"),
        ("STARTED", "00004_stats.json is not a whole marker"),
        ("DAMAGED", "00005.parquet is missing"),
        ("DAMAGED", "00006.tar has 3 bytes, not 10,240"),
        ("DAMAGED", "00007_stats.json names other files: 00000.tar, 00000.parquet"),
    ]
    assert [shard.number for shard in shards if shard.spooled] == [2]
    assert [shard.number for shard in shards if not shard.has_files] == [1, 2]
    assert pickle.loads(pickle.dumps(shards)) == shards


def test_img2datasets_shards_are_foreign_unless_a_file_is_missing(tmp_path):
    build_foreign(tmp_path, [1, 1])
    (tmp_path / "00001.tar").unlink()
    (tmp_path / "20240.tar").write_text("somebody else's")
    assert [shard.state for shard in shards_of(tmp_path)] == [ShardState.FOREIGN, ShardState.DAMAGED]


def test_the_folder_is_listed_once_and_each_marker_read_once(tmp_path, store):
    build(tmp_path, [1] * 5)
    assert len(shards_of(f"store://{tmp_path}")) == 5
    small = [*tmp_path.glob("*_stats.json"), tmp_path / "_img2shards/job.json"]
    assert store.bytes_read == {path.name: path.stat().st_size for path in small}


def test_each_depth_finds_what_the_one_before_cannot(tmp_path):
    samples = build_foreign(tmp_path, [2, 2])
    stats = json.loads((tmp_path / "00000_stats.json").read_text())
    (tmp_path / "00000_stats.json").write_text(json.dumps(stats | {"successes": 3}))
    overwrite_bytes(tmp_path / "00001.tar", samples[2]["image"], bytes(len(samples[2]["image"]) // 2))
    inventory = Inventory.open(Folder(tmp_path))
    found = [
        [
            shard.number
            for shard in inventory.shards()
            if check_shard(inventory.folder, inventory.job.format, shard, depth)
        ]
        for depth in Depth
    ]
    assert found == [[], [0], [0, 1]]
