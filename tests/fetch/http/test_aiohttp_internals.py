"""If one of these fails after an upgrade of aiohttp, img2shards/fetch/http/aiohttp_internals.py must follow it."""

import re
from pathlib import Path

import aiohttp
import pytest

import img2shards
from img2shards.errors import UsageError
from img2shards.fetch.http.aiohttp_internals import check_aiohttp
from img2shards.fetch.http.connector import Connector
from tests.fetch.driver import BODY, Driver, fetch, reasons, run
from tests.servers.web import WebServer, raw


def test_this_aiohttp_has_every_private_part_that_we_use():
    check_aiohttp()


def test_an_aiohttp_that_lacks_one_is_refused_by_name(monkeypatch):
    monkeypatch.delattr(aiohttp.TCPConnector, "_get_ssl_context")
    monkeypatch.setattr(aiohttp.ClientSession, "__init__", lambda self: None)
    with pytest.raises(UsageError, match=r"_get_ssl_context, ClientSession._retry_connection.*pip install"):
        check_aiohttp()


def test_aiohttp_still_calls_each_of_our_overrides(monkeypatch):
    hooks, called = {"may_reuse", "released", "tls_context", "open_tls"}, set()
    for name in hooks:

        def spy(*args, name=name, real=getattr(Connector, name)):  # noqa: B008
            called.add(name)
            return real(*args)

        monkeypatch.setattr(Connector, name, spy)
    with WebServer(tls=True) as server:
        assert fetch([server.add("/a", BODY)], ignore_ssl_certificate=True) == [BODY]
    assert called == hooks


def test_a_dropped_idle_connection_leaves_the_pool_of_aiohttp(web):
    async def main():
        async with Driver() as driver:
            await driver.fetch([web.add("/a", BODY)])
            connector = driver.fetcher._requester.requests.connector
            before = len(connector._conns)
            connector.close_idle()
            return before, len(connector._conns)

    assert run(main()) == (1, 0)


def test_aiohttp_does_not_resend_a_dropped_request(web):
    assert reasons(fetch([web.add("/a", BODY), web.route("/drop", raw(b""))], retries=0)) == ["ok", "disconnected"]
    assert web.count("/drop") == 1


def test_no_other_file_imports_the_inner_modules_of_aiohttp():
    inner = re.compile(r"aiohttp\.(client_proto|client_reqrep)")
    files = Path(img2shards.__file__).parent.rglob("*.py")
    assert [path.name for path in files if inner.search(path.read_text())] == ["aiohttp_internals.py"]
