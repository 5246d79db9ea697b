import os

import pytest

from img2shards.fetch.policy.url_rules import read_domains
from img2shards.options.side_files import read_values
from tests.running import run

SPELLINGS = {
    "plain": "a.test\nbücher.test\n",
    "comments": "# never\r\n\r\n a.test # this one\r\nbücher.test",
    "a spreadsheet's export": '"Domain",,\r\n"a.test",,\r\n,,\r\nbücher.test;;\r\n',
    "old Mac line ends": "a.test\rbücher.test\r",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "windows-1252"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_of_domains_means_the_same_however_it_was_saved(tmp_path, encoding, spelling):
    (path := tmp_path / "domains.txt").write_bytes(SPELLINGS[spelling].encode(encoding))
    assert read_domains(str(path)) == {"a.test", "xn--bcher-kva.test"}


def test_only_the_first_value_can_be_a_header_and_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "values").write_text("\nhost\nhost\n")
    assert list(read_values("flag", "~/values", ["host"])) == [(3, "host")]


@pytest.mark.parametrize("flag", ["blocked_domains", "placeholder_hashes"])
@pytest.mark.parametrize("path", ["/dev/stdin", "fifo"])
def test_a_pipe_is_refused_since_workers_would_find_it_empty(tmp_path, server, flag, path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "list.txt").write_text(server.add("/a", b"image"))
    done = run("list.txt", **{flag: path}, stdin="127.0.0.1\n", cwd=tmp_path, expect=2)
    assert "not a regular file" in done.text
    assert server.requests == []
