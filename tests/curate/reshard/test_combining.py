"""Merging, resizing and labelling."""

import io
import shutil

import pyarrow as pa
import pytest
from PIL import Image, ImageChops, ImageStat

import img2shards
from img2shards import TemporaryError, open_dataset
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, Segment, write_job
from img2shards.folder.shard.seal import count_outcomes, metadata_table, seal
from img2shards.records import Picture, Sample
from tests.curate.scenes import download, rows, saved, scene
from tests.dataset.building import FORMATS, build, build_foreign, keys, reshard
from tests.images.test_exif import private_exif
from tests.others import another_rewrite
from tests.running import members, picture


def test_merged_folders_lose_no_sample_and_share_no_key(tmp_path):
    samples = build(tmp_path / "ours") + build_foreign(tmp_path / "theirs", format="parquet")
    reshard([tmp_path / "ours", tmp_path / "theirs"], tmp_path / "both")
    merged = list(open_dataset(tmp_path / "both"))
    assert [sample["image"] for sample in merged] == [sample["image"] for sample in samples]
    assert len(set(keys(merged))) == 58
    origins = [(row["source_index"], row["source_key"]) for row in rows(tmp_path / "both")]
    assert origins == [(number // 29, key) for number, key in enumerate(keys(samples))]


@pytest.mark.parametrize("format", ["webdataset", "files"])
def test_a_folder_that_repeats_keys_loses_no_sample(tmp_path, format):
    build_foreign(tmp_path / "source", [5])
    for path in list((tmp_path / "source").iterdir()):
        shutil.copy(path, path.with_name(path.name.replace("00000", "00001")))
    reshard(tmp_path / "source", tmp_path / "new", shard_count=1, output_format=format)
    assert len(set(keys(open_dataset(tmp_path / "new")))) == 10


@pytest.mark.parametrize(
    ("options", "size", "format"),
    [
        ({"image_size": 64}, (64, 64), "JPEG"),
        ({"image_size": 64, "resize_mode": "keep_ratio"}, (128, 64), "JPEG"),
        ({"image_size": 64, "resize_mode": "center_crop", "encode_format": "webp"}, (64, 64), "WEBP"),
        ({"encode_format": "png"}, (256, 256), "PNG"),
    ],
)
def test_resizing_gives_what_a_new_download_would(tmp_path, options, size, format):
    images = {"wide": saved(scene(0, (600, 300)))}
    download(tmp_path / "source", images)
    download(tmp_path / "direct", images, **options)
    reshard(tmp_path / "source", tmp_path / "new", **options)
    new, direct = (Image.open(io.BytesIO(open_dataset(tmp_path / name)[0]["image"])) for name in ("new", "direct"))
    [row] = rows(tmp_path / "new")
    assert (new.size, new.format, (row["width"], row["height"]), row["original_width"]) == (size, format, size, 600)
    assert max(ImageStat.Stat(ImageChops.difference(new, direct)).mean) < 6


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_column_labels_or_relabels_in_every_format(tmp_path, format, labelled):
    columns = {"animal": ["cat", "dog"] * 2, "coat": ["red", "red", "black", "gray"]}
    download(
        tmp_path / "old", {f"{n}": picture(n) for n in range(4)}, columns, label_col="animal" if labelled else None
    )
    reshard(tmp_path / "old", new := tmp_path / "new", label_col="coat", output_format=format)
    assert (new / "classes.txt").read_text().split() == ["black", "gray", "red"]
    assert [sample["label"] for sample in open_dataset(new)] == [2, 2, 0, 1]
    assert [row["label"] for row in rows(new)] == columns["coat"]
    if format == "webdataset":
        assert [data for name, data in members(new / "00000.tar").items() if name.endswith(".cls")] == [
            b"2",
            b"2",
            b"0",
            b"1",
        ]


def test_a_source_is_not_rewritten_while_it_is_read(tmp_path):
    build(tmp_path / "old", [2, 2])

    def rewrite(stage, done, total):
        with pytest.raises(TemporaryError, match="is being read"), another_rewrite(tmp_path / "old"):
            pass
        stages.add(stage)

    stages = set()
    reshard(tmp_path / "old", tmp_path / "new", rewrite)
    assert stages == {"Choosing", "Writing"}


def test_what_an_earlier_release_stored_of_secrets_and_places_is_neither_copied_nor_shown(tmp_path):
    folder, data = Folder(old := tmp_path / "old"), saved(scene(0), exif=private_exif())
    folder.prepare()
    write_job(folder, job := Job({"output_format": "webdataset"}, [Segment(0, [], {}, shard_count=1)]))
    sample = Sample(Picture(data, "jpg", 400, 300, 400, 300, '{"GPS GPSLatitude": "48", "Image Artist": "North"}'))
    table = metadata_table(job, 0, pa.table({"url": ["https://me:Secret@a.test/x"]}), [sample])
    seal(folder, job, 0, table, [data], count_outcomes(1, [], "digest", None), start_time=0, replacing=False)
    assert img2shards.query(old, "SELECT url FROM samples").table[0].to_pylist() == ["https://REDACTED@a.test/x"]
    reshard(old, new := tmp_path / "new")
    assert rows(new)[0]["exif"] == '{"Image Artist": "North"}'
    assert (b"Secret" in data, b"Secret" in (new / "00000.tar").read_bytes()) == (True, False)
    (new / "00000.tar").write_bytes(b"")
    assert img2shards.verify(new, repair=True, log_format="none").ok
