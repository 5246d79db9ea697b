"""Take images from an earlier download, by URL: open that folder, and find the samples for each shard.

The workers read and judge them, in worker/reuse.py.
"""

import hashlib
import itertools
import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from img2shards.dataset.read.entries import computed_hash
from img2shards.dataset.read.manifest import require_images
from img2shards.downloader.hashes import Hasher
from img2shards.errors import DamageError, MismatchError, OptionError, StorageError, UsageError
from img2shards.execution.engine import Engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, Shard
from img2shards.folder.job.record import Job
from img2shards.folder.locks import reading
from img2shards.folder.shard.rows import unpack_rows
from img2shards.folder.shard.soundness import read_redirects
from img2shards.folder.shard.task import ShardTask
from img2shards.folder.takedowns import add_takedowns, read_takedowns
from img2shards.formats.parquet import LOCATION_COLUMNS, read_metadata
from img2shards.formats.samples import Entry, StoredSample, ignore_damage
from img2shards.images.padding import is_padded
from img2shards.images.resizer import plan_resize
from img2shards.machine import ordered_map
from img2shards.options.fetch import FetchOptions
from img2shards.options.images import ImageOptions
from img2shards.options.job import HashOptions
from img2shards.options.settings import pick, shaping
from img2shards.records import URL, stored_url
from img2shards.storage.disk import storage_errors

_CHECKED_BY_SAMPLE = ("min_image_size", "max_image_area", "max_aspect_ratio", "extract_exif", "measure")
_SAMPLES_TO_TRY = 100
_CACHE_KIB = 16_000
_REMOTE_THREADS = 8
_UPRIGHT = "Horizontal (normal)"


@dataclass(frozen=True)
class OldFolder:
    folder: Folder
    job: Job
    hash_name: str | None
    """Of the hashes that it recorded of the downloaded bytes."""
    assumed: bool
    """img2dataset wrote it, so its settings are known only as far as its samples show them."""
    obstacles: tuple[str, ...] = ()
    """Why its images cannot be copied as they are. Its originals can still be processed anew."""

    def is_original(self, image: bytes, fields: dict[str, Any]) -> bool:
        """Whether the stored bytes are those that the server sent."""
        if self.hash_name and (recorded := fields.get(self.hash_name)):
            return bool(hashlib.new(self.hash_name, image, usedforsecurity=False).hexdigest() == recorded)
        # img2dataset records no size for what it has not decoded.
        return fields.get("width") is None or (not self.assumed and self.job.setting("disable_all_reencoding"))


def _is_upright(fields: dict[str, Any]) -> bool:
    with suppress(ValueError, AttributeError):
        return bool(json.loads(fields.get("exif") or "{}").get("Image Orientation", _UPRIGHT) == _UPRIGHT)
    return False


def looks_made_with(images: ImageOptions, stored: StoredSample, fields: dict[str, Any], *, assumed: bool) -> bool:
    """Whether these options give such an image, as far as the sample shows."""
    width, height, *original = (fields.get(name) for name in ("width", "height", "original_width", "original_height"))
    if not (width and height and original[0] and original[1]):
        return False
    plan = plan_resize((original[0], original[1]), images)
    # img2dataset rounds some sizes the other way.
    if abs(plan.final[0] - width) > 1 or abs(plan.final[1] - height) > 1:
        return False
    if not assumed:
        return True
    # It never turns an image, and its border and center_crop give the same size.
    if images.apply_exif_orientation and not _is_upright(fields):
        return False
    inner = plan_resize((original[0], original[1]), replace(images, resize_mode="border")).kept
    padded = is_padded(stored.image or b"", inner, images.border_rgb) if plan.scaled != plan.final else None
    return padded in (None, images.resize_mode == "border")


def _first_samples(inventory: Inventory) -> Iterator[tuple[StoredSample, dict[str, Any]]]:
    job = inventory.job
    for shard in inventory.marked:
        with suppress(FileNotFoundError):
            for stored in job.format.read(inventory.folder.storage, job.naming.stem(shard), ignore_damage):
                if stored.image and (fields := stored.fields()):
                    yield stored, fields


def _obstacles(old: OldFolder, images: ImageOptions, hashes: HashOptions, first: dict[str, Any]) -> Iterator[str]:
    for name, value in shaping(images).items():
        # An image that was encoded anew serves as well, and private EXIF can be taken out.
        if name in ("always_reencode", "keep_private_exif") and not value:
            continue
        known = name == "encode_format" or not old.assumed
        if known and name not in _CHECKED_BY_SAMPLE and old.job.setting(name) != value:
            yield f"--{name} was {old.job.setting(name)}, and is now {value}"
    if old.assumed and images.disable_all_reencoding:
        yield "its images were re-encoded"
    if images.extract_exif and "exif" not in first:
        yield "it has no EXIF, which --extract_exif asks for"
    if images.measure and not old.job.setting("measure"):
        yield "it has no measures, which --measure asks for (annotate adds them afterwards)"
    for name in set(Hasher(hashes).names) - {old.hash_name}:
        yield f"it has no {name} hashes, which --compute_hash, --verify_hash or --placeholder_hashes needs"


def _refuse_looser_consent(old: OldFolder, now: FetchOptions) -> None:
    """Only a request could tell which of its images the stricter rule covers."""
    before = pick(FetchOptions, old.job.remembered)
    ignored = [
        f"the directive {name}"
        for name in now.disallowed_header_directives
        if name not in before.disallowed_header_directives
    ] + ["robots.txt"] * (now.respect_robots_txt and not before.respect_robots_txt)
    if ignored:
        raise MismatchError(
            f"--reuse {old.folder.name} was downloaded without regard to {ignored[0]}, so it may hold images that "
            "this run must not take. Leave out --reuse, or keep the earlier rules of consent."
        )


def _misfit(images: ImageOptions, old: OldFolder, samples: list[tuple[StoredSample, dict[str, Any]]]) -> Iterator[str]:
    if not any(looks_made_with(images, stored, fields, assumed=old.assumed) for stored, fields in samples):
        stored, fields = samples[0]
        yield (
            f"its sample {stored.key}, of {fields.get('width')} x {fields.get('height')}, is not what --image_size "
            f"{images.image_size} --resize_mode {images.resize_mode} gives"
        )


@contextmanager
def open_old_folder(
    location: str, output: Folder, images: ImageOptions, hashes: HashOptions, fetch: FetchOptions
) -> Iterator[tuple[OldFolder, Inventory]]:
    """Keep rewrites out of it, and refuse one that has nothing to give under these options. It only reads."""
    folder = Folder(location, output.options)
    if len({each.root.resolve() if each.root else each.url for each in (folder, output)}) == 1:
        raise OptionError(f"--reuse {folder.name} is the output folder too. Give the new shards their own.")
    with reading(folder):
        yield _inspect(folder, images, hashes, fetch)


def _inspect(
    folder: Folder, images: ImageOptions, hashes: HashOptions, fetch: FetchOptions
) -> tuple[OldFolder, Inventory]:
    try:
        with storage_errors(folder.name):
            if folder.root and folder.root.is_file():
                raise UsageError(f"{folder.name} is a file. Give the folder that holds the shards.")
            inventory = Inventory.open(folder)
            require_images(inventory)
            samples = list(itertools.islice(_first_samples(inventory), _SAMPLES_TO_TRY))
        if not samples:
            raise UsageError(f"{folder.name} has no finished shard with an image in it.")
    except UsageError as error:
        raise OptionError(f"--reuse: {error} To do without, pass --reuse None.") from error
    job, first = inventory.job, samples[0][1]
    assumed = bool(job.assumed) or "image_size" not in job.settings
    old = OldFolder(folder, replace(job, segments=[]), computed_hash(list(first)), assumed)
    _refuse_looser_consent(old, fetch)
    obstacles = tuple(_obstacles(old, images, hashes, first)) or tuple(_misfit(images, old, samples))
    if obstacles and not any(old.is_original(stored.image or b"", fields) for stored, fields in samples):
        raise MismatchError(
            f"--reuse {folder.name} kept no originals, and its images do not fit this run: {'; '.join(obstacles)}. "
            "Use its settings, or leave out --reuse."
        )
    return replace(old, obstacles=obstacles), inventory


class OldSample(NamedTuple):
    shard: int
    commit: str
    """The identity of its shard's marker."""
    redirects: tuple[str, ...] | None
    entry: Entry


@dataclass(frozen=True)
class ReusingTask(ShardTask):
    found: dict[int, OldSample] = field(default_factory=dict)
    """For each row whose URL the old folder has."""


def _number(url: str) -> int:
    """Two URLs may share it. The worker compares the sample's own."""
    return int.from_bytes(hashlib.blake2b(stored_url(url.strip()).encode(), digest_size=8).digest(), signed=True)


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
    old: OldFolder, inventory: Inventory, engine: Engine, *, blocks_domains: bool
) -> Iterator[Callable[[ShardTask], ShardTask]]:
    """Index the old folder, and give a function that adds to a task what the folder has for it."""
    add_takedowns(engine.folder, read_takedowns(old.folder))
    with closing(UrlIndex(old, engine.folder.spools)) as index:
        index.fill(inventory, engine)
        engine.notice(f"{old.folder.name} has {index.samples:,} samples to reuse.")
        if old.obstacles:
            engine.notice(f"Only the originals among them will do, since {'; '.join(old.obstacles)}.")
        elif old.assumed:
            engine.notice("They record no settings. Their quality and their resizing filter are assumed to be right.")
        if blocks_domains and index.untraced:
            engine.notice(
                f"{index.untraced:,} of them do not record their redirects, which may have led through one of the "
                "--blocked_domains. Those rows are fetched again."
            )
        yield index.with_found


class UrlIndex:
    """Its files have no names, so nothing is left of them however the run ends. One thread may use it at a time."""

    def __init__(self, old: OldFolder, place: Path) -> None:
        self._old, self._place = old, place
        self._scanned: set[int] = set()
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self.samples = self.untraced = 0
        # By default the files would go to the temp folder, which is often small, or in memory.
        quoted = os.fsencode(place).decode(errors="replace").replace("'", "''")
        with _disk_errors(place):
            self._database.executescript(f"""
                PRAGMA temp_store_directory = '{quoted}'; PRAGMA temp_store = FILE;
                PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KIB};
                CREATE TABLE samples (url, shard, marker, redirects, key, row, crc, offset, size);
                CREATE TABLE ranges (shard, key, offset, size, PRIMARY KEY (shard, key)) WITHOUT ROWID;
                BEGIN;
            """)

    def close(self) -> None:
        self._database.close()
        # That folder is a setting of the whole process.
        with closing(sqlite3.connect(":memory:")) as other:
            other.execute("PRAGMA temp_store_directory = ''")

    def fill(self, inventory: Inventory, engine: Engine) -> None:
        with _disk_errors(self._place), storage_errors(self._old.folder.name):
            self._fill(inventory, engine)

    def with_found(self, task: ShardTask) -> ReusingTask:
        found, query = {}, "SELECT * FROM samples WHERE url = ? LIMIT 1"
        with _disk_errors(self._place), storage_errors(self._old.folder.name):
            for index, url in enumerate(unpack_rows(task.rows)[URL].to_pylist()):
                if url and (hit := self._database.execute(query, (_number(url),)).fetchone()):
                    _, shard, commit, hosts, *entry = hit
                    redirects = None if hosts is None else tuple(hosts.split())
                    found[index] = OldSample(shard, commit, redirects, self._with_range(shard, Entry(*entry)))
        return ReusingTask(**vars(task), found=found)

    def _fill(self, inventory: Inventory, engine: Engine) -> None:
        unreadable, threads = 0, 1 if self._old.folder.root else _REMOTE_THREADS
        for done, records in enumerate(ordered_map(self._records, inventory.shards(inventory.marked), threads), 1):
            self._database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", records or ())
            self.samples += len(records or ())
            self.untraced += len(records) if records and records[0][3] is None else 0
            unreadable += records is None
            engine.observer.count("Indexing", done, len(inventory.marked))
        if unreadable:
            engine.notice(f"--reuse passes over {unreadable:,} of the old shards, whose metadata is damaged or lost.")
        # The sort may take minutes, and within one call no signal would be handled.
        with ThreadPoolExecutor(1) as sorter:
            try:
                sorter.submit(self._database.execute, "CREATE INDEX by_url ON samples (url)").result()
            except BaseException:
                self._database.interrupt()
                raise

    def _records(self, shard: Shard) -> list[tuple[Any, ...]] | None:
        names = (URL, "status", "key", *LOCATION_COLUMNS)
        try:
            table = read_metadata(self._old.folder.storage, shard.stem, names)
        except (DamageError, FileNotFoundError):
            return None
        columns = (table[name].to_pylist() if name in table.column_names else [None] * len(table) for name in names)
        commit = shard.marker.identity if shard.marker else ""
        hosts = read_redirects(self._old.folder, shard.stem, shard.marker)
        return [
            (
                _number(url),
                shard.number,
                commit,
                None if hosts is None else " ".join(hosts.get(key, ())),
                key,
                row,
                *location,
            )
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
