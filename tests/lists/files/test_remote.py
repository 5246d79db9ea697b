import itertools
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from img2shards.errors import AccessError, ListError, StorageError
from img2shards.lists.files.remote import RemoteFile
from img2shards.storage import retry
from tests.lists.files.test_files import as_parquet
from tests.lists.reading import A, B, C, opened, read, rows_of, urls


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        body = server.files.get(self.path)
        status = next(server.statuses) if body is not None else 404
        if status != 200:
            body = b""
        elif server.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, body = 206 if int(span[1]) < len(body) else 416, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        self.send_header("ETag", server.version)
        if server.lengths:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.statuses, server.ranges, server.lengths = {}, itertools.repeat(200), True, True
        server.version = '"v1"'
        server.handle_error = lambda *arguments: None  # The client hangs up on a body that it does not need.
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def bucket(tmp_path):
    filesystem = fsspec.filesystem("memory")
    for name, content in {"b.parquet": as_parquet([B]), "a.parquet": as_parquet([A]), "a.npz": b"x"}.items():
        filesystem.pipe(f"/{tmp_path.name}/{name}", content)
    filesystem.pipe(f"/{tmp_path.name}/sub/c.parquet", as_parquet([C]))
    yield f"memory://{tmp_path.name}"
    filesystem.rm(f"/{tmp_path.name}", recursive=True)


def test_a_remote_file_folder_or_glob_is_a_list(bucket):
    assert read(f"{bucket}/b.parquet") == [B]
    assert read(bucket) == read(f"{bucket}/") == [A, B]
    assert read(f"{bucket}/**/*.parquet") == [A, B, C]
    assert read(bucket, skip=lambda url: url == f"{bucket}/a.parquet") == [B]
    assert [file.location for file in opened(f"{bucket}/*").files] == [f"{bucket}/a.parquet", f"{bucket}/b.parquet"]
    with pytest.raises(ListError, match="does not exist"):
        opened(f"{bucket}/d.parquet")


@pytest.mark.parametrize(("ranges", "lengths"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("name", ["list.txt", "list.parquet"])
def test_a_list_on_a_flaky_web_server_is_read_whole(server, tmp_path, name, ranges, lengths):
    expected = urls(12000)
    content = as_parquet(expected) if name.endswith("parquet") else "\n".join(expected).encode()
    server.files[f"/{name}?signature=a%2Fb"] = content
    server.ranges, server.lengths, server.statuses = ranges, lengths, itertools.cycle([503, 503, 200])
    url_list = opened(f"{server.url}/{name}?signature=a%2Fb")
    assert [row["url"] for row in rows_of(url_list)] == expected

    (tmp_path / name).write_bytes(content)
    (file,) = url_list.files
    assert (file.location, file.size, file.version) == (f"{server.url}/{name}", len(content), '"v1"')
    assert file.fingerprint == opened(tmp_path / name).files[0].fingerprint


def test_a_web_page_of_links_is_a_folder(server):
    server.files = {"/lists/": b'<a href="a.txt">a</a> <a href="b.txt">b</a>'}
    server.files |= {"/lists/a.txt": A.encode(), "/lists/b.txt": B.encode()}
    assert read(f"{server.url}/lists/") == [A, B]


@pytest.mark.parametrize(("status", "kind"), [(404, ListError), (403, AccessError), (503, StorageError)])
@pytest.mark.parametrize("when", ["opening", "reading"])
def test_a_lasting_error_names_the_list_but_not_its_signature(server, status, kind, when):
    server.files["/list.parquet?signature=secret"] = as_parquet([A])
    url = f"{server.url}/list.parquet?signature=secret"
    url_list = opened(url) if when == "reading" else None
    server.statuses = itertools.repeat(status)
    with pytest.raises(kind, match=r"/list\.parquet") as caught:
        rows_of(url_list or opened(url))
    assert type(caught.value) is kind
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("rows", [100, 30000, 40000], ids=["shorter", "as long", "longer"])
@pytest.mark.parametrize("place", ["web", "bucket"])
def test_a_list_that_is_replaced_while_it_is_read_gives_no_row_of_the_new_one(server, bucket, monkeypatch, place, rows):
    def put(text, version):
        server.files["/list.txt"], server.version = text.encode(), version
        fsspec.filesystem("memory").pipe(f"{bucket}/list.txt", text.encode())

    monkeypatch.setattr(RemoteFile, "read_size", 300_000)
    put("\n".join(urls(30000)), '"v1"')
    chunks = opened(f"{server.url if place == 'web' else bucket}/list.txt").chunks(0, 1000)
    found = [next(chunks)]
    put("\n".join(urls(rows)).replace("host", "HOST"), '"v2"')
    with pytest.raises(ListError, match="was replaced while it was being read"):
        found.extend(chunks)
    assert not any("HOST" in url for chunk in found for url in chunk["url"].to_pylist())


def test_a_later_file_that_is_replaced_before_its_turn_is_noticed(bucket):
    url_list = opened(bucket)
    fsspec.filesystem("memory").pipe(f"{bucket}/b.parquet", as_parquet([C]))
    with pytest.raises(ListError, match=r"b\.parquet was replaced"):
        rows_of(url_list)
