"""What every output format must do: ours, and any that an installed package adds."""

import datetime
import decimal
import hashlib
import io
import json
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from img2shards import open_dataset
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.shard.soundness import Depth, check_shard
from img2shards.formats.protocol import all_formats
from img2shards.records import Failure
from tests.inline import Inline
from tests.running import markers, members, metadata, picture, run, serve_pictures, snapshot, write_list

URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(6)]
REPLIES = {url: picture(number) for number, url in enumerate(URLS)} | {
    URLS[1]: Failure("http_503", "HTTP Error 503: Service Unavailable"),
    URLS[3]: b"<html>",
    URLS[5]: Failure("http_404", "HTTP Error 404: Not Found"),
}
EXTRAS = {
    "day": pa.array([datetime.date(2024, 2, 29), None] * 3),
    "moment": pa.array([1_700_000_000_123_456_789] * 6, pa.timestamp("ns")),
    "second": pa.array([1_700_000_000] * 6, pa.timestamp("s", "UTC")),
    "score": pa.array([float("nan"), 0.5] * 3, pa.float32()),
    "blob": pa.array([b"\xff\x00"] * 6),
    "boxes": pa.array([[[0.5, float("inf")]], [], None] * 2),
    "nested": pa.array([{"at": datetime.date(2020, 1, 1), "n": 1}] * 6),
    "tags": pa.array([[("a", 1)]] * 6, pa.map_(pa.string(), pa.int8())),
    "price": pa.array([decimal.Decimal("1.10")] * 6),
    "wait": pa.array([5] * 6, pa.duration("s")),
    "big": pa.array([2**64 - 1] * 6, pa.uint64()),
    "width": pa.array(["007"] * 6),
}
TABLE = pa.table({"url": URLS, "text": ["née 猫", "b", None, "d", "e", "f"]} | EXTRAS)
FORMATS = {format.name: format for format in all_formats()}
STORING = [name for name, entry in FORMATS.items() if entry.suffix is not None]


def download(folder, name, replies=REPLIES, **changes):
    flags = {"url_list": TABLE, "caption_col": "text", "save_additional_columns": list(EXTRAS), "image_size": 32}
    return Inline(replies).download(
        output_folder=folder, output_format=name, number_sample_per_shard=5, **flags | changes
    )


def stored(folder, name, stem="00000"):
    return list(FORMATS[name].read(Folder(folder).storage, stem, pytest.fail))


def data_files(folder):
    return {name: data for name, (data, _) in snapshot(folder).items() if not name.endswith("_stats.json")}


def damaged(folder, depth=Depth.BYTES):
    found = Inventory.open(Folder(folder))
    return [shard.stem for shard in found.shards() if check_shard(found.folder, found.job.format, shard, depth)]


@pytest.mark.parametrize("name", FORMATS)
def test_the_command_writes_each_formats_files_and_true_counts(tmp_path, server, name):
    url_list = write_list(
        tmp_path / "l.tsv", [*serve_pictures(server, 2), server.url("/gone"), server.add("/page", b"<p>")]
    )
    run(url_list, output_folder=tmp_path / "out", output_format=name)
    files = {
        "webdataset": ["00000.parquet", "00000.tar", "sizes.json"],
        "tfrecord": ["00000.parquet", "00000.tfrecord", "sizes.json"],
        "parquet": ["00000.parquet", "README.md", "sizes.json"],
        "files": [
            "00000.parquet",
            *(f"00000/00000000{n}.{kind}" for n in "01" for kind in ("jpg", "json", "txt")),
            "sizes.json",
        ],
        "dummy": [],
    }
    assert sorted(data_files(tmp_path / "out")) == files.get(
        name, sorted(["00000.parquet", f"00000{FORMATS[name].suffix}", "sizes.json"])
    )
    (marker,) = markers(tmp_path / "out")
    assert [marker[key] for key in ("count", "successes", "failed_to_download", "failed_to_resize")] == [4, 2, 1, 1]
    assert marker["duration"] == pytest.approx(marker["end_time"] - marker["start_time"])
    assert not damaged(tmp_path / "out")


@pytest.mark.parametrize("encode_format", ["jpg", "png", "webp"])
@pytest.mark.parametrize("name", STORING)
def test_samples_read_back_in_key_order_with_their_metadata_and_checksum(tmp_path, name, encode_format):
    download(tmp_path, name, encode_format=encode_format)
    samples, rows = stored(tmp_path, name), metadata(tmp_path)
    assert [row["status"][:9] for row in rows] == ["success", "failed_to"] * 3
    assert [sample.key for sample in samples] == ["000000", "000002", "000004"]
    for sample, row in zip(samples, rows[::2], strict=True):
        image = Image.open(io.BytesIO(sample.members[encode_format]))
        assert (image.size, image.format.lower().replace("jpeg", "jpg")) == ((32, 32), encode_format)
        assert sample.crc == row["crc32"]
        assert row["sha256"] == hashlib.sha256(REPLIES[row["url"]]).hexdigest()
        for field in ("url", "caption", "key", "status", "width", "original_width", "exif", "sha256", "input_width"):
            assert sample.fields()[field] == row[field]
    assert stored(tmp_path, name, "00001") == []


@pytest.mark.parametrize("name", STORING)
def test_extra_columns_keep_their_values_and_one_schema(tmp_path, name):
    download(tmp_path, name)
    first, second = (pq.read_table(tmp_path / f"0000{shard}.parquet") for shard in (0, 1))
    assert first.schema == second.schema
    assert first.schema.field("width").type == pa.int32()
    pq.write_table(TABLE, tmp_path / "list.pq")
    listed = pq.read_table(tmp_path / "list.pq").slice(0, 5)
    for column in EXTRAS:
        saved = first["input_width" if column == "width" else column]
        assert (saved.type, str(saved.combine_chunks())) == (listed[column].type, str(listed[column].combine_chunks()))


def test_a_samples_json_is_strict_json_whatever_the_columns(tmp_path):
    download(tmp_path, "webdataset")
    files = members(tmp_path / "00000.tar")
    fields = json.loads(files["000000.json"], parse_constant=pytest.fail)
    assert {name: fields[name] for name in EXTRAS if name != "width"} == {
        "day": "2024-02-29",
        "moment": "2023-11-14 22:13:20.123456789",
        "second": "2023-11-14 22:13:20Z",
        "score": None,
        "blob": "/wA=",
        "boxes": [[0.5, None]],
        "nested": {"at": "2020-01-01", "n": 1},
        "tags": [["a", 1]],
        "price": "1.10",
        "wait": 5,
        "big": 2**64 - 1,
    }
    assert (files["000000.txt"].decode(), files["000002.txt"]) == ("née 猫", b"")


@pytest.mark.parametrize("name", STORING)
def test_a_retry_gives_the_bytes_of_a_run_that_never_failed(tmp_path, name):
    healthy = REPLIES | {URLS[1]: picture(1)}
    download(tmp_path / "reference", name, healthy)
    download(tmp_path / "out", name)
    engine = Inline(healthy)
    assert engine.retry(tmp_path / "out").recovered == 1
    assert engine.asked == [URLS[1]]
    assert data_files(tmp_path / "out") == data_files(tmp_path / "reference")


@pytest.mark.parametrize("name", STORING)
def test_a_flipped_byte_is_found_and_repaired(tmp_path, name):
    download(tmp_path, name)
    original, image = data_files(tmp_path), stored(tmp_path, name)[1].image
    (victim,) = (file for file, data in original.items() if image in data)
    (tmp_path / victim).write_bytes(original[victim].replace(image, image[:-9] + bytes([image[-9] ^ 1]) + image[-8:]))
    assert (damaged(tmp_path, Depth.SIZES), damaged(tmp_path)) == ([], ["00000"])
    engine = Inline(REPLIES)
    assert engine.repair(tmp_path).ok
    # Parquet's checksums cover a page of images, not one.
    assert set(engine.asked) == ({URLS[0], URLS[2], URLS[4]} if name == "parquet" else {URLS[2]})
    assert data_files(tmp_path) == original


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.has_ranges])
def test_a_reader_goes_on_past_a_damaged_header_and_reports_any_cut(tmp_path, name):
    download(tmp_path, name)
    whole = stored(tmp_path, name)
    data = (tmp_path / f"00000{FORMATS[name].suffix}").read_bytes()

    def scan(content):
        faults = []
        return [
            each for each in FORMATS[name].read_samples(io.BytesIO(content), faults.append) if each in whole
        ], faults

    middle = whole[1].offset
    samples, faults = scan(data[:middle] + b"\xee" * 8 + data[middle + 8 :])
    assert (samples, len(faults)) == ([whole[0], whole[2]], 1)
    for cut in range(middle + 1, middle + whole[1].size - 512, 97):
        samples, faults = scan(data[:cut])
        assert (samples, bool(faults)) == ([whole[0]], True)


@pytest.mark.parametrize("name", STORING)
def test_any_sample_can_be_read_alone_and_all_in_order(tmp_path, name):
    download(tmp_path, name)
    expected = [(each.key, each.image) for each in stored(tmp_path, name)]
    dataset = open_dataset(tmp_path)
    assert [(sample["key"], sample["image"]) for sample in dataset] == expected
    assert [(dataset[index]["key"], dataset[index]["image"]) for index in (2, 1, 0)] == expected[::-1]
    assert [sample["caption"] for sample in dataset] == ["née 猫", "", "e"]


@pytest.mark.parametrize("name", STORING)
def test_the_same_samples_give_the_same_bytes_on_another_day(tmp_path, monkeypatch, name):
    download(tmp_path / "today", name)
    later = time.time() + 10**6
    monkeypatch.setattr(time, "time", lambda: later)
    download(tmp_path / "later", name)
    assert data_files(tmp_path / "later") == data_files(tmp_path / "today")


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("name", [name for name in STORING if FORMATS[name].suffix])
def test_a_cut_file_raises_nothing_and_is_repaired(tmp_path, name, kept):
    download(tmp_path, name)
    original, path = data_files(tmp_path), tmp_path / f"00000{FORMATS[name].suffix}"
    path.write_bytes(original[path.name][: int(len(original[path.name]) * kept)])
    assert len(list(FORMATS[name].read(Folder(tmp_path).storage, "00000", lambda damage: None))) <= 3
    assert damaged(tmp_path, Depth.SIZES) == ["00000"]
    download(tmp_path, name)
    assert data_files(tmp_path) == original


def test_optional_columns_follow_their_options(tmp_path):
    download(tmp_path, "parquet", extract_exif=False, compute_hash=None, caption_col="", save_additional_columns=[])
    sizes = ["width", "height", "original_width", "original_height"]
    assert list(metadata(tmp_path)[0]) == [
        "url",
        "key",
        "status",
        "error_message",
        *sizes,
        "reason",
        "format",
        "crc32",
        "jpg",
    ]
