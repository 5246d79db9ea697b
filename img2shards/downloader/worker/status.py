"""What each worker says of itself with every heartbeat, and what the parent concludes from all of them."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from img2shards.bottlenecks import Bottleneck
from img2shards.errors import TemporaryError

_FRESH_SECONDS = 5.0
_STANDSTILL_SECONDS = 2.0
_HALF_LIFE = 3.0
_FEWEST_STATUSES = 8
_MOST_BOTTLENECKS = 1000


class WorkerStatus(NamedTuple):
    busy: bool
    bottleneck: str | None = None
    host: str = ""
    long_wait: float = 0.0
    """The seconds for which `host` has told it to stay away, if it has nothing else to do and that is too long."""
    wants_host_sample: bool = False


class WorkerStatuses:
    def __init__(self) -> None:
        self.wants_host_sample = False
        self._latest: dict[str, tuple[float, WorkerStatus]] = {}
        self._overall: Counter[Bottleneck] = Counter()
        self._recent: dict[Bottleneck, float] = {}
        self._aged_at = self._working_at = time.monotonic()

    @property
    def now(self) -> Bottleneck | None:
        """What has limited the most workers in the last seconds."""
        return max(self._recent, key=self._recent.__getitem__, default=None)

    @property
    def overall(self) -> Bottleneck | None:
        """What has limited the run the longest, unless it was too short to tell."""
        return next((each for each, count in self._overall.most_common(1) if count >= _FEWEST_STATUSES), None)

    def update(self, statuses: Mapping[str, Sequence[Any]]) -> None:
        """Raises TemporaryError if every worker has nothing left but a wait that is longer than the patience."""
        now = time.monotonic()
        for worker, fields in statuses.items():
            status = WorkerStatus(*fields)
            self._latest[worker] = now, status
            self.wants_host_sample |= status.wants_host_sample
            if status.busy and not status.long_wait:
                self._working_at = now
            if status.bottleneck:
                bottleneck = Bottleneck(status.bottleneck, status.host)
                self._overall[bottleneck] += 1
                self._recent[bottleneck] = self._recent.get(bottleneck, 0) + 1
        if now - self._aged_at > 1:
            self._age(now)

    def _age(self, now: float) -> None:
        kept, self._aged_at = 0.5 ** ((now - self._aged_at) / _HALF_LIFE), now
        self._recent = {each: weight * kept for each, weight in self._recent.items() if weight * kept > 0.5}
        self._latest = {worker: said for worker, said in self._latest.items() if now - said[0] < _FRESH_SECONDS}
        if len(self._overall) > _MOST_BOTTLENECKS:
            self._overall = Counter(dict(self._overall.most_common(_MOST_BOTTLENECKS // 2)))
        busy = [status for _, status in self._latest.values() if status.busy]
        if busy and all(status.long_wait for status in busy) and now - self._working_at > _STANDSTILL_SECONDS:
            first = min(busy, key=lambda status: status.long_wait)
            until = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time.time() + first.long_wait))
            raise TemporaryError(
                f"{first.host} has asked us to stay away until {until}, and no other row can go on. No row is lost. "
                "Wait until then, or raise --outage_patience to have the run wait."
            )
