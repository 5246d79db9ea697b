import os

import pytest

import img2shards
from img2shards.errors import ListError
from img2shards.lists import JobHistory
from tests.lists.files.test_files import as_parquet
from tests.lists.reading import A, B, C, opened, read, rows_of, write
from tests.running import metadata, picture, run


@pytest.mark.parametrize(
    ("extension", "encode"),
    [("parquet", lambda url: as_parquet([url])), ("txt", str), ("jsonl", lambda url: f'{{"url": "{url}"}}')],
)
@pytest.mark.parametrize("place", ["{}", "{}/**/part.*", "simplecache::file://{}"])
def test_hive_partitions_are_found_and_their_names_are_columns(tmp_path, extension, encode, place):
    root = tmp_path / "list"
    folders = {"lang=de/kind=a%2Fb": A, "lang=en/kind=007": B, "lang=en/kind=__HIVE_DEFAULT_PARTITION__": C}
    for folder, url in folders.items():
        write(root / folder / f"part.{extension}", encode(url))
    write(root / "_SUCCESS", "")
    write(root / "_temporary" / f"other.{extension}", encode(C))
    assert read(place.format(root)) == [A, B, C]
    expected = [("de", "a/b", A), ("en", "007", B), ("en", None, C)]
    assert read(place.format(root), save_additional_columns="all") == expected
    assert read(place.format(root), caption_col="lang")[0] == ("de", A)


def saved(folder, **settings):
    """The rows without their problems, and with paths that count from the folder."""
    rows = rows_of(opened(folder, working_folder="/", **settings))
    assert {row.pop("_problem") for row in rows} == {None}
    return [row | {"url": os.path.relpath(row["url"], str(folder).partition("*")[0])} for row in rows]


def test_a_folder_of_images_is_a_list_with_the_subfolder_as_a_column(tmp_path):
    names = ["cats/1.jpg", "cats/old/[2], b.PNG", "top.webp", "train/1.jpg"]
    for name in [*names, ".cache/x.jpg", "cats/._1.jpg", "classes.txt"]:
        write(tmp_path / name, "cats")
    (tmp_path / "cats" / "loop").symlink_to(tmp_path)
    expected = [{"subfolder": os.path.dirname(name), "url": name} for name in names]
    assert saved(tmp_path) == expected
    assert saved(f"{tmp_path}/*s/1.jpg") == expected[:1]
    with pytest.raises(ListError, match=r"has images but no list.*--allow_local_files"):
        opened(tmp_path)


def test_a_text_file_beside_an_image_is_its_caption_even_if_it_has_a_url(tmp_path):
    files = {"a.txt": "\ufeffa café\r\n", "b.txt": A, "c.png.txt": "two\nlines", "d.caption": "猫".encode("utf-16")}
    for name, content in (dict.fromkeys(["a.jpg", "b.jpg", "c.png", "d.jpg", "e.jpg"], "") | files).items():
        write(tmp_path / name, content)
    assert [row["caption"] for row in saved(tmp_path)] == ["a café", A, "two\nlines", "猫", None]
    assert "caption" not in saved(tmp_path, history=JobHistory(["subfolder", "url"]))[0]


@pytest.mark.parametrize("below", ["", "photos/"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", f"file_name,text,url\nb.jpg,a dog,{A}\ngone.jpg,lost,\n"),
        ("metadata.jsonl", f'{{"file_name": "./b.jpg", "text": "a dog", "url": "{A}"}}\n{{"file_name": "gone.jpg"}}'),
    ],
)
def test_a_metadata_file_gives_the_images_its_columns_and_loses_none(tmp_path, below, name, content):
    for file, data in {"a.jpg": "", "b.jpg": "", name: content}.items():
        write(tmp_path / below / file, data)
    first, second, third = saved(tmp_path)
    assert [row["url"] for row in (first, second, third)] == [f"{below}{n}.jpg" for n in ("a", "b", "gone")]
    assert (first["caption"], second["caption"], second["input_url"]) == (None, "a dog", A)


@pytest.mark.parametrize("settings", [{}, {"label_col": "subfolder"}])
def test_folders_of_splits_with_folders_of_classes_give_a_split_and_a_label(tmp_path, settings):
    for name in ("test/1.jpg", "train/cat/1.jpg", "train/dog/1.jpg", "val/cat/1.jpg"):
        write(tmp_path / name, "")
    expected = [("test", None), ("train", "cat"), ("train", "dog"), ("val", "cat")]
    assert [(row["split"], row["label"]) for row in saved(tmp_path, **settings)] == expected


def test_a_relative_path_counts_from_the_lists_folder_if_it_is_not_found_from_the_working_one(tmp_path):
    for name in ("work/both.jpg", "set/both.jpg", "set/img/own.jpg"):
        write(tmp_path / name, "")
    path = write(tmp_path / "set" / "list.txt", f"both.jpg\nimg/own.jpg\nnone.jpg\n{A}\n")
    assert read(path, working_folder=str(tmp_path / "work")) == [
        "both.jpg",
        f"{path.parent}/img/own.jpg",
        "none.jpg",
        A,
    ]


def test_a_local_set_is_saved_with_its_captions_and_classes_and_resumes(tmp_path):
    for number, name in enumerate(["train/cat/1", "train/dog/2", "val/dog/3"]):
        write(tmp_path / "set" / f"{name}.jpg", picture(number))
        write(tmp_path / "set" / f"{name}.txt", f"photo {number}")
    run(tmp_path / "set", allow_local_files=True, processes_count=1, output_folder=tmp_path / "out")
    assert img2shards.resume(tmp_path / "out", log_format="none").saved == 3
    rows = [(row["caption"], row["split"], row["class_index"]) for row in metadata(tmp_path / "out")]
    assert rows == [("photo 0", "train", 0), ("photo 1", "train", 1), ("photo 2", "val", 1)]
    assert (tmp_path / "out" / "classes.txt").read_text() == "cat\ndog\n"


def test_a_folder_of_images_becomes_shards_and_never_takes_in_its_own_output(tmp_path):
    write(tmp_path / "cats" / os.fsdecode(b"caf\xe9.jpg"), picture(1))
    write(tmp_path / "dogs" / "100%25.jpg", picture(2))
    flags = {"output_folder": tmp_path / "out", "output_format": "files", "caption_col": "subfolder"}
    for _ in range(2):
        run(tmp_path, allow_local_files=True, processes_count=1, **flags)
    rows = [(row["subfolder"], row["caption"], row["status"]) for row in metadata(tmp_path / "out")]
    assert rows == [("cats", "cats", "success"), ("dogs", "dogs", "success")]


def test_a_list_that_is_named_like_an_image_beside_it_is_still_a_list(tmp_path):
    write(tmp_path / "cats.png", "")
    write(tmp_path / "cats.txt", A)
    assert read(tmp_path) == [A]
    write(tmp_path / "dogs.txt", B)
    assert read(tmp_path) == read(tmp_path, working_folder="/") == [A, B]
