"""Nothing that a person put in the output folder, and no saved sample, is lost without being asked for."""

import io
import json
import tarfile

import pytest

import img2shards
from img2shards import verify
from img2shards.records import Failure
from tests.inline import Inline
from tests.running import picture, snapshot, write_list

URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(4)]
HEALTHY = {url: picture(number) for number, url in enumerate(URLS)}
FLAKY = HEALTHY | {URLS[3]: Failure("http_500", "busy")}


def test_what_a_person_keeps_in_a_shards_folder_outlives_download_retry_and_overwrite(tmp_path):
    (tmp_path / "00000/sub").mkdir(parents=True)
    url_list = write_list(tmp_path / "00000/list.tsv", URLS)
    flags = {"url_list": url_list, "output_folder": tmp_path, "output_format": "files", "caption_col": ""}
    added = dict.fromkeys(["holiday.jpg", "2024.jpg", "sub/notes.md"], "before")
    for name, text in added.items():
        (tmp_path / "00000" / name).write_text(text)
    Inline(FLAKY).download(**flags)
    added |= dict.fromkeys(["000000000.npy", "000000001.txt"], "after")
    for name, text in added.items():
        (tmp_path / "00000" / name).write_text(text)

    assert Inline(HEALTHY).retry(tmp_path).recovered == 1
    assert Inline(HEALTHY).download(**flags, incremental_mode="overwrite").saved == 4
    assert {name: (tmp_path / "00000" / name).read_text() for name in added} == added
    assert verify(tmp_path).ok
    assert len(list(img2shards.open_dataset(tmp_path))) == 4


def another_tools_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("cat.jpg"))
    return buffer.getvalue()


@pytest.mark.parametrize("mode", ["incremental", "overwrite"])
@pytest.mark.parametrize(
    ("name", "data"), [("00000.tar", another_tools_tar()), ("sizes.json", b"{}")], ids=["tar", "sizes"]
)
def test_another_tools_file_under_one_of_our_names_is_refused(tmp_path, mode, name, data):
    url_list = write_list(tmp_path / "list.tsv", URLS)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(img2shards.UsageError, match=f"{name} is not ours"):
        Inline(HEALTHY).download(url_list=url_list, output_folder=tmp_path, incremental_mode=mode)
    assert (tmp_path / name).read_bytes() == data


@pytest.mark.parametrize("output_format", ["files", "webdataset"])
def test_retry_leaves_an_edited_or_damaged_shard_to_repair(tmp_path, output_format):
    url_list = write_list(tmp_path / "list.tsv", URLS)
    Inline(FLAKY).download(
        url_list=url_list, output_folder=tmp_path, output_format=output_format, caption_col="caption"
    )
    if output_format == "files":
        (tmp_path / "00000/000000001.txt").write_text("a better caption")
    else:
        (tmp_path / "00000.tar").write_bytes((tmp_path / "00000.tar").read_bytes()[:5000])
    before = snapshot(tmp_path)
    with pytest.raises(img2shards.DamageError, match="verify --repair"):
        Inline(HEALTHY).retry(tmp_path)
    assert snapshot(tmp_path) == before


def test_download_says_which_damaged_samples_it_could_not_get_back(tmp_path):
    flags = {"url_list": write_list(tmp_path / "list.tsv", URLS), "output_folder": tmp_path}
    Inline(HEALTHY).download(**flags)
    (tmp_path / "00000.tar").unlink()
    Inline(FLAKY).download(**flags)
    story = (tmp_path / "_img2shards/run.log").read_text()
    assert "1 could not be had again" in story
    assert "gone or changed: 000000003" in story


@pytest.mark.parametrize("change", [{"settings": 5}, {"segments": []}, {"input_schema": "AAAA"}])
def test_a_damaged_job_json_is_named_and_an_overwrite_replaces_it(tmp_path, change):
    flags = {"url_list": write_list(tmp_path / "list.tsv", URLS), "output_folder": tmp_path}
    Inline(HEALTHY).download(**flags)
    path = tmp_path / "_img2shards/job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(img2shards.DamageError, match=r"job\.json is damaged"):
        Inline(HEALTHY).download(**flags)
    assert Inline(HEALTHY).download(**flags, incremental_mode="overwrite").saved == 4
