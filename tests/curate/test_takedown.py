"""Remove pictures in place, and for good."""

import hashlib
import itertools
import shutil
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest

import img2shards
from img2shards import DamageError, TemporaryError, UsageError
from img2shards.records import Failure
from img2shards.storage.local import LocalStorage
from tests.curate.pictures import SHADES, card, product, shirt, ticket
from tests.curate.scenes import COPIES, annotate, captions, download, needs_fashion, saved, scene
from tests.dataset.building import FORMATS, build_foreign, keys
from tests.inline import Inline, Processor
from tests.others import another_reader
from tests.running import metadata, picture, run, serve_pictures, snapshot, write_list

QUIET = {"log_format": "none", "processes_count": 1}
SCENES = {f"scene {seed}": saved(scene(seed)) for seed in range(7)}
# In shards of four, the picture and its copies are in the first and the third.
IMAGES = SCENES | {
    "gone": Failure("timeout", "timed out"),
    "twin": SCENES["scene 1"],
    "half": COPIES["halved"](scene(1)),
}
OTHERS = [name for name in SCENES if name != "scene 1"]
URL = "http://images.test/scene-1"


def takedown(folder, *lines, **options):
    (file := folder.parent / "takedown.txt").write_text("\n".join(lines))
    return img2shards.takedown(folder, file, **QUIET | options)


def traces(folder, *pieces):
    """The files that hold any of these bytes, also inside parquet."""

    def contents(path):
        is_table = path.suffix in (".parquet", ".pq")
        return path.read_bytes() + (repr(pq.read_table(path).to_pylist()).encode() if is_table else b"")

    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if any(piece in contents(path) for piece in pieces)]


def stored(folder, *names):
    return [each["image"] for each in img2shards.open_dataset(folder) if each["caption"] in names]


@pytest.mark.parametrize("format", FORMATS)
def test_a_picture_and_its_copies_leave_no_trace_and_other_shards_are_untouched(tmp_path, format):
    download(folder := tmp_path / "raw", IMAGES, {"note": [f"note on {name}" for name in IMAGES]}, output_format=format)
    annotate(folder)
    img2shards.report(folder, log_format="none")
    pieces = [*stored(folder, "scene 1", "half"), b"scene 1", b"note on twin"]
    (folder / "_img2shards/spools").mkdir(parents=True, exist_ok=True)
    (folder / "_img2shards/spools/00000.spool").write_bytes(pieces[0])
    before, kept = snapshot(folder), stored(folder, *OTHERS)
    assert traces(folder, *pieces)

    planned = takedown(folder, URL, dry_run=True)
    assert snapshot(folder) == before
    result = takedown(folder, URL)
    assert result.samples == planned.samples
    assert result.samples["url"].to_pylist() == [URL, "http://images.test/twin", "http://images.test/half"]
    assert (result.samples["named"][0].as_py(), result.samples["named"][2].as_py()) == (True, False)
    assert result.shards_written == 2
    assert traces(folder, *pieces) == []
    assert not (folder / "report.html").exists()
    assert (captions(folder), stored(folder, *OTHERS)) == (OTHERS, kept)
    assert all(snapshot(folder)[name] == before[name] for name in before if name.startswith("00001"))
    assert img2shards.verify(folder, **QUIET).ok
    assert img2shards.status(folder).reasons == {"taken_down": 3, "timeout": 1}
    assert img2shards.query(folder, "FROM samples WHERE phash IS NOT NULL").rows == len(OTHERS)
    assert takedown(folder, URL).shards_written == 0


def test_no_later_run_brings_it_back(tmp_path, server):
    urls = [*serve_pictures(server, 6), server.add("/busy.jpg", b"", 500), server.add("/late.jpg", b"", 500)]
    folder, url_list = tmp_path / "raw", write_list(tmp_path / "list.tsv", urls)
    options = {"caption_col": "caption", "number_sample_per_shard": 4, "retries": 0} | QUIET
    img2shards.download(url_list, output_folder=folder, **options)
    # One is a sample. The other has failed so far, and a third row turns out to have the same bytes.
    takedown(folder, urls[1], urls[6])
    server.add("/busy.jpg", picture(50))
    server.add("/late.jpg", picture(1))
    expected = [f"caption {number}" for number in (0, 2, 3, 4, 5)]

    img2shards.retry(folder, reasons="all", **QUIET)
    assert captions(folder) == expected
    for path in folder.glob("00000*"):
        path.unlink()
    img2shards.verify(folder, repair=True, **QUIET)
    assert captions(folder) == expected
    write_list(url_list, [*urls, urls[1], server.add("/mirror.jpg", picture(1)), server.add("/new.jpg", picture(51))])
    img2shards.download(url_list, output_folder=folder, **options)
    img2shards.download(url_list, output_folder=tmp_path / "reused", reuse=folder, **options)
    img2shards.download(url_list, output_folder=folder, incremental_mode="overwrite", **options)
    for each in (folder, tmp_path / "reused"):
        assert captions(each) == [*expected, "caption 10"]
        assert {row["caption"] for row in metadata(each) if row["reason"] == "taken_down"} == {None}
    assert (server.count("/1.jpg"), server.count("/busy.jpg")) == (1, 1)


def test_a_url_that_was_dropped_as_a_duplicate_takes_down_the_copy_that_was_kept_in_any_split(tmp_path):
    download(raw := tmp_path / "raw", IMAGES)
    how = {"drop_near_duplicates": True, "split": "train=0.5,val=0.5"} | QUIET
    img2shards.reshard(raw, clean := tmp_path / "clean", **how)
    before, pieces = (clean / "README.md").read_text(), stored(raw, "scene 1")
    (tmp_path / "file.txt").write_text("http://images.test/half\n")
    text = run("takedown", clean, tmp_path / "file.txt").stdout
    assert "Took down 1 sample" in text
    assert f"The source {raw} still holds" in text

    def left(folder):
        return sorted(img2shards.query(folder, "SELECT caption FROM samples").table[0].to_pylist())

    assert left(clean) == OTHERS
    assert (clean / "README.md").read_text() != before
    img2shards.report(clean, log_format="none")
    assert traces(clean, *pieces, b"scene 1", b'title="half"', b'title="twin"') == []

    for path in clean.glob("*/0*.tar"):
        path.unlink()
    assert img2shards.verify(clean, repair=True, **QUIET).ok
    img2shards.reshard(raw, clean, **how)
    assert left(clean) == OTHERS
    img2shards.reshard([clean, raw], tmp_path / "merged", **QUIET)
    assert left(tmp_path / "merged") == sorted(OTHERS * 2)
    img2shards.share(clean, tmp_path / "shared", log_format="none")
    assert traces(tmp_path / "shared", b"scene-1", b"twin") == []

    takedown(raw, "http://images.test/half")
    assert takedown(clean, "http://images.test/half").sources == []


class Killed(BaseException):
    pass


@pytest.mark.parametrize("format", ["webdataset", "files"])
def test_a_takedown_that_is_killed_at_any_write_is_finished_by_the_next(tmp_path, format):
    download(
        whole := tmp_path / "whole",
        {name: IMAGES[name] for name in ("scene 0", "scene 1", "scene 2")},
        output_format=format,
    )
    annotate(whole)
    pieces = [*stored(whole, "scene 1"), b"scene 1"]
    for most in itertools.count():
        writes = itertools.count()

        def dying(real, writes=writes, most=most):
            def write(*args, **options):
                if next(writes) >= most:
                    raise Killed
                return real(*args, **options)

            return write

        shutil.copytree(whole, folder := tmp_path / str(most))
        try:
            with patch.multiple(LocalStorage, publish=dying(LocalStorage.publish), remove=dying(LocalStorage.remove)):
                takedown(folder, URL)
            break
        except Killed:
            if (folder / "_img2shards/takedowns.json").exists() and traces(folder, *pieces):
                assert "takedown again" in img2shards.status(folder).advice
            takedown(folder, URL)
        assert captions(folder) == ["scene 0", "scene 2"]
        assert traces(folder, *pieces) == []
        assert img2shards.verify(folder, **QUIET).ok
        assert img2shards.status(folder).advice == "Look at the result."
        assert [pq.read_table(path).num_rows for path in folder.glob("*.pq")] == [2]
    assert most > 8


@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_it_works_on_a_folder_of_img2datasets_in_an_object_store(tmp_path, store, format):
    samples = build_foreign(tmp_path / "raw", [3, 2], format)
    (file := tmp_path / "file.txt").write_text(hashlib.sha256(samples[1]["image"]).hexdigest())
    result = img2shards.takedown(f"store://{tmp_path}/raw", file, work_dir=tmp_path / "work", **QUIET)
    assert "old versions" in result.notes[0]
    assert keys(img2shards.open_dataset(tmp_path / "raw")) == keys([samples[0], *samples[2:]])
    assert traces(tmp_path / "raw", samples[1]["image"], samples[1]["caption"].encode()[:-3]) == []
    assert img2shards.verify(tmp_path / "raw", **QUIET).ok
    assert img2shards.query(tmp_path / "raw", "FROM failures WHERE reason = 'taken_down'").rows == 1


def test_what_cannot_be_done_safely_is_refused(tmp_path):
    (tmp_path / "set").mkdir()
    download(folder := tmp_path / "set" / "train", IMAGES)
    download(tmp_path / "set" / "val", {"other": saved(scene(20))})
    with pytest.raises(UsageError, match="in several splits"):
        takedown(tmp_path / "set", "000000")
    with pytest.raises(UsageError, match="nothing was taken down"):
        takedown(folder, "http://images.test/typo")
    with another_reader(folder), pytest.raises(TemporaryError, match="being read"):
        takedown(folder, URL)
    assert len(captions(folder)) == 9
    (folder / "00002_stats.json").unlink()
    with pytest.raises(DamageError, match=r"Shard 00002 .* may still hold"):
        takedown(folder, URL)


@pytest.mark.parametrize("mode", ["border", "center_crop"])
def test_a_copy_with_other_bytes_under_a_new_url_stays_out_and_similar_pictures_do_not(tmp_path, mode):
    old = {"scene 1": SCENES["scene 1"], "seat 10": saved(ticket(10)), "scene 2": SCENES["scene 2"]}
    download(raw := tmp_path / "raw", old, resize_mode=mode)
    takedown(raw, URL, "http://images.test/seat-10")
    copies = {
        f"{name} {n}": copy(each) for name, copy in COPIES.items() for n, each in enumerate((scene(1), ticket(10)))
    }
    others = {f"seat {number}": saved(ticket(number)) for number in range(11, 20)}
    download(raw, old | copies | others, resize_mode=mode)
    assert captions(raw) == ["scene 2", *others]

    download(tmp_path / "other", copies | others, resize_mode=mode)
    img2shards.reshard([raw, tmp_path / "other"], tmp_path / "merged", **QUIET)
    assert captions(tmp_path / "merged") == ["scene 2", *others, *others]


def test_other_cards_and_colours_are_not_taken_for_a_picture_that_was_taken_down(tmp_path):
    def invoice(number):
        return card(f"Invoice total is {number} dollars", (600, 400), 30)

    shirts = {shade.lstrip("#"): saved(shirt(shade)) for shade in SHADES}
    old = {"invoice": COPIES["brightened"](invoice(103)), "black": shirts.pop("black"), "red": shirts.pop("red")}
    download(raw := tmp_path / "raw", old)
    takedown(raw, *(f"http://images.test/{name}" for name in old))
    others = shirts | {f"{n} {name}": copy(invoice(n)) for n in (102, 105, 108) for name, copy in COPIES.items()}
    download(raw, old | others)
    assert captions(raw) == list(others)


def test_repair_restores_what_the_pixels_have_cleared_whatever_a_signature_says(tmp_path, server):
    urls = serve_pictures(server, 3)
    img2shards.download(write_list(tmp_path / "list.tsv", urls), output_folder=(raw := tmp_path / "raw"), **QUIET)
    takedown(raw, urls[1])
    (raw / "00000.tar").unlink()
    inline = Inline({url: picture(number) for number, url in enumerate(urls)})
    with patch("img2shards.images.signature.has_signature", return_value=True):
        inline.repair(raw)
    assert captions(raw) == ["caption 0", "caption 2"]


@pytest.mark.parametrize("first", ["clean", "raw"])
def test_a_url_that_a_rule_left_out_still_takes_its_copies_down(tmp_path, first):
    download(tmp_path / "raw", IMAGES)
    img2shards.reshard(tmp_path / "raw", tmp_path / "clean", where="caption != 'half'", **QUIET)
    for name in (first, "clean"):
        takedown(tmp_path / name, "http://images.test/half")
    assert captions(tmp_path / "clean") == OTHERS


def test_the_next_command_takes_the_same_picture_from_a_source_that_has_other_keys(tmp_path):
    download(tmp_path / "first", {"other": saved(scene(20))})
    download(raw := tmp_path / "raw", SCENES)
    img2shards.reshard([tmp_path / "first", raw], merged := tmp_path / "merged", split="a=0.5,b=0.5", **QUIET)
    with pytest.raises(UsageError, match="no takedowns to repeat"):
        img2shards.takedown(raw, merged, **QUIET)
    (file := tmp_path / "keys.txt").write_text("2\n")
    advice = run("takedown", merged, file).stdout.splitlines()[-1]
    assert advice == f"Next: img2shards takedown {raw} {merged}/"
    run(*advice.split()[2:])
    assert captions(raw) == OTHERS
    assert "Did you mean" in (text := run("takedown", raw, tmp_path / "key.txt", expect=2).text)
    assert "--drop" not in text


@pytest.mark.parametrize("name", ["00001.parquet", "_img2shards/takedowns.json"])
def test_a_damaged_source_does_not_stop_a_takedown(tmp_path, name):
    download(tmp_path / "raw", SCENES)
    img2shards.reshard(tmp_path / "raw", clean := tmp_path / "clean", **QUIET)
    path = tmp_path / "raw" / name
    path.write_bytes(b"x" * (path.stat().st_size if path.exists() else 1))
    [note] = takedown(clean, URL, "http://images.test/unknown").notes
    assert "could not be checked" in note
    assert captions(clean) == OTHERS


def test_a_picture_that_a_stopped_download_has_only_spooled_takes_its_copies_down(tmp_path):
    copies = {name: COPIES[name](scene(1)) for name in ("halved", "webp")}
    first = {"early": copies["halved"]} | {name: SCENES[name] for name in OTHERS[:3]}
    images = first | {"late": copies["webp"], "stop": None, "scene 1": SCENES["scene 1"]}
    with patch("tests.inline.Processor.__call__", autospec=True, side_effect=stopping()), pytest.raises(Killed):
        download(raw := tmp_path / "raw", images)
    assert img2shards.status(raw).open_samples == 1
    takedown(raw, URL)
    download(raw, images | {"stop": saved(scene(20))})
    assert captions(raw) == [*OTHERS[:3], "stop"]


def stopping(process=Processor.__call__):
    def call(self, row, body):
        if body is None:
            raise Killed
        return process(self, row, body)

    return call


@needs_fashion
def test_a_brightened_product_shot_stays_out(tmp_path):
    old = {f"product {n}": saved(product(n)) for n in range(8)}
    download(raw := tmp_path / "raw", old)
    takedown(raw, *(f"http://images.test/product-{n}" for n in range(8)))
    download(raw, old | {f"copy {n}": COPIES["brightened"](product(n)) for n in range(8)} | {"new": saved(product(8))})
    assert captions(raw) == ["new"]
