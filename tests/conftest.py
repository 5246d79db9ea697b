import signal

import pytest
from hypothesis import settings

from tests.servers.web import WebServer

pytest_plugins = ["tests.storage.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # Under nohup, or in a script's background, these start out ignored, here and in every command that a test runs.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def server():
    with WebServer() as web:
        yield web


def pytest_make_parametrize_id(val, argname):
    # Bytes make unreadable names, and those of gzip hold the time, on which pytest-xdist's workers may disagree.
    return argname if isinstance(val, bytes) else None
