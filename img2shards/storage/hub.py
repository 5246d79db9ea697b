"""A folder of a repository on the Hugging Face Hub, which allows about 128 commits an hour.

So files wait in an outbox, and a run sends them together. Until then, its reads see the outbox over the repository.
"""

import hashlib
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from img2shards.errors import DamageError, ListError, StorageError, UsageError
from img2shards.storage import remote
from img2shards.storage.client_errors import describe, http_status
from img2shards.storage.interface import Listing, Storage
from img2shards.storage.objects import ObjectStorage
from img2shards.storage.outbox import Change, Outbox

T = TypeVar("T")

SECONDS_PER_COMMIT = 45.0
"""80 commits an hour, which leaves room for each run's first and last."""
_TIMEOUT = 120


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

    def exists(self, name: str) -> bool:
        change = self._waiting(name)
        return super().exists(name) if change is None else change is not Change.REMOVE

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            if (file := self._open_waiting(name)) is None:
                return self._request("read", name, lambda: self.cat_file(name))
            with file:
                return file.read()
        return None

    def open(self, name: str, *, sequential: bool = True) -> BinaryIO:
        return self._open_waiting(name) or remote.open_object(
            self, name, self._size(name), f"{self.location}/{name}", 8 << 20 if sequential else 64 << 10
        )

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        if self._waiting(name) is not None:
            return Storage.read_range(self, name, start, stop)
        return self._request("read", name, lambda: remote.whole_range(self, name, start, stop))

    def cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """The Hub's fsspec file system would list the whole folder first, to learn the file's size."""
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

    def _waiting(self, name: str) -> Change | None:
        change = self._outbox.change_to(name)
        return change if change and self._outbox.is_collecting() else None

    def _open_waiting(self, name: str) -> BinaryIO | None:
        if (change := self._waiting(name)) is Change.REMOVE:
            raise FileNotFoundError(name)
        with suppress(FileNotFoundError):  # It has just been sent.
            return None if change is None else self._outbox.file(name, change).open("rb")
        return None

    def _list(self, folder: str) -> Listing:
        tree = self._request(
            "list", folder, lambda: [*self._api.list_repo_tree(path_in_repo=self._path(folder), **self._branch)]
        )
        return {entry.path.rpartition("/")[2]: getattr(entry, "size", None) for entry in tree}

    def _size(self, name: str) -> int:
        return int(self._request("read", name, lambda: self._api.get_hf_file_metadata(url=self._url(name))).size)

    def _send_rest(self) -> None:
        with self._outbox.lock():
            self._send(take_turns=False)

    def _send(self, *, take_turns: bool) -> None:
        """Commit everything in the outbox at once. A shard that another writer has created meanwhile is dropped."""
        changes = self._outbox.changes()
        if not changes:
            return
        additions = self._request("write", "", lambda: self._upload_files(changes))
        while (taken := self._request("write", "", lambda: self._commit(changes, additions, take_turns))) is None:
            time.sleep(random.random())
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
        present = {
            names[entry.path]: entry
            for start in range(0, len(names), 500)  # The Hub takes a limited number in one request.
            for entry in self._api.get_paths_info(paths=[*names][start : start + 500], **self._branch)
        }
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
            status, text = http_status(error), f"The Hub refused a commit to {self.location}: {describe(error)}."
            if status == 412:
                return None
            if status == 429:  # Its limit is by the hour, so quick retries would only use it up.
                raise StorageError(f"{text} The files wait in --work_dir.") from error
            if status == 400:
                raise UsageError(text) from error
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


def _holds(entry: Any, addition: Any) -> bool:
    """Whether the repository's file has these very bytes, as after a commit whose reply was lost."""
    with open(addition.path_or_fileobj, "rb") as file:
        if entry.lfs:
            return bool(hashlib.file_digest(file, "sha256").hexdigest() == entry.lfs.sha256)
        data = file.read()
    return bool(hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest() == entry.blob_id)
