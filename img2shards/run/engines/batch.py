"""What a task of any engine does on its node: run the supervisor on a batch of shards."""

import socket
import time
from dataclasses import dataclass, replace

from img2shards.errors import BusyError, Img2ShardsError, UsageError
from img2shards.run.engines.news import News, Reporter, ReturnAddress
from img2shards.run.messages import Brief
from img2shards.run.supervisor import supervise
from img2shards.storage.disk import storage_errors
from img2shards.store.folder import Folder
from img2shards.store.job.record import read_job
from img2shards.store.locks import shard_lock
from img2shards.store.shard.open_shard import ShardResult, ShardTask

# NFS keeps a dead client's locks for a lease of 90 seconds.
_LOCK_PATIENCE = 150.0


@dataclass(frozen=True)
class Batch:
    brief: Brief
    tasks: list[ShardTask]
    driver: ReturnAddress


@dataclass(frozen=True)
class Finished:
    news: News
    results: list[ShardResult]
    error: Img2ShardsError | None
    """A value, since an engine would wrap an exception, lose its exit code, and run the task again."""


def run_batch(batch: Batch, cores: int) -> Finished:
    """Safe to run again after a death, on any node: a committed shard is left as it is."""
    brief = replace(batch.brief, run=replace(batch.brief.run, processes_count=cores))
    fault = None
    with Reporter(batch.driver, batch.tasks[0].number) as reporter:
        try:
            with storage_errors(brief.url):
                folder = Folder(brief.url, brief.storage)
                _require_the_drivers_folder(folder, brief.job.job_id)
                folder.prepare()
                for task in batch.tasks:
                    _outwait_dead_holder(folder, brief.job.naming.stem(task.number))
                supervise(brief, iter(batch.tasks), reporter.report, cores=cores)
        except Img2ShardsError as error:
            fault = type(error)(f"On {socket.gethostname()}: {error}")
    return Finished(reporter.news, reporter.results, fault)


def _require_the_drivers_folder(folder: Folder, job_id: str) -> None:
    job = read_job(folder)
    if job is None or job.job_id != job_id:
        found = "has no job.json" if job is None else "holds another job"
        remedy = (
            "Mount one file system at that path on every node, or write to an object store."
            if folder.root
            else "Give every node the same endpoint, in its environment or --storage_options."
        )
        raise UsageError(f"{folder.name} {found} here, so it is not shared with the driver. {remedy}")


def _outwait_dead_holder(folder: Folder, stem: str) -> None:
    """The driver keeps other runs out, so a lock that is held belongs to an earlier attempt at this task."""
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            with shard_lock(folder, stem):
                return
        except BusyError:
            if time.monotonic() > deadline:
                raise
