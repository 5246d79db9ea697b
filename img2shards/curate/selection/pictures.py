"""Find the samples that are copies of others, or that show nothing. The measures propose, and the pixels decide."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from img2shards.curate.near_duplicates import Hashes, Indexes, group_numbers, hash_values
from img2shards.curate.selection.samples import HASH, NUMBER, Mask, SampleTable, Sources
from img2shards.dataset.read.entries import computed_hashes, entries_of, images_of, read_samples
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import conform
from img2shards.errors import DamageError
from img2shards.execution.engine import open_engine
from img2shards.folder.shard.rows import pack_rows, unpack_rows
from img2shards.images import likeness
from img2shards.images.likeness import Framing
from img2shards.images.measures import measure
from img2shards.options.job import RunOptions
from img2shards.records import CAPTION, HASH_NAMES
from img2shards.storage.disk import storage_errors

NONE = -1
"""In place of a sample's number."""
TINY_SIDE = 64

_SIZES = ("original_width", "original_height")

_SMOOTH = 40
"""A picture that is sharper than this shows something."""
_LOOKS = 6
"""A picture is compared closely with at most so many of those that the hash proposes, which keeps a crowd linear."""
_BATCH = 1000
"""So many pictures are a task for a worker process, and fewer are not worth starting one for."""
_NO_CAPTION = (
    r"(?i)^[\s\p{P}]*$|\.(jpe?g|png|gif|webp|avif|heic|bmp|tiff?)\s*$|^\s*(img|image|dsc[fn]?|pxl|photo)?[\d\s_-]*$"
)
"""It is empty, or the name of a file."""


def _stored(manifest: Manifest, shard: int, rows: pa.Table, excused: Mask) -> Iterator[tuple[bytes, Framing]]:
    """Each row's image, which is empty if it is damaged and excused."""
    entries, images = list(entries_of(rows)), None
    padded, upright = (
        manifest.job.setting("resize_mode") != "center_crop",
        manifest.job.setting("apply_exif_orientation"),
    )
    for row, (width, height) in enumerate(zip(*(rows[name].to_pylist() for name in _SIZES), strict=True)):
        images = images or images_of(read_samples(manifest, shard, entries[row:]))
        try:
            image = next(images)
        except DamageError:
            if not excused[row]:
                raise
            image, images = b"", None
        yield image, Framing(width or 0, height or 0, padded, upright)


def _look(sources: Sources, function: Callable[[likeness.Shown], Any], task: tuple[int, bytearray, Mask]) -> list[Any]:
    shard, rows, excused = task
    pictures = (framing.show(image) for image, framing in _stored(*sources.locate(shard), unpack_rows(rows), excused))
    return [picture and function(picture) for picture in pictures]


def _phash(middles: bool, picture: likeness.Shown) -> str:
    return measure((picture.middle() if middles else picture).image).phash


class Crowd:
    """Pictures that a chain of near hashes links. They are known by their places in it."""

    def __init__(self, file: int, members: NDArray[np.int64], hashes: Hashes, distance: int, middles: bool) -> None:
        """A member is the offset and the size of its image in the file, and then its Framing."""
        self._hashes, self._distance, self._middles = hashes, distance, middles

        @lru_cache(256)
        def picture(member: int) -> likeness.Shown | None:
            offset, size, *framing = members[member].tolist()
            return Framing(*framing).show(os.pread(file, size, offset))

        self._picture = picture

    @cached_property
    def _sketches(self) -> likeness.Levels:
        pictures = map(self._picture, range(len(self._hashes)))
        sketches = [each and likeness.sketch(each.middle() if self._middles else each) for each in pictures]
        return np.stack(np.broadcast_arrays(*(np.float32(0) if each is None else each for each in sketches)))

    def _candidates(self, member: int, among: Indexes) -> Iterator[int]:
        near = among[np.bitwise_count(self._hashes[among] ^ self._hashes[member]) <= self._distance]
        # Where a crowd is all copies of one picture, the first will do.
        yield from near[: _LOOKS if len(near) <= _LOOKS else 1].tolist()
        if len(near) > _LOOKS:
            products = self._sketches[near[1:]] @ self._sketches[member]
            yield from near[1:][np.argsort(-products, kind="stable")[: _LOOKS - 1]].tolist()

    def original_of(self, member: int, among: Indexes) -> int:
        """One of these members of which this one is a copy, or NONE."""
        pairs = ((at, self._picture(member), self._picture(at)) for at in self._candidates(member, among))
        return next((at for at, own, other in pairs if own and other and likeness.are_copies(own, other)), NONE)


Judge = Callable[[Crowd, NDArray[Any]], NDArray[Any]]
"""From a crowd and a value for each of its members to a new value for each."""


@dataclass(frozen=True)
class _Judging:
    """The engine's function of a batch of crowds."""

    path: str
    judge: Judge
    distance: int
    middles: bool

    def __call__(self, crowds: list[tuple[NDArray[np.int64], Hashes, NDArray[Any]]]) -> NDArray[Any]:
        with open(self.path, "rb") as file:
            crowd = partial(Crowd, file.fileno(), distance=self.distance, middles=self.middles)
            return np.concatenate([self.judge(crowd(members, hashes), values) for members, hashes, values in crowds])


def _originals(crowd: Crowd, numbers: Indexes) -> Indexes:
    """A member that has no number takes that of one which it is a copy of."""
    known, found = np.flatnonzero(numbers != NONE), numbers.copy()
    for member in np.flatnonzero(numbers == NONE).tolist():
        if (original := crowd.original_of(member, known)) != NONE:
            found[member] = numbers[original]
    return found


def _keepers(crowd: Crowd, numbers: Indexes) -> Indexes:
    """A member is kept unless it is a copy of an earlier one that is kept."""
    keepers, is_kept = numbers.copy(), np.ones(len(numbers), bool)
    for member in range(1, len(numbers)):
        if (original := crowd.original_of(member, np.flatnonzero(is_kept[:member]))) != NONE:
            keepers[member], is_kept[member] = numbers[original], False
    return keepers


class Pictures:
    """What the samples of some folders show. It takes the measures that they lack, in worker processes."""

    def __init__(self, table: SampleTable, distance: int, run: RunOptions, others: Sequence[Manifest] = ()) -> None:
        """The samples of the `others` are numbered after the table's."""
        self._captioned, self._distance, self._run = table, distance, run
        sources, used = (
            Sources.of([*table.sources.manifests, *others]),
            {"key", *HASH_NAMES, *_SIZES, "phash", "sharpness"},
        )
        schemas = [pa.schema([field for field in schema if field.name in used]) for schema in sources.schemas]
        self._table = SampleTable(table.database, replace(sources, schemas=schemas), table.observer)
        self.total = sources.total
        self.excused = np.zeros(self.total, bool)
        """Samples that may be damaged, since they are left out anyway."""
        jobs = [manifest.job for manifest in sources.manifests]
        modes = [None if "resize_mode" in job.assumed else job.settings.get("resize_mode") for job in jobs]
        one_download = len(jobs) == 1 and not jobs[0].resharded
        self._middles = not one_download and (None in modes or 0 < modes.count("center_crop") < len(modes))
        """Some pictures may be cropped and others whole, so all are hashed anew, by their middle squares."""
        self._hashes, self._hashed, self._seen = (np.zeros(self.total, kind) for kind in (np.uint64, bool, bool))

    def _map(
        self, function: Callable[[Any], Any], tasks: Iterator[Any], count: int, pictures: int, stage: str
    ) -> list[Any]:
        # Every rank needs the whole answer, so each works it out on its own machine.
        run = replace(self._run, distributor="multiprocessing", rank=0, world_size=1)
        with open_engine(
            self._table.sources.manifests[0].folder, "reshard", run, self._table.observer, writes=False
        ) as engine:
            done = engine.map(function, range(count), stage, inputs=tasks, light=pictures < _BATCH, uses_pandas=True)
        return list(done.values())

    def describe(self, mask: Mask, function: Callable[[likeness.Shown], Any]) -> list[Any]:
        """What a function says of each picture in the mask, or None for one that cannot be decoded."""
        table, shards = self._table, self._table.shards_in(mask)
        if not shards:
            return []
        tables = ((shard, table.rows(shard, _SIZES, mask)) for shard in shards)
        tasks = ((shard, pack_rows(rows), self.excused[np.asarray(rows[NUMBER])]) for shard, rows in tables)
        found = self._map(partial(_look, table.sources, function), tasks, len(shards), int(mask.sum()), "Measuring")
        return list(itertools.chain.from_iterable(found))

    def _take_hashes(self, mask: Mask) -> None:
        def take(numbers: Indexes, texts: pa.Array | pa.ChunkedArray) -> None:
            known = numbers[np.asarray(texts.is_valid())]
            self._hashes[known], self._hashed[known], self._seen[known] = hash_values(texts.drop_null()), True, True

        for _, rows in () if self._middles else self._table.scan(["phash"], mask & ~self._seen):
            take(np.asarray(rows[NUMBER]), rows["phash"])
        lacking = mask & ~self._seen
        take(np.flatnonzero(lacking), pa.array(self.describe(lacking, partial(_phash, self._middles)), pa.string()))
        self._seen |= lacking

    def twins(self, mask: Mask, texts: Callable[[int, pa.Table], Any] = lambda _, rows: rows[HASH]) -> Indexes:
        """By number, the first sample in the mask that was downloaded with the same bytes."""
        table, twins = self._table, np.arange(self.total)
        tables = (pa.table([rows[NUMBER], texts(shard, rows)], ["n", "t"]) for shard, rows in table.scan([HASH], mask))
        # A digest takes a quarter of the text's room.
        groups = "SELECT number, md5_number(text) AS digest FROM rows WHERE text IS NOT NULL"
        table.store("digests", {"number": pa.int64(), "text": pa.string()}, tables, groups)
        firsts = "SELECT digest, min(number) AS first FROM digests GROUP BY digest HAVING count(*) > 1"
        for batch in table.database.sql(
            f"SELECT number, first FROM digests JOIN ({firsts}) USING (digest)"
        ).to_arrow_reader():
            twins[np.asarray(batch["number"])] = np.asarray(batch["first"])
        return twins

    def judged(self, order: Indexes, values: NDArray[Any], judge: Judge, wanted: Mask | None = None) -> NDArray[Any]:
        """Let a judge change the values of some samples, crowd by crowd. A crowd's members come in the given order.

        Of samples with the same bytes, the first is judged for all. A crowd with no `wanted` sample is skipped.
        """
        firsts = _firsts(self.twins(self._mask(order))[order])
        places = np.flatnonzero(firsts == np.arange(len(order)))
        self._take_hashes(self._mask(order[places]))
        places = places[self._hashed[order[places]]]
        groups = group_numbers(self._hashes[order[places]], self._distance)
        matters = np.bincount(groups)[groups] > 1
        if wanted is not None:
            matters &= np.isin(groups, groups[wanted[order[places]]])
        places = places[matters][np.argsort(groups[matters], kind="stable")]
        values = values.copy()
        if len(places):
            values[places] = self._judge_crowds(order[places], np.sort(groups[matters]), values[places], judge)
        return values[firsts]

    def _judge_crowds(self, numbers: Indexes, groups: Indexes, values: NDArray[Any], judge: Judge) -> NDArray[Any]:
        """The images are first copied to one file, since a crowd's lie all over the shards."""
        table, sources = self._table, self._table.sources
        work_dir = os.path.expanduser(sources.manifests[0].folder.options.work_dir or tempfile.gettempdir())
        # It has no name, so not even a killed run leaves it behind. Workers open it through /proc.
        with storage_errors(work_dir), tempfile.TemporaryFile(dir=work_dir) as file:
            written = (
                (file.tell(), file.write(image), *framing)
                for shard, rows in table.scan(_SIZES, self._mask(numbers))
                for image, framing in _stored(*sources.locate(shard), rows, self.excused[np.asarray(rows[NUMBER])])
            )
            members = np.fromiter(written, (np.int64, 2 + len(Framing._fields)))[np.sort(numbers).searchsorted(numbers)]
            file.flush()
            crowds = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(groups)) + 1)
            batches = [list(batch) for _, batch in itertools.groupby(crowds, lambda crowd: crowd[0] // _BATCH)]
            tasks = ([(members[at], self._hashes[numbers[at]], values[at]) for at in batch] for batch in batches)
            judging = _Judging(f"/proc/{os.getpid()}/fd/{file.fileno()}", judge, self._distance, self._middles)
            return np.concatenate(self._map(judging, tasks, len(batches), len(numbers), "Comparing"))

    def _mask(self, numbers: Indexes) -> Mask:
        mask = np.zeros(self.total, bool)
        mask[numbers] = True
        return mask

    def originals(self, known: Mask, others: Mask, wanted: Mask) -> Indexes:
        """For each of the others, a known sample of which it is a copy, or NONE. `wanted` is the smaller of the two."""
        first, last = np.flatnonzero(known), np.flatnonzero(others)
        numbers = np.concatenate([first, np.full(len(last), NONE)])
        return self.judged(np.concatenate([first, last]), numbers, _originals, wanted)[len(first) :]

    def with_copies(self, named: Mask, among: Mask) -> Mask:
        """The named samples, and those among the others that are copies of one. A copy of a copy does not count."""
        found, others = named.copy(), among & ~named[: len(among)]
        if named.any():
            found[np.flatnonzero(others)] = self.originals(named, others, named) != NONE
        return found

    def best_first(self, chosen: Mask) -> Indexes:
        """The samples' numbers: those with a real caption first, and then by the pixels that were downloaded."""
        ranks, schema = [np.empty(0, np.int64)], pa.schema({CAPTION: pa.string()} | dict.fromkeys(_SIZES, pa.int64()))
        for _, rows in self._captioned.scan(schema.names, chosen):
            captions, widths, heights = conform(rows, schema).columns
            lacks_caption = pc.match_substring_regex(captions, _NO_CAPTION).fill_null(True)
            ranks.append(np.asarray(lacks_caption) * 2**62 - np.asarray(pc.multiply(widths, heights).fill_null(0)))
        return np.flatnonzero(chosen)[np.argsort(np.concatenate(ranks), kind="stable")]

    def near_duplicates(self, chosen: Mask) -> tuple[Indexes, Indexes]:
        """The samples that are copies of a better one, and for each the one that is kept in its place."""
        order = self.best_first(chosen)
        keepers = self.judged(order, order, _keepers)
        return order[keepers != order], keepers[keepers != order]

    def duplicates(self, chosen: Mask) -> tuple[Indexes, Indexes]:
        """The same, for samples with equal hashes or, unless all have one of one kind, with equal stored bytes."""

        def stored_hashes(shard: int, rows: pa.Table) -> list[str]:
            images = images_of(read_samples(*self._table.sources.locate(shard), entries_of(rows)))
            return [hashlib.sha256(image).hexdigest() for image in images]

        kinds = {tuple(computed_hashes(schema.names)) for schema in self._captioned.sources.schemas}
        mask = self._mask(np.flatnonzero(chosen))
        twins = self.twins(mask) if list(map(len, kinds)) == [1] else self.twins(mask, stored_hashes)
        order = self.best_first((np.bincount(twins)[twins] > 1)[: len(chosen)])
        keepers = order[_firsts(twins[order])]
        return order[keepers != order], keepers[keepers != order]

    def junk(self, chosen: Mask) -> dict[str, Mask]:
        """The chosen samples that are tiny, and those of the others that show nothing."""
        tiny, blank = np.zeros(self.total, bool), np.zeros(self.total, bool)
        for _, rows in self._table.scan([*_SIZES, "sharpness"], self._mask(np.flatnonzero(chosen))):
            width, height, sharpness = (
                np.asarray(rows[name].cast(pa.float64()).fill_null(np.nan)) for name in (*_SIZES, "sharpness")
            )
            numbers = np.asarray(rows[NUMBER])
            tiny[numbers] = np.minimum(width, height) < TINY_SIDE
            blank[numbers] = ~tiny[numbers] & ~(sharpness > _SMOOTH)
        blank[blank] = list(map(bool, self.describe(blank, likeness.shows_nothing)))
        return {"tiny": tiny[: len(chosen)], "blank": blank[: len(chosen)]}


def _firsts(values: Indexes) -> Indexes:
    """For each value, the place where it first occurs."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return firsts[inverse]
