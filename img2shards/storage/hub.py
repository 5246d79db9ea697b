"""A folder of a repository on the Hugging Face Hub, which allows about 128 commits an hour, of 100 files each.

So files wait in an outbox, and a run sends them together. Until then, its reads see the outbox over the repository.
"""

import enum
import fcntl
import hashlib
import os
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote, unquote

from img2shards.errors import DamageError, ListError, StorageError, UsageError
from img2shards.storage import disk
from img2shards.storage.interface import Listing
from img2shards.storage.objects import ObjectStorage
from img2shards.storage.retry import describe, http_status

T = TypeVar("T")

SECONDS_PER_COMMIT = 45.0
"""80 commits an hour, which leaves room for each run's first and last."""
_FILES_PER_COMMIT = 100
_TIMEOUT = 120


class Change(enum.Enum):
    """If a kill leaves two changes to one name, the later one in this order counts."""

    REMOVE = ".remove"
    REPLACE = ".replace"
    CREATE = ".create"


class Outbox:
    """A folder with one file for each changed name. The processes of a machine share it, and it outlasts them."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def file(self, name: str, change: Change) -> Path:
        return self._path / (quote(name, safe="") + change.value)

    def change_to(self, name: str) -> Change | None:
        return next((change for change in reversed(Change) if self.file(name, change).exists()), None)

    def changes(self) -> dict[str, Change]:
        return {unquote(file.stem): change for change in Change for file in sorted(self._path.glob(f"*{change.value}"))}

    def add(self, name: str, change: Change, contents: Path | None = None) -> None:
        """The caller holds `lock`, as for `drop`."""
        if contents is None:
            self.file(name, change).touch()
        else:
            disk.sync(contents)
            disk.rename(contents, self.file(name, change))
        self.drop(name, keep=change)
        disk.sync(self._path)

    def drop(self, name: str, keep: Change | None = None) -> None:
        for change in Change:
            if change is not keep:
                disk.remove(self.file(name, change))

    @contextmanager
    def lock(self, name: str = "lock", mode: int = fcntl.LOCK_EX) -> Iterator[None]:
        self._path.mkdir(parents=True, exist_ok=True)
        with (self._path / name).open("a") as file:
            fcntl.flock(file, mode)
            yield

    @contextmanager
    def collecting(self, seconds: float) -> Iterator[None]:
        """Let changes wait this long. The caller sends what is left at the end."""
        with self.lock("collector", fcntl.LOCK_SH):
            with self.lock():
                (self._path / "seconds").write_text(str(seconds))
            yield

    def is_collecting(self) -> bool:
        try:
            with (self._path / "collector").open() as file, self.lock("probe"):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def is_due(self) -> bool:
        with suppress(FileNotFoundError):
            return time.time() - os.stat(self._path / "sent").st_mtime >= float((self._path / "seconds").read_text())
        return True

    def note_sent(self) -> None:
        (self._path / "sent").touch()


class HubStorage(ObjectStorage):
    most_entries = 10_000

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None, outbox: Path) -> None:
        super().__init__(url, storage_options)
        import huggingface_hub

        self._hub: Any = huggingface_hub
        self._api = self._hub.HfApi(endpoint=self._filesystem.endpoint, token=self._filesystem.token)
        self._outbox = Outbox(outbox)

    def list(self, folder: str = "") -> Listing:
        # The outbox first: a file leaves it only once the repository has it.
        prefix, waiting, removed = folder and f"{folder}/", Listing(), set()
        for name, change in self._outbox.changes().items() if self._outbox.is_collecting() else ():
            if name.startswith(prefix):
                entry, below, _ = name.removeprefix(prefix).partition("/")
                if change is Change.REMOVE:
                    removed.add(name.removeprefix(prefix))
                    continue
                with suppress(FileNotFoundError):
                    waiting[entry] = None if below else self._outbox.file(name, change).stat().st_size
        return {name: size for name, size in super().list(folder).items() if name not in removed} | waiting

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        if (file := self._open_waiting(path)) is not None:
            with file:
                return file.read() if end is None else os.pread(file.fileno(), end - (start or 0), start or 0)
        # The Hub's fsspec file system would list the whole folder first, to learn the file's size.
        headers = self._hub.utils.build_hf_headers(token=self._api.token)
        headers |= {} if end is None else {"Range": f"bytes={start}-{end - 1}"}
        reply = self._hub.get_session().get(self._url(path), headers=headers)
        self._hub.utils.hf_raise_for_status(reply)
        return bytes(reply.content)

    def publish(self, finished: Path, name: str, *, exclusive: bool = False) -> None:
        if exclusive and self.exists(name):
            raise FileExistsError(name)
        with self._outbox.lock():
            is_new = exclusive and self._outbox.change_to(name) is not Change.REMOVE
            self._outbox.add(name, Change.CREATE if is_new else Change.REPLACE, finished)

    def remove(self, names: Iterable[str]) -> None:
        with self._outbox.lock():
            for name in names:
                self._outbox.add(name, Change.REMOVE)

    def flush(self) -> None:
        with self._outbox.lock():
            collecting = self._outbox.is_collecting()
            if not collecting or self._outbox.is_due():
                # With no run to collect for them, as on a Ray node, writers of shards take turns at the repository.
                self._send(take_turns=not collecting and Change.CREATE in self._outbox.changes().values())

    @contextmanager
    def batch(self, writers: int) -> Iterator[bool]:
        try:
            self._request("write", "", lambda: self._api.auth_check(**self._repository, write=True))
        except FileNotFoundError as error:
            raise UsageError(f"Cannot write {self.location}: {error}. Create the repository first.") from error
        with self._outbox.collecting(SECONDS_PER_COMMIT * writers):
            try:
                yield True
            except (DamageError, ListError):
                # The same command would not get further, so what it has done must not wait for it.
                self._send_rest()
                raise
            self._send_rest()

    @cached_property
    def _place(self) -> Any:
        return self._filesystem.resolve_path(self._root)

    @property
    def _repository(self) -> dict[str, str]:
        return {"repo_id": self._place.repo_id, "repo_type": self._place.repo_type}

    @property
    def _branch(self) -> dict[str, str]:
        return self._repository | {"revision": self._place.revision}

    def _path(self, name: str) -> str:
        return f"{self._place.path_in_repo}/{name}".strip("/")

    def _url(self, name: str) -> str:
        return str(self._hub.hf_hub_url(filename=self._path(name), endpoint=self._api.endpoint, **self._branch))

    def _open_waiting(self, name: str) -> BinaryIO | None:
        if (change := self._outbox.change_to(name)) and self._outbox.is_collecting():
            if change is Change.REMOVE:
                raise FileNotFoundError(name)
            with suppress(FileNotFoundError):  # It has just been sent.
                return self._outbox.file(name, change).open("rb")
        return None

    def _list(self, folder: str) -> Listing:
        tree = self._request(
            "list", folder, lambda: [*self._api.list_repo_tree(path_in_repo=self._path(folder), **self._branch)]
        )
        return {entry.path.rpartition("/")[2]: getattr(entry, "size", None) for entry in tree}

    def _size(self, name: str) -> int:
        if (file := self._open_waiting(name)) is not None:
            with file:
                return file.seek(0, os.SEEK_END)
        return int(self._request("read", name, lambda: self._api.get_hf_file_metadata(url=self._url(name))).size)

    def _send_rest(self) -> None:
        with self._outbox.lock():
            self._send(take_turns=False)

    def _send(self, *, take_turns: bool) -> None:
        """Commit everything in the outbox. A shard that another writer has created meanwhile is dropped."""
        taken: set[str] = set()
        for changes in _commits(self._outbox.changes()):
            try:
                additions = self._request("write", "", partial(self._upload_files, changes))
                commit = partial(self._commit, changes, additions, take_turns)
                while (lost := self._request("write", "", commit)) is None:
                    time.sleep(random.random())
            except StorageError as error:
                raise StorageError(f"{error} The files wait in --work_dir.") from error
            taken |= lost
            for name in changes:
                self._outbox.drop(name)
            self._outbox.note_sent()
        if taken:
            raise FileExistsError(f"another run has written {self.location}/{min(taken)}")

    def _upload_files(self, changes: dict[str, Change]) -> dict[str, Any]:
        additions = {
            name: self._hub.CommitOperationAdd(self._path(name), self._outbox.file(name, change))
            for name, change in changes.items()
            if change is not Change.REMOVE
        }
        had_bars = not self._hub.utils.are_progress_bars_disabled()
        self._hub.utils.disable_progress_bars()  # They would run through ours.
        try:
            self._api.preupload_lfs_files(additions=additions.values(), free_memory=False, **self._branch)
        finally:
            if had_bars:
                self._hub.utils.enable_progress_bars()
        return additions

    def _commit(self, changes: dict[str, Change], additions: dict[str, Any], take_turns: bool) -> set[str] | None:
        """Give the names that were to be created but are somebody else's, or None if another commit came first."""
        head = self._api.repo_info(timeout=_TIMEOUT, **self._branch)
        if take_turns:
            time.sleep(
                min(max(0, head.last_modified.timestamp() + SECONDS_PER_COMMIT - time.time()), SECONDS_PER_COMMIT)
            )
        names = {self._path(name): name for name in changes}
        present = {names[entry.path]: entry for entry in self._api.get_paths_info(paths=[*names], **self._branch)}
        same = {name for name in additions.keys() & present.keys() if _holds(present[name], additions[name])}
        taken = {name for name in present.keys() - same if changes[name] is Change.CREATE}
        lost_stems = {_stem(name) for name in taken}
        operations = [
            additions.get(name) or self._hub.CommitOperationDelete(self._path(name))
            for name in changes
            if (name in additions or name in present) and name not in same and _stem(name) not in lost_stems
        ]
        try:
            if operations:
                message = f"Update {len(operations):,} files with img2shards"
                self._api.create_commit(
                    operations=operations, commit_message=message, parent_commit=head.sha, **self._branch
                )
        except self._hub.errors.HfHubHTTPError as error:
            if http_status(error) == 412:
                return None
            if http_status(error) == 400:
                raise UsageError(f"The Hub refused a commit to {self.location}: {describe(error)}.") from error
            raise
        return taken

    def _request(self, verb: str, name: str, call: Callable[[], T]) -> T:
        def with_plain_errors() -> T:
            # The client's default is to wait for ever.
            if (session := self._hub.get_session()).timeout.read is None:
                session.timeout = _TIMEOUT
            try:
                return call()
            except self._hub.errors.EntryNotFoundError as error:
                raise FileNotFoundError(describe(error)) from None

        return super()._request(verb, name, with_plain_errors)


def _stem(name: str) -> str:
    return match[0] if (match := re.match(r"\d+", name)) else name


def _commits(changes: dict[str, Change]) -> list[dict[str, Change]]:
    """Divide changes among commits, so that the repository is a sound folder after each.

    The files of a shard stay together. job.json precedes the shards that it describes, and the indexes follow them.
    """
    groups: defaultdict[str, dict[str, Change]] = defaultdict(dict)
    for name, change in changes.items():
        groups[_stem(name)][name] = change

    def turn(stem: str) -> tuple[bool, bool, bool]:
        return set(groups[stem].values()) != {Change.REMOVE}, not stem.startswith("_"), not stem.isdecimal()

    commits: list[dict[str, Change]] = []
    for stem in sorted(groups, key=turn):
        if not commits or len(commits[-1]) + len(groups[stem]) > _FILES_PER_COMMIT:
            commits.append({})
        commits[-1] |= groups[stem]
    return commits


def _holds(entry: Any, addition: Any) -> bool:
    """Whether the repository's file has these very bytes, as after a commit whose reply was lost."""
    with open(addition.path_or_fileobj, "rb") as file:
        if entry.lfs:
            return bool(hashlib.file_digest(file, "sha256").hexdigest() == entry.lfs.sha256)
        data = file.read()
    return bool(hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest() == entry.blob_id)
