"""Make tasks on a thread, a little ahead of their use, since reading a list may block for long."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from img2shards.execution.messages import Task

_MAX_WAITING_BYTES = 64 << 20
# Only a call to an object store that does not answer takes so long to notice an interruption.
_JOIN_SECONDS = 3.0


@dataclass(frozen=True)
class TaskStream:
    tasks: Iterator[Task]
    interrupt: Callable[[], None] = lambda: None
    """Called from another thread if the run ends first. After it, the iterator must soon end, and write nothing."""


class ReadAhead:
    """Holds at most `depth` tasks, and fewer if they are large. It calls `wake` whenever there is something new."""

    def __init__(self, stream: TaskStream, depth: int, wake: Callable[[], None]) -> None:
        self._stream, self._depth, self._wake = stream, depth, wake
        self._waiting: deque[Task] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._ended = self._closed = False
        self._thread = threading.Thread(target=self._read, name="plan", daemon=True)
        self._thread.start()

    @property
    def exhausted(self) -> bool:
        return self._closed or (self._ended and not self._waiting)

    def peek(self) -> Task | None:
        """The next task, if one is ready. Raises what the stream raised."""
        if self._error and not self._closed:
            raise self._error
        return self._waiting[0] if self._waiting and not self._closed else None

    def pop(self) -> Task:
        with self._changed:
            self._changed.notify()
            return self._waiting.popleft()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if not self._ended:
            self._stream.interrupt()
        self._thread.join(_JOIN_SECONDS)

    def _has_room(self) -> bool:
        return len(self._waiting) < self._depth and sum(task.size for task in self._waiting) < _MAX_WAITING_BYTES

    def _read(self) -> None:
        try:
            for task in self._stream.tasks:
                with self._changed:
                    self._waiting.append(task)
                    del task
                    self._wake()
                    self._changed.wait_for(lambda: self._closed or self._has_room())
                if self._closed:
                    return
            self._ended = True
        except BaseException as error:  # `peek` raises it on the caller's thread.
            self._error = error
        self._wake()
