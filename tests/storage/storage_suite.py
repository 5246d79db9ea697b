"""What every place for shards must do. A subclass supplies the fixture `folder`: an empty, prepared Folder."""

import io
import os
import random

import pytest

from img2shards.folder.folder import Folder


def publish(folder, name, data, **options):
    path = folder.temporary("test")
    path.write_bytes(data)
    folder.storage.publish(path, name, **options)


class StorageSuite:
    def test_what_was_never_written_is_absent_and_no_error(self, folder):
        assert folder.storage.list("nowhere") == {}
        assert folder.storage.read("00000.tar") is None
        assert not folder.storage.exists("00000.tar")
        folder.storage.remove(["00000.tar"])
        folder.storage.recover("00000.tar")
        with pytest.raises(FileNotFoundError):
            folder.storage.open("00000.tar")

    @pytest.mark.parametrize("size", [0, 1, 300_000])
    def test_a_published_file_reads_back_whole(self, folder, size):
        data = random.Random(size).randbytes(size)
        publish(folder, "00000.tar", data)
        assert folder.storage.read("00000.tar") == data
        assert folder.storage.list()["00000.tar"] == size
        assert folder.storage.exists("00000.tar")
        with folder.storage.open("00000.tar") as file:
            assert file.read() == data

    @pytest.mark.parametrize("sequential", [True, False])
    def test_a_reader_seeks_as_a_local_file_does(self, folder, sequential):
        chance = random.Random(1)
        data = chance.randbytes(200_000)
        publish(folder, "00000.parquet", data)
        model = io.BytesIO(data)
        moves = [(-8, os.SEEK_END), (0, os.SEEK_SET), (70_000, os.SEEK_CUR), (10, os.SEEK_END)]
        moves += [(chance.randrange(len(data)), os.SEEK_SET) for _ in range(6)]
        with folder.storage.open("00000.parquet", sequential=sequential) as file:
            for move in moves:
                count = chance.randrange(1, 100_000)
                assert file.seek(*move) == model.seek(*move)
                assert file.read(count) == model.read(count)
                assert file.tell() == model.tell()

    def test_a_listing_holds_one_level_with_sizes(self, folder):
        for name in ("00000.tar", "00000.tar.bak", "a b+%20é.txt", "_img2shards/job.json"):
            publish(folder, name, b"12345")
        assert folder.storage.list() == {"00000.tar": 5, "00000.tar.bak": 5, "a b+%20é.txt": 5, "_img2shards": None}
        assert folder.storage.list("_img2shards")["job.json"] == 5

    def test_a_folder_whose_name_begins_alike_stays_apart(self, folder):
        neighbour = Folder(folder.url + "2", folder.options)
        neighbour.prepare()
        publish(neighbour, "00000.tar", b"theirs")
        assert "00000.tar" not in folder.storage.list()
        assert folder.storage.read("00000.tar") is None

    def test_a_file_is_not_taken_for_one_whose_name_it_begins(self, folder):
        publish(folder, "00000.tar.bak", b"kept")
        assert folder.storage.read("00000.tar") is None
        folder.storage.remove(["00000.tar"])
        assert folder.storage.read("00000.tar.bak") == b"kept"

    def test_another_clients_changes_show_at_once(self, folder):
        other = Folder(folder.url, folder.options)
        for data in (b"first", b"the second"):
            publish(other, "00000.tar", data)
            assert folder.storage.list()["00000.tar"] == len(data)
            assert folder.storage.read("00000.tar") == data
            with folder.storage.open("00000.tar") as file:
                assert file.read() == data
        other.storage.remove(["00000.tar"])
        assert "00000.tar" not in folder.storage.list()
        assert folder.storage.read("00000.tar") is None

    @pytest.mark.parametrize("first", [b"", b"first"])
    def test_an_exclusive_write_never_replaces_a_file(self, folder, first):
        folder.write("00000_stats.json", first, exclusive=True)
        with pytest.raises(FileExistsError):
            folder.write("00000_stats.json", b"second", exclusive=True)
        assert folder.storage.read("00000_stats.json") == first
        assert not list(folder.work.rglob("*.tmp"))

    def test_removal_takes_the_named_files_and_no_others(self, folder):
        names = [f"{number:05d}.tar" for number in range(30)]
        for name in names:
            publish(folder, name, b"x")
        folder.storage.remove(name for name in [*names[1:], "missing.tar"])
        assert folder.storage.list().keys() - {"_img2shards"} == {names[0]}

    def test_recovery_leaves_a_published_file_alone(self, folder):
        publish(folder, "00000.tar", b"whole")
        folder.storage.recover("00000.tar")
        assert folder.storage.read("00000.tar") == b"whole"
