"""Find what a takedown covers: the named pictures and their copies, in a set and in those that it was made from."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from img2shards.curate.selection.named import Listed
from img2shards.curate.selection.pictures import Pictures
from img2shards.curate.selection.samples import HASH, NUMBER, Mask, SampleTable
from img2shards.dataset.provenance import Provenance, read_record
from img2shards.dataset.query.samples import failure_rows, shard_tables
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import open_splits
from img2shards.dataset.splits import split_folders
from img2shards.errors import Img2ShardsError, OptionError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, read_job
from img2shards.folder.shard.spool import spooled_samples
from img2shards.folder.takedowns import NAMING_COLUMNS, Takedowns, read_takedowns, show
from img2shards.images.signature import has_signature, signatures_of
from img2shards.machine import ordered_map
from img2shards.options.dataset import TakedownOptions
from img2shards.options.job import RunOptions, StorageOptions
from img2shards.options.reshard import ReshardOptions
from img2shards.records import URL, stored_url

_READERS = 4
_HEX_HASH = re.compile("[0-9a-f]{32}|[0-9a-f]{64}|[0-9a-f]{128}")
_SAMPLES = pa.schema(dict.fromkeys(("folder", "key", URL), pa.string()) | {"named": pa.bool_()})


class Origins:
    """The sets that one was made from, by their locations, back through each reshard and each --reuse.

    One that cannot be read is set aside with a note, since it must not stop a takedown.
    """

    def __init__(self, folder: Folder, jobs: Iterable[Job], notes: list[str]) -> None:
        def sources(job: Job) -> list[str]:
            if job.resharded is None:
                return list(filter(None, [job.remembered.get("reuse")]))
            return Provenance.decode(job.resharded, folder.name).locations

        self.sets, self._notes = dict[str, list[Manifest]](), notes
        locations = list(dict.fromkeys(each for job in jobs for each in sources(job)))
        for location in locations:
            with self._noting(location):
                self.sets[location] = found = list(open_splits(Folder(location, folder.options), remedy=None).values())
                locations += {each for manifest in found for each in sources(manifest.job)}.difference(locations)

    def takedowns(self) -> Takedowns:
        record = Takedowns()
        for location, manifests in list(self.sets.items()):
            with self._noting(location):
                record |= read_takedowns(*(each.folder for each in manifests))
        return record

    def holding(self, record: Takedowns) -> dict[str, Mask]:
        """The samples that a record names, in each set that has any."""
        found = {}
        for location, manifests in list(self.sets.items()):
            with self._noting(location):
                if (mask := samples_in(record, manifests)).any():
                    found[location] = mask
        return found

    @contextmanager
    def _noting(self, location: str) -> Iterator[None]:
        try:
            yield
        except Img2ShardsError as error:
            self.sets.pop(location, None)
            self._notes.append(f"The source {location} could not be checked, and may still hold the pictures: {error}")


def _rows_named(table: SampleTable, going: Mask, entries: set[str]) -> Iterator[dict[str, Any]]:
    """The samples that go, and the dropped and failed rows of the same pictures."""
    keys = set()
    for _, rows in table.scan([URL, HASH], going):
        keys.update(rows["key"].to_pylist())
        yield from rows.select([URL, HASH]).rename_columns([URL, "hash"]).to_pylist()
    first = table.sources.manifests[0]
    for rows in read_record(first):
        yield from (row for row in rows.to_pylist() if row["kept_key"] in keys or {row[URL], row["hash"]} & entries)
    for rows in ordered_map(lambda shard: failure_rows(*table.sources.locate(shard)), table.sources.shards, _READERS):
        yield from (row for row in rows.select(["key", URL]).to_pylist() if {row["key"], row[URL]} & entries)


def _listed(table: SampleTable, file: str, on: str | None) -> tuple[set[str], Mask, int]:
    """The file's entries, the samples that they name, and how many of them name none."""
    (listed := Listed(table, "drop", ReshardOptions(drop=file, on=on), "takedown")).require_hashes()
    entries, (named, matches) = set(listed.entries()), listed.find(must_match=False)
    keys = [
        key for _, rows in table.scan([], named) for key in rows["key"].to_pylist() if {key, key.lstrip("0")} & entries
    ]
    if len(set(keys)) < len(keys):  # Splits that were downloaded one by one each count their keys from zero.
        raise OptionError(f"A key in {file} names a sample in several splits. Name it by its URL or its hash.")
    return entries, named, matches.unmatched


def samples_in(record: Takedowns, manifests: Sequence[Manifest]) -> Mask:
    if not record:
        return np.zeros(sum(each.total for each in manifests), bool)
    tables = (rows for each in manifests for rows in shard_tables(each, NAMING_COLUMNS))
    return np.fromiter(itertools.chain.from_iterable(map(record.among, tables)), bool)


def places_of_work(folder: Folder, job: Job) -> list[Folder]:
    """The folder as this command sees it, and as its download did, which may have had another --work_dir."""
    return [folder, Folder(folder.url, replace(folder.options, work_dir=job.remembered.get("work_dir")))]


def _spooled(manifests: Sequence[Manifest], wanted: Takedowns) -> Takedowns:
    """The named pictures that a stopped download holds in shards that it has not sealed."""
    record, named = Takedowns(), wanted.urls | wanted.hashes
    for job, folder in ((each.job, place) for each in manifests for place in places_of_work(each.folder, each.job)):
        for stem in folder.spooled():
            for sample in spooled_samples(folder.spool_path(stem), job.job_id, named):
                signatures = signatures_of(shown) if (shown := show(sample, job)) else ()
                record |= Takedowns(hashes=frozenset(filter(None, [sample.hash])), signatures=frozenset(signatures))
    return record


def _record_at(location: str, options: StorageOptions) -> Takedowns:
    """What the set there has taken down. It is empty only if the location is no set."""
    is_folder = location.endswith("/") or os.path.isdir(location)
    folders = list(filter(read_job, split_folders(Folder(location, options)).values())) if is_folder else []
    if not (record := read_takedowns(*folders)) and folders:
        raise OptionError(f"{folders[0].name} has no takedowns to repeat. Run one there first, or name a file of URLs.")
    return record


def find_pictures(
    table: SampleTable,
    file: str,
    origins: Origins,
    options: TakedownOptions,
    run: RunOptions,
    *,
    is_complete: bool,
) -> tuple[Takedowns, pa.Table, int]:
    """Give the whole record as it will be, the samples that it names, and how many entries of the file name none."""
    own = table.sources.manifests
    given = Takedowns() if options.on else _record_at(file, own[0].folder.options)
    entries, named, unmatched = (set(), False, 0) if given else _listed(table, file, options.on)
    wanted = Takedowns(frozenset(map(stored_url, entries)), frozenset(entries))
    spooled = _spooled(own, wanted)
    earlier = table.sources.takedowns() | origins.takedowns() | given | spooled
    named = samples_in(earlier, own) | named
    # A picture that this set has left out may have a copy in it, and only a source can show that.
    outside = origins.holding(wanted) if unmatched else {}
    pictures = Pictures(table, options.distance, run, [each for place in outside for each in origins.sets[place]])
    if spooled.signatures:
        named[~named] = list(map(bool, pictures.describe(~named, partial(has_signature, spooled.signatures))))
    pictures.excused = np.concatenate([named, *outside.values()])
    rows = list(_rows_named(table, going := pictures.with_copies(pictures.excused, ~named), entries))
    urls = {*(row[URL] for row in rows), *(entry for entry in entries if "://" in entry)}
    hashes = {*(row.get("hash") for row in rows), *filter(_HEX_HASH.fullmatch, entries)}
    signatures = frozenset[str]().union(*filter(None, pictures.describe(going, signatures_of)))
    record = earlier | Takedowns(
        frozenset(map(stored_url, filter(None, urls))), frozenset(filter(None, hashes)), signatures
    )
    # An earlier takedown may have removed what the file names, and an unfinished download may yet come to it.
    if not (rows or signatures or earlier or (record and not is_complete)):
        raise OptionError(
            f"Nothing in {file} matches a row of {table.sources.name}, so nothing was taken down. Check that the file "
            "is for this folder, or name its column with --on."
        )
    samples = [
        {
            "folder": table.sources.locate(shard)[0].folder.name,
            "key": row["key"],
            URL: stored_url(row[URL]),
            "named": bool(named[row[NUMBER]]),
        }
        for shard, found in table.scan(NAMING_COLUMNS)
        for row in found.filter(pa.array(record.among(found), pa.bool_())).to_pylist()
    ]
    return record, pa.Table.from_pylist(samples, _SAMPLES), unmatched
