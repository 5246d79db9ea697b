"""What a cluster's task does on its node: run the supervisor on a batch of shards."""

import os
import socket
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from img2shards.errors import BusyError, Img2ShardsError, UsageError
from img2shards.execution.child import Work
from img2shards.execution.cluster.progress import BatchProgress, DriverAddress, ProgressSender
from img2shards.execution.messages import Done, Task
from img2shards.execution.read_ahead import TaskStream
from img2shards.execution.supervisor import Capacity, Supervisor
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import read_job
from img2shards.folder.locks import shard_lock
from img2shards.machine import usable_cores
from img2shards.options.job import RunOptions, StorageOptions
from img2shards.options.settings import with_absolute_paths
from img2shards.storage.disk import storage_errors

# NFS keeps a dead client's locks for a lease of 90 seconds.
_LOCK_SECONDS = 150.0


@dataclass(frozen=True)
class SharedFolder:
    """The driver's folder, which every node must see too."""

    url: str
    options: StorageOptions
    job_id: str | None
    """None for a folder of img2dataset's."""
    log_name: str | None
    """None if the run only reads."""

    @classmethod
    def of(cls, folder: Folder, log_name: str | None) -> "SharedFolder":
        job = read_job(folder)
        return cls(folder.url, with_absolute_paths(folder.options, "work_dir"), job.job_id if job else None, log_name)

    def prepare_node(self, shards: list[int]) -> Path:
        """Check that this node has the folder and that the shards are free. Gives the place for the workers' log."""
        folder = Folder(self.url, self.options)
        job = read_job(folder)
        if (job and job.job_id) != self.job_id or not (job or folder.storage.list()):
            found = "holds another job" if job else "has no job.json" if self.job_id else "is missing or empty"
            remedy = (
                "Mount one file system at that path on every node, or write to an object store."
                if folder.root
                else "Give every node the same endpoint, in its environment or --storage_options."
            )
            raise UsageError(f"{folder.name} {found} here, so it is not shared with the driver. {remedy}")
        if self.log_name is None:
            return Path(os.devnull)
        folder.prepare()
        if job:
            for shard in shards:
                _wait_for_lock(folder, job.naming.stem(shard))
        return folder.work / self.log_name


def _wait_for_lock(folder: Folder, stem: str) -> None:
    """The driver keeps other runs out, so a lock that is held belongs to an earlier attempt at this task."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            with shard_lock(folder, stem):
                return
        except BusyError:
            if time.monotonic() > deadline:
                raise


@dataclass(frozen=True)
class Batch:
    work: Work
    tasks: list[Task]
    options: RunOptions
    folder: SharedFolder
    driver: DriverAddress


@dataclass(frozen=True)
class BatchResult:
    progress: BatchProgress
    results: list[Done]
    error: Img2ShardsError | None
    """A value, since Ray and Spark would wrap an exception, lose its exit code, and run the task again."""


def run_batch(batch: Batch, cores: int) -> BatchResult:
    """Safe to run again after a death, on any node."""
    fault = None
    with closing(ProgressSender(batch.driver, batch.tasks[0].number)) as sender:
        try:
            with storage_errors(batch.folder.url):
                log = batch.folder.prepare_node([task.number for task in batch.tasks])
                capacity = Capacity(cores, cores, max(cores, usable_cores()))
                Supervisor(batch.work, batch.options, capacity, log, sender.report).run(TaskStream(iter(batch.tasks)))
        except Img2ShardsError as error:
            fault = type(error)(f"On {socket.gethostname()}: {error}")
    return BatchResult(sender.progress, sender.results, fault)
