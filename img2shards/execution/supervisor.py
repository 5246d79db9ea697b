"""Hand shards to worker processes, and replace any worker that dies or stalls."""

import io
import math
import os
import pickle
import queue
import tempfile
import time
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from img2shards.errors import Img2ShardsError, TemporaryError
from img2shards.execution.child import EXIT_EXCEPTION, HEARTBEAT_SECONDS, Work
from img2shards.execution.messages import (
    Assignment,
    CoreShare,
    Crash,
    Done,
    Heartbeat,
    Notice,
    Report,
    ShardError,
    Task,
    WantsShard,
)
from img2shards.execution.process import Disconnected, WorkerProcess, anonymous_file
from img2shards.execution.read_ahead import ReadAhead, TaskStream
from img2shards.machine import has_memory_ulimit, tells_of_no_memory
from img2shards.options.job import RunOptions

_START_UP_SECONDS = 45.0
_DEATHS_WITHOUT_PROGRESS = 5
_LARGE_TASK_BYTES = 8 << 20
_OUT_OF_MEMORY = "A worker ran out of memory. Allow more, or lower --processes_count or --max_pixels."


@dataclass(frozen=True)
class Capacity:
    """What one supervisor may use of its machine."""

    workers: int
    cores: int
    machine_workers: int
    """With those of the run's other supervisors on the machine."""


class _Unfinished:
    """A task that has been handed out, kept in case its worker dies, and what has gone wrong with it so far."""

    def __init__(self, task: Task, scratch: Path | None) -> None:
        self.errors = 0
        self.deaths = 0
        """Of its workers, in a row and with no work done between them."""
        self.crashes: list[Crash] = []
        # Large ones wait on disk, or the parent would hold as much as all its workers together.
        large = task.size > _LARGE_TASK_BYTES
        self.assignment = tempfile.TemporaryFile(dir=scratch) if large else io.BytesIO()  # noqa: SIM115
        pickle.dump(Assignment(task), self.assignment, pickle.HIGHEST_PROTOCOL)

    def note_crash(self, crash: Crash) -> None:
        self.crashes.append(crash)
        self.assignment.seek(0)
        task = pickle.load(self.assignment).task
        self.assignment.seek(0)
        pickle.dump(Assignment(task, tuple(self.crashes)), self.assignment, pickle.HIGHEST_PROTOCOL)
        self.assignment.truncate()


def _stop_if_out_of_memory(last_words: str) -> None:
    """Some libraries end the process when they get no memory. That is no row's fault, and would happen again."""
    if tells_of_no_memory(last_words):
        raise TemporaryError(_OUT_OF_MEMORY)


class Supervisor:
    def __init__(self, work: Work, options: RunOptions, capacity: Capacity, log: Path, report: Report) -> None:
        self._work, self._options, self._capacity, self._log, self._report = work, options, capacity, log, report
        self._inbox: queue.SimpleQueue[tuple[WorkerProcess, object] | None] = queue.SimpleQueue()
        self._workers: list[WorkerProcess] = []
        self._returned: deque[int] = deque()
        self._unfinished: dict[int, _Unfinished] = {}
        self._abandoned: dict[int, str] = {}
        self._unreported = Heartbeat()

    def run(self, stream: TaskStream) -> None:
        """Reports every task as Done, or raises."""
        with (
            anonymous_file() if self._log == Path(os.devnull) else self._log.open("a+b") as self._output,
            closing(ReadAhead(stream, 2, lambda: self._inbox.put(None))) as planned,
        ):
            try:
                self._loop(planned)
            finally:
                for worker in self._workers:
                    worker.kill()
                for worker in self._workers:
                    worker.reap()
                for unfinished in self._unfinished.values():
                    unfinished.assignment.close()
        if self._abandoned:
            shard, cause = min(self._abandoned.items())
            where = f"See {self._log}; the" if self._log.is_file() else "The"
            raise Img2ShardsError(
                f"{len(self._abandoned)} of the shards could not be finished. Shard {shard}: {cause}. "
                f"{where} same command tries again."
            )

    def _loop(self, planned: ReadAhead) -> None:
        checked = time.monotonic()
        while not planned.exhausted or self._returned or any(worker.shards for worker in self._workers):
            with suppress(queue.Empty):
                if received := self._inbox.get(timeout=max(0, checked + HEARTBEAT_SECONDS - time.monotonic())):
                    self._handle(*received)
            if (now := time.monotonic()) - checked >= HEARTBEAT_SECONDS:
                self._report_heartbeats()
                # Time for which the whole job was suspended is no worker's silence.
                self._replace_stalled(min(now - checked, 4 * HEARTBEAT_SECONDS))
                checked = now
            # What fails shard after shard is no shard's own fault, so the rest of the list would fare no better.
            if len(self._abandoned) >= max(3, self._capacity.workers):
                planned.close()
                self._returned.clear()
            self._assign(planned)

    def _report_heartbeats(self) -> None:
        """As one, or the caller's work on each would grow with the square of the workers."""
        heartbeat, self._unreported = self._unreported, Heartbeat()
        self._report(heartbeat)

    def _handle(self, worker: WorkerProcess, message: object) -> None:
        if isinstance(message, Img2ShardsError):
            raise message
        if worker not in self._workers:
            return
        worker.silence, worker.started = 0, True
        match message:
            case Heartbeat(counts):
                worker.made_progress |= any(counts.values())
                self._unreported.add(message)
            case Notice():
                self._report(message)
            case WantsShard():
                worker.wants_shard = True
            case Done(number):
                worker.shards.remove(number)
                self._unfinished.pop(number).assignment.close()
                self._report_heartbeats()
                self._report(message)
            case ShardError(number, text):
                _stop_if_out_of_memory(text)
                self._unfinished[number].errors += 1
                hopeless = self._unfinished[number].errors > self._options.max_shard_retry
                worker.shards.remove(number)
                self._take_back(number, text, hopeless)
            case Disconnected():
                self._replace(worker, stalled=False)

    def _assign(self, planned: ReadAhead) -> None:
        while (planned.peek() or self._returned) and (worker := self._worker_with_room()):
            number = self._returned.popleft() if self._returned else self._keep(planned.pop())
            worker.shards.add(number)
            worker.wants_shard = False
            worker.send(self._unfinished[number].assignment)
        busy = [worker for worker in self._workers if worker.shards]
        cores = math.ceil(self._capacity.cores / max(1, len(busy)))
        for worker in busy:
            if worker.cores != cores:
                worker.cores = cores
                worker.send(CoreShare(cores))

    def _keep(self, task: Task) -> int:
        self._unfinished[task.number] = _Unfinished(task, self._log.parent if self._log.is_file() else None)
        return task.number

    def _worker_with_room(self) -> WorkerProcess | None:
        """An idle worker, else a new one, else the least busy of those that want more."""
        willing = (worker for worker in self._workers if worker.wants_shard)
        worker = min(willing, key=lambda each: len(each.shards), default=None)
        if len(self._workers) < self._capacity.workers and (worker is None or worker.shards):
            worker = WorkerProcess(self._work, self._capacity.machine_workers, self._output, self._inbox.put)
            self._workers.append(worker)
        return worker

    def _replace_stalled(self, elapsed: float) -> None:
        for worker in list(self._workers):
            worker.silence += elapsed
            worker.row_ages = {
                busy: worker.row_ages.get(busy, -elapsed) + elapsed for busy in worker.activity.busy_rows()
            }
            limit = self._options.stall_timeout
            # A row's second stall is held against it, so it gets longer.
            if any(self._crashed_before(busy.shard, busy.row) for busy in worker.row_ages):
                limit *= 2
            if not worker.started:
                limit = max(limit, _START_UP_SECONDS)
            if max([worker.silence, *worker.row_ages.values()]) > limit:
                self._replace(worker, stalled=True)

    def _crashed_before(self, shard: int, row: int) -> bool:
        return shard in self._unfinished and any(row in crash.rows for crash in self._unfinished[shard].crashes)

    def _replace(self, worker: WorkerProcess, *, stalled: bool) -> None:
        busy = worker.activity.busy_rows()
        self._workers.remove(worker)
        status = worker.reap()
        if not stalled:
            _stop_if_out_of_memory(worker.last_words())
        if status == EXIT_EXCEPTION:
            busy = []
        how = f"was ended by signal {-status}" if status and status < 0 else f"exited with status {status}"
        how = "stalled" if stalled else how
        self._report(Notice(f"Worker {worker.pid} {how}. Another takes over its shards."))
        for number in sorted(worker.shards, reverse=True):
            shard = self._unfinished[number]
            if rows := frozenset(each.row for each in busy if each.shard == number):
                shard.note_crash(Crash(rows, len(busy) == 1, status, stalled))
            # Work that marks its rows gives one up when it keeps crashing. Other deaths must come to an end too.
            shard.deaths = 0 if worker.made_progress or busy else shard.deaths + 1
            hopeless = shard.deaths > _DEATHS_WITHOUT_PROGRESS + self._options.max_shard_retry
            if hopeless and has_memory_ulimit():
                raise TemporaryError(_OUT_OF_MEMORY)
            self._take_back(number, f"its worker {how}, again and again", hopeless)

    def _take_back(self, number: int, cause: str, hopeless: bool) -> None:
        if hopeless:
            self._abandoned[number] = cause
        else:
            self._returned.appendleft(number)
