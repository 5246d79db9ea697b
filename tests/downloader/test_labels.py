"""--label_col: the same class numbers in every shard, on every rank, and after every later run."""

import json

import pyarrow as pa
import pytest

import img2shards
from img2shards import UsageError, open_dataset
from img2shards.folder.job import classes
from img2shards.records import Failure
from tests.dataset.building import FORMATS, image, reshard
from tests.inline import Inline
from tests.running import fingerprints, members, metadata, run


@pytest.fixture
def web():
    return Inline({f"http://host.test/{number}.jpg": image(number) for number in range(20)})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def download(web, out):
    def download(labels, start=0, column="kind", more=None, **flags):
        table = pa.table({"url": list(web.replies)[start : start + len(labels)], column: labels, **(more or {})})
        usual = {"output_folder": out, "label_col": column, "number_sample_per_shard": 2, "image_size": 16}
        return web.download(url_list=table, **usual | flags)

    return download


def listed(folder):
    return (folder / "classes.txt").read_text(encoding="utf-8").splitlines()


def labels_of(folder):
    return [sample["label"] for sample in open_dataset(folder)]


def cls_members(folder):
    found = (members(tar).items() for tar in sorted(folder.glob("*.tar")))
    return [data for each in found for name, data in each if name.endswith(".cls")]


@pytest.mark.parametrize("format", FORMATS)
def test_names_are_numbered_in_sorted_order_and_a_row_with_none_is_kept(download, out, format):
    download(["zèbre", " cat", None, "../sea\r\nlion", "cat", ""], output_format=format)
    dataset = open_dataset(out, metadata=["label"])
    assert dataset.classes == listed(out) == ["../sea lion", "cat", "zèbre"]
    assert labels_of(out) == [row["class_index"] for row in metadata(out)] == [2, 1, -1, 0, 1, -1]
    assert (dataset[1]["label"], dataset[1]["metadata"]) == (1, {"label": "cat"})
    assert cls_members(out) == ([b"2", b"1", b"-1", b"0", b"1", b"-1"] if format == "webdataset" else [])


@pytest.mark.parametrize("labels", [[10, 2, None], ["10", "2", ""], [10.0, 2.0, float("nan")], ["10.0", "2.0", " "]])
def test_class_numbers_stay_as_they_are_however_they_were_saved(download, out, labels):
    download(labels)
    assert (labels_of(out), listed(out)) == ([10, 2, -1], list(map(str, range(11))))


def test_each_rank_numbers_classes_that_only_another_has(download, out):
    for rank in (1, 0):
        download(["d", "c", "b", "a"], rank=rank, world_size=2)
    assert cls_members(out) == [b"3", b"2", b"1", b"0"]


def test_a_raised_limit_and_an_extension_add_classes_and_move_none(download, out):
    download(["dog", "emu", "cat"], limit=2)
    before = fingerprints(out)
    download(["dog", "emu", "cat"])
    download(["ant", "dog"], start=3, incremental_mode="extend")
    assert (listed(out), labels_of(out)) == (["dog", "emu", "cat", "ant"], [0, 1, 2, 3, 0])
    assert before.items() <= fingerprints(out).items()


def test_retry_repair_and_reshard_keep_the_numbers(download, web, out, tmp_path):
    url = next(iter(web.replies))
    web.replies[url] = Failure("timeout", "timed out")
    download(["c", "b", "a"])
    web.replies[url] = image(0)
    web.retry(out)
    (out / "00001.tar").unlink()
    web.repair(out, repair=True)
    reshard(out, tmp_path / "again", shard_count=1)
    for folder in (out, tmp_path / "again"):
        assert (cls_members(folder), listed(folder)) == ([b"2", b"1", b"0"], ["a", "b", "c"])


def test_a_merge_keeps_the_first_folders_numbers_and_renumbers_the_others(download, tmp_path):
    folders = [tmp_path / name for name in ("first", "second", "unlabelled", "own", "merged", "refused")]
    download(["dog", "cat"], output_folder=folders[0])
    download(["dog", "ant"], 2, output_folder=folders[1])
    download(["x"], 4, output_folder=folders[2], label_col=None)
    download(["x"], 5, "label", output_folder=folders[3], label_col=None, save_additional_columns=["label"])
    quiet = {"log_format": "none", "processes_count": 1}
    img2shards.reshard(folders[:3], folders[4], **quiet)
    assert (listed(folders[4]), cls_members(folders[4])) == (["cat", "dog", "ant"], [b"1", b"0", b"1", b"2", b"-1"])
    with pytest.raises(UsageError, match="Download it with --label_col label"):
        img2shards.reshard([folders[0], folders[3]], folders[5], **quiet)


def test_a_lost_job_file_does_not_change_the_numbers(download, out):
    download(["z", "y", "b", "a"], limit=2)
    download(["z", "y", "b", "a"])
    (out / "_img2shards/job.json").unlink()
    download(["z", "y", "b", "a"])
    assert (listed(out), labels_of(out)) == (["y", "z", "a", "b"], [1, 0, 3, 2])


def test_a_lists_own_columns_of_our_names_are_only_metadata(download, out):
    own = {"label": ["x"], "class_index": [7]}
    download(["a"], more=own, save_additional_columns=["all"])
    assert [(row["label"], row["input_label"], row["input_class_index"]) for row in metadata(out)] == [("a", "x", 7)]
    download(["a"], more=own, save_additional_columns=["all"], label_col=None, incremental_mode="overwrite")
    assert "label" not in open_dataset(out)[0]
    assert (cls_members(out), (out / "classes.txt").exists()) == ([], False)


def test_a_users_own_class_list_is_never_replaced(download, out):
    out.mkdir()
    (out / "classes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"classes\.txt is not ours"):
        download(["a"])
    download(["a"], label_col=None)
    download(["a"], label_col=None, incremental_mode="overwrite")
    assert listed(out) == ["mine"]


def test_what_cannot_be_classes_is_refused_before_any_request(download, web, monkeypatch):
    monkeypatch.setattr(classes, "MOST_CLASSES", 2)
    for labels, message in ((["a", "b", "c"], "too many for classes"), ([["a", "b"]], "several values a row")):
        with pytest.raises(UsageError, match=message):
            download(labels)
    assert not web.asked


def test_the_command_takes_a_list_with_no_header_and_refuses_a_pipe(server, out, tmp_path):
    text = "".join(f"{server.add(f'/{name}.jpg', image(0))},{name}\r\n" for name in ("dog", "cat"))
    assert "Save it to a file" in run("-", output_folder=out, label_col="kind", stdin=text, expect=2).text
    (tmp_path / "list.csv").write_text(text, encoding="utf-8-sig")
    run(tmp_path / "list.csv", output_folder=out, label_col="kind", processes_count=1)
    assert cls_members(out) == [b"1", b"0"]
    assert json.loads(members(out / "00000.tar")["000000000.json"])["label"] == "dog"
