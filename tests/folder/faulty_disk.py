"""Fail the Nth storage call, and model what a power cut then leaves: only what was synced."""

import errno
import os
import shutil

from img2shards.storage import disk


class Crash(BaseException):
    pass


class FaultyDisk:
    """`fault` is "error" (one ENOSPC), "crash" (unsynced bytes are lost) or "crash and names" (so are names)."""

    def __init__(self, root, monkeypatch, fail_at=None, fault="error"):
        self.root, self.calls, self.fired = root, [], False
        self._fail_at, self._fault = fail_at, fault
        self._durable = {}
        self._pinned = []
        self._remember(root, deep=True)
        write, rename, remove = disk.write, disk.rename, disk.remove

        def torn_write(descriptor, *parts):
            data = b"".join(parts)
            self._step(
                "write", os.readlink(f"/proc/self/fd/{descriptor}"), lambda: write(descriptor, data[: len(data) // 2])
            )
            write(descriptor, data)

        def checked_remove(path):
            if path.exists():
                self._step("remove", path)
                remove(path)

        monkeypatch.setattr(disk, "write", torn_write)
        monkeypatch.setattr(disk, "sync", lambda path: (self._step("sync", path), self._remember(path)))
        monkeypatch.setattr(disk, "sync_tree", lambda path: (self._step("sync", path), self._remember(path, deep=True)))
        monkeypatch.setattr(disk, "rename", lambda old, new: (self._step("rename", new, source=old), rename(old, new)))
        monkeypatch.setattr(disk, "remove", checked_remove)

    def _step(self, verb, path, partly=lambda: None, source=None):
        if self.fired and self._fault != "error":
            raise Crash
        self.calls.append((verb, *(os.path.relpath(each, self.root) for each in (source, path) if each)))
        if len(self.calls) == self._fail_at:
            self.fired = True
            partly()
            raise OSError(errno.ENOSPC, "No space left on device") if self._fault == "error" else Crash

    def _identity(self, path):
        # An open descriptor keeps the inode's number from being used again.
        self._pinned.append(os.open(path, os.O_RDONLY))
        return os.fstat(self._pinned[-1]).st_ino, path.is_dir()

    def _remember(self, path, deep=False):
        if path.is_file():
            self._durable[self._identity(path)] = path.read_bytes()
            return
        self._durable[self._identity(path)] = {child.name: self._identity(child) for child in path.iterdir()}
        for child in path.iterdir() if deep else ():
            self._remember(child, deep=True)

    def _restore(self, path, identity):
        if not identity[1]:
            path.write_bytes(self._durable.get(identity, b""))
            return
        path.mkdir()
        for name, child in self._durable.get(identity, {}).items():
            self._restore(path / name, child)

    def power_on(self):
        if self.fired and self._fault != "error":
            if self._fault == "crash":
                for folder in (self.root, *(path for path in self.root.rglob("*") if path.is_dir())):
                    self._remember(folder)
            identity = self._identity(self.root)
            shutil.rmtree(self.root)
            self._restore(self.root, identity)
        for descriptor in self._pinned:
            os.close(descriptor)
