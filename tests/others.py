"""Hold a folder as another command would, for as long as a test needs."""

from img2shards.folder import locks
from img2shards.folder.folder import Folder


def another_run(path, command, rank=0, world_size=1):
    (folder := Folder(path)).prepare()
    return locks.run_lock(folder, command, rank, world_size)


def another_reader(path):
    return locks.reading(Folder(path))


def another_rewrite(path):
    return locks.rewriting(Folder(path))
