"""Every command gives the same folder in this process, in workers, by rank and on a cluster."""

import importlib
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import img2shards
from img2shards.dataset import index as index_module
from img2shards.dataset import verify as verify_module
from img2shards.display.progress import Display
from img2shards.execution import engine as engine_module
from img2shards.execution.cluster.batch import run_batch
from img2shards.execution.engine import Engine
from img2shards.execution.supervisor import Supervisor
from img2shards.folder.folder import Folder
from img2shards.options.job import RunOptions
from tests.dataset.building import build, build_foreign, overwrite_bytes
from tests.execution.test_cluster import Threads
from tests.running import fingerprints, picture, run, serve_pictures, write_list


@pytest.fixture(params=["workers", "cluster"])
def elsewhere(request, monkeypatch):
    """Options that take even a small folder's work out of this process. The test fails if they did not."""
    runs, supervise = [], Supervisor.run
    monkeypatch.setattr(Supervisor, "run", lambda self, stream: runs.append(supervise(self, stream)))
    if request.param == "workers":
        monkeypatch.setattr(verify_module, "_is_light", lambda *_: False)
        monkeypatch.setattr(index_module, "_LIGHT_SAMPLES", 0)
        yield {"processes_count": 2}
    else:
        monkeypatch.setattr(engine_module, "_EXTRAS", {})
        monkeypatch.setattr(Engine, "_cluster", Threads(partial(run_batch, cores=1)))
        yield {"distributor": "ray"}
    assert runs


def contents(folder):
    return {name: digest for name, digest in fingerprints(folder, "*.*").items() if "_stats" not in name}


def leftovers(folder):
    return list(folder.glob("**/spools/*"))


def test_verify_index_and_reshard_give_the_same_elsewhere(tmp_path, elsewhere):
    here, there = tmp_path / "here", tmp_path / "there"
    samples = build(here, [4, 5])
    shutil.copytree(here, there)
    for folder, options in ((here, {"processes_count": 1}), (there, elsewhere)):
        img2shards.reshard(folder, folder / "new", shuffle=True, **options)
        img2shards.index(folder, dali=True, **options)
    assert (contents(there), contents(there / "new")) == (contents(here), contents(here / "new"))
    assert not leftovers(there)
    overwrite_bytes(there / "00001.tar", samples[-1]["image"])
    assert img2shards.verify(there, **elsewhere).damaged == {"00001": ["00001.tar does not have its recorded SHA-256"]}


def test_a_small_folder_starts_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr(Supervisor, "run", None)
    build(tmp_path)
    assert img2shards.verify(tmp_path, processes_count=8).ok
    assert img2shards.index(tmp_path, dali=True).complete
    assert img2shards.reshard(tmp_path, tmp_path / "new", shuffle=True).complete


def test_each_rank_verifies_its_own_shards(tmp_path):
    build(tmp_path)
    (tmp_path / "00003.tar").unlink()
    sound = run("verify", tmp_path, rank=0, world_size=2).stdout
    assert sound == "Only the shards of rank 0 of 2 were checked.\nSound: 3 of 3 shards, with 28 samples.\n"
    assert "Shard 00003 is damaged" in run("verify", tmp_path, rank=1, world_size=2, expect=1).stdout


@pytest.mark.parametrize("own_work_dirs", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_ranks_reshard_to_the_same_bytes_and_the_last_one_closes_the_folder(tmp_path, together, own_work_dirs):
    build(tmp_path / "old", format="parquet")
    options = {"shuffle": True, "shard_count": 7, "output_format": "webdataset"}
    img2shards.reshard(tmp_path / "old", tmp_path / "whole", **options)

    def reshard(rank):
        work_dir = tmp_path / f"scratch-{rank}" if own_work_dirs else None
        result = img2shards.reshard(
            tmp_path / "old", tmp_path / "new", rank=rank, world_size=3, work_dir=work_dir, **options
        )
        assert together or result.complete == (tmp_path / "new/sizes.json").exists() == (rank == 2)
        return result.written

    with ThreadPoolExecutor(3 if together else 1) as ranks:
        assert list(ranks.map(reshard, range(3))) == [3, 2, 2]
    assert contents(tmp_path / "new") == contents(tmp_path / "whole")
    assert not leftovers(tmp_path)


def test_a_rank_of_reshard_says_what_is_left(tmp_path):
    build(tmp_path / "old")
    text = run("reshard", tmp_path / "old", tmp_path / "new", rank=1, world_size=2).stdout
    assert "new will have 29 samples" in text
    assert text.endswith("This rank wrote 2 shards. Those of other ranks are unfinished.\n")


def test_a_shuffle_on_nodes_that_do_not_share_the_work_dir_is_refused(tmp_path, monkeypatch):
    def without_the_drivers_disk(batch):
        for path in leftovers(tmp_path / "scratch"):
            shutil.rmtree(path, ignore_errors=True)
        return run_batch(batch, 1)

    monkeypatch.setattr(engine_module, "_EXTRAS", {})
    monkeypatch.setattr(Engine, "_cluster", Threads(without_the_drivers_disk))
    build(tmp_path / "old", [3])
    with pytest.raises(img2shards.UsageError, match="--work_dir that every node shares"):
        img2shards.reshard(
            tmp_path / "old", tmp_path / "new", shuffle=True, work_dir=tmp_path / "scratch", distributor="ray"
        )


@pytest.mark.parametrize("make", [build, build_foreign])
def test_the_last_rank_of_index_writes_the_files_about_the_whole_folder(tmp_path, make):
    make(tmp_path / "ranks")
    shutil.copytree(tmp_path / "ranks", tmp_path / "whole")
    img2shards.index(tmp_path / "whole", dali=True)
    assert not img2shards.index(tmp_path / "ranks", dali=True, rank=1, world_size=2).complete
    assert list(fingerprints(tmp_path / "ranks", "*.idx")) == ["00001.idx", "00003.idx"]
    assert not (tmp_path / "ranks/shardindex.json").exists()
    assert img2shards.index(tmp_path / "ranks", dali=True, rank=0, world_size=2).complete
    assert contents(tmp_path / "ranks") == contents(tmp_path / "whole")


def test_no_rank_describes_a_folder_with_damage_in_another_ranks_shard(tmp_path):
    build(tmp_path)
    (tmp_path / "00003.tar").write_text("cut")
    with pytest.raises(img2shards.DamageError, match="00003"):
        img2shards.index(tmp_path, rank=0, world_size=2)
    assert not (tmp_path / "shardindex.json").exists()


@pytest.fixture
def downloaded(server, tmp_path):
    """Two shards, each with a sample and a row that failed and would now work."""
    urls = serve_pictures(server, 4)
    for number in (1, 3):
        server.add(f"/{number}.jpg", b"", 500)
    options = {"number_sample_per_shard": 2, "retries": 0, "processes_count": 1, "log_format": "none"}
    assert (
        img2shards.download(write_list(tmp_path / "l.tsv", urls), output_folder=tmp_path / "out", **options).saved == 2
    )
    for number in (1, 3):
        server.add(f"/{number}.jpg", picture(number))
    return tmp_path / "out"


def test_ranks_retry_and_repair_their_own_shards(downloaded):
    for rank, sizes in enumerate(([2, 1], [2, 2])):
        summary = img2shards.retry(downloaded, rank=rank, world_size=2, log_format="none")
        assert (summary.shards, summary.recovered) == (1, 1)
        assert list(json.loads((downloaded / "sizes.json").read_text()).values()) == sizes
    tars = fingerprints(downloaded)
    for name in tars:
        (downloaded / name).unlink()
    for rank in (0, 1):
        result = img2shards.verify(downloaded, repair=True, rank=rank, world_size=2, log_format="none")
        assert (result.ok, result.repaired) == (True, [f"0000{rank}"])
    assert fingerprints(downloaded) == tars


def test_a_rank_corrects_sizes_that_it_wrote_from_markers_gone_stale(downloaded, monkeypatch):
    write = Folder.write

    def after_the_other_rank(folder, name, data, **options):
        if name == "sizes.json":
            monkeypatch.undo()
            img2shards.retry(downloaded, rank=1, world_size=2, log_format="none")
        write(folder, name, data, **options)

    monkeypatch.setattr(Folder, "write", after_the_other_rank)
    img2shards.retry(downloaded, rank=0, world_size=2, log_format="none")
    assert json.loads((downloaded / "sizes.json").read_text()) == {"00000.tar": 2, "00001.tar": 2}


def test_retry_and_repair_work_elsewhere(downloaded, elsewhere):
    assert img2shards.retry(downloaded, log_format="none", **elsewhere).recovered == 2
    tars = fingerprints(downloaded)
    (downloaded / "00001.tar").unlink()
    assert img2shards.verify(downloaded, repair=True, log_format="none", **elsewhere).repaired == ["00001"]
    assert fingerprints(downloaded) == tars


def test_a_repair_that_is_killed_after_its_commit_leaves_no_spool_once_it_is_run_again(downloaded, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'execution.child' in ' '.join(sys.orig_argv):\n"
        "    from img2shards.storage import disk\n"
        "    remove = disk.remove\n"
        "    def dying(path):\n"
        "        if path.suffix == '.spool' and path.exists():\n"
        "            os.kill(os.getppid(), 9)\n"
        "            os._exit(1)\n"
        "        remove(path)\n"
        "    disk.remove = dying\n"
    )
    (downloaded / "00001.tar").unlink()
    run("verify", downloaded, "--repair", env={"PYTHONPATH": tmp_path}, expect=-9)
    assert leftovers(downloaded)
    assert "Nothing to repair" in run("verify", downloaded, "--repair").stdout
    assert not leftovers(downloaded)


def test_the_command_in_the_architecture_page_runs_and_resumes(tmp_path, monkeypatch, elsewhere):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    (tmp_path / "counting.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "counting", raising=False)
    build(tmp_path / "out", [3, 4, 5])
    (tmp_path / "out/00001.count").write_text("4")
    done = importlib.import_module("counting").run_count(
        Folder(tmp_path / "out"), RunOptions(**elsewhere), Display("none")
    )
    assert list(done) == [0, 2]
    assert [path.read_text() for path in sorted(tmp_path.glob("out/*.count"))] == ["3", "4", "5"]
