"""Hand shards to worker processes, and replace any worker that dies or stops beating."""

import math
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator

from img2shards.errors import Img2ShardsError
from img2shards.machine import usable_cores
from img2shards.run.messages import Beat, Brief, Notice, Report, ShardError, UseThreads, WantsShard, Witnesses
from img2shards.run.process import Gone, WorkerProcess
from img2shards.run.suspects import Suspects
from img2shards.store.folder import Folder
from img2shards.store.shard.open_shard import ShardResult, ShardTask

_TICK = 0.25
_START_UP_SECONDS = 45.0
_BARREN_DEATHS = 5
_MOST_WITNESSES = 16


def supervise(brief: Brief, tasks: Iterator[ShardTask], report: Report, cores: int | None = None) -> None:
    """The local engine, and what every other engine runs on its machines."""
    _Supervisor(brief, report, cores or usable_cores()).run(tasks)


def _ending(status: int | None) -> str:
    return f"was ended by signal {-status}" if status and status < 0 else f"exited with status {status}"


class _Supervisor:
    def __init__(self, brief: Brief, report: Report, cores: int) -> None:
        self._brief, self._report, self._cores = brief, report, cores
        self._size = brief.run.processes_count or cores
        folder = Folder(brief.url, brief.storage)
        folder.prepare()
        self._log = folder.work / brief.log_name
        self._inbox: queue.SimpleQueue[tuple[WorkerProcess | None, object]] = queue.SimpleQueue()
        self._workers: list[WorkerProcess] = []
        self._waiting: deque[ShardTask] = deque()
        self._planned_all = self._stopping = False
        self._room = threading.Semaphore(2)
        self._suspects = Suspects()
        self._witnesses: set[str] = set()
        self._errors, self._deaths = Counter[int](), Counter[int]()
        self._returned: set[int] = set()
        self._abandoned: dict[int, str] = {}

    def run(self, tasks: Iterator[ShardTask]) -> None:
        # Reading the list may block for long, on a pipe or a remote store.
        threading.Thread(target=self._plan, args=(tasks,), name="plan", daemon=True).start()
        last_watch = time.monotonic()
        try:
            while not self._planned_all or self._waiting or any(worker.tasks for worker in self._workers):
                try:
                    self._handle(*self._inbox.get(timeout=_TICK))
                except queue.Empty:
                    self._report(Beat())
                self._assign()
                if (now := time.monotonic()) - last_watch >= _TICK:
                    # Time for which the whole job was suspended is no worker's silence.
                    self._watch(min(now - last_watch, 4 * _TICK))
                    last_watch = now
        finally:
            self._stopping = True
            self._room.release()
            for worker in self._workers:
                worker.kill()
            for worker in self._workers:
                worker.reap()
        if self._abandoned:
            shard, cause = min(self._abandoned.items())
            raise Img2ShardsError(
                f"{len(self._abandoned)} of the shards could not be finished. Shard {shard}: {cause}. "
                f"See {self._log}; the same command tries again."
            )

    def _plan(self, tasks: Iterator[ShardTask]) -> None:
        try:
            while self._room.acquire() and not self._stopping:
                task = next(tasks, None)
                self._inbox.put((None, task))
                if task is None:
                    return
        except BaseException as error:
            self._inbox.put((None, error))

    def _handle(self, worker: WorkerProcess | None, message: object) -> None:
        if isinstance(message, BaseException):
            raise message
        if worker is None:
            if isinstance(message, ShardTask):
                self._waiting.append(message)
            else:
                self._planned_all = True
            return
        if worker not in self._workers:
            return
        worker.silence, worker.started = 0, True
        match message:
            case Beat():
                worker.made_progress |= message.rows > 0
                self._report(message)
            case WantsShard():
                worker.wants_shard = True
            case ShardResult():
                del worker.tasks[message.number]
                self._suspects.forget(message.number)
                self._report(message)
            case ShardError(number, text):
                self._errors[number] += 1
                self._take_back(worker.tasks.pop(number), text, self._errors[number] > self._brief.run.max_shard_retry)
            case Witnesses(urls):
                self._share(worker, urls)
            case Notice():
                self._report(message)
            case Gone():
                self._bury(worker)

    def _share(self, source: WorkerProcess, urls: tuple[str, ...]) -> None:
        if len(self._witnesses) < _MOST_WITNESSES and not self._witnesses.issuperset(urls):
            self._witnesses.update(urls)
            for worker in self._workers:
                if worker is not source:
                    worker.send(Witnesses(urls))

    def _assign(self) -> None:
        while self._waiting:
            worker = min(
                (each for each in self._workers if each.wants_shard), key=lambda each: len(each.tasks), default=None
            )
            if len(self._workers) < self._size and (worker is None or worker.tasks):
                worker = self._start_worker()
            if worker is None:
                break
            task = self._waiting.popleft()
            worker.tasks[task.number], worker.wants_shard = task, False
            worker.send(self._suspects.assignment(task))
            if task.number in self._returned:
                self._returned.remove(task.number)
            else:
                self._room.release()
        # The cores of idle workers go to the busy ones, so a single shard or a run's tail still uses them all.
        busy = [worker for worker in self._workers if worker.tasks]
        threads = math.ceil(self._cores / max(1, len(busy)))
        for worker in busy:
            if worker.threads != threads:
                worker.threads = threads
                worker.send(UseThreads(threads))

    def _start_worker(self) -> WorkerProcess:
        worker = WorkerProcess(self._log, self._inbox.put)
        self._workers.append(worker)
        worker.send(self._brief)
        if self._witnesses:
            worker.send(Witnesses(tuple(self._witnesses)))
        return worker

    def _watch(self, elapsed: float) -> None:
        for worker in list(self._workers):
            worker.silence += elapsed
            worker.decode_ages = {
                each: worker.decode_ages.get(each, -elapsed) + elapsed for each in worker.slots.active()
            }
            limit = self._brief.run.stall_timeout
            if any(decode in self._suspects for decode in worker.decode_ages):
                limit *= 2
            if not worker.started:
                limit = max(limit, _START_UP_SECONDS)
            if max([worker.silence, *worker.decode_ages.values()]) > limit:
                worker.stalled = True
                self._bury(worker)

    def _bury(self, worker: WorkerProcess) -> None:
        decodes = worker.slots.active()
        self._workers.remove(worker)
        status = worker.reap()
        self._suspects.note_death(decodes, status, stalled=worker.stalled)
        how = "stalled" if worker.stalled else _ending(status)
        self._report(Notice(f"Worker {worker.pid} {how}. Another takes over its shards."))
        for number, task in sorted(worker.tasks.items(), reverse=True):
            # Deaths on an image end in that row's failure. Others must end too, if no work gets done between them.
            self._deaths[number] = 0 if worker.made_progress or decodes else self._deaths[number] + 1
            hopeless = self._deaths[number] > _BARREN_DEATHS + self._brief.run.max_shard_retry
            self._take_back(task, f"its worker {how}, again and again", hopeless)

    def _take_back(self, task: ShardTask, cause: str, hopeless: bool) -> None:
        if not hopeless:
            self._returned.add(task.number)
            self._waiting.appendleft(task)
            return
        self._abandoned[task.number] = cause
        # What fails shard after shard is no shard's own fault, so the rest of the list would fare no better.
        if len(self._abandoned) >= max(3, self._size):
            self._planned_all = self._stopping = True
            self._waiting.clear()
