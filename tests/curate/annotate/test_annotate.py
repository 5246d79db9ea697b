import sys
import textwrap

import pytest

import img2shards
from img2shards import UsageError
from img2shards.records import MEASURES, Failure
from tests.curate.scenes import annotate, download, rows, saved, scene
from tests.dataset.building import FORMATS, build, build_foreign, reshard
from tests.others import another_rewrite
from tests.running import run, snapshot

STEPS = """
    import os, pathlib
    import numpy as np

    class Widths:
        def __init__(self):
            with open("setups", "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, samples):
            return {
                "pixels_wide": [sample["image"].width for sample in samples],
                "words": [len(sample["caption"].split()) for sample in samples],
                "embedding": np.ones((len(samples), 3), np.float32),
            }

    def fragile(samples):
        if pathlib.Path("broken").exists() and any(sample["key"] == "00002003" for sample in samples):
            raise ValueError("cannot score this")
        return {"score": [0.5] * len(samples)}

    short = lambda samples: {"score": [1]}
    listed = lambda samples: [1] * len(samples)
    keyed = lambda samples: {"key": [1] * len(samples)}
    hashed = lambda samples: {"phash": ["0"] * len(samples)}
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "steps.py").write_text(textwrap.dedent(STEPS))
    build(tmp_path / "shards")
    return tmp_path


@pytest.mark.parametrize(("make", "format"), [*((build, format) for format in FORMATS), (build_foreign, "webdataset")])
def test_measures_are_added_and_no_file_of_a_shard_is_touched(tmp_path, make, format):
    make(tmp_path, format=format)
    before = snapshot(tmp_path)
    result = annotate(tmp_path)
    assert (result.columns, result.samples, result.shards_written) == (list(MEASURES), 29, 4)
    assert before.items() <= snapshot(tmp_path).items()
    assert len({row["phash"] for row in rows(tmp_path)}) == 29
    assert img2shards.verify(tmp_path, processes_count=1).ok
    assert (annotate(tmp_path).shards_written, annotate(tmp_path).shards_skipped) == (0, 4)


def test_a_download_measures_what_the_step_would(tmp_path):
    images = {f"scene {seed}": saved(scene(seed, (500, 200 + 100 * seed))) for seed in range(5)}
    download(tmp_path / "measured", images, measure=True)
    download(tmp_path / "plain", images)
    annotate(tmp_path / "plain")
    for during, after in zip(rows(tmp_path / "measured"), rows(tmp_path / "plain"), strict=True):
        assert (int(during["phash"], 16) ^ int(after["phash"], 16)).bit_count() <= 2
        for name in MEASURES[1:]:
            assert during[name] == pytest.approx(after[name], rel=0.1)
    assert annotate(tmp_path / "measured").shards_written == 0


def test_a_users_step_is_set_up_once_in_each_process_and_every_command_sees_its_columns(project):
    run("annotate", "shards", step="steps:Widths", batch_size=3, processes_count=2, cwd=project)
    setups = (project / "setups").read_text().split()
    assert len(setups) == len(set(setups)) <= 2
    folder = project / "shards"
    [total] = img2shards.query(folder, "SELECT sum(pixels_wide + words)::INT AS n FROM samples").table.to_pylist()
    assert total == {"n": 29 * (96 + 3)}
    assert img2shards.open_dataset(folder, metadata=True)[0]["metadata"]["embedding"] == [1, 1, 1]
    assert reshard(folder, project / "new", where="words = 3").samples == 29
    assert {row["pixels_wide"] for row in rows(project / "new")} == {96}


def test_a_step_that_raises_names_the_key_and_the_same_command_goes_on(project):
    (project / "broken").touch()
    with pytest.raises(AssertionError, match="Traceback") as failure:
        run("annotate", "shards", step="steps:fragile", processes_count=1, cwd=project, expect=1)
    for part in ("failed on sample 00002003", 'steps.py", line', "ValueError: cannot score this"):
        assert part in str(failure.value)
    [finished] = (project / "shards").glob("*.pq")
    written_at = finished.stat().st_mtime_ns
    (project / "broken").unlink()
    run("annotate", "shards", step="steps:fragile", processes_count=1, cwd=project)
    assert finished.stat().st_mtime_ns == written_at
    assert [row["score"] for row in rows(project / "shards")] == [0.5] * 29


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("absent:score", "there is no module absent"),
        ("steps:absent", "has no function absent"),
        ("steps:short", "1 values in the column score"),
        ("steps:listed", "must give a dict"),
        ("steps:keyed", "a column named 'key'"),
        ("steps:hashed", "and so did measures"),
        ("rm -rf", "my_module:score"),
    ],
)
def test_a_step_that_cannot_work_is_refused_and_writes_nothing(project, monkeypatch, step, message):
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    annotate("shards")
    before = snapshot("shards")
    with pytest.raises(UsageError, match=message):
        annotate("shards", step)
    assert snapshot("shards") == before


def test_a_side_car_notices_a_retry_and_only_the_new_sample_is_measured(tmp_path):
    images = {f"scene {seed}": saved(scene(seed)) for seed in range(8)}
    inline = download(folder := tmp_path / "shards", images | {"scene 1": Failure("timeout", "no reply")})
    annotate(folder)
    before = {row["key"]: row["phash"] for row in rows(folder)}
    inline.replies["http://images.test/scene-1"] = images["scene 1"]
    assert inline.retry(folder).recovered == 1
    assert img2shards.status(folder).next_command == f"img2shards annotate --step measures {folder}"
    assert "missing from 1 of 2 shards" in run("query", folder, "SELECT avg(entropy) FROM samples").stderr
    assert reshard(folder, tmp_path / "clean", drop_near_duplicates=True).samples == 8
    assert annotate(folder).samples == 1
    after = {row["key"]: row["phash"] for row in rows(folder)}
    assert before.items() < after.items()
    assert None not in after.values()
    assert len(list(folder.glob("*.pq"))) == 2


def test_a_step_whose_code_has_changed_is_refused_until_the_user_chooses(project, monkeypatch):
    def write(limit, comment=""):
        (project / "limits.py").write_text(f"LIMIT = {limit}")
        (project / "scoring.py").write_text(
            f"from limits import LIMIT\n{comment}\nscore = lambda s: {{'n': [LIMIT] * len(s)}}"
        )

    def values(**options):
        for module in ("scoring", "limits"):
            monkeypatch.delitem(sys.modules, module, raising=False)
        annotate("shards", "scoring:score", **options)
        return {row.get("n") for row in rows("shards")}

    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    write(1)
    assert values() == {1}
    write(1, "# Only a comment.")
    assert values() == {1}
    write(22)
    with pytest.raises(UsageError, match=r"has changed.*--remove.*--keep_old_values"):
        values()
    assert values(keep_old_values=True) == values() == {1}
    write(333)
    assert (values(remove=True), values()) == ({None}, {333})


def test_a_folder_that_is_being_rewritten_is_not_annotated(tmp_path):
    build(tmp_path, [2])
    with another_rewrite(tmp_path), pytest.raises(img2shards.TemporaryError, match="being rewritten"):
        annotate(tmp_path)


def test_ranks_share_the_shards_and_remove_deletes_the_columns(tmp_path):
    build(tmp_path)
    assert [annotate(tmp_path, rank=rank, world_size=2).shards_written for rank in (0, 1)] == [3, 1]
    assert None not in {row["phash"] for row in rows(tmp_path)}
    assert annotate(tmp_path, remove=True).removed == 4
    assert "phash" not in rows(tmp_path)[0]


def test_a_damaged_side_car_is_named_with_its_remedy(tmp_path):
    build(tmp_path)
    annotate(tmp_path)
    (sidecar := min(tmp_path.glob("*.pq"))).write_bytes(b"cut")
    assert f"{sidecar.name} is damaged" in run("query", tmp_path, "SELECT phash FROM samples", expect=1).text
    sidecar.unlink()
    assert annotate(tmp_path).shards_written == 1
