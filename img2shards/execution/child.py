"""The inside of a worker process. It never writes to the terminal, and never outlives its parent."""

import faulthandler
import gc
import io
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from img2shards.errors import Img2ShardsError
from img2shards.execution.activity import Activity
from img2shards.execution.messages import Heartbeat
from img2shards.machine import die_with_parent, keep_arrow_small, lacks_memory, save_address_space
from img2shards.redaction import redact

HEARTBEAT_SECONDS = 0.25
EXIT_EXCEPTION = 70
"""The exit status after a Python exception, which is never the doing of the rows that were in progress."""
_PIECE_BYTES = 1 << 20


class Channel:
    """Joins a worker and its supervisor. multiprocessing's Connection would copy a shard's rows, on both sides."""

    def __init__(self, end: socket.socket) -> None:
        with end:  # The files keep it open.
            self._reader, self._writer = end.makefile("rb"), end.makefile("wb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            pickle.dump(message, self._writer, pickle.HIGHEST_PROTOCOL)
            self._writer.flush()

    def send_pickled(self, file: io.BufferedIOBase) -> None:
        """It never reads past the last byte, since the file may be closed as soon as that has arrived."""
        with self._sending:
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            for _ in range(0, size, _PIECE_BYTES):
                self._writer.write(file.read(_PIECE_BYTES))
            self._writer.flush()

    def receive(self) -> Any:
        """Raises EOFError once the other end has gone, in the middle of a message too."""
        try:
            return pickle.load(self._reader)
        except (pickle.UnpicklingError, OSError) as error:
            raise EOFError from error

    def close(self) -> None:
        self._reader.close()
        with suppress(OSError):  # What is left unsent has no reader.
            self._writer.close()


class Work(Protocol):
    """What worker processes do. Each gets a pickled copy."""

    @property
    def uses_pandas(self) -> bool:
        """Otherwise pandas is kept out of the process, since pyarrow would load it for nothing."""

    def serve(self, parent: "Parent") -> None:
        """Answer each Assignment with Done, and send heartbeats, until killed. An Img2ShardsError stops the run."""


class Parent:
    """A worker's connection to its supervisor. Any thread may use it."""

    def __init__(self, channel: Channel, activity: Activity, machine_workers: int) -> None:
        self._channel = channel
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self.activity = activity
        self.machine_workers = machine_workers
        """The most workers that the run has on this machine. On a cluster's node, one for each core."""

    def send(self, message: object) -> None:
        self._channel.send(message)

    def heartbeat(self, counts: Mapping[str, int], shards: dict[int, Any], status: Any = None) -> None:
        self.send(Heartbeat(Counter(counts), shards, {} if status is None else {self._name: status}))

    def listen(self, deliver: Callable[[object], object]) -> None:
        """Pass each message to `deliver`, on a thread that also ends the process when the parent is gone."""

        def receive() -> None:
            while True:
                deliver(self._channel.receive())

        self.start_thread(receive)

    def start_thread(self, function: Callable[[], object]) -> None:
        """Start a thread whose exception ends the process."""

        def guarded() -> None:
            try:
                function()
            except BaseException as error:
                self.exit(error)

        threading.Thread(target=guarded, daemon=True).start()

    def exit(self, error: BaseException) -> NoReturn:
        """One of our errors stops the run. After any other, the supervisor replaces this worker."""
        try:
            if isinstance(error, Img2ShardsError):
                self.send(error)
            elif not isinstance(error, EOFError | ConnectionError):
                print(redact("".join(traceback.format_exception(error))), file=sys.stderr, flush=True)
        finally:
            os._exit(EXIT_EXCEPTION)


def _load(pickled: bytes) -> Work:
    try:
        work: Work = pickle.loads(pickled)
    except Img2ShardsError:
        raise
    except Exception as error:  # It imports the function's module, which another worker would do no better.
        if lacks_memory(error):
            raise
        raise Img2ShardsError(f"A worker could not load its work:\n{traceback.format_exc().rstrip()}") from error
    return work


def main(socket_descriptor: int, activity_descriptor: int, machine_workers: int, uses_pandas: int) -> None:
    # The terminal's signals reach the whole group, and the parent alone decides what they mean.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # The listening thread cannot act in a process that is stopped, or in which a C call holds the GIL.
    die_with_parent()
    save_address_space()
    faulthandler.enable()
    gc.set_threshold(20_000, 10, 10)  # Imports make many objects, and no garbage.
    if not uses_pandas:
        keep_arrow_small()
    channel = Channel(socket.socket(fileno=socket_descriptor))
    parent = Parent(channel, Activity(activity_descriptor), machine_workers)
    try:
        _load(channel.receive()).serve(parent)
    except BaseException as error:
        parent.exit(error)
