"""Run a function of (plan, shard) for many shards, in processes that do not outlive the command.

Pipes and not a ProcessPoolExecutor, which cannot stop a task, and warns of leaked semaphores after a signal.
"""

import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from img2shards.errors import Img2ShardsError, TemporaryError
from img2shards.machine import keep_arrow_small

T = TypeVar("T")


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve(connection: Connection) -> None:
    """Answers each shard with None, or with the error."""
    # The terminal's signals reach the whole group, and the parent alone decides what they mean.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    keep_arrow_small()
    with suppress(EOFError, OSError):
        function, plan = connection.recv()
        while True:
            shard, outcome = connection.recv(), None
            try:
                function(plan, shard)
            except Exception as error:
                outcome = error if isinstance(error, Img2ShardsError) else RuntimeError(traceback.format_exc())
            connection.send(outcome)


@contextmanager
def _worker() -> Iterator[Connection]:
    # Not fork: the parent has threads, and perhaps an object store's client.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    # The worker inherits the mask, so Ctrl-C cannot make it print a traceback as it boots. Starting the tracker,
    # which the first worker would otherwise do, clears the mask.
    multiprocessing.resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    with ours:
        try:
            with theirs:
                process.start()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            yield ours
        finally:
            # Whatever it was writing has a temporary name.
            if process.pid is not None:
                process.kill()
                process.join()


def _in_workers(work: object, shards: Sequence[int], processes: int) -> Generator[None, None, None]:
    """Yields as each shard is done."""
    waiting = iter(shards)
    with ExitStack() as stack:
        busy: list[Any] = [stack.enter_context(_worker()) for _ in range(processes)]
        try:
            for connection in busy:
                connection.send(work)
                connection.send(next(waiting))
            while busy:
                finished: Any = wait(busy)[0]
                if (error := finished.recv()) is not None:
                    raise error
                if (shard := next(waiting, None)) is None:
                    busy.remove(finished)
                else:
                    finished.send(shard)
                yield
        except (EOFError, ConnectionError) as death:
            raise TemporaryError("A worker died. If memory ran out, lower --processes_count.") from death


def for_each_shard(
    function: Callable[[T, int], object],
    plan: T,
    shards: Sequence[int],
    processes: int,
    on_progress: Callable[[int, int], None],
) -> None:
    processes = min(processes, len(shards))
    in_turn = (function(plan, shard) for shard in shards)
    with closing(_in_workers((function, plan), shards, processes) if processes > 1 else in_turn) as steps:
        for done, _ in enumerate(steps, 1):
            on_progress(done, len(shards))
