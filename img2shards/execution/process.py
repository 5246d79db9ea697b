"""Start one worker process, pass its messages, and end it."""

import io
import os
import pickle
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from img2shards.execution import activity
from img2shards.execution.activity import Activity, BusyRow
from img2shards.execution.child import Channel, Work

_LAST_WORDS_BYTES = 30_000

# A fresh interpreter, not multiprocessing's spawn, which would run the user's script again.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[5:]; from img2shards.execution.child import main; "
    "main(*map(int, sys.argv[1:5]))"
)

# By default glibc gives each image's buffers back to the kernel, and pays page faults to get them again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(48 << 20)}
# There is a worker for each core. OpenBLAS's own threads would spin, and triple the cost of measuring an image.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


class Disconnected:
    """The last message from a worker: its end of the connection has closed."""


def anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("img2shards"), "r+b")
    return tempfile.TemporaryFile()


class WorkerProcess:
    """The supervisor's handle on one worker. Nothing here blocks on the worker, which may be frozen."""

    def __init__(
        self,
        work: Work,
        machine_workers: int,
        output: IO[bytes],
        deliver: Callable[[tuple["WorkerProcess", object]], None],
    ) -> None:
        pickled = pickle.dumps(work)
        self._output, self._output_start = output, os.fstat(output.fileno()).st_size
        ours, theirs = socket.socketpair()
        with theirs, anonymous_file() as memory:
            memory.truncate(activity.SIZE)
            self.activity = Activity(memory.fileno())
            descriptors = (theirs.fileno(), memory.fileno())
            arguments = (*descriptors, machine_workers, int(work.uses_pandas))
            paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, arguments), *paths],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_ALLOCATOR | _ONE_THREAD | os.environ,
                pass_fds=descriptors,
            )
        self._channel = Channel(ours)
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._write, daemon=True),
            threading.Thread(target=self._read, args=(deliver,), daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        self.send(pickled)

        self.shards: set[int] = set()
        self.wants_shard = False
        self.started = False
        self.made_progress = False
        self.cores = 0
        self.silence = 0.0
        """Seconds since its last message."""
        self.row_ages: dict[BusyRow, float] = {}

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, message: object) -> None:
        """A file stands for the message that is pickled in it."""
        self._outbox.put(message)

    def kill(self) -> None:
        self._process.kill()

    def reap(self) -> int | None:
        """End the process, and give its exit status. None if the kernel will not let go of it yet."""
        self.kill()
        self._outbox.put(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(3)
            for thread in self._threads:
                thread.join(1)
            self._channel.close()
        self.activity.close()
        return self._process.returncode

    def last_words(self) -> str:
        """The end of what the workers have written since this one started."""
        start = max(self._output_start, os.fstat(self._output.fileno()).st_size - _LAST_WORDS_BYTES)
        return os.pread(self._output.fileno(), _LAST_WORDS_BYTES, start).decode(errors="replace")

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                if isinstance(message, io.BufferedIOBase):
                    self._channel.send_pickled(message)
                else:
                    self._channel.send(message)

    def _read(self, deliver: Callable[[tuple["WorkerProcess", object]], None]) -> None:
        try:
            with suppress(EOFError):
                while True:
                    deliver((self, self._channel.receive()))
        finally:
            deliver((self, Disconnected()))
