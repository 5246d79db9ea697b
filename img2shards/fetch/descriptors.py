"""Fit the number of connections to the limit on open files."""

import contextlib
import resource

from img2shards.errors import TemporaryError

_WANTED = 16_384
_OWN = 24
"""For the resolver, probes and the files that the workers share."""
_MOST_IDLE = 256


def raise_file_limit() -> int:
    """As far as a worker could use and the system allows. Gives the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= _WANTED:
        return _WANTED
    with contextlib.suppress(ValueError, OSError):
        raised = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        return raised
    return soft


class Descriptors:
    def __init__(self, reserved: int, patience: float) -> None:
        room = raise_file_limit() - reserved - _OWN
        self.plenty = room >= 4 * _MOST_IDLE
        self._most = max(1, room * 3 // 4)
        self.max_idle = max(1, min(_MOST_IDLE, room - self._most))
        self._limit = float(self._most)
        self._patience = patience
        self._short_since: float | None = None
        self._not_before = 0.0

    def allowed(self, now: float) -> int:
        """For requests and for bodies on disk."""
        return int(self._limit) if now >= self._not_before else 0

    def sufficed(self) -> None:
        self._short_since = None
        if self._limit < self._most:
            self._limit = min(self._most, self._limit + 0.02)

    def ran_short(self, in_use: int, now: float) -> None:
        self._limit = max(1.0, min(self._limit, in_use * 0.9))
        self._not_before = now + 0.05
        if self._short_since is None:
            self._short_since = now
        elif not in_use and now - self._short_since > self._patience:
            raise TemporaryError(
                "This machine has run out of open files or memory for connections. "
                "Raise `ulimit -n` or lower --processes_count, then run the same command again."
            )
