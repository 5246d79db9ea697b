"""Failed rows wait here, holding no request slot, until it is decided whose fault the failure was."""

import heapq
import random
from collections.abc import Iterator

from img2shards.fetch.scheduling.work import FailedAttempt

FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 8.0
LONGEST_WAIT = 30.0
"""For a Retry-After that concerns one URL alone."""
_BUSY = ("rate_limited", "http_503")


class RetryQueue:
    def __init__(self, retries: int, chance: random.Random) -> None:
        self._retries, self._chance = retries, chance
        self._sleeping: list[tuple[float, int, FailedAttempt]] = []

    def __len__(self) -> int:
        return len(self._sleeping)

    def add(self, failed: FailedAttempt, wait: float = 0.0) -> None:
        """A row's last failure waits too, briefly, since the requests beside it may yet show that we were at fault."""
        spent = failed.row.failures if failed.row.failures < self._retries else 0
        if failed.failure.reason in _BUSY and spent and spent + 1 == self._retries:
            spent += 3  # The last try must not meet the same busy spell as the first.
        backoff = min(_LONGEST_BACKOFF, FIRST_BACKOFF * 2 ** min(spent, 10)) * self._chance.uniform(0.5, 1.0)
        heapq.heappush(self._sleeping, (failed.ended + max(backoff, wait), failed.row.number, failed))

    def due(self, now: float) -> Iterator[FailedAttempt]:
        while self._sleeping and self._sleeping[0][0] <= now:
            yield heapq.heappop(self._sleeping)[2]
