import os

import pytest

from img2shards.errors import ListError
from tests.lists.files.test_files import as_parquet
from tests.lists.reading import A, B, C, opened, read, write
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


def test_a_folder_of_images_is_a_list_with_the_subfolder_as_a_column(tmp_path):
    names = ["cats/1.jpg", "cats/old/[2], b.PNG", "top.webp"]
    for name in [*names, ".cache/x.jpg", "cats/._1.jpg", "cats/1.txt", "classes.txt"]:
        write(tmp_path / name, "cats")
    (tmp_path / "cats" / "loop").symlink_to(tmp_path)
    expected = [(os.path.dirname(name), str(tmp_path / name)) for name in names]
    assert read(tmp_path, allow_local_files=True) == expected
    assert read(f"{tmp_path}/*/1.jpg", allow_local_files=True) == expected[:1]
    with pytest.raises(ListError, match=r"has images but no list.*--allow_local_files"):
        opened(tmp_path)
    write(tmp_path / "metadata.csv", "file_name,text\ncats/1.jpg,a cat\n")
    assert read(tmp_path, allow_local_files=True) == ["cats/1.jpg"]


def test_a_folder_of_images_becomes_shards_and_never_takes_in_its_own_output(tmp_path):
    write(tmp_path / "cats" / os.fsdecode(b"caf\xe9.jpg"), picture(1))
    write(tmp_path / "dogs" / "100%25.jpg", picture(2))
    flags = {"output_folder": tmp_path / "out", "output_format": "files", "caption_col": "subfolder"}
    for _ in range(2):
        run(tmp_path, allow_local_files=True, processes_count=1, **flags)
    rows = [(row["subfolder"], row["caption"], row["status"]) for row in metadata(tmp_path / "out")]
    assert rows == [("cats", "cats", "success"), ("dogs", "dogs", "success")]
