"""The storage suite on local disk, and through fsspec's generic calls. tests/slow/test_s3.py runs it on S3."""

import fsspec
import pytest

from img2shards.folder.folder import Folder
from img2shards.options.job import StorageOptions
from tests.storage.storage_suite import StorageSuite


class TestLocalDisk(StorageSuite):
    @pytest.fixture
    def folder(self, tmp_path):
        folder = Folder(tmp_path / "out")
        folder.prepare()
        return folder


class TestAnotherFsspecBackEnd(StorageSuite):
    @pytest.fixture
    def folder(self, tmp_path):
        options = {"path": str(tmp_path), "fs": fsspec.filesystem("file")}
        folder = Folder("dir://out", StorageOptions(options, work_dir=str(tmp_path / "work")))
        folder.prepare()
        assert folder.root is None
        return folder
