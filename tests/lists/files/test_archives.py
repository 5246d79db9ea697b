import gzip
import io
import sys
import tarfile
import zipfile

import pytest

from img2shards.errors import ListError
from tests.lists.files.test_files import as_parquet
from tests.lists.reading import A, B, C, opened, read, rows_of, urls, write


def packed(name, members):
    file = io.BytesIO()
    members = {path: data.encode() if isinstance(data, str) else data for path, data in members.items()}
    if name.endswith(".zip"):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for path, data in members.items():
                archive.writestr(path, data)
    else:
        with tarfile.open(fileobj=file, mode=f"w:{name.partition('.tar')[2][1:]}") as archive:
            for path, data in members.items():
                (header := tarfile.TarInfo(path)).size = len(data)
                archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


every_archive = pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a.tar.xz", "a.tar"])


@every_archive
def test_an_archive_gives_its_lists_in_order_as_a_folder_would(tmp_path, name):
    members = {"d/b.csv": f"url\n{B}", "d/a.csv.gz": gzip.compress(f"url\n{A}".encode()), "d/notes.txt": "2 files"}
    members |= {"README.txt": C, "__MACOSX/d/._b.csv": b"\0\5", "d/inner.zip": packed("a.zip", {"c.csv": C})}
    url_list = opened(write(tmp_path / name, packed(name, members)))
    assert [row["url"] for row in rows_of(url_list)] == [A, B]
    assert [file.location for file in url_list.files] == [f"{tmp_path / name}/d/{n}" for n in ("a.csv.gz", "b.csv")]
    assert "notes.txt" in url_list.notices[0]


@every_archive
def test_an_archive_is_known_by_its_content_even_in_a_pipe_and_writes_no_file(tmp_path, monkeypatch, name):
    data = packed(name, {"../../list.parquet": as_parquet(urls(20000))})
    assert read(write(tmp_path / "a" / "b" / "download", data)) == urls(20000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read("-") == urls(20000)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["download"]


def test_a_folders_archives_are_read_unless_it_has_unpacked_lists(tmp_path):
    for name, url in (("1.zip", A), ("2.tar.gz", B)):
        write(tmp_path / name, packed(name, {"list.txt": url}))
    write(tmp_path / "notes.txt", "two archives")
    assert read(tmp_path) == [A, B]
    write(tmp_path / "list.txt", C)
    (tmp_path / "notes.txt").unlink()
    assert read(tmp_path) == [C]


@every_archive
def test_an_archive_that_is_cut_or_holds_no_list_is_refused(tmp_path, name):
    data = packed(name, {"1.txt": "\n".join(urls(9000)), "2.txt": B})
    for length in (len(data) // 2, data.index(b"2.txt") if name == "a.tar" else len(data) - 4):
        with pytest.raises(ListError, match="cut short or damaged"):
            opened(write(tmp_path / name, data[:length]))
    with pytest.raises(ListError, match="no list file in"):
        opened(write(tmp_path / name, packed(name, {"1.jpg": b"\xff\xd8"})))


def test_a_flipped_byte_in_a_zip_is_refused(tmp_path):
    data = bytearray(packed("a.zip", {"1.txt": "\n".join(urls(9000))}))
    data[len(data) // 2] ^= 1
    with pytest.raises(ListError, match="cut short or damaged"):
        opened(write(tmp_path / "a.zip", bytes(data)))


@pytest.mark.parametrize("member", ["list.txt", "xl/workbook.xml"])
def test_a_zip_past_the_limit_is_refused_by_its_declared_sizes(tmp_path, member):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(member, A)
        archive.infolist()[0].file_size = 10**12
    with pytest.raises(ListError, match="more than the limit: 100 MB plus 200 times"):
        opened(tmp_path / "a.zip")


def test_a_tar_past_the_limit_is_refused_long_before_its_end(tmp_path):
    (header := tarfile.TarInfo("list.txt")).size = 5 * 10**9
    data = gzip.compress(header.tobuf()) + gzip.compress(bytes(10**7)) * 30 + b"never reached"
    with pytest.raises(ListError, match="more than the limit"):
        opened(write(tmp_path / "a.tar.gz", data))
