"""How many open files a worker's requests may take."""

from img2shards.errors import TemporaryError
from img2shards.machine import raise_file_limit

_MOST_IDLE = 256
_OWN = 24
"""For the resolver, probes and the files that the workers share."""


class Descriptors:
    """The system's limit is only a first guess, since other parts of the process open files too."""

    def __init__(self, reserved: int, patience: float) -> None:
        room, self._patience = raise_file_limit() - reserved - _OWN, patience
        self.allowed = self._most = max(1, room * 3 // 4)
        """For requests and for bodies on disk."""
        self.max_idle, self.plenty = max(1, min(_MOST_IDLE, room - self._most)), room >= 4 * _MOST_IDLE
        self.short_since: float | None = None

    def tick(self) -> None:
        self.allowed = min(self._most, self.allowed + 1)

    def ran_short(self, in_use: int, now: float) -> None:
        self.allowed, self.short_since = min(self.allowed, in_use * 9 // 10), self.short_since or now
        if not in_use and now - self.short_since > self._patience:
            raise TemporaryError(
                "This machine has run out of open files or memory for connections. "
                "Raise `ulimit -n` or lower --processes_count."
            )
