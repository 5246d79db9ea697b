"""Which of a list's URLs a folder has already, from other lists. DuckDB joins them, on disk if need be."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from img2shards.errors import DamageError, MismatchError, UsageError
from img2shards.execution.engine import Engine
from img2shards.folder.folder import Folder
from img2shards.folder.job.admit import Admission
from img2shards.folder.job.growth import shards_of
from img2shards.folder.job.record import Job, ListEntry, Segment
from img2shards.folder.job.sharding import list_entries, split_list
from img2shards.folder.shard.rows import redact_rows
from img2shards.formats.parquet import read_metadata
from img2shards.lists import UrlList
from img2shards.machine import ordered_map, reading_threads
from img2shards.records import URL

_FEW = 10
"""So few repeats are never taken for a mistake."""


def _find_new(
    folder: Folder, job: Job, shards: Iterable[int], url_list: UrlList, entries: list[ListEntry], *, exact: bool
) -> pa.ChunkedArray:
    """For each row of the entries, whether these shards lack its URL. Unless `exact`, damaged ones are passed over."""
    from img2shards.dataset.query.database import connect

    def stored_urls(shard: int) -> pa.Table | None:
        with suppress(DamageError, FileNotFoundError):
            return read_metadata(folder.storage, job.naming.stem(shard), (URL,))
        if exact:
            raise DamageError(
                f"--skip_existing_urls cannot read {folder.name}/{job.naming.stem(shard)}.parquet. Run: img2shards "
                f"verify --repair {folder.name}"
            )
        return None

    rows_per_shard = job.setting("number_sample_per_shard")
    listed = (part.rows.select([URL]) for part in split_list(url_list, [Segment(0, entries, {})], rows_per_shard))
    stored = ordered_map(stored_urls, shards, reading_threads(remote=not folder.root))
    with connect(folder.options.work_dir) as database:
        for name, tables in (("listed", listed), ("stored", stored)):
            database.execute(f"CREATE TABLE {name} (hash UHUGEINT)")
            for table in filter(None, tables):
                database.from_arrow(redact_rows(table)).project(f"md5_number(trim({URL}))").insert_into(name)
        query = "SELECT (hash IN (FROM stored)) IS NOT TRUE FROM listed ORDER BY rowid"
        return database.sql(query).to_arrow_table().column(0)


def _count(mask: pa.ChunkedArray) -> int:
    return sum(chunk.true_count for chunk in mask.chunks)


def without_existing(folder: Folder, job: Job, segment: Segment, url_list: UrlList) -> tuple[UrlList, int]:
    """The list as a segment that skips existing URLs reads it, and how many rows that leaves out."""
    if not segment.first_shard:
        return url_list, 0
    if not url_list.rereadable:
        raise UsageError("--skip_existing_urls reads the list twice, which a pipe does not allow. Save it to a file.")
    if job.format.suffix is None:
        raise UsageError(f"--skip_existing_urls needs the folder's URLs, which the {job.format.name} format drops.")
    entries = list_entries(url_list)
    is_new = _find_new(folder, job, range(segment.first_shard), url_list, entries, exact=True)
    return url_list.keeping(is_new, [entry.rows or 0 for entry in entries]), len(is_new) - _count(is_new)


def _other_shards(job: Job, own: Sequence[Segment]) -> list[int]:
    others = [segment for segment in job.segments if not any(segment is each for each in own)]
    return shards_of(others, range(job.segments[-1].first_shard)) if job.format.suffix is not None else []


def check_overlap(engine: Engine, admission: Admission, url_list: UrlList) -> UrlList:
    """Say how many of the added rows' URLs other lists have brought. If asked, give the list without them."""
    folder, job, last = engine.folder, admission.job, admission.segments[-1]
    if last.skips_existing:
        url_list, skipped = without_existing(folder, job, last, url_list)
        admission.notices.append(f"Leaving out {skipped:,} rows whose URL {folder.name} has already.")
        return url_list
    others = _other_shards(job, admission.segments)
    if not (admission.added and others) or url_list.options.skip_existing_urls is False:
        return url_list
    if not url_list.rereadable:
        admission.notices.append("A pipe is read only once, so its URLs are not compared with those in the folder.")
        return url_list
    engine.notice(f"Comparing the list's URLs with those in {folder.name}.")
    is_new = _find_new(folder, job, others, url_list, list(map(replace, admission.added)), exact=False)
    existing = len(is_new) - _count(is_new)
    finding = f"{folder.name} already has {existing:,} of the {len(is_new):,} URLs that this list would add"
    known = {
        entry.fingerprint for each in (admission.stored or job).segments for entry in each.files if each is not last
    }
    repeats_a_file = any(entry.fingerprint in known and not entry.start for entry in admission.added)
    if existing > max(len(is_new) / 2, _FEW) or (existing and repeats_a_file):
        raise MismatchError(
            f"{finding}. To add only the others, pass --skip_existing_urls True. To add them all, pass "
            "--skip_existing_urls False."
        )
    if existing:
        admission.notices.append(
            f"{finding}, and gets them again. To skip them, stop and pass --skip_existing_urls True."
        )
    return url_list
