import csv
import io
import multiprocessing
import pickle
import random
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pytest
from PIL import Image

from img2shards import DamageError, TemporaryError, UsageError, open_dataset
from img2shards.dataset.read.reader import open_for_reading
from img2shards.folder.sidecars import write_sidecar
from img2shards.storage.local import LocalStorage
from tests.dataset.building import FORMATS, build, build_foreign, keys, overwrite_bytes, plain
from tests.running import members
from tests.shared_data import SHARED, needs_shared

KINDS = [(build, format) for format in FORMATS] + [(build_foreign, "webdataset"), (build_foreign, "parquet")]
every_kind = pytest.mark.parametrize(("make", "format"), KINDS)


@every_kind
def test_length_indexing_and_iteration_give_the_stored_samples(tmp_path, make, format):
    expected = plain(make(tmp_path, format=format))
    dataset = open_dataset(tmp_path)
    assert len(dataset) == 29
    assert list(dataset) == expected
    order = [*range(29), *random.Random(0).sample(range(-29, 29), 58)]
    assert [dataset[index] for index in order] == [expected[index] for index in order]
    for index in (29, -30):
        with pytest.raises(IndexError):
            dataset[index]


def test_parquet_samples_are_found_across_row_groups(tmp_path):
    expected = plain(build(tmp_path, [250], "parquet"))
    dataset = open_dataset(tmp_path)
    assert list(dataset) == [dataset[index] for index in range(250)] == expected
    assert [dataset[index] for index in (199, 98, 99, 100, 249)] == [expected[i] for i in (199, 98, 99, 100, 249)]


@every_kind
def test_metadata_decoding_and_a_transform_come_on_request(tmp_path, make, format):
    first = make(tmp_path, [2], format)[0]
    sample = open_dataset(tmp_path, metadata=True, decode=True)[0]
    assert sample["image"].mode == "RGB"
    assert sample["image"].tobytes() == Image.open(io.BytesIO(first["image"])).tobytes()
    assert {name: sample["metadata"][name] for name in ("url", "width")} == {"url": first["url"], "width": 96}
    assert not {"crc32", "jpg"} & sample["metadata"].keys()
    assert open_dataset(tmp_path, transform=lambda sample: sample["key"])[0] == first["key"]


@every_kind
def test_a_list_of_names_picks_the_metadata(tmp_path, make, format):
    expected = [{"width": 96, "url": sample["url"]} for sample in make(tmp_path, [2, 3], format)]
    dataset = open_dataset(tmp_path, metadata=["width", "url"], transform=lambda sample: sample["metadata"])
    assert list(dataset) == [dataset[index] for index in range(5)] == expected


@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_annotated_columns_are_metadata_and_null_in_a_shard_that_lacks_them(tmp_path, format):
    first = keys(build(tmp_path, [2, 1], format))[:2]
    manifest = open_for_reading(tmp_path, False, None)
    table = pa.table({"key": first, "score": [0.25, 0.5]})
    write_sidecar(manifest.folder, "scores", "00000", manifest.sidecars.shard_stamps[0], table)
    for metadata in (True, ["score"]):
        dataset = open_dataset(tmp_path, metadata=metadata, transform=lambda sample: sample["metadata"]["score"])
        assert list(dataset) == [dataset[index] for index in range(3)] == [0.25, 0.5, None]


@needs_shared
@pytest.mark.parametrize("format", ["webdataset", "parquet", "files"])
def test_folders_that_img2dataset_wrote_are_read(format):
    root = SHARED / "img2dataset-output"
    stored = {name: data for tar in root.glob("webdataset/*.tar") for name, data in members(tar).items()}
    captions = [row["caption"] for row in csv.DictReader((root / "list.csv").read_text().splitlines())]
    dataset = open_dataset(root / format)
    assert len(dataset) == len(set(keys(dataset))) == 25
    for index, sample in enumerate(dataset):
        assert sample == dataset[index]
        assert (sample["image"], sample["caption"]) == (stored[f"{sample['key']}.jpg"], captions[int(sample["key"])])


@pytest.mark.parametrize("format", FORMATS)
def test_one_flipped_bit_is_an_error_that_names_the_shard_and_the_key(tmp_path, format):
    victim = build(tmp_path, [3, 1], format)[3]
    name = {"webdataset": "00001.tar", "files": f"00001/{victim['key']}.jpg"}.get(format, f"00001.{format}")
    overwrite_bytes(tmp_path / name, victim["image"][-200:])
    dataset, seen = open_dataset(tmp_path), []
    with pytest.raises(DamageError, match=f"sample {victim['key']} of .*/00001"):
        seen.extend(dataset)
    assert len(seen) == 3
    with pytest.raises(DamageError, match=victim["key"]):
        dataset[3]


@pytest.mark.parametrize("make", [build, build_foreign])
@pytest.mark.parametrize("cut_at", ["jpg", "json", "txt"])
def test_a_tar_cut_between_members_gives_what_is_whole_and_then_an_error(tmp_path, make, cut_at):
    expected, tar, seen = plain(make(tmp_path, [5])), tmp_path / "00000.tar", []
    data = tar.read_bytes()
    tar.write_bytes(data[: data.index(f"{expected[3]['key']}.{cut_at}".encode())])
    dataset = open_dataset(tmp_path)
    with pytest.raises(DamageError, match=rf"sample {expected[3]['key']} of .*00000\.tar"):
        seen.extend(dataset)
    assert seen == expected[:3]
    assert dataset[2] == expected[2]
    with pytest.raises(DamageError, match=expected[3]["key"]):
        dataset[3]


def test_without_a_crc_an_image_must_decode_and_the_text_must_be_the_caption(tmp_path):
    samples = build_foreign(tmp_path, [3])
    overwrite_bytes(tmp_path / "00000.tar", samples[1]["image"], bytes(len(samples[1]["image"]) // 2))
    overwrite_bytes(tmp_path / "00000.tar", samples[2]["caption"].encode())
    dataset = open_dataset(tmp_path)
    assert dataset[0] == plain(samples)[0]
    with pytest.raises(DamageError, match=f"{samples[1]['key']}.*cannot be decoded"):
        dataset[1]
    with pytest.raises(DamageError, match=f"{samples[2]['key']}.*not its caption"):
        dataset[2]


@pytest.mark.parametrize("name", ["00000.tar", "00000.parquet"])
def test_a_missing_file_is_named(tmp_path, name):
    build(tmp_path, [2])
    (tmp_path / name).unlink()
    with pytest.raises(DamageError, match=f"{name}: the file is missing"):
        list(open_dataset(tmp_path))


def test_a_shard_that_changed_after_opening_is_an_error(tmp_path):
    build(tmp_path / "a", [2])
    build(tmp_path / "b", [3])
    dataset = open_dataset(tmp_path / "a")
    (tmp_path / "b/00000.parquet").replace(tmp_path / "a/00000.parquet")
    with pytest.raises(DamageError, match="lists 3 samples, where the shard had 2"):
        dataset[0]


@pytest.mark.parametrize("scheme", ["", "store://"])
@pytest.mark.parametrize("format", ["webdataset", "parquet"])
@pytest.mark.parametrize("moment", ["before its table is read", "after", "while it has no marker"])
def test_a_shard_that_is_rewritten_under_a_reader_is_said_to_be_replaced(tmp_path, store, scheme, format, moment):
    build(tmp_path / "a", [3], format)
    build(tmp_path / "b", [4], format, copies={"00000003": 7})
    dataset = open_dataset(f"{scheme}{tmp_path}/a")
    if moment == "after":
        dataset[0]
    for path in (tmp_path / "b").glob("00000*"):
        path.replace(tmp_path / "a" / path.name)
    if moment == "while it has no marker":
        (tmp_path / "a/00000_stats.json").unlink()
    with pytest.raises(TemporaryError, match=r"Shard 00000 of .*a was replaced") as raised:
        dataset[2]
    assert "damage" not in str(raised.value)


@pytest.mark.parametrize("name", ["jpg", "json", "txt"])
def test_a_damaged_name_of_a_member_is_an_error_although_no_crc_covers_it(tmp_path, name):
    key = build(tmp_path, [1])[0]["key"]
    tar, member = tmp_path / "00000.tar", f"{key}.{name}".encode()
    tar.write_bytes(tar.read_bytes().replace(member, member[:-1] + bytes([member[-1] ^ 1])))
    with pytest.raises(DamageError, match=key):
        open_dataset(tmp_path)[0]


def test_a_split_set_is_read_by_the_name_of_a_split(tmp_path, store):
    expected = {name: plain(build(tmp_path / name, [count])) for name, count in {"train": 3, "val": 2}.items()}
    for name, samples in expected.items():
        assert list(open_dataset(tmp_path, split=name)) == samples
        assert list(open_dataset(f"store://{tmp_path}", split=name)) == samples
    for split in (None, "test"):
        with pytest.raises(UsageError, match="split= one of: 'train', 'val'"):
            open_dataset(tmp_path, split=split)
    with pytest.raises(UsageError, match="has no splits"):
        open_dataset(tmp_path / "train", split="val")


def _fail(data):
    raise OSError(5, "Input/output error")


MISHAPS = {"empty": lambda data: b"", "short": lambda data: data[: len(data) // 2], "failed": _fail}


@pytest.mark.parametrize("mishap", [*MISHAPS.values(), lambda data: bytes(len(data))], ids=[*MISHAPS, "zeros"])
@pytest.mark.parametrize(("make", "format"), [kind for kind in KINDS if kind[1] in ("webdataset", "parquet")])
def test_passing_faults_of_an_object_store_change_nothing(tmp_path, store, make, format, mishap):
    expected, reads = plain(make(tmp_path, format=format)), Counter()

    def spoil_first_reads(name, data):
        reads[name] += 1
        return mishap(data) if reads[name] <= 2 else data

    store.tamper = spoil_first_reads
    dataset = open_dataset(f"store://{tmp_path}")
    for read_all in (list, lambda dataset: [dataset[index] for index in range(29)]):
        reads.clear()
        assert read_all(dataset) == expected


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_passing_faults_of_a_disk_change_nothing(tmp_path, monkeypatch, format, mishap):
    expected, reads = plain(build(tmp_path, format=format)), Counter()

    def read(storage, name):
        reads[name] += 1
        data = (storage.root / name).read_bytes()
        return mishap(data) if reads[name] <= 2 else data

    monkeypatch.setattr(LocalStorage, "read", read)
    monkeypatch.setattr(LocalStorage, "open", lambda storage, name, **_: io.BytesIO(read(storage, name)))
    assert list(open_dataset(tmp_path)) == expected
    assert reads["00002.parquet"] >= 3


def test_a_lasting_fault_of_the_store_names_the_shard_and_the_key(tmp_path, store):
    samples = build(tmp_path, [2])
    store.tamper = lambda name, data: b"" if name.endswith(".tar") else data
    with pytest.raises(TemporaryError, match=rf"sample {samples[0]['key']} of store://.*00000\.tar"):
        list(open_dataset(f"store://{tmp_path}"))


def test_one_remote_sample_costs_a_small_read(tmp_path, store):
    expected = plain(build(tmp_path, [200]))
    assert open_dataset(f"store://{tmp_path}")[100] == expected[100]
    assert store.bytes_read["00000.tar"] <= 64 << 10 < (tmp_path / "00000.tar").stat().st_size / 10


def _read_and_send(dataset, pipe):
    pipe.send([*dataset, dataset[1]])


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_a_forked_child_does_not_use_its_parents_client(tmp_path, store):
    expected = plain(build(tmp_path, [3]))
    dataset = open_dataset(f"store://{tmp_path}")
    assert dataset[0] == expected[0]
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_read_and_send, args=(dataset, theirs))
    child.start()
    theirs.close()
    assert ours.recv() == [*expected, expected[1]]
    child.join()


def test_a_pickled_dataset_works_in_a_new_interpreter_that_never_imports_torch(tmp_path):
    expected = plain(build(tmp_path, [3]))
    dataset = open_dataset(tmp_path)
    dataset[0]
    script = "import pickle, sys; sys.modules['torch'] = None; d = pickle.load(sys.stdin.buffer); print([*d, d[1]])"
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(dataset), capture_output=True, check=True)
    assert done.stdout.decode().strip() == repr([*expected, expected[1]])


@pytest.mark.parametrize("make", [build, build_foreign])
def test_an_incomplete_folder_is_read_only_on_request(tmp_path, make):
    samples = make(tmp_path, [2, 3, 4])
    (tmp_path / "00001_stats.json").write_text('{"count": ')
    with pytest.raises(UsageError, match=r"shard 00001 is unfinished.*allow_partial=True"):
        open_dataset(tmp_path)
    assert keys(open_dataset(tmp_path, allow_partial=True)) == keys(samples[:2] + samples[5:])


def test_what_is_no_dataset_is_refused(tmp_path):
    build(tmp_path / "dummy", [2], "dummy")
    refusals = {"dummy": "no images", "nowhere": "missing or empty", "dummy/00000_stats.json": "is a file"}
    for name, message in refusals.items():
        with pytest.raises(UsageError, match=message):
            open_dataset(tmp_path / name)
