"""Rules 4 and 5: the process's own window, which holds the requests under way and the bodies that wait for the CPU."""

import math

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.evidence import Evidence
from img2shards.fetch.scheduling.records import Attempt
from img2shards.fetch.scheduling.window import Window
from img2shards.fetch.shared_state import SharedState
from img2shards.options.fetch import FetchOptions


class Link:
    """The window widens with each reply while the CPU is short of work, and less so while connections are dropped.

    It narrows with each body that the CPU is not ready for, with each slow one if more transfers bring no more bytes,
    and with each connection that stays silent, as far as those get through later: a full router drops them unsaid.
    """

    def __init__(self, options: FetchOptions, peers: SharedState) -> None:
        self._peers, self._most = peers, 2 * (options.thread_count or constants.MOST_PER_PROCESS)
        self._least = max(constants.LEAST_PER_PROCESS, constants.LEAST_PER_MACHINE / peers.workers)
        first = constants.FIRST_PER_PROCESS + constants.FIRST_PER_MACHINE / peers.workers
        self.window = Window(size=min(self._most, first))
        self.silences = Evidence()
        self.load = self.received = self._bodies = self._bytes = 0
        self.backlog = 0.0
        """The bodies that wait for the CPU, where 1 is ample to keep it busy."""
        self.dropping = 0.0
        """The share of recent replies whose connection got through only at a later try."""
        self._slow_share = self._total = self._rate = self._transfers = 0.0
        self._mark, self._saturated = (0.0, 0.0), False

    @property
    def full(self) -> bool:
        return self._saturated and self._slow_share > constants.FULL_SHARE

    def hold(self, bodies: int, size: int) -> None:
        """Count a body that begins to wait for the CPU, or with negative numbers one that is done."""
        self.load, self._bodies, self._bytes = self.load + bodies, self._bodies + bodies, self._bytes + size
        by_size = min(self._bytes / constants.AMPLE_BYTES, self._bodies / constants.AMPLE_LARGE_BODIES)
        self.backlog = max(self._bodies / constants.AMPLE_BODIES, by_size)
        if bodies > 0 and self.backlog > 1:
            self.window.narrow(constants.BACKLOG_LOSS, self._least)

    def answered(self, attempt: Attempt, places: float, *, slow: bool, loss: float, was_dropped: bool = False) -> None:
        """`was_dropped` says that the same row's last connection never got through."""
        self._slow_share += (slow - self._slow_share) * constants.SMOOTHING
        is_late = was_dropped or attempt.silent > constants.SECOND_SYN
        self.dropping += (is_late - self.dropping) * constants.SMOOTHING / 2
        if attempt.silent > constants.SILENT:
            self.silences.learn(mended=is_late)
        if self.full:
            self.window.narrow(loss * slow, self._least)
        else:
            self.silences.count(refused=False)
            if self.backlog < constants.SHORT_OF_WORK and not is_late:
                self.window.widen(places / (1 + self.dropping / constants.DROPPING), self.load + 1, self._most)

    def watch_connecting(self, attempt: Attempt, now: float, *, has_failed: bool) -> None:
        was_silent, attempt.silent = attempt.silent > constants.SILENT, now - attempt.heard
        if attempt.silent > constants.SILENT and not (was_silent or has_failed):
            self.silences.count(refused=True)
            self.window.narrow(self.silences.blame, self._least)

    def tick(self, elapsed: float, transfers: list[int]) -> None:
        """Take the bytes so far of each transfer. A machine's processes share the link, so their sum is judged."""
        weight, total = min(1, elapsed / constants.RATE_MEMORY), self.received + sum(transfers)
        self._rate, self._total = self._rate + ((total - self._total) / elapsed - self._rate) * weight, total
        self._transfers += (len(transfers) - self._transfers) * weight
        rate, count = self._peers.add_up(self._rate, self._transfers)
        if count < constants.FEWEST_TRANSFERS or not self._mark[0]:
            self._mark, self._saturated = (rate, max(count, 1)), False
        elif abs(more_load := math.log(count / self._mark[1])) > math.log(constants.LOAD_STEP):
            more_bytes = math.log(max(rate, 1) / self._mark[0])
            self._mark, self._saturated = (rate, count), more_bytes / more_load < 0.5
