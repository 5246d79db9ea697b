import pytest

from img2shards.fetch.scheduling import constants
from tests.servers.dns import DnsServer
from tests.servers.web import WebServer


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def quick_backoff(monkeypatch):
    monkeypatch.setattr(constants, "FIRST_BACKOFF", 0.01)


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture
def other():
    with WebServer() as server:
        yield server


@pytest.fixture
def dead():
    """A port that refuses connections."""
    with WebServer() as server:
        server.stop()
        yield server


@pytest.fixture
def dns():
    with DnsServer() as server:
        yield server
