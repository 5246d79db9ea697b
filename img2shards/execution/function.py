"""The usual kind of work: a plain function of one shard."""

import errno
import queue
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from img2shards.errors import Img2ShardsError, TemporaryError
from img2shards.execution.child import HEARTBEAT_SECONDS, Parent
from img2shards.execution.messages import Assignment, Done, Task, WantsShard
from img2shards.machine import lacks_memory
from img2shards.redaction import redact
from img2shards.storage.disk import storage_errors

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EAGAIN)


def run_fault(error: Exception, subject: str, memory_flags: str = "--processes_count") -> Img2ShardsError:
    """Our error for any exception. It can cross from a worker or a node, and has a bug's traceback as text."""
    if isinstance(error, Img2ShardsError):
        return error
    if lacks_memory(error):
        return TemporaryError(f"Out of memory on {subject}. Allow more, or lower {memory_flags}.")
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        return TemporaryError(f"The machine ran short on {subject}: {error.strerror}. Raise the limit.")
    story = redact("".join(traceback.format_exception(error)).rstrip())
    return Img2ShardsError(f"The work on {subject} failed:\n{story}")


@dataclass(frozen=True)
class FunctionWork:
    function: Callable[[Any], Any]
    place: str
    """Named in the message for an OSError."""
    threads: int
    uses_pandas: bool

    def call(self, task: Task) -> Done:
        try:
            with storage_errors(self.place):
                return Done(task.number, self.function(task.payload))
        except Img2ShardsError:
            raise
        except Exception as error:
            raise run_fault(error, f"shard {task.number}") from error

    def serve(self, parent: Parent) -> None:
        inbox, spare_threads = queue.SimpleQueue[object](), threading.Semaphore(self.threads - 1)

        def keep_beating() -> None:
            while True:
                parent.heartbeat({}, {})
                time.sleep(HEARTBEAT_SECONDS)

        def run(task: Task) -> None:
            done = self.call(task)
            # On a cluster, heartbeats reach the driver long before the batch's results do.
            parent.heartbeat({}, {task.number: "done"})
            parent.send(done)
            spare_threads.release()

        parent.listen(inbox.put)
        parent.start_thread(keep_beating)
        while True:
            if isinstance(message := inbox.get(), Assignment):
                parent.start_thread(partial(run, message.task))
                spare_threads.acquire()
                parent.send(WantsShard())
