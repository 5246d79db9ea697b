"""Ray and Spark install signal handlers as they start, and leave processes behind if the start is cut short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def keeping_handlers(*, hold: bool = False) -> Iterator[None]:
    """Put the caller's handlers back on leaving. With `hold`, a signal that they would handle waits until then."""
    is_main = threading.current_thread() is threading.main_thread()
    ours = {number: handler for number in _SIGNALS if is_main and (handler := signal.getsignal(number)) is not None}
    held: list[int] = []
    for number, handler in ours.items():
        if hold and callable(handler):
            signal.signal(number, lambda caught, frame: held.append(caught))
    try:
        yield
    finally:
        for number, handler in ours.items():
            # A handler that has run may have chosen to ignore further signals.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
