"""Other people's readers read every sample, through the snippets of docs/training.md."""

import datetime
import decimal
import hashlib
import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.curate.scenes import download
from tests.dataset.building import build, build_foreign
from tests.running import members, metadata, picture, run
from tests.servers.web import WebServer
from tests.shared_data import SHARED, needs_shared
from tests.slow.readers import ROOT, evaluate, require, snippet, unavailable

require("torch", "webdataset", "wids", "datasets")

ROWS = 32
# The second shard has no sample at all.
DEAD = {6, *range(8, 16), 20}
SAVED = [row for row in range(ROWS) if row not in DEAD]
KEYS = [f"{row // 8:05d}{row % 8}" for row in SAVED]
LATE_COLUMNS = {
    "score": pa.scalar(0.5, pa.float32()),
    "tags": pa.scalar(["a", "b"]),
    "boxes": pa.scalar([[0.25, 0.5]]),
    "owner": pa.scalar({"name": "ann", "ids": [1]}),
    "faces": pa.scalar([{"age": 3}]),
    "seen": pa.scalar(datetime.datetime(2020, 1, 2, 3, 4, 5)),
    "day": pa.scalar(datetime.date(2020, 1, 2)),
    "price": pa.scalar(decimal.Decimal("1.50")),
    "blob": pa.scalar(b"\xff"),
    "pairs": pa.scalar([("a", 1)], pa.map_(pa.string(), pa.int64())),
    "no: é": pa.scalar(True),
}


def with_exif(data):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[271] = "Camera maker"
    Image.open(io.BytesIO(data)).save(buffer, "JPEG", exif=exif)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """A real download in each format. The first five samples have no caption, no EXIF, and null in every column."""
    root = tmp_path_factory.mktemp("downloads")
    with WebServer() as server:
        urls = [
            server.add(f"/{row}.jpg", picture(row) if row < 5 else with_exif(picture(row)), 404 if row in DEAD else 200)
            for row in range(ROWS)
        ]
        columns = {"url": urls, "caption": [None if row < 5 else f"caption {row}" for row in range(ROWS)]}
        for name, value in LATE_COLUMNS.items():
            columns[name] = pa.array([None] * 5 + [value.as_py()] * (ROWS - 5), value.type)
        pq.write_table(pa.table(columns), root / "list.parquet")
        flags = {"caption_col": "caption", "save_additional_columns": json.dumps(list(LATE_COLUMNS))}
        flags |= {"number_sample_per_shard": 8, "image_size": 64, "processes_count": 1}
        for format in ("webdataset", "parquet", "files"):
            folder = root / format / "shards"
            run(root / "list.parquet", output_folder=folder, output_format=format, **flags)
            run("index", folder)
            run("report", folder)
    return root


@pytest.fixture(params=["ours", pytest.param("img2dataset's", marks=needs_shared)])
def tars(request, tmp_path):
    """A folder, and the hash of each image in it by key."""
    if request.param == "ours":
        folder = request.getfixturevalue("downloads") / "webdataset/shards"
    else:
        folder = copy_of_theirs("webdataset", tmp_path)
    stored = {name: data for tar in folder.glob("*.tar") for name, data in members(tar).items()}
    hashes = {name[:-4]: hashlib.md5(data).hexdigest() for name, data in stored.items() if name.endswith(".jpg")}
    assert len(hashes) == (len(SAVED) if request.param == "ours" else 25)
    return folder, hashes


def copy_of_theirs(format, tmp_path):
    folder = tmp_path / "shards"
    folder.mkdir()
    for path in (SHARED / "img2dataset-output" / format).iterdir():
        shutil.copyfile(path, folder / path.name)
    run("index", folder)
    return folder


HASHES = """
import hashlib
def hashes(samples, image):
    return {sample["__key__"]: hashlib.md5(image(sample)).hexdigest() for sample in samples}
"""


def test_webdataset_reads_every_sample(tars):
    folder, hashes = tars
    raw = "webdataset.WebDataset(glob.glob('shards/*.tar'), shardshuffle=False)"
    keys, found = evaluate(snippet("webdataset") + HASHES, f"[keys, hashes({raw}, lambda s: s['jpg'])]", folder)
    assert (sorted(keys), found) == (sorted(hashes), hashes)


def test_wids_reads_every_sample(tars):
    folder, hashes = tars
    raw = "map(wids.ShardListDataset('shards/shardindex.json', transformations=[]).__getitem__, range(len(dataset)))"
    keys, found = evaluate(snippet("wids") + HASHES, f"[keys, hashes({raw}, lambda s: s['.jpg'].read())]", folder)
    assert (sorted(keys), found) == (sorted(hashes), hashes)


def test_wids_does_not_serve_a_dropped_sample_from_its_cache(downloads, tmp_path):
    folder, source = tmp_path / "shards", downloads / "webdataset/shards"
    for gone in KEYS[:2]:
        shutil.rmtree(folder, ignore_errors=True)
        run("reshard", source, folder, drop="-", stdin=gone)
        run("index", folder)
        assert evaluate(snippet("wids"), "keys", folder) == [key for key in KEYS if key != gone]


def test_datasets_reads_every_sample_also_streaming(tars):
    folder, hashes = tars
    raw = "dataset.cast_column('jpg', datasets.Image(decode=False))"
    streamed = "[s['json']['key'] for s in datasets.load_dataset('shards', split='train', streaming=True)]"
    keys, found, streamed = evaluate(
        snippet("Hugging Face datasets") + HASHES,
        f"[keys, hashes({raw}, lambda s: s['jpg']['bytes']), {streamed}]",
        folder,
    )
    assert (sorted(keys), found, streamed) == (sorted(hashes), hashes, keys)


LOAD = "import datasets\ndataset = datasets.load_dataset('shards', split='train')\n"


def test_datasets_gives_the_fields_that_were_null_in_the_first_five_samples(downloads):
    folder = downloads / "webdataset/shards"
    rows = evaluate(LOAD, "[[s['txt'], s['json']] for s in dataset]", folder)
    assert [text for text, _ in rows] == ["" if row < 5 else f"caption {row}" for row in SAVED]
    assert [(fields["caption"], fields["exif"]) for _, fields in rows[:5]] == [(None, "{}")] * 5
    stored = json.loads(members(folder / "00003.tar")["000037.json"])
    assert "Camera maker" in stored["exif"]
    assert rows[-1][1] == {name: value for name, value in stored.items() if name != "pairs"}


def test_datasets_reads_the_parquet_format_without_its_failed_rows(downloads):
    streamed = "[s['key'] for s in datasets.load_dataset('shards', split='train', streaming=True)]"
    rows, streamed = evaluate(
        LOAD,
        f"[[[s['key'], s['jpg'].size, s['tags']] for s in dataset], {streamed}]",
        downloads / "parquet/shards",
        finalize=False,
    )
    assert rows == [[key, [64, 64], None if row < 5 else ["a", "b"]] for key, row in zip(KEYS, SAVED, strict=True)]
    assert streamed == KEYS


def test_datasets_reads_the_images_of_the_files_format(downloads):
    assert evaluate(LOAD, "[s['image'].size for s in dataset]", downloads / "files/shards") == [[64, 64]] * len(KEYS)


@pytest.mark.parametrize(("format", "key"), [("webdataset", "__key__"), ("parquet", "key")])
def test_datasets_reads_a_folder_with_both_schemas(tmp_path, format, key):
    ours, theirs = build(tmp_path / "shards", [6, 4], format), build_foreign(tmp_path / "theirs", [6], format)
    shutil.copytree(tmp_path / "theirs", tmp_path / "shards", dirs_exist_ok=True)
    run("index", tmp_path / "shards")
    found = evaluate(LOAD, f"list(dataset['{key}'])", tmp_path / "shards")
    assert found == [sample["key"] for sample in theirs + ours[6:]]


def test_datasets_does_not_take_new_shards_for_those_in_its_cache(tmp_path):
    for count in (3, 2):
        shutil.rmtree(tmp_path / "shards", ignore_errors=True)
        build(tmp_path / "shards", [count])
        run("index", tmp_path / "shards")
        assert evaluate(LOAD, "len(dataset)", tmp_path / "shards") == count


def test_petastorm_reads_the_parquet_format(downloads):
    python, folder = ROOT / ".venv-petastorm/bin/python", downloads / "parquet/shards"
    if not python.exists():
        unavailable(".venv-petastorm")
    script = snippet("petastorm").replace("keys = []", "keys, sizes = [], []") + "        sizes += map(len, images)\n"
    expected = [[row["key"], len(row["jpg"])] for row in metadata(folder) if row["jpg"]]
    assert evaluate(script, "sorted(zip(map(str, keys), sizes))", folder, python, finalize=False) == expected
    assert [key for key, _ in expected] == KEYS


@pytest.mark.parametrize(
    ("heading", "format"),
    [
        ("open_dataset", "webdataset"),
        ("open_dataset", "parquet"),
        ("ShardStream", "parquet"),
        ("Resuming", "webdataset"),
        ("Aspect-ratio buckets", "webdataset"),
    ],
)
def test_the_snippets_for_our_own_readers_read_every_sample(downloads, heading, format):
    assert evaluate(snippet(heading), "sorted(keys)", downloads / format / "shards") == KEYS


def test_the_snippet_of_a_subset_and_a_mix_gives_what_it_says(downloads, tmp_path):
    shutil.copytree(downloads / "webdataset/shards", tmp_path / "shards")
    build(tmp_path / "extra")
    keys, sources = evaluate(snippet("Subsets and mixes"), "[keys, sorted(sources)]", tmp_path / "shards")
    assert (keys, sources) == (KEYS, [0] * 30 + [1] * 10)


def test_torchvision_and_datasets_load_class_folders_with_each_label(tmp_path):
    labels = ["cat", "../dog", "train", "cat", "a/b", "train"]
    download(tmp_path / "source", {f"row {n}": picture(n) for n in range(6)}, {"kind": labels}, label_col="kind")
    run("reshard", tmp_path / "source", tmp_path / "shards", output_format="imagefolder")
    by_torchvision = "sorted([path[-10:], folders.classes[label]] for path, label in folders.samples)"
    by_datasets = "sorted([s['caption'], s['label'], s['image'].size] for s in table)"
    files, rows = evaluate(snippet("Class folders"), f"[{by_torchvision}, {by_datasets}]", tmp_path / "shards")
    assert [name for _, name in files] == ["cat", "%2E.%2Fdog", "train+", "cat", "a%2Fb", "train+"]
    assert rows == [[f"row {n}", label, [256, 256]] for n, label in enumerate(labels)]


def test_datasets_loads_a_parquet_download_as_images_with_no_further_command(tmp_path):
    download(tmp_path / "shards", {"a": picture(0), "b": b"<html>"}, output_format="parquet")
    assert evaluate(LOAD, "[[s['caption'], s['jpg'].size] for s in dataset]", tmp_path / "shards") == [
        ["a", [256, 256]]
    ]


def test_our_reader_leaves_torch_unimported(downloads):
    script = snippet("open_dataset") + "import sys\n"
    assert evaluate(script, "'torch' in sys.modules", downloads / "webdataset/shards") is False
