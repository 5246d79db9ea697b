"""The engine that every command runs on: it holds the folder's lock and log, and places the work on its shards."""

import importlib.util
import inspect
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from img2shards.errors import missing_extra
from img2shards.execution.child import Work
from img2shards.execution.cluster.batch import SharedFolder
from img2shards.execution.cluster.driver import Cluster, ClusterDriver, on_own_thread
from img2shards.execution.function import FunctionWork
from img2shards.execution.messages import Done, Event, Heartbeat, Notice, Report, Task
from img2shards.execution.read_ahead import TaskStream
from img2shards.execution.supervisor import Capacity, Supervisor
from img2shards.folder.folder import Folder
from img2shards.folder.locks import run_lock
from img2shards.machine import ordered_map, usable_cores
from img2shards.options.job import RunOptions
from img2shards.redaction import redact
from img2shards.storage.disk import storage_errors
from img2shards.version import __version__

R = TypeVar("R")

_EXTRAS = {"ray": "ray", "pyspark": "spark"}
_REPEAT_SECONDS = 20.0


class Observer(Protocol):
    """Shows the user how a run goes."""

    def notice(self, text: str) -> None: ...

    def count(self, stage: str, done: int, total: int) -> None:
        """So many of a stage's shards are done."""


class Engine:
    """Made by `open_engine`. `map` runs a function over shards, and `run` work that has a worker loop of its own."""

    def __init__(
        self, folder: Folder, options: RunOptions, observer: Observer, command: str, writes: bool, resources: ExitStack
    ) -> None:
        self.folder, self.options = folder, options
        self.observer, self._writes, self._resources = observer, writes, resources
        self._processes = options.processes_count or usable_cores()
        self._noticed: dict[str, float] = {}
        name = "run.log" if options.world_size == 1 else f"run-{options.rank}.log"
        self.log_path = folder.work / name if writes else Path(os.devnull)
        self.log = resources.enter_context(_run_log(self.log_path, command))

    def own(self, shards: Iterable[int]) -> list[int]:
        """Those of the shards that fall to this rank."""
        return [shard for shard in shards if self.options.owns(shard)]

    def notice(self, text: str) -> None:
        self.log.info(text := redact(text))
        # What one worker has to say, such as of an outage, the others often say too.
        now = time.monotonic()
        self._noticed = {said: then for said, then in self._noticed.items() if now - then < _REPEAT_SECONDS}
        if text not in self._noticed:
            self._noticed[text] = now
            self.observer.notice(text)

    def map(
        self,
        function: Callable[[Any], R],
        shards: Sequence[int],
        stage: str,
        *,
        inputs: Iterable[Any] | None = None,
        threads: int = 1,
        light: bool = False,
        uses_pandas: bool = False,
    ) -> dict[int, R]:
        """Call a function with each shard's number, or with its item of `inputs`, and give the results by number.

        The function is pickled once for each process, which works on `threads` shards at a time. It must be safe to
        call again for a shard after a worker's death. Its exception stops the run. Work that is `light`, meaning that
        starting processes would take longer, stays in this process unless there is a cluster.
        """
        work = FunctionWork(function, self.folder.name, threads, uses_pandas)
        results: dict[int, R] = {}
        finished: set[int] = set()

        def report(event: Event) -> None:
            if isinstance(event, Done):
                results[event.number] = event.value
                finished.add(event.number)
            elif isinstance(event, Heartbeat):
                finished.update(event.shards)
            self.observer.count(stage, len(finished), len(shards))

        tasks = map(Task, shards, shards if inputs is None else inputs)
        stays_here = self.options.is_local and (light or min(self._processes, len(shards)) == 1)
        try:
            if stays_here or not shards:
                with closing(ordered_map(work.call, tasks, threads)) as calls:
                    for done in calls:
                        report(done)
            else:
                self.run(work, TaskStream(tasks), report)
        finally:
            # It may have threads of its own, which a traceback would keep alive.
            if inspect.isgenerator(inputs) and not inputs.gi_running:
                inputs.close()
        return {shard: results[shard] for shard in shards}

    def run(self, work: Work, stream: TaskStream, report: Report) -> None:
        """Have worker processes do every task, or raise. `report` gets their heartbeats and results."""

        def dispatch(event: Event) -> None:
            if isinstance(event, Notice):
                self.notice(event.text)
            else:
                report(event)

        if not self.options.is_local:
            folder = SharedFolder.of(self.folder, self.log_path.name if self._writes else None)
            ClusterDriver(self._cluster, work, self.options, folder, dispatch).run(stream)
        else:
            capacity = Capacity(self._processes, usable_cores(), self._processes)
            Supervisor(work, self.options, capacity, self.log_path, dispatch).run(stream)

    @cached_property
    def _cluster(self) -> Cluster:
        """Started or joined when there first is work for it, and kept for the command's later stages."""
        if self.options.distributor == "ray":
            from img2shards.execution.cluster.ray import ray_cluster

            cluster = ray_cluster(self._processes, self.notice)
        else:
            from img2shards.execution.cluster.spark import spark_cluster

            cluster = spark_cluster(self._processes, self.options.subjob_size, self.notice)
        return self._resources.enter_context(on_own_thread(cluster))


def require_distributor(options: RunOptions) -> None:
    """It imports nothing, since Ray takes some of its settings when it is imported."""
    if (extra := _EXTRAS.get(options.distributor)) and not importlib.util.find_spec(options.distributor):
        raise missing_extra(extra, f"--distributor {options.distributor}")


@contextmanager
def open_engine(
    folder: Folder, command: str, options: RunOptions, observer: Observer, *, writes: bool = True
) -> Iterator[Engine]:
    """Begin a command's run. One that `writes` holds the folder's lock, which ranks share, and keeps a log there."""
    require_distributor(options)
    with storage_errors(folder.name), ExitStack() as resources:
        if writes:
            folder.prepare()
            resources.enter_context(run_lock(folder, command, options.rank, options.world_size))
        engine = Engine(folder, options, observer, command, writes, resources)
        with storage_errors(folder.name):  # Again, so that the log gets the error in its final words.
            yield engine


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the writes that matter."""


@contextmanager
def _run_log(path: Path, command: str) -> Iterator[logging.Logger]:
    """Keeps a run's story when the terminal does not. A logger from `getLogger` would mix the runs of a process."""
    log, handler = logging.Logger("img2shards"), _LogFile(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.info(f"img2shards {__version__} starts: {command}")
    try:
        yield log
    except BaseException as error:
        log.error(f"Stopped: {str(error) or type(error).__name__}")
        raise
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()
