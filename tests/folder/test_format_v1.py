"""tests/fixtures/format-v1 was written by format version 1, from generated images. Never regenerate it.

Shard 0 is committed, with one transient failure. Shard 1 is a spool with two of its four rows. Shard 2 is not begun.
"""

import shutil
from pathlib import Path

import pytest

import img2shards
from tests.inline import Inline
from tests.running import members, metadata, picture, run

FIXTURE = Path(__file__).parents[1] / "fixtures/format-v1"
URLS = [f"http://127.0.0.1:1/{number}.jpg" for number in range(10)]
FLAGS = {"caption_col": "caption", "save_additional_columns": ["id"], "image_size": 16, "number_sample_per_shard": 4}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE / "shards", tmp_path / "shards")


def test_it_opens_and_verifies_as_far_as_it_got(folder):
    dataset = img2shards.open_dataset(folder, allow_partial=True)
    assert [sample["caption"] for sample in dataset] == ["caption 0", "caption 2", "caption 3"]
    assert "Sound: 1 of 3 shards, with 3 samples" in run("verify", folder, expect=1).stdout


def test_it_resumes_and_retries_without_asking_again_for_what_it_holds(folder):
    before = members(folder / "00000.tar")
    engine = Inline({url: picture(number, (24, 16)) for number, url in enumerate(URLS)})
    assert engine.download(url_list=FIXTURE / "list.csv", output_folder=folder, **FLAGS).complete
    assert sorted(engine.asked) == [URLS[4], URLS[5], URLS[8], URLS[9]]
    assert engine.retry(folder).recovered == 1
    assert before.items() < members(folder / "00000.tar").items()
    rows = metadata(folder)
    assert [row["id"] for row in rows] == [f"{number:03d}" for number in range(10)]
    assert [row["reason"] for row in rows] == [None] * 6 + ["http_404"] + [None] * 3
    assert "Sound: 3 of 3 shards, with 9 samples" in run("verify", folder).stdout
