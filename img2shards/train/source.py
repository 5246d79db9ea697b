"""One folder of a stream: which of its samples take part, and how they are fetched ahead, cached and read."""

import copy
import fcntl
import hashlib
import io
import itertools
import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from zlib_ng.zlib_ng import crc32

from img2shards.dataset.read.entries import ROW, sample_rows
from img2shards.dataset.read.manifest import Manifest, make_manifest
from img2shards.dataset.read.presentation import Presentation, Record
from img2shards.errors import AccessError, StorageError, TemporaryError, UsageError
from img2shards.folder.inventory import Inventory
from img2shards.folder.names import MARKER_SUFFIX
from img2shards.machine import ordered_map, reading_threads
from img2shards.storage.interface import Storage
from img2shards.storage.remote import Cursor
from img2shards.train.lines import Size, Visit, nearest_buckets

BLOCK = 4 << 20
"""Blocks lie at fixed places, so the cache serves any later epoch, however that one is divided."""
_SHARDS_AT_ONCE = 2
_CRC_BYTES = 4
_SUFFIX = ".cached"
# An eviction lists the whole cache, so it makes room for many entries.
_KEPT_BY_EVICTION = 0.9


@dataclass
class SourceFolder:
    """A folder, less the samples that fail `where`."""

    present: Presentation
    where: str | None = None
    cache: "DiskCache | None" = None

    def __post_init__(self) -> None:
        self.manifest = manifest = self.present.manifest
        self.counts = list(map(manifest.count, manifest.shards))
        self._selected: Sequence[pa.BooleanArray] = ()
        """For each shard, a bit for each sample."""
        if self.where is not None:
            from img2shards.dataset.query.samples import matching

            for gap in manifest.sidecars.gaps():
                warnings.warn(f"where sees nulls in {manifest.folder.name}. {gap}", stacklevel=4)
            self._selected = matching(manifest, self.where, "where")
            self.counts = [mask.true_count for mask in self._selected]
            if not any(self.counts):
                raise UsageError(f"None of the samples of {manifest.folder.name} meets where={self.where!r}.")

    def identity(self) -> str:
        """Changes with the samples that take part, and not with the wording of the condition."""
        digest = hashlib.sha256(self.manifest.identity.encode())
        for mask in self._selected:
            digest.update(mask.cast(pa.uint8()).buffers()[1][: len(mask)] if len(mask) else b"")
        return digest.hexdigest()[:16]

    def committed(self, agree: Callable[[str, str], str]) -> str:
        """Name the shards that have samples by now. `agree` is given the job's name and that, and has the last word."""
        inventory = Inventory.open(self.manifest.folder)
        now = make_manifest(inventory, (each for each in inventory.shards() if each.marker and each.marker.successes))
        if not now.total:
            raise TemporaryError(f"{now.folder.name} has no finished shard with samples yet. Start once it has one.")
        return agree(now.job.job_id if inventory.has_job else now.folder.name, name_shards(now))

    def over(self, shards: str) -> "SourceFolder":
        """The same folder with the shards that `name_shards` has named, as far as they are still there."""
        bits = bin(int(shards.partition("-")[0], 16))
        numbers = [number for number, bit in enumerate(reversed(bits)) if bit == "1"]
        inventory = Inventory.open(self.manifest.folder)
        # On NFS, this machine's listing may be older than that of the rank which chose them.
        inventory.listing |= dict.fromkeys(inventory.job.naming.stem(number) + MARKER_SUFFIX for number in numbers)
        return replace(
            self, present=replace(self.present, manifest=make_manifest(inventory, inventory.shards(numbers)))
        )

    def bucket_members(self, buckets: Sequence[Size]) -> list[bytes]:
        name = self.manifest.folder.name

        def members(shard: int) -> bytes:
            rows = self._only_selected(shard, sample_rows(self.manifest, shard, ("width", "height")))
            if any(side not in rows.column_names or rows[side].null_count for side in ("width", "height")):
                raise UsageError(
                    f"Shard {self.manifest.stem(shard)} of {name} has samples of no recorded size, and buckets need "
                    'it. Leave them out with where="width IS NOT NULL".'
                )
            return nearest_buckets(rows["width"], rows["height"], buckets)

        found = list(ordered_map(members, self.manifest.shards, reading_threads(remote=not self.manifest.folder.root)))
        used = [size for bucket, size in enumerate(buckets) if any(bucket in each for each in found)]
        if len(used) == 1 < len(buckets) and self.manifest.job.setting("resize_mode") in ("border", "center_crop"):
            warnings.warn(
                f"buckets can do nothing for {name}: its images were padded or cropped to squares, so all go to the "
                f"bucket {used[0]}. Download it with --resize_mode keep_ratio or no.",
                stacklevel=6,
            )
        return found

    def read(self, visits: Iterator[Visit], blocks_ahead: int) -> Iterator[Record]:
        # The kernel reads a local file ahead. The files format has no large file to cut into blocks.
        if (self.manifest.folder.root and self.cache is None) or not self.manifest.job.format.suffix:
            for visit in visits:
                yield from self.present.records(visit.shard, self._visited(self.present.rows(visit.shard), visit))
            return
        with closing(ordered_map(self._locate, visits, _SHARDS_AT_ONCE)) as located:
            current, coming = itertools.tee(located)
            plan = ((file, block) for _, _, file in coming for block in file.planned)
            with closing(ordered_map(lambda each: each[0].prefetch(each[1]), plan, blocks_ahead)) as blocks:
                for shard, rows, file in current:
                    with file.served_from(blocks):
                        yield from self.present.records(shard, rows, self._serving(file.name, file, file.forget))

    def _only_selected(self, shard: int, rows: pa.Table) -> pa.Table:
        return rows.filter(self._selected[shard]) if self._selected else rows

    def _visited(self, rows: pa.Table, visit: Visit) -> pa.Table:
        return self._only_selected(visit.shard, rows).take(pa.array(visit.numbers, pa.int64()))

    def _serving(self, name: str, file: Any, on_bad_bytes: Callable[[], None] = lambda: None) -> Storage:
        """The folder's storage, but for the first opening of one file. Only bad bytes make a reader open it again."""
        storage, unopened = self.manifest.folder.storage, {name: file}

        def open_file(wanted: str, *, sequential: bool = True) -> Any:
            if wanted in unopened:
                return unopened.pop(wanted)
            on_bad_bytes()
            return storage.open(wanted, sequential=sequential)

        serving = copy.copy(storage)
        serving.open = open_file  # type: ignore[method-assign, assignment]
        return serving

    def _locate(self, visit: Visit) -> tuple[int, pa.Table, "_BlockFile"]:
        manifest, shard, stem = self.manifest, visit.shard, self.manifest.stem(visit.shard)
        storage, format = manifest.folder.storage, manifest.job.format
        name, table = f"{stem}{format.suffix}", f"{stem}.parquet"

        def measure() -> int:
            with storage.open(name, sequential=False) as file:
                return file.seek(0, os.SEEK_END)

        def index() -> bytes:
            # Beside an archive the table is small, and one request for all of it is quicker than one for each column.
            whole = None if name == table else self._serving(table, io.BytesIO(storage.read(table) or b""))
            rows, sink = self.present.rows(shard, whole), pa.BufferOutputStream()
            size = max(_byte_ranges(rows), default=(0, 0))[1] or manifest.reread(
                shard, measure, f"{manifest.folder.name}/{name}"
            )
            with pa.ipc.new_stream(sink, rows.schema.with_metadata({"size": str(size)})) as writer:
                writer.write_table(rows)
            return bytes(sink.getvalue())

        version = f"{manifest.folder.identity}/{name}/{manifest.sidecars.shard_stamps[shard]}"
        key = f"{version}/{self.present.columns}/{manifest.sidecars.of(shard, stem)}"
        every_row = pa.ipc.open_stream(index() if self.cache is None else self.cache.get(key, index)).read_all()
        size, rows = int(every_row.schema.metadata[b"size"]), self._visited(every_row, visit)
        # Without recorded offsets all rows are taken to be of one size, and an archive is read from its start.
        row_size, first = size / (every_row[ROW][-1].as_py() + 1), 0 if format.has_ranges else rows[ROW][0].as_py()
        ranges = _byte_ranges(rows) or [(int(first * row_size), min(size, int((rows[ROW][-1].as_py() + 1) * row_size)))]
        spanned = sorted({block for start, stop in ranges for block in range(start // BLOCK, -(-stop // BLOCK))})
        footer = [(size - 1) // BLOCK] if name == table else []
        return shard, rows, _BlockFile(storage, name, size, footer + spanned, self.cache, version)


def name_shards(manifest: Manifest) -> str:
    """A bit for each shard's number, in hexadecimal, and a digest of their contents."""
    present = set(manifest.numbers)
    bits = "".join("01"[number in present] for number in range(max(present, default=0), -1, -1))
    return f"{int(bits, 2):x}-{manifest.identity}"


def _byte_ranges(rows: pa.Table) -> list[tuple[int, int]]:
    """Where each sample starts and stops, or nothing if that is not recorded."""
    starts, sizes = rows["sample_offset"], rows["sample_size"]
    return [] if starts.null_count else list(zip(starts.to_pylist(), pc.add(starts, sizes).to_pylist(), strict=True))


class _BlockFile(Cursor):
    """One visit to a shard's file. Its `planned` blocks are fetched ahead, and any other when it is asked for."""

    def __init__(
        self, storage: Storage, name: str, size: int, planned: list[int], cache: "DiskCache | None", version: str
    ) -> None:
        super().__init__(size)
        self.name, self.planned = name, planned
        self._storage, self._cache, self._version = storage, cache, version
        self._coming: Iterator[tuple[int, bytes | None]] = iter(())
        self._left, self._block, self._data = Counter(planned), -1, b""

    @contextmanager
    def served_from(self, blocks: Iterator[bytes | None]) -> Iterator[None]:
        """`blocks` gives the planned blocks of this file next, and afterwards stands at those of the next file."""
        self._coming = zip(self.planned, blocks, strict=False)
        yield
        deque(self._coming, maxlen=0)

    def prefetch(self, block: int) -> bytes | None:
        """A failure is left for the reader to meet, which can name the sample."""
        with suppress(StorageError, OSError):
            return self._fetch(block)
        return None

    def forget(self) -> None:
        if self._cache is not None:
            for block in range(-(-self._size // BLOCK)):
                self._cache.forget(f"{self._version}/{BLOCK}/{block}")

    def read(self, size: int | None = -1) -> bytes:
        parts, stop = [], self._size if size is None or size < 0 else min(self._size, self._position + size)
        while self._position < stop:
            block, start = divmod(self._position, BLOCK)
            if block != self._block:
                self._block, self._data = block, self._take(block) or self._fetch(block)
            if not (part := self._data[start : start + stop - self._position]):
                break
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)

    def _take(self, block: int) -> bytes | None:
        for number, data in self._coming if self._left[block] else ():
            self._left[number] -= 1
            if number == block:
                return data
        return None

    def _fetch(self, block: int) -> bytes:
        read = partial(self._storage.read_range, self.name, block * BLOCK, min((block + 1) * BLOCK, self._size))
        return read() if self._cache is None else self._cache.get(f"{self._version}/{BLOCK}/{block}", read)


def _crc(data: bytes) -> bytes:
    return crc32(data).to_bytes(_CRC_BYTES)


class DiskCache:
    """An entry is a file that begins with its CRC, so one that a crash tore is only a miss. Readers take no lock."""

    def __init__(self, folder: str | os.PathLike[str], size: int) -> None:
        self._folder, self._size = Path(folder).expanduser().absolute() / "img2shards-cache", size
        try:
            with self._locked():
                pass
        except OSError as error:
            raise AccessError(f"Cannot keep a cache in {folder}: {error.strerror}. Give another cache_dir.") from error

    def get(self, key: str, fetch: Callable[[], bytes]) -> bytes:
        path = self._path(key)
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            if file.read(_CRC_BYTES) == _crc(data := file.read()):
                os.utime(path)
                return data
        data = fetch()
        with suppress(OSError):  # The cache only saves time, so a full disk must not end a training run.
            self._store(path, data)
        return data

    def forget(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / (hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32] + _SUFFIX)

    def _store(self, path: Path, data: bytes) -> None:
        if (needed := _CRC_BYTES + len(data)) > self._size:
            return
        with self._locked() as ledger:
            # The ledger is written first, so it may overstate what is used, and never understates it.
            used = int.from_bytes(os.pread(ledger, 8, 0))
            if not used or used + needed > self._size:
                used = self._evict(needed)
            os.pwrite(ledger, (used + needed).to_bytes(8), 0)
            with path.open("wb") as file:
                file.writelines((_crc(data), data))

    def _evict(self, needed: int) -> int:
        """Make room if there is none, the least recently used first, and give the bytes that are still in use."""
        entries = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):
                entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries) if used + needed > self._size else ():
            if used + needed <= self._size * _KEPT_BY_EVICTION:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._folder.mkdir(parents=True, exist_ok=True)
        ledger = os.open(self._folder / "bytes-used", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            # Closing would not be enough, where a fork has copied the descriptor meanwhile.
            fcntl.flock(ledger, fcntl.LOCK_UN)
            os.close(ledger)
