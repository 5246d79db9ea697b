"""What download, retry and repair have in common: the checks before, the run of the workers, and the checks after."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache

import pyarrow as pa

from img2shards.dataset.sizes import write_sizes
from img2shards.downloader.hashes import Hasher
from img2shards.downloader.host_sample import HostSampler
from img2shards.downloader.tally import Tally
from img2shards.downloader.worker.start import DownloadWork
from img2shards.errors import DamageError, StorageError
from img2shards.execution.engine import Engine
from img2shards.execution.messages import Event, Task
from img2shards.execution.read_ahead import TaskStream
from img2shards.fetch import preflight
from img2shards.fetch.shared_state import remove_if_unused
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.record import Job, read_job, update_job
from img2shards.folder.locks import remove_progress, rewriting
from img2shards.folder.names import SIZES
from img2shards.folder.shard.rows import unpack_rows
from img2shards.folder.shard.task import ShardTask
from img2shards.formats.parquet import read_metadata
from img2shards.machine import affordable_workers, usable_cores
from img2shards.options.fetch import FetchOptions
from img2shards.options.job import RunOptions
from img2shards.options.settings import Settings, shaping, with_absolute_paths
from img2shards.records import URL
from img2shards.redaction import is_redacted

FIRST_ROWS = 1000
_SAVED_URLS = 6


def check_files_named_by(settings: Settings) -> None:
    """Meet a bad side file now, not in every worker."""
    preflight.check(settings.fetch)
    Hasher(settings.hashes)
    if settings.download.reuse:
        from img2shards.downloader.reuse import open_old_folder

        output = Folder(settings.output.output_folder, settings.storage)
        with open_old_folder(settings.download.reuse, output, settings.images, settings.hashes, settings.fetch):
            pass


def run_options(settings: Settings) -> RunOptions:
    """By default a process for each core, as far as the memory goes."""
    affordable = affordable_workers(settings.fetch.max_memory)
    if settings.run.processes_count or affordable >= usable_cores():
        return settings.run
    return replace(settings.run, processes_count=affordable)


def _saved_urls(folder: Folder, job: Job, shard: int | None) -> tuple[str, ...]:
    if shard is not None:
        with suppress(DamageError, FileNotFoundError):
            rows = read_metadata(folder.storage, job.naming.stem(shard), (URL, "status")).to_pylist()
            saved = [row[URL] for row in rows if row["status"] == "success" and not is_redacted(row[URL])]
            return tuple(saved[:: max(1, len(saved) // _SAVED_URLS)][:_SAVED_URLS])
    return ()


def unless_empty(tasks: Iterator[ShardTask]) -> Iterator[ShardTask] | None:
    """The same tasks, if there is a first. It keeps no hold on that one, which may be large."""
    first = list(itertools.islice(tasks, 1))
    return itertools.chain(map(list.pop, [first]), tasks) if first else None


def _settled(engine: Engine, job: Job, fetch: FetchOptions, shard: int, first_urls: Sequence[str]) -> FetchOptions:
    """Unless --public_only is given, each list is judged once by its first hosts, and job.json keeps the choice."""
    segment = job.segment_of(shard)
    if fetch.public_only is not None or segment.public_only is not None:
        chosen = segment.public_only if fetch.public_only is None else fetch.public_only
        return preflight.settle(replace(fetch, public_only=chosen), first_urls)
    fetch = preflight.settle(fetch, first_urls)
    segment.public_only = fetch.public_only
    if segment.files:
        update_job(engine.folder, lambda stored: setattr(stored.segment_of(shard), "public_only", fetch.public_only))
    if fetch.public_only is False:
        engine.notice(
            "Most of the list's first hosts are private, so private addresses are allowed. --public_only refuses them."
        )
    return fetch


def fetch_shards(
    engine: Engine,
    job: Job,
    settings: Settings,
    tasks: Iterator[ShardTask],
    tally: Tally,
    shard_with_samples: int | None,
    interrupt: Callable[[], None],
    host_sampler: HostSampler | None = None,
    first_rows: pa.Table | None = None,
) -> None:
    """Commit every task's shard, or raise. `interrupt` ends `tasks` from another thread.

    The list's `first_rows` settle what may be requested. Without them, the first task's rows do.
    """
    folder, first = engine.folder, [next(tasks)]
    folder.check_writable()
    listed = (first_rows or unpack_rows(first[0].rows))[URL][:FIRST_ROWS].to_pylist()
    fetch = _settled(engine, job, settings.fetch, first[0].number, list(filter(None, listed)))
    tasks = itertools.chain(map(list.pop, [first]), tasks)
    work = DownloadWork(
        folder.url,
        with_absolute_paths(folder.options, "work_dir"),
        replace(job, segments=[]),  # A list of thousands of files is of no use to a worker.
        replace(settings.images, **{name: job.setting(name) for name in shaping(settings.images)}),
        with_absolute_paths(settings.hashes, "placeholder_hashes"),
        with_absolute_paths(fetch, "blocked_domains"),
        _saved_urls(folder, job, shard_with_samples),
        host_sampler.name if host_sampler else None,
    )

    stack = ExitStack()
    keep_readers_out = cache(lambda: stack.enter_context(rewriting(folder)))

    def hand_out(task: ShardTask) -> Task:
        if task.rewrites:
            keep_readers_out()
        tally.planned[task.number] = task.count
        return Task(task.number, task, task.count, len(task.rows))

    def report(event: Event) -> None:
        tally.report(event)
        if host_sampler and tally.workers.wants_host_sample:
            host_sampler.start()

    try:
        with stack:
            if location := settings.download.reuse:
                from img2shards.downloader.reuse import finding_old_samples, open_old_folder

                old, inventory = stack.enter_context(
                    open_old_folder(location, folder, settings.images, settings.hashes, fetch)
                )
                finding = finding_old_samples(old, inventory, engine, blocks_domains=bool(fetch.blocked_domains))
                work, tasks = replace(work, reuse=old), map(stack.enter_context(finding), tasks)
            engine.run(work, TaskStream(map(hand_out, tasks), interrupt), report)
    finally:
        remove_progress(folder, engine.options.rank)
        if host_sampler:
            host_sampler.close()
    # After a stop, the next run can use what the workers have learnt of hosts.
    remove_if_unused(folder.shared_by_workers)


def close_folder(engine: Engine, tally: Tally) -> bool:
    """Check this run's files against a fresh listing. If every shard is committed, write sizes.json and say so."""
    folder = engine.folder
    if tally.planned:
        raise StorageError(f"The run ended without shard {min(tally.planned)} of {folder.name}, which was planned.")
    listing = folder.storage.list()
    for marker in tally.written.values():
        if faults := marker.faults(listing):
            raise StorageError(f"{folder.name} does not hold what was written: {faults[0]}.")
    job = read_job(folder)
    if job is None:
        raise DamageError(f"{folder.name} lost its job.json during the run. Run the same command again.")
    unchanged = SIZES in listing and not tally.written and tally.shards == job.shard_count
    complete = unchanged or write_sizes(Inventory(folder, job, listing))
    # Another rank may have rewritten a shard since we read its marker, so look again until nothing has changed.
    written = None
    while complete and engine.options.world_size > 1 and written != (written := folder.storage.read(SIZES)):
        complete = write_sizes(Inventory(folder, job))
    if complete and job.overwriting:
        update_job(folder, lambda stored: setattr(stored, "overwriting", False))
    return complete
