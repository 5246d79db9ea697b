"""The process's own window, which holds the requests under way and the bodies that wait for the CPU."""

import math

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.records import Attempt, Peers, Rules
from img2shards.fetch.scheduling.window import Window, towards_median


class Link:
    """The window widens with each reply while the CPU is short of work.

    It narrows with each silence, as a host's does, since a full router drops connections without a word. It also
    narrows with each body that the CPU is not ready for, and with each slow one if more transfers bring no more bytes.
    """

    def __init__(self, rules: Rules, peers: Peers) -> None:
        self._rules, self._peers = rules, peers
        self._least = max(constants.LEAST_PER_PROCESS, constants.LEAST_PER_MACHINE / rules.processes)
        self.open_window()
        self.load = self.overdue = 0
        """The places taken, and the requests that have been silent for so long that they may need none."""
        self.received, self.overdue_seconds = 0, constants.OVERDUE
        self.backlog = 0.0
        """The bodies that wait for the CPU, where 1 is ample to keep it busy."""
        self.full_at = -math.inf
        self._bodies = self._bytes = 0
        self._usual_wait = self._late_share = self._slow_share = self._rate = self._transfers = 0.0
        self._mark, self._pace = (0.0, 0.0), 0.0
        self._saturated = self.full = False

    def open_window(self) -> None:
        first = constants.FIRST_PER_PROCESS + constants.FIRST_PER_MACHINE / self._rules.processes
        self.window = Window(first, 2 * (self._rules.thread_count or constants.MOST_PER_PROCESS), constants.LINK_GAINS)

    @property
    def taken(self) -> int:
        return self.load + round(self.overdue * self._late_share)

    @property
    def silent_seconds(self) -> float:
        return max(constants.SILENT, constants.SILENT_FACTOR * (self._usual_wait or constants.SECOND_SYN))

    def hold(self, bodies: int, size: int) -> None:
        """Count a body that begins to wait for the CPU, or with negative numbers one that is done."""
        self.load, self._bodies, self._bytes = self.load + bodies, self._bodies + bodies, self._bytes + size
        by_size = self._bytes / constants.AMPLE_BYTES if self._bodies > 2 else 0
        self.backlog = max(self._bodies / constants.AMPLE_BODIES, by_size)
        if bodies > 0 and self.backlog > 1:
            self._narrow(constants.BACKLOG_LOSS)

    def answered(self, attempt: Attempt, share: float, *, slow: bool) -> None:
        if not attempt.reused:
            self._usual_wait = towards_median(self._usual_wait, attempt.replied - attempt.started)
        self._slow_share += (slow - self._slow_share) * constants.SMOOTHING
        if slow and self._saturated:
            self._narrow(1)
        elif attempt.dropped and attempt.replied - attempt.started > constants.SECOND_SYN + self._usual_wait / 2:
            self.window.narrow(constants.LATE_LOSS, self._least)
            self.overdue_seconds = constants.OVERDUE_BEHIND_ROUTER
        else:
            load = self.taken if self.backlog < constants.SHORT_OF_WORK else 0
            self.window.succeeded(load, self._pace or share)

    def end_silence(self, attempt: Attempt) -> None:
        """An overdue request has been answered, or has ended."""
        if attempt.dropped:
            self._late_share += (attempt.connected - self._late_share) * constants.LATE_SMOOTHING
        attempt.overdue, self.overdue, self.load = False, self.overdue - 1, self.load + 1

    def unanswered(self, now: float, repeats: int) -> None:
        # Before the first reply nothing says how long one should take, and a light load fills no router.
        suspect = self._usual_wait and 2 * self.taken >= self.window.size
        self.window.refused(self.taken, self._least if suspect else math.inf, now, repeats)

    def tick(self, now: float, elapsed: float, transfers: int) -> None:
        """The processes of a machine share the link, so it is judged by their sum."""
        weight = min(1, elapsed / constants.RATE_MEMORY)
        self._rate += (self.received / elapsed - self._rate) * weight
        self._transfers += (transfers - self._transfers) * weight
        self.received = 0
        rate, count = self._peers.add_up(self._rate, self._transfers)
        if count < constants.FEWEST_TRANSFERS or not self._mark[0]:
            self._mark, self._saturated = (rate, max(count, 1)), False
        elif abs(more_load := math.log(count / self._mark[1])) > math.log(constants.LOAD_STEP):
            more_bytes = math.log(max(rate, 1) / self._mark[0])
            self._mark, self._saturated = (rate, count), more_bytes / more_load < 0.5
        self.full = self._saturated and self._slow_share > constants.FULL_SHARE
        if self.full:
            self.full_at = now

    def _narrow(self, places: float) -> None:
        self.window.narrow(places, self._least)
        self._pace = constants.SETTLED_PACE
