"""A worker process's entry point. It never writes to the terminal, and never outlives its parent."""

import asyncio
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from img2shards.machine import keep_arrow_small

_PR_SET_PDEATHSIG = 1


def _listen(connection: Connection, deliver: Callable[[object], object]) -> NoReturn:
    """The watchdog too: the parent's end closing ends the process. The spools need no goodbye."""
    try:
        while True:
            deliver(connection.recv())
    except (EOFError, OSError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


async def _serve(connection: Connection, slots_descriptor: int) -> NoReturn:
    from img2shards.errors import Img2ShardsError
    from img2shards.run.slots import Slots
    from img2shards.run.worker import Worker
    from img2shards.storage.disk import storage_errors

    try:
        brief = connection.recv()
        with storage_errors(brief.url):
            worker = Worker(brief, Slots(slots_descriptor), connection.send)
            # Start-up objects live for ever, and requests make few cycles: spare the collector both.
            gc.freeze()
            gc.set_threshold(20_000, 10, 10)
            loop = asyncio.get_running_loop()
            listener = (connection, lambda message: loop.call_soon_threadsafe(worker.receive, message))
            threading.Thread(target=_listen, args=listener, name="parent", daemon=True).start()
            await worker.run()
    except Img2ShardsError as error:
        connection.send(error)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(connection_descriptor: int, slots_descriptor: int) -> None:
    # The terminal's signals reach the whole group, and the parent alone decides what they mean.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # The watchdog thread cannot act in a process that is stopped, or whose decoder holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    keep_arrow_small()
    try:
        import uvloop
    except ImportError:
        loop = asyncio.new_event_loop()
    else:
        loop = uvloop.new_event_loop()
    loop.run_until_complete(_serve(Connection(connection_descriptor), slots_descriptor))
