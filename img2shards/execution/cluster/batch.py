"""What a cluster's task does on its node: run the supervisor on a batch of shards, and tell the driver how it goes.

Ray and Spark tell the driver nothing until a task has ended, so progress travels by UDP. Each datagram holds a task's
totals so far, and so does the task's result, so a firewall costs only the liveliness of the progress bar.
"""

import hmac
import json
import os
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from img2shards.errors import BusyError, Img2ShardsError, UsageError
from img2shards.execution.child import Work
from img2shards.execution.messages import Done, Event, Heartbeat, Notice, Task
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
_SEND_SECONDS = 1.0
_POLL_SECONDS = 0.1
_MAX_NOTICES = 20
_SIGNATURE_BYTES = 32


class DriverAddress(NamedTuple):
    host: str
    port: int
    """0 if the driver could not listen."""
    key: bytes


@dataclass
class BatchProgress:
    """All that one attempt at a batch has done so far."""

    first_shard: int
    attempt: str = field(default_factory=lambda: secrets.token_hex(8))
    events: int = 0
    """How many went into it. Of two datagrams, the later has more."""
    totals: Heartbeat = field(default_factory=Heartbeat)
    notices: list[str] = field(default_factory=list)

    def encode(self) -> bytes:
        return json.dumps(vars(self) | {"totals": vars(self.totals)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "BatchProgress":
        fields = json.loads(data)
        totals = fields.pop("totals")
        shards = {int(number): state for number, state in totals["shards"].items()}
        return cls(**fields, totals=Heartbeat(Counter(totals["counts"]), shards, totals["statuses"]))


def _signature(key: bytes, body: bytes) -> bytes:
    return hmac.digest(key, body, "sha256")


def _socket_for(host: str, port: int, attach: Callable[[socket.socket, tuple[str, int]], None]) -> socket.socket | None:
    channel = None
    try:
        channel = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
        attach(channel, (host.strip("[]"), port))
    except OSError:
        if channel:
            channel.close()
        return None
    return channel


class ProgressSender:
    """A task's end: it adds up the supervisor's events, and sends the totals every second."""

    def __init__(self, driver: DriverAddress, first_shard: int) -> None:
        self.progress = BatchProgress(first_shard)
        self.results: list[Done] = []
        self._key, self._sent = driver.key, 0.0
        self._socket = _socket_for(driver.host, driver.port, socket.socket.connect) if driver.port else None

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def report(self, event: Event) -> None:
        self.progress.events += 1
        match event:
            case Heartbeat():
                self.progress.totals.add(event)
            case Notice(text) if len(self.progress.notices) < _MAX_NOTICES:
                self.progress.notices.append(text)
            case Done():
                self.results.append(event)
        if self._socket and time.monotonic() - self._sent >= _SEND_SECONDS:
            self._sent, body = time.monotonic(), self.progress.encode()
            with suppress(OSError):
                self._socket.send(_signature(self._key, body) + body, socket.MSG_DONTWAIT)


class ProgressReceiver:
    """The driver's end. It listens only at the address by which the cluster itself reaches the driver."""

    def __init__(self, host: str, deliver: Callable[[BatchProgress], None]) -> None:
        channel = _socket_for(host, 0, socket.socket.bind)
        self.address = DriverAddress(host, channel.getsockname()[1] if channel else 0, secrets.token_bytes(32))
        self._closed = False
        self._thread = threading.Thread(target=self._listen, args=(channel, deliver), name="progress", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._thread.join()

    def _listen(self, channel: socket.socket | None, deliver: Callable[[BatchProgress], None]) -> None:
        if channel is None:
            return
        with channel:
            channel.settimeout(_POLL_SECONDS)
            while not self._closed:
                with suppress(OSError):
                    datagram = channel.recv(1 << 16)
                    signature, body = datagram[:_SIGNATURE_BYTES], datagram[_SIGNATURE_BYTES:]
                    if hmac.compare_digest(signature, _signature(self.address.key, body)):
                        deliver(BatchProgress.decode(body))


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
