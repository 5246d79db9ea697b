"""Stand-ins for the storage layer, which the tests of the layers above use too."""

import os
from collections import Counter
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from img2shards.storage import retry


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0)


@pytest.fixture
def store():
    """The local disk as an object store, store://PATH. `tamper(name, data)` may change or fail each read."""
    state = SimpleNamespace(tamper=lambda name, data: data, bytes_read=Counter())

    class Store(LocalFileSystem):
        protocol = "store"
        cachable = False

        def __init__(self, **options):
            super().__init__()
            self.owner = os.getpid()

        @classmethod
        def _strip_protocol(cls, path):
            return LocalFileSystem._strip_protocol(path.removeprefix("store://"))

        def cat_file(self, path, start=None, end=None, **options):
            # As a real client does in a forked child.
            data = super().cat_file(path, start, end) if self.owner == os.getpid() else b""
            state.bytes_read[os.path.basename(path)] += len(data)
            return state.tamper(os.path.basename(path), data)

    fsspec.register_implementation("store", Store, clobber=True)
    return state
