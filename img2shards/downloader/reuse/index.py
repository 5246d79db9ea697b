"""Find an old folder's samples by URL, with an index on disk, so that memory does not grow with the folder."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from img2shards.downloader.reuse.old_folder import OldFolder, open_old_folder
from img2shards.errors import DamageError, StorageError
from img2shards.execution.engine import Engine
from img2shards.folder.shard.open_shard import ShardTask
from img2shards.folder.shard.rows import unpack_rows
from img2shards.formats.parquet import LOCATION_COLUMNS, read_metadata
from img2shards.formats.samples import Entry, ignore_damage
from img2shards.options.settings import Settings
from img2shards.records import URL
from img2shards.storage.disk import storage_errors
from img2shards.threads import ordered_map

_CACHE_KIB = 16_000
_REMOTE_THREADS = 8


@dataclass(frozen=True)
class ReusingTask(ShardTask):
    found: dict[int, tuple[int, Entry]] = field(default_factory=dict)
    """For each row whose URL the old folder has, the shard there and the sample's place in it."""


def _number(url: str) -> int:
    """Two URLs may share it. The worker compares the sample's own."""
    return int.from_bytes(hashlib.blake2b(url.encode(), digest_size=8).digest(), signed=True)


@contextmanager
def _disk_errors(place: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StorageError(
            f"Cannot keep the index for --reuse in {place}: {error}. Make room, or move it with --work_dir."
        ) from error


@contextmanager
def finding_old_samples(
    location: str, settings: Settings, engine: Engine
) -> Iterator[tuple[OldFolder, Callable[[ShardTask], ShardTask]]]:
    """Index the old folder. Give it, and a function that adds to a task what the folder has for it."""
    old, inventory = open_old_folder(location, settings)
    with closing(UrlIndex(old, engine.folder.spools)) as index:
        index.fill(inventory.marked, engine)
        del inventory
        engine.notice(f"{old.folder.name} has {index.samples:,} samples to reuse.")
        if old.obstacles:
            engine.notice(f"Only the originals among them will do, since {'; '.join(old.obstacles)}.")
        elif old.assumed:
            engine.notice("They record no settings. Their quality and their resizing filter are assumed to be right.")
        yield old, index.with_found


class UrlIndex:
    """Its files have no names, so nothing is left of them however the run ends. One thread may use it at a time."""

    def __init__(self, old: OldFolder, place: Path) -> None:
        self._old, self._place = old, place
        self._scanned: set[int] = set()
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self.samples = 0
        # By default the files would go to the temp folder, which is often small, or in memory.
        quoted = os.fsencode(place).decode(errors="replace").replace("'", "''")
        with _disk_errors(place):
            self._database.executescript(f"""
                PRAGMA temp_store_directory = '{quoted}'; PRAGMA temp_store = FILE;
                PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KIB};
                CREATE TABLE samples (url, shard, key, row, crc, offset, size);
                CREATE TABLE ranges (shard, key, offset, size, PRIMARY KEY (shard, key)) WITHOUT ROWID;
                BEGIN;
            """)

    def close(self) -> None:
        self._database.close()
        # That folder is a setting of the whole process.
        with closing(sqlite3.connect(":memory:")) as other:
            other.execute("PRAGMA temp_store_directory = ''")

    def fill(self, shards: list[int], engine: Engine) -> None:
        with _disk_errors(self._place), storage_errors(self._old.folder.name):
            self._fill(shards, engine)

    def with_found(self, task: ShardTask) -> ReusingTask:
        found, query = {}, "SELECT shard, key, row, crc, offset, size FROM samples WHERE url = ? LIMIT 1"
        with _disk_errors(self._place), storage_errors(self._old.folder.name):
            for index, url in enumerate(unpack_rows(task.rows)[URL].to_pylist()):
                if url and (hit := self._database.execute(query, (_number(url),)).fetchone()):
                    found[index] = hit[0], self._with_range(hit[0], Entry(*hit[1:]))
        return ReusingTask(**vars(task), found=found)

    def _fill(self, shards: list[int], engine: Engine) -> None:
        unreadable, threads = 0, 1 if self._old.folder.root else _REMOTE_THREADS
        for done, records in enumerate(ordered_map(self._records, shards, threads), 1):
            self._database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?)", records or ())
            self.samples += len(records or ())
            unreadable += records is None
            engine.observer.count("Indexing", done, len(shards))
        if unreadable:
            engine.notice(f"--reuse passes over {unreadable:,} of the old shards, whose metadata is damaged or lost.")
        # The sort may take minutes, and within one call no signal would be handled.
        with ThreadPoolExecutor(1) as sorter:
            try:
                sorter.submit(self._database.execute, "CREATE INDEX by_url ON samples (url)").result()
            except BaseException:
                self._database.interrupt()
                raise

    def _records(self, shard: int) -> list[tuple[Any, ...]] | None:
        names = (URL, "status", "key", *LOCATION_COLUMNS)
        try:
            table = read_metadata(self._old.folder.storage, self._old.job.naming.stem(shard), names)
        except (DamageError, FileNotFoundError):
            return None
        columns = (table[name].to_pylist() if name in table.column_names else [None] * len(table) for name in names)
        return [
            (_number(url.strip()), shard, key, row, *location)
            for row, (url, status, key, *location) in enumerate(zip(*columns, strict=True))
            if status == "success" and isinstance(url, str)
        ]

    def _with_range(self, shard: int, entry: Entry) -> Entry:
        """img2dataset records no byte ranges, so each of its files is read through once, when first needed."""
        job = self._old.job
        if entry.offset is not None or not job.format.has_ranges:
            return entry
        if shard not in self._scanned:
            self._scanned.add(shard)
            with suppress(FileNotFoundError):
                samples = job.format.read(self._old.folder.storage, job.naming.stem(shard), ignore_damage)
                ranges = [(shard, stored.key, stored.offset, stored.size) for stored in samples]
                self._database.executemany("INSERT OR IGNORE INTO ranges VALUES (?, ?, ?, ?)", ranges)
        query = "SELECT offset, size FROM ranges WHERE shard = ? AND key = ?"
        offset, size = self._database.execute(query, (shard, entry.key)).fetchone() or (0, 0)
        return entry._replace(offset=offset, size=size)
