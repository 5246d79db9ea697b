"""Run img2dataset 1.47.0 and img2shards with the same words on the same list, and compare what they leave."""

import hashlib
import io
import json
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.running import environment, markers, members, metadata, picture, run, snapshot

IMG2DATASET = Path(__file__).parents[2] / ".venv-img2dataset/bin/img2dataset"
SIZES = [(500, 333), (333, 500), (100, 60), (256, 256), (1200, 801), (257, 900), (64, 65), (700, 101)]
OURS_ALONE = {"reason", "format", "crc32", "sample_offset", "sample_size", "expected_hash"}


@pytest.fixture
def url_list(server, tmp_path):
    bodies = [picture(seed, size, "PNG" if seed == 3 else "JPEG") for seed, size in enumerate(SIZES)]
    urls = [server.add(f"/{number}.jpg", body) for number, body in enumerate(bodies)]
    urls[2:2] = [server.url("/gone.jpg"), server.add("/page.jpg", b"<html></html>")]
    urls.append(server.add("/private.jpg", bodies[0], headers={"X-Robots-Tag": "noai"}))
    bodies[2:2] = [b"", b"<html></html>"]
    table = {
        "url": urls,
        "text": [f"caption {number}" if number else None for number in range(len(urls))],
        "score": [number / 4 for number in range(len(urls))],
        "digest": [hashlib.md5(body).hexdigest() for body in [*bodies[:-1], b"drifted", b""]],
        "boxes": [[[0.2, 0.2, 0.5, 0.6]] if number % 2 else [] for number in range(len(urls))],
    }
    pq.write_table(pa.table(table), tmp_path / "list.parquet")
    return tmp_path / "list.parquet"


def run_both(url_list, flags):
    common = (
        f"--url_list {url_list} --input_format parquet --caption_col text --number_sample_per_shard 6 --thread_count 4"
    )
    words = [*common.split(), "--save_additional_columns", '["score"]', *flags.split()]
    theirs, ours = url_list.with_name("theirs"), url_list.with_name("ours")
    quiet = environment({"NO_ALBUMENTATIONS_UPDATE": 1, "WANDB_MODE": "disabled"})
    subprocess.run([IMG2DATASET, *words, "--output_folder", theirs], env=quiet, check=True, capture_output=True)
    run(*words, output_folder=ours)
    return theirs, ours


def stored_files(folder):
    files = {name.partition("/")[2]: data for name, (data, _) in snapshot(folder).items() if "/" in name}
    for path in folder.glob("*.tar"):
        files |= members(path)
    return files | {f"{row['key']}.jpg": row["jpg"] for row in metadata(folder) if row.get("jpg")}


def psnr(first, second):
    a, b = (np.asarray(Image.open(io.BytesIO(data)).convert("RGB"), float) for data in (first, second))
    assert a.shape == b.shape
    return 10 * np.log10(255**2 / max(np.mean((a - b) ** 2), 1e-9))


@pytest.mark.parametrize(
    "flags",
    [
        "--output_format webdataset",
        "--output_format parquet --resize_mode keep_ratio --oom_shard_count 3",
        "--output_format files --resize_mode keep_ratio_largest --compute_hash sha512 --extract_exif False",
        "--output_format webdataset --resize_mode center_crop --image_size 97 --encode_format webp",
        "--output_format webdataset --resize_only_if_bigger --encode_format png --encode_quality 3",
        "--output_format webdataset --resize_mode keep_ratio --resize_only_if_bigger=True --compute_hash None",
        "--output_format webdataset --resize_mode no --skip_reencode True --disallowed_header_directives []",
        "--output_format webdataset --min_image_size 64 --max_image_area 900000 --max_aspect_ratio 4",
        "--output_format webdataset --compute_hash md5 --verify_hash [digest,md5]",
        "--output_format dummy",
    ],
)
def test_the_same_flags_give_the_same_names_keys_schemas_sizes_and_pixels(url_list, flags):
    theirs, ours = run_both(url_list, flags)
    assert set(snapshot(ours)) - {"sizes.json", "README.md"} == set(snapshot(theirs))

    for their_marker, our_marker in zip(markers(theirs), markers(ours), strict=True):
        assert set(their_marker) <= set(our_marker)
        counts = ("count", "successes", "failed_to_download", "failed_to_resize")
        assert [our_marker[name] for name in counts] == [their_marker[name] for name in counts]
        assert set(their_marker["status_dict"]) - set(our_marker["status_dict"]) <= {"Image decoding error"}

    for path in theirs.glob("*.parquet"):
        our_schema = [field for field in pq.read_schema(ours / path.name) if field.name not in OURS_ALONE]
        assert sorted(map(str, our_schema)) == sorted(map(str, pq.read_schema(path)))
    for their_row, our_row in zip(sorted(metadata(theirs), key=lambda row: row["key"]), metadata(ours), strict=True):
        compared = set(their_row) - {"jpg"} if our_row["status"] == "success" else {"key", "url", "status", "caption"}
        assert {name: our_row[name] for name in compared} == {name: their_row[name] for name in compared}

    their_files, our_files = stored_files(theirs), stored_files(ours)
    assert set(our_files) == set(their_files)
    for name, data in their_files.items():
        if name.endswith(".json"):
            assert json.loads(data).items() <= json.loads(our_files[name]).items()
        elif name.endswith(".txt"):
            assert our_files[name] == data
        else:
            assert psnr(our_files[name], data) >= 35, name


def test_without_reencoding_both_keep_the_downloaded_bytes(url_list):
    theirs, ours = map(stored_files, run_both(url_list, "--output_format webdataset --disable_all_reencoding True"))
    images = {name: data for name, data in ours.items() if name.endswith(".jpg")}
    assert len(images) == len(SIZES)
    assert images.items() < theirs.items()
    assert [data for name, data in theirs.items() if name.endswith(".jpg") and name not in images] == [b"<html></html>"]


def test_both_blur_the_same_area_and_we_blur_it_no_less(server, tmp_path):
    stripes, file = np.tile(np.arange(500) // 20 % 2 * 255, (400, 1)).astype("uint8"), io.BytesIO()
    Image.fromarray(stripes).convert("RGB").save(file, "PNG")
    row = {"url": server.add("/a.png", file.getvalue()), "text": "a", "score": 0.0, "boxes": [[0.3, 0.25, 0.7, 0.75]]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "list.parquet")
    flags = "--output_format webdataset --bbox_col boxes --resize_mode no --encode_format png --encode_quality 1"
    contrasts = []
    for folder in run_both(tmp_path / "list.parquet", flags):
        assert metadata(folder)[0]["boxes"] == row["boxes"]
        pixels = np.asarray(Image.open(io.BytesIO(stored_files(folder)["000000.png"])).convert("L"), int)
        changed = np.abs(pixels - stripes) > 50
        rows, columns = np.flatnonzero(changed.any(axis=1)), np.flatnonzero(changed.any(axis=0))
        # The box of 200 x 200 grown by 20. img2dataset fades its edge.
        assert (columns[0], rows[0], columns[-1], rows[-1]) == pytest.approx((130, 80, 369, 319), abs=10)
        contrasts.append(np.ptp(pixels[100:300, 150:350]))
    assert contrasts[1] <= contrasts[0]
