"""A clock that stands still while our own loop does, so that a suspended or starved process times nothing out."""

from collections.abc import Callable
from time import monotonic

TICK = 0.1
_LONGEST_STEP = 3 * TICK


class Clock:
    def __init__(self, source: Callable[[], float] = monotonic) -> None:
        self._source = source
        self._ticked = source()
        self._time = 0.0

    def now(self) -> float:
        step = self._source() - self._ticked
        return self._time + (step if step < _LONGEST_STEP else _LONGEST_STEP)

    def tick(self) -> float:
        """Call this every TICK. It returns the seconds lost. Each call counts for some time, so waits always end."""
        real = self._source()
        step = real - self._ticked
        self._ticked = real
        self._time += min(step, _LONGEST_STEP)
        return max(0.0, step - _LONGEST_STEP)
