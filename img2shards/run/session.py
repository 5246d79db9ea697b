"""What download, retry and repair have in common: the lock, the log, the workers' brief and the closing checks."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from img2shards.dataset.catalog import Catalog
from img2shards.dataset.sizes import write_sizes
from img2shards.errors import DamageError, StorageError
from img2shards.fetch import preflight
from img2shards.formats.parquet import read_metadata
from img2shards.options.settings import Settings
from img2shards.records import URL
from img2shards.run.hashes import Hasher
from img2shards.run.journal import Journal
from img2shards.run.messages import Brief, Engine
from img2shards.run.tally import Observer, Tally
from img2shards.storage.disk import storage_errors
from img2shards.store.folder import Folder
from img2shards.store.job.record import Job, read_job, update_job
from img2shards.store.locks import run_lock
from img2shards.store.names import SIZES
from img2shards.store.shard.open_shard import ShardTask
from img2shards.store.storage import PRIVATE

_HINTS = 6


def check_files_named_by(settings: Settings) -> None:
    """Meet a bad side file now, not in every worker."""
    preflight.check(settings.fetch)
    Hasher(settings.hashes)


@contextmanager
def session(folder: Folder, command: str, observer: Observer, rank: int = 0, world_size: int = 1) -> Iterator[Tally]:
    with storage_errors(folder.name):
        folder.prepare()
        with run_lock(folder, command, rank, world_size):
            journal = Journal(folder.work / ("run.log" if world_size == 1 else f"run-{rank}.log"))
            tally = Tally(observer, journal)
            with journal.story(command), storage_errors(folder.name):
                yield tally
            journal.write(
                f"Finished: {tally.saved:,} of {tally.rows:,} rows saved, in {tally.shards:,} shards. "
                f"Failures: {dict(tally.reasons.most_common()) or 'none'}"
            )


def _make_brief(folder: Folder, job: Job, settings: Settings, tally: Tally, sampled_shard: int | None) -> Brief:
    hints: list[str] = []
    if sampled_shard is not None:
        with suppress(DamageError, FileNotFoundError):
            rows = read_metadata(folder.storage, job.naming.stem(sampled_shard), (URL, "status")).to_pylist()
            saved = [row[URL] for row in rows if row["status"] == "success"]
            hints = saved[:: max(1, len(saved) // _HINTS)][:_HINTS]
    # A list of thousands of files is of no use to a worker.
    bare_job = replace(job, segments=[])
    options = (settings.images, settings.hashes, settings.fetch, settings.run)
    return Brief(folder.url, folder.options, bare_job, *options, tuple(hints), tally.journal.path.name)


def run_tasks(
    folder: Folder,
    job: Job,
    settings: Settings,
    tasks: Iterator[ShardTask],
    tally: Tally,
    sampled_shard: int | None,
    engine: Engine,
) -> None:
    if folder.root is None:
        # Keys that can only read should fail now, not after a shard's worth of fetching.
        probe = f"{PRIVATE}/probe-{uuid.uuid4().hex}"
        folder.write(probe, b"probe")
        folder.storage.remove([probe])
    engine(_make_brief(folder, job, settings, tally, sampled_shard), tasks, tally.report)


def close_folder(folder: Folder, tally: Tally) -> bool:
    """Check this run's files against a fresh listing. If every shard is committed, write sizes.json and say so."""
    listing = folder.storage.list()
    for marker in tally.written.values():
        if faults := marker.faults(listing):
            raise StorageError(f"{folder.name} does not hold what was written: {faults[0]}.")
    job = read_job(folder)
    if job is None:
        raise DamageError(f"{folder.name} lost its job.json during the run. Run the same command again.")
    unchanged = SIZES in listing and not tally.written and tally.shards == job.shard_count
    complete = unchanged or write_sizes(Catalog(folder, job, listing))
    if complete and job.overwriting:
        update_job(folder, lambda stored: setattr(stored, "overwriting", False))
    return complete
