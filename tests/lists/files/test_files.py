import errno
import gzip
import io
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.errors import ListError, StorageError
from tests.lists.readers.test_round_trip import COMPRESSORS
from tests.lists.reading import A, B, C, opened, read, rows_of, urls, write

ARCHIVES = [suffix for suffix in COMPRESSORS if suffix]


def as_parquet(values):
    sink = io.BytesIO()
    pq.write_table(pa.table({"url": values}), sink)
    return sink.getvalue()


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_compression_is_told_from_the_content_and_every_stream_is_read(tmp_path, suffix):
    content = b"".join(COMPRESSORS[suffix](f"{url}\n".encode()) for url in (A, B))
    assert read(write(tmp_path / "list.txt", content)) == [A, B]
    assert read(write(tmp_path / f"plain.txt{suffix}", A), input_format="txt.gz") == [A]


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_a_damaged_archive_is_an_error_never_a_quiet_end(tmp_path, suffix):
    sound = COMPRESSORS[suffix]("\n".join(urls(1000)).encode() + b"\n") * 70
    last = COMPRESSORS[suffix]("\n".join(urls(100)).encode())
    for damaged in (last[:-5], last[:30], b"\xff" + last[1:]):
        url_list = opened(write(tmp_path / f"list.txt{suffix}", sound + damaged))
        with pytest.raises(ListError, match="cut short or damaged"):
            for _ in url_list.chunks(0, 10000):
                pass


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("list.txt", b"", {}, "has no rows"),
        ("list.json", b"\n \n", {}, "has no rows"),
        ("list.csv", b"url,caption\n,\n", {}, "has no rows"),
        ("list.csv.gz", gzip.compress(b""), {}, "has no rows"),
        ("list.parquet", as_parquet([]), {}, "has no rows"),
        ("list.parquet", as_parquet([A])[:-9], {}, "cut short or damaged"),
        ("list.parquet", as_parquet([A]), {"input_format": "txt"}, "is parquet, not txt"),
        ("list.txt", A, {"compression": "gz"}, "is not gz data"),
        ("list.csv", f"url\n{A}", {"caption_col": "text"}, 'no column "text"'),
        ("list.txt", A, {"save_additional_columns": "text"}, 'no column "text"'),
        ("list.xls", b"\xd0\xcf\x11\xe0", {}, "Save it as .xlsx or as CSV"),
        ("list.xlsx", b"PK\x03\x04", {}, "cut short or damaged"),
        ("list.csv", b"<!DOCTYPE html>", {}, "a web page"),
        ("list.parquet", b"version https://git-lfs.github.com/spec/v1", {}, "git lfs pull"),
        ("list.bin", bytes(range(1, 128)) * 9, {}, "neither text nor parquet"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, settings, message):
    with pytest.raises(ListError, match=message):
        opened(write(tmp_path / name, content), **settings)


def test_a_missing_file_is_refused_with_the_nearest_name(tmp_path):
    write(tmp_path / "cc3m.tsv", A)
    with pytest.raises(ListError, match=r"cc3m\.csv does not exist\. Did you mean .*cc3m\.tsv"):
        opened(tmp_path / "cc3m.csv")
    with pytest.raises(ListError, match="There is no list file in"):
        opened(tmp_path / "*.parquet")


@pytest.mark.parametrize("content", [gzip.compress(A.encode()), COMPRESSORS[".zst"](A.encode()), as_parquet([A])])
def test_a_failing_disk_is_not_blamed_on_the_list(tmp_path, monkeypatch, content):
    url_list = opened(write(tmp_path / "list", content))

    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "pread", fail)
    with pytest.raises(StorageError, match="Input/output error"):
        rows_of(url_list)


def test_a_folder_gives_its_lists_in_order_and_nothing_else(tmp_path):
    write(tmp_path / "b.txt.gz", gzip.compress(B.encode()))
    write(tmp_path / "a.txt", A)
    write(tmp_path / "0.txt", "")
    for name in ("README.txt", ".hidden.txt", "_SUCCESS", "a.npz", "LICENSE", "sub/c.txt", "mine.txt"):
        write(tmp_path / name, C)
    write(tmp_path / "stats.json", '{"rows": 2}')
    url_list = opened(tmp_path, skip=lambda path: path == str(tmp_path / "mine.txt"))
    assert [file.location for file in url_list.files] == [str(tmp_path / n) for n in ("0.txt", "a.txt", "b.txt.gz")]
    assert [row["url"] for row in rows_of(url_list)] == [A, B]
    assert url_list.estimated_rows == 2
    assert "stats.json" in url_list.notices[0]
    assert read(f"{tmp_path}/**/[ac].txt") == [A, C]


def test_a_folder_of_files_without_extensions_is_read(tmp_path):
    for name, content in (("part-00000", A), ("part-00001", B), ("_SUCCESS", "")):
        write(tmp_path / name, content)
    assert read(tmp_path) == [A, B]


def test_a_folder_with_lists_in_two_formats_needs_input_format(tmp_path):
    write(tmp_path / "a.txt", A)
    write(tmp_path / "b.parquet", as_parquet([B]))
    with pytest.raises(ListError, match=r"several formats: txt, parquet.*--input_format"):
        opened(tmp_path)
    assert read(tmp_path, input_format="parquet") == [B]


def test_each_text_file_of_a_folder_has_its_own_layout_but_needs_the_columns(tmp_path):
    write(tmp_path / "a.csv", f"url,text\n{A},a\n")
    write(tmp_path / "b.csv", f"Text;URL\nb;{B}\n")
    assert read(tmp_path, caption_col="text") == [("a", A), ("b", B)]
    write(tmp_path / "c.csv", f"url,title\n{C},c\n")
    with pytest.raises(ListError, match=r'c\.csv has no column "text"'):
        opened(tmp_path, caption_col="text")


def test_a_fingerprint_survives_a_move_but_not_a_change_at_either_end(tmp_path):
    text = "\n".join(urls(5000))
    contents = [text, text, "H" + text[1:], text[:-1] + "G"]
    files = [opened(write(tmp_path / f"{index}.txt", content)).files[0] for index, content in enumerate(contents)]
    assert files[0].fingerprint == files[1].fingerprint
    assert len({file.fingerprint for file in files}) == 3
    assert (files[0].size, files[0].version) == (len(text), str((tmp_path / "0.txt").stat().st_mtime_ns))


def test_rows_are_estimated_from_the_start_of_the_files(tmp_path):
    text = "\n".join(urls(20000)).encode()
    for index in range(20):
        write(tmp_path / "many" / f"{index}.txt", text[:5000])
    assert opened(tmp_path / "many").estimated_rows == len(read(tmp_path / "many"))
    assert opened(write(tmp_path / "a.txt", text)).estimated_rows == pytest.approx(20000, rel=0.1)
    assert opened(write(tmp_path / "a.gz", gzip.compress(text * 4, 1))).estimated_rows == pytest.approx(80000, rel=0.2)
    assert opened(tmp_path / "a.txt", limit=10).estimated_rows == 10


@pytest.mark.parametrize(
    "encode",
    [
        lambda values: "\n".join(values).encode(),
        lambda values: gzip.compress("\n".join(["url", *values]).encode(), 1),
        lambda values: json.dumps([{"url": url} for url in values]).encode(),
        lambda values: json.dumps({"url": values}).encode(),
        as_parquet,
    ],
    ids=["txt", "gz", "records", "arrays", "parquet"],
)
def test_standard_input_takes_every_format(monkeypatch, encode):
    expected = urls(20000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(encode(expected))))
    url_list = opened("-")
    assert (url_list.rereadable, url_list.files[0].location, url_list.files[0].size) == (False, "<stdin>", None)
    assert [row["url"] for row in rows_of(url_list)] == expected


def test_a_named_pipe_gives_rows_before_its_writer_has_finished(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    expected, first_chunk = urls(30000), threading.Event()

    def feed():
        with open(tmp_path / "pipe", "w") as pipe:
            print(*expected, sep="\n", file=pipe, flush=True)
            if first_chunk.wait(20):
                print(A, file=pipe)

    writer = threading.Thread(target=feed, daemon=True)
    writer.start()
    found = []
    for chunk in opened(tmp_path / "pipe").chunks(0, 1000):
        first_chunk.set()
        found += chunk["url"].to_pylist()
    writer.join()
    assert found == [*expected, A]


def test_closing_a_list_ends_a_read_that_waits_on_a_silent_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "pipe", "r+b", buffering=0) as pipe, ThreadPoolExecutor(2) as pool:
        pool.submit(pipe.write, "\n".join(urls(12000)).encode())
        url_list = opened(tmp_path / "pipe")
        chunks = url_list.chunks(0, 10_000)
        assert len(next(chunks)) == 10_000
        waiting = pool.submit(next, chunks)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        url_list.close()
        assert "was closed" in str(waiting.exception(60))


def test_a_pipe_is_not_read_a_second_time(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(urls(20000)).encode())))
    rows_of(url_list := opened("-"))
    with pytest.raises(ListError, match="only once"):
        rows_of(url_list)


def test_rows_that_are_appended_wait_for_the_next_run_and_a_rewrite_stops_this_one(tmp_path):
    path = write(tmp_path / "list.txt", "".join(f"{url}\n" for url in urls(20000)))
    chunks = opened(path).chunks(0, 1000)
    next(chunks)
    with path.open("a") as file:
        file.write(f"{A}\n")
    assert sum(map(len, chunks)) == 19000
    chunks = opened(path).chunks(0, 1000)
    next(chunks)
    write(path, "\n".join(urls(30000)[::-1]))
    with pytest.raises(ListError, match="was replaced while it was being read"):
        list(chunks)


PAGE = "https://example.test/page"
OBSERVATIONS = {
    "citations.txt": f"A museum (2020). Birds. {PAGE}/doi read on 2024-01-01.\n",
    "rights.txt": f"Set: Birds\nRights: {PAGE}/cc\n",
    "occurrence.txt": f"id\tidentifier\treferences\n1\t\t{PAGE}/1\n",
    "multimedia.txt": f"id\tidentifier\treferences\n1\t{A}\t{PAGE}/2\n2\t{B}\t{PAGE}/3\n",
}


def test_the_lists_of_a_folder_are_the_files_that_have_the_column_of_urls(tmp_path):
    for name, content in OBSERVATIONS.items():
        write(tmp_path / name, content)
    assert read(tmp_path, url_col="identifier") == [A, B]
    assert "citations.txt" in opened(tmp_path, url_col="identifier").notices[-1]
    with pytest.raises(ListError, match="--url_col identifier"):
        opened(tmp_path)


def test_a_file_that_has_its_images_under_another_name_is_never_left_out_unasked(tmp_path):
    write(tmp_path / "cats.csv", f"url,id\n{A},1\n")
    write(tmp_path / "dogs.csv", f"link,id\n{B},2\n")
    with pytest.raises(ListError, match=r'dogs\.csv has no column "url"'):
        opened(tmp_path)
