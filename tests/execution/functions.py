"""Functions of a shard for the engine's tests. Worker processes import them from here."""

import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from img2shards.errors import DamageError
from img2shards.execution.messages import Assignment, Done, WantsShard


def process_id(shard):
    return os.getpid()


def square(shard):
    return shard * shard


def has_pandas(shard):
    import pyarrow

    pyarrow.array([1])
    return "pandas" in sys.modules


def raising(error, shard):
    if shard == 3:
        raise {"bug": KeyError("no such column"), "ours": DamageError("torn"), "disk": OSError(28, "No space")}[error]


def signalling_once(folder, number, shard):
    if shard == 3 and not (folder / "signalled").exists():
        (folder / "signalled").touch()
        # To this thread: after os.kill it could finish the shard before the process stops.
        signal.raise_signal(number)
    return shard


def dying(shard):
    if shard == 3:
        os.kill(os.getpid(), signal.SIGKILL)


def meeting(folder, count, shard):
    """Returns only once so many shards are in progress together."""
    (folder / f"{shard}.begun").touch()
    while len(list(folder.glob("*.begun"))) < count:
        time.sleep(0.01)
    return os.getpid()


@dataclass
class Scorer:
    folder: Path

    @cached_property
    def model(self):
        with (self.folder / "loads").open("a") as file:
            print(os.getpid(), file=file)
        return os.getpid()

    def __call__(self, shard):
        return self.model


class Counting:
    """Each worker takes one shard, and reports two rows before it answers."""

    uses_pandas = False

    def serve(self, parent):
        def receive(message):
            if isinstance(message, Assignment):
                parent.heartbeat({"rows": 2}, {}, status=parent.machine_workers)
                parent.send(Done(message.task.number, -message.task.number))

        parent.listen(receive)
        threading.Event().wait()


def aborting(shard):
    os.write(2, b"memory allocation of 9000000 bytes failed\n")
    os._exit(134)


@dataclass
class Hoarder:
    """Takes so many shards before it finishes any. The first worker to get that far dies."""

    folder: Path
    count: int
    uses_pandas = False

    def serve(self, parent):
        held = []

        def receive(message):
            if isinstance(message, Assignment):
                held.append(Done(message.task.number, len(message.task.payload)))
                parent.heartbeat({"rows": 1}, {})
                parent.send(WantsShard())
                if len(held) == self.count:
                    signalling_once(self.folder, signal.SIGKILL, 3)
                    for done in held:
                        parent.send(done)

        parent.listen(receive)
        threading.Event().wait()
