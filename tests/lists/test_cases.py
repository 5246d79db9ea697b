"""Small lists and images after the shapes of public reports. Their URLs are requested only once rewritten."""

import io

import pytest
from PIL import Image

from tests.images.pictures import psnr
from tests.lists.reading import opened, rows_of, write
from tests.running import members, metadata, picture, run
from tests.shared_data import SHARED, needs_shared

pytestmark = needs_shared
CASES = SHARED / "cases"
NAMES = ["1.jpg", "2.jpg", "3.jpg"]


def download(tmp_path, server, name, flags, expect=0):
    for seed, path in enumerate(NAMES):
        origin = server.add(f"/{path}", picture(seed)).removesuffix(f"/{path}")
    path = write(tmp_path / name, (CASES / name).read_bytes().replace(b"http://images.example", origin.encode()))
    return run(path, *flags.split(), output_folder=tmp_path / "out", processes_count=1, expect=expect)


@pytest.mark.parametrize(
    ("name", "flags", "paths", "columns"),
    [
        ("ragged-labels.tsv", "", NAMES, {}),
        ("spaces.txt", "", NAMES[:2], {}),
        (
            "urls-in-one-cell.csv",
            "--url_col images --caption_col name",
            [*NAMES[:2], "w_80,h_80/3.jpg"],
            {"caption": ["kettle", "kettle", "mug"]},
        ),
        ("json-text-in-cell.csv", "--url_col image --caption_col name", NAMES, {"caption": ["lamp", "lamp", "rug"]}),
        ("list-column.json", "", NAMES, {}),
        ("nested-field.jsonl", "--url_col file.url", NAMES[:2], {}),
        (
            "keyed-by-id.json",
            "--caption_col caption --save_additional_columns id",
            NAMES[:2],
            {"caption": ["a gate", "a barn"], "id": ["a17", "b40"]},
        ),
        *((name, "", NAMES, {}) for name in ("named-attachments.csv", "quoted.txt", "ragged-commas.csv", "coco.json")),
        *((name, "", NAMES, {}) for name in ("hyperlinks.xlsx", "image-formulas.xlsx", "hash-header.txt")),
        ("r-row-numbers.csv", "", NAMES, {"caption": [None]}),
        ("darwin-core.zip", "--url_col identifier", NAMES, {}),
        ("one-bad-byte.csv", "", NAMES, {"caption": ["café über 猫", "caf\ufffd", "naïve façade"]}),
        ("gbk.csv", "--caption_col caption", NAMES, {"caption": ["一只猫坐在窗台上晒太阳"]}),
    ],
)
def test_a_list_gives_its_images(name, flags, paths, columns):
    words = flags.replace("--", "").split()
    rows = rows_of(opened(CASES / name, **dict(zip(words[::2], words[1::2], strict=True))))
    assert [row["url"] for row in rows] == [f"http://images.example/{path}" for path in paths]
    for column, values in columns.items():
        assert [row.get(column) for row in rows][: len(values)] == values


def test_a_list_with_a_bad_byte_is_saved_whole(tmp_path, server):
    download(tmp_path, server, "one-bad-byte.csv", "")
    assert [row["status"] for row in metadata(tmp_path / "out")] == ["success"] * 3


def test_gbk_that_is_declared_as_utf_8_is_refused(tmp_path, server):
    done = download(tmp_path, server, "gbk.csv", "--caption_col caption --encoding utf-8", expect=2)
    assert "--encoding" in done.text


def test_images_that_browsers_show_are_saved_and_a_cut_one_is_not(tmp_path, server):
    names = ["large-profile.png", "text-after-pixels.png", "no-end-marker.jpg", "trailer-for-end-marker.jpg"]
    served = [server.add(f"/{name}", (CASES / name).read_bytes()) for name in [*names, "really-cut.jpg"]]
    run(write(tmp_path / "list.txt", "\n".join(served)), output_folder=tmp_path / "out", resize_mode="no")
    assert [row["reason"] for row in metadata(tmp_path / "out")] == [None] * 4 + ["corrupt_image"]
    saved = [data for name, data in members(tmp_path / "out" / "00000.tar").items() if name.endswith(".jpg")]
    with Image.open(CASES / "plain.png") as plain:
        assert [psnr(Image.open(io.BytesIO(data)), plain) > 30 for data in saved] == [True] * 4
