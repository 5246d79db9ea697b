import asyncio
import functools
import time
from email.utils import formatdate
from unittest.mock import Mock

import aiohttp
import aioresponses.core
import pytest
from aioresponses import aioresponses as mocked_responses

from img2shards.storage.retry import asked_wait
from tests.fetch.driver import fetch, reasons

URL = "http://images.test/a.jpg"


@pytest.fixture
def mocked(monkeypatch, quick_backoff):
    # aioresponses 0.7.9 predates this argument of aiohttp 3.14.
    response = functools.partial(aiohttp.ClientResponse, stream_writer=Mock(output_size=0))
    monkeypatch.setattr(aioresponses.core, "ClientResponse", response)
    with mocked_responses() as responses:
        yield responses


def asked(mocked) -> int:
    return sum(len(calls) for (method, _), calls in mocked.requests.items() if method == "GET")


@pytest.mark.parametrize(
    ("status", "reason", "requests"),
    [
        (400, "http_4xx", 1),
        (401, "http_401", 1),
        (403, "http_403", 1),
        (404, "http_404", 1),
        (410, "http_410", 1),
        (408, "http_408", 3),
        (429, "rate_limited", 3),
        (500, "http_500", 3),
        (502, "http_502", 3),
        (503, "http_503", 3),
        (504, "http_504", 3),
        (522, "http_5xx", 3),
    ],
)
def test_only_a_transient_status_is_asked_for_again(mocked, status, reason, requests):
    mocked.get(URL, status=status, repeat=True)
    assert reasons(fetch([URL])) == [reason]
    assert asked(mocked) == requests


@pytest.mark.parametrize(
    "first", [{"status": 503}, {"exception": aiohttp.ServerDisconnectedError()}, {"timeout": True}]
)
@pytest.mark.parametrize("allowed", [0, 1])
def test_a_transient_failure_is_mended_by_a_retry_if_one_is_allowed(mocked, first, allowed):
    mocked.get(URL, **first)
    mocked.get(URL, body=b"image")
    assert (fetch([URL], retries=allowed) == [b"image"]) == bool(allowed)
    assert asked(mocked) == 1 + allowed


def test_a_retry_starts_again_from_the_lists_url(mocked):
    for signature, status in (("old", 500), ("new", 200)):
        mocked.get(URL, status=302, headers={"Location": f"/b?{signature}=1"})
        mocked.get(f"http://images.test/b?{signature}=1", status=status, body=b"image")
    assert fetch([URL]) == [b"image"]


def test_a_row_that_alone_is_told_to_wait_a_day_is_given_up(mocked):
    mocked.get(URL, status=500, headers={"Retry-After": "86400"}, repeat=True)
    assert reasons(fetch([URL], retries=10)) == ["http_500"]
    assert asked(mocked) == 1


def test_retry_after_is_read_in_both_forms():
    assert asked_wait({"Retry-After": "12"}) == 12
    assert asked_wait({"Retry-After": formatdate(1060, usegmt=True), "Date": formatdate(1000, usegmt=True)}) == 60
    assert 900 < asked_wait({"Retry-After": formatdate(time.time() + 1000, usegmt=True)}) <= 1000
    assert asked_wait({"Retry-After": formatdate(0, usegmt=True)}) == 0
    assert [asked_wait({"Retry-After": text}) for text in ("", "soon", "-1", "nan", "²")] == [0] * 5


def test_a_row_in_backoff_holds_no_slot(mocked):
    order = []

    async def note(url, **_):
        order.append(url.path)
        await asyncio.sleep(0)

    mocked.get(URL, status=500, headers={"Retry-After": "0.5"}, repeat=True, callback=note)
    mocked.get("http://images.test/b.jpg", body=b"image", repeat=True, callback=note)
    fetch([URL, "http://images.test/b.jpg"], thread_count=1, retries=1)
    assert order[:3] == ["/a.jpg", "/b.jpg", "/a.jpg"]
