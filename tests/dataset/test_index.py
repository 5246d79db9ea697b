import json
import shutil

import pytest

import img2shards
from img2shards import DamageError, TemporaryError, UsageError
from tests.dataset.building import UNEVEN, build, build_foreign, overwrite_bytes
from tests.others import another_run
from tests.running import members, picture, run, snapshot


def index(location, **options):
    return img2shards.index(location, **options).notes


@pytest.mark.parametrize("make", [build, build_foreign])
def test_the_indexes_describe_the_tars(tmp_path, make):
    make(tmp_path)
    before = snapshot(tmp_path)
    run("index", tmp_path, "--dali")
    counts = {f"{shard:05d}.tar": count for shard, count in enumerate(UNEVEN)}
    assert json.loads((tmp_path / "sizes.json").read_text()) == counts
    shard_index = json.loads((tmp_path / "shardindex.json").read_text())
    assert f"fingerprint {shard_index.pop('fingerprint')}." in (tmp_path / "README.md").read_text()
    assert shard_index == {
        "__kind__": "wids-shard-index-v1",
        "wids_version": 1,
        "shardlist": [
            {"url": name, "nsamples": count, "filesize": (tmp_path / name).stat().st_size}
            for name, count in counts.items()
            if count
        ],
    }
    for name, count in counts.items():
        tar, found = (tmp_path / name).read_bytes(), {}
        head, *lines = (tmp_path / name).with_suffix(".idx").read_text().splitlines()
        # DALI's ParseIndexFile wants a positive count, and on each line a member at a multiple of 512.
        assert (head, len(lines)) == (f"v1.2 {max(count, 1)}", max(count, 1))
        if not count:
            assert lines == ["none 0 0 none.none"]
            continue
        for words in map(str.split, lines):
            assert words[::4] == ["jpg", "json", "txt"]
            for offset, size, member in zip(words[1::4], words[2::4], words[3::4], strict=True):
                found[member] = tar[int(offset) : int(offset) + int(size)]
        assert found == members(tmp_path / name)
    assert before.items() <= snapshot(tmp_path).items()


@pytest.mark.parametrize(
    ("format", "names"),
    [
        ("webdataset", {"sizes.json", "shardindex.json", "README.md"}),
        ("parquet", {"sizes.json", "README.md"}),
        ("files", {"sizes.json", "README.md"}),
        ("tfrecord", {"sizes.json"}),
    ],
)
def test_each_format_gets_what_its_readers_use_and_a_second_run_touches_nothing(tmp_path, format, names):
    build(tmp_path, [2], format)
    before = snapshot(tmp_path)
    index(tmp_path)
    after = snapshot(tmp_path)
    assert after.keys() - before.keys() == names
    index(tmp_path)
    assert snapshot(tmp_path) == after


def test_an_object_store_gets_the_same_files(tmp_path, store):
    build(tmp_path / "local")
    shutil.copytree(tmp_path / "local", tmp_path / "remote")
    index(tmp_path / "local", dali=True)
    index(f"store://{tmp_path}/remote", work_dir=tmp_path / "work", dali=True)
    for name in ("sizes.json", "shardindex.json", "README.md", "00002.idx"):
        assert (tmp_path / "remote" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


@pytest.mark.parametrize("edit", [lambda card: b"Mine \xe9", lambda card: b"", lambda card: card + b"More.\n"])
def test_a_readme_that_someone_wrote_or_edited_is_left_alone(tmp_path, edit):
    build(tmp_path, [2])
    index(tmp_path)
    card = tmp_path / "README.md"
    card.write_bytes(edited := edit(card.read_bytes()))
    assert "left as it is" in index(tmp_path)[-1]
    assert card.read_bytes() == edited


def test_an_unedited_card_is_refreshed_and_one_changed_word_prevents_it(tmp_path):
    build(tmp_path / "tars", [2])
    build(tmp_path / "parquet", [2], "parquet")
    index(tmp_path / "tars")
    stale, card = (tmp_path / "tars/README.md").read_text(), tmp_path / "parquet/README.md"
    card.write_text(stale)
    index(tmp_path / "parquet")
    assert '].parquet"' in card.read_text()
    card.write_text(stale.replace("# Image dataset", "# Birds"))
    index(tmp_path / "parquet")
    assert "# Birds" in card.read_text()


def test_an_incomplete_damaged_or_busy_folder_gets_no_index(tmp_path):
    build(tmp_path, [2, 2], "parquet")
    with pytest.raises(UsageError, match="--dali indexes tars"):
        index(tmp_path, dali=True)
    with another_run(tmp_path, "retry"), pytest.raises(TemporaryError, match="in use"):
        index(tmp_path)
    (tmp_path / "00001.parquet").write_text("cut")
    with pytest.raises(DamageError, match=r"00001\.parquet has 3 bytes"):
        index(tmp_path)
    (tmp_path / "00001_stats.json").unlink()
    with pytest.raises(UsageError, match="shard 00001 is unfinished"):
        index(tmp_path)
    assert not (tmp_path / "sizes.json").exists()


@pytest.mark.parametrize("dali", [False, True])
def test_a_cut_tar_of_img2datasets_gets_no_index(tmp_path, dali):
    build_foreign(tmp_path, [3])
    tar, before = tmp_path / "00000.tar", set(tmp_path.glob("*.*"))
    tar.write_bytes(tar.read_bytes()[: tar.read_bytes().index(b"00000001.jpg") - 1024])
    with pytest.raises(DamageError, match=r"00000\.tar is cut short"):
        index(tmp_path, dali=dali)
    assert set(tmp_path.glob("*.*")) == before


def test_a_tar_of_the_right_size_with_a_damaged_header_gets_no_dali_index(tmp_path):
    build(tmp_path, [3])
    images = [name for name in members(tmp_path / "00000.tar") if name.endswith(".jpg")]
    overwrite_bytes(tmp_path / "00000.tar", images[1].encode())
    with pytest.raises(DamageError, match="1 samples, not 3"):
        index(tmp_path, dali=True)
    assert not (tmp_path / "00000.idx").exists()


@pytest.mark.parametrize("edited", [False, True])
def test_an_overwrite_takes_the_card_and_the_report_along_unless_they_are_the_users(tmp_path, server, edited):
    (tmp_path / "list.txt").write_text(server.add("/a", picture(0)))
    build(out := tmp_path / "out", [2])
    index(out)
    run("report", out)
    pages = [out / "README.md", out / "report.html"]
    for page in pages if edited else ():
        page.write_text("Mine")
    run(tmp_path / "list.txt", output_folder=out, incremental_mode="overwrite")
    assert [page.exists() for page in pages] == [edited] * 2
