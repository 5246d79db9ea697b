"""What goes wrong on this machine stops the run, and never becomes a row's failure."""

import errno
import fcntl
import os
import ssl
import subprocess
from types import SimpleNamespace

import pytest
from aiohttp import client_proto

from img2shards.errors import AccessError, StorageError, UsageError
from img2shards.fetch import body, local
from img2shards.fetch.http import client, tls
from img2shards.records import Failure
from tests.fetch.driver import BODY, fetch, reasons
from tests.servers.web import WebServer, raw


def raising(error):
    def call(*args, **named):
        raise error

    return call


@pytest.fixture
def secure(monkeypatch, tmp_path):
    """A TLS server, on a machine that trusts nobody."""
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    paths = ssl.get_default_verify_paths()._replace(cafile=None)
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    with WebServer(tls=True) as server:
        server.add("/a", BODY)
        yield server


def test_an_empty_trust_store_stops_the_run_once_it_is_needed(secure, web):
    assert fetch([web.add("/a", BODY)]) == [BODY]
    assert fetch([secure.url("/a")], ignore_ssl_certificate=True) == [BODY]
    with pytest.raises(UsageError, match="trusts no certificate authority"):
        fetch([secure.url("/a")])


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_each_variable_adds_its_authorities(secure, monkeypatch, variable):
    with WebServer(tls=True) as second:
        for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
            monkeypatch.setenv(name, (secure if name == variable else second).ca_file)
        assert fetch([secure.url("/a"), second.add("/a", BODY)]) == [BODY] * 2


@pytest.mark.parametrize("variable", ["SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"])
def test_a_folder_of_authorities_is_a_trust_store(secure, monkeypatch, tmp_path, variable):
    (folder := tmp_path / "authorities").mkdir()
    name = subprocess.check_output(["openssl", "x509", "-noout", "-hash", "-in", secure.ca_file], text=True).strip()
    (folder / f"{name}.0").symlink_to(secure.ca_file)
    monkeypatch.setenv(variable, str(folder))
    assert fetch([secure.url("/a")]) == [BODY]


def test_a_trust_store_that_cannot_be_opened_for_want_of_descriptors_is_read_again(secure, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", secure.ca_file)
    load, faults = tls._load, [OSError(errno.EMFILE, "Too many open files")]

    def load_at_the_second_try(*args):
        if faults:
            raise faults.pop()
        load(*args)

    monkeypatch.setattr(tls, "_load", load_at_the_second_try)
    assert fetch([secure.url("/a")], retries=0) == [BODY]
    assert not faults


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
def test_a_failing_disk_under_a_local_file_stops_the_run(tmp_path, monkeypatch, number):
    (path := tmp_path / "a.jpg").write_bytes(BODY)
    monkeypatch.setattr(local, "open", raising(OSError(number, os.strerror(number))), raising=False)
    with pytest.raises(StorageError, match=f"a.jpg: {os.strerror(number)}"):
        fetch([str(path)], allow_local_files=True)


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("source", ["file", "web", "data"])
def test_a_body_that_cannot_be_put_on_disk_stops_the_run(web, tmp_path, monkeypatch, source, number):
    (path := tmp_path / "a.jpg").write_bytes(BODY)
    monkeypatch.setattr(body, "_HUGE", 10)
    monkeypatch.setattr(body, "_LARGE", 10)
    monkeypatch.setattr(body.tempfile, "TemporaryFile", raising(OSError(number, os.strerror(number))))
    urls = {"file": str(path), "web": web.add("/a", BODY), "data": "data:," + "a" * 100}
    with pytest.raises((AccessError, StorageError), match=os.strerror(number)):
        fetch([urls[source]], allow_local_files=True)


def test_a_rate_limit_that_cannot_be_locked_stops_the_run(web, monkeypatch):
    charge = client.Client._charge

    def charge_without_locks(*args):
        with monkeypatch.context() as patch:
            patch.setattr(fcntl, "lockf", raising(OSError(errno.ENOLCK, "No locks available")))
            return charge(*args)

    monkeypatch.setattr(client.Client, "_charge", charge_without_locks)
    with pytest.raises(StorageError, match="No locks"):
        fetch([web.add("/a", BODY)], max_bandwidth=10**9)


def test_a_value_error_is_a_bug_in_our_code_and_a_bad_reply_in_a_library(web, monkeypatch):
    too_many_digits = raw(b"HTTP/1.1 200 OK\r\nContent-Length: " + b"0" * 5000 + b"1\r\n\r\nx")
    assert reasons(fetch([web.route("/a", too_many_digits)])) == ["bad_response"]
    monkeypatch.setattr(client.failures, "for_status", lambda status: Failure("no such reason", ""))
    with pytest.raises(ValueError, match="no such reason"):
        fetch([web.url("/missing")])


def test_a_parser_that_runs_out_of_memory_stops_the_run(web, monkeypatch):
    parser = SimpleNamespace(feed_data=raising(MemoryError()), feed_eof=lambda: None)
    monkeypatch.setattr(client_proto, "HttpResponseParser", lambda *args, **named: parser)
    with pytest.raises(MemoryError):
        fetch([web.add("/a", BODY)])
