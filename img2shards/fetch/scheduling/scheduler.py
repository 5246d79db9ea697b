"""Start a row whenever the machine, the link and its host all allow it."""

import heapq
import random

from img2shards.fetch.scheduling.blame import HARMLESS_LOAD, Blame
from img2shards.fetch.scheduling.cpu import CpuLimit
from img2shards.fetch.scheduling.driver import Driver, Rules
from img2shards.fetch.scheduling.host import LINGER_SECONDS, MOST_PER_HOST, Host, HostState
from img2shards.fetch.scheduling.host_health import HostHealth
from img2shards.fetch.scheduling.host_queue import HostQueue
from img2shards.fetch.scheduling.link import LinkLimit
from img2shards.fetch.scheduling.outage import OutageDetector
from img2shards.fetch.scheduling.outcomes import Outcomes
from img2shards.fetch.scheduling.peers import LinkReport, Peers
from img2shards.fetch.scheduling.work import Attempt, FailedAttempt, KnownUrl, QueuedRow, towards_median
from img2shards.records import Failure

MOST_IN_FLIGHT = 4096

_BATCH = 500
"""Rows dealt with before the driver gets a turn."""
_UNDER_WAY_SECONDS = 0.25
_LOOK_AHEAD_SECONDS = 1.0
_CLOCK_ON_FULL_LINK = 1 / 8
_LATELY_SECONDS = 3.0
_FOREVER = float("inf")


class Scheduler:
    def __init__(self, rules: Rules, driver: Driver, peers: Peers, chance: random.Random) -> None:
        self._rules, self._driver = rules, driver
        self._most = rules.thread_count or MOST_IN_FLIGHT
        self.queue = HostQueue(rules.thread_count or MOST_PER_HOST, self._host_of, chance)
        self.cpu = CpuLimit(2 * self._most)
        self.link = LinkLimit(peers)
        self.outage = OutageDetector(rules.patience, peers, driver.probe, driver.notify)
        self._health = HostHealth(rules, driver, peers, self.queue, chance)
        self.blame = Blame(rules, self._health, peers, self._most)
        self.outcomes = Outcomes(rules, driver, self.queue, self._health, self.blame, self.outage, chance)
        self.in_flight: dict[Attempt, tuple[QueuedRow, Host]] = {}
        self.limited_by: str | None = None
        """Why no more rows started: one of the kinds in `bottlenecks`, or None if there were none."""
        self._overdue = self._received = self._scouts = 0
        self._cooling: list[tuple[float, int, Host]] = []
        self._capped_until = self._ticked = self._scouted_at = self._spare_since = 0.0
        self._reply_seconds = self._request_seconds = 0.0
        self._has_room, self._link_full_at = True, -_FOREVER
        self._lately_overdue, self._lately_late = 1.0, 0.0

    def add(self, url: str, ticket: object, now: float) -> None:
        self.queue.add(url, ticket)
        self._spare_since = now

    def add_served_earlier(self, urls: dict[str, KnownUrl]) -> None:
        """URLs that gave a sample in an earlier run, by host."""
        self._health.add_served_earlier(urls)
        self.outage.add_earlier(known.url for known in urls.values())

    def wants_rows(self, now: float) -> bool:
        """More rows would be used. Whether there is memory for them is for the caller to say."""
        if self.queue.any_ready or not self._has_room or self.cpu.pressure >= 1:
            return False
        # Even if its rows have all been for one slow host, the list may go on with others.
        curious = now - self._spare_since > _LOOK_AHEAD_SECONDS and not self.link.full
        return curious or self.queue.more_rows_would_start(now)

    def next_wakeup(self, now: float) -> float:
        """When `start_rows` is next worth calling, if no event comes first."""
        capped = self._capped_until if self._capped_until > now else _FOREVER
        return min(self.queue.next_wakeup, self._cooling[0][0] if self._cooling else _FOREVER, capped)

    def start_rows(self, now: float) -> bool:
        """True if it stopped only to give the driver a turn."""
        queue = self.queue
        while self._cooling and self._cooling[0][0] <= now:
            self._free_place(heapq.heappop(self._cooling)[2], now)
        unsorted = queue.sort(now, _BATCH)
        if now < self._capped_until:
            return unsorted
        room, self.limited_by = self._room()
        for _ in range(_BATCH):
            self._has_room = room > 0
            if room <= 0:
                return unsorted
            if (host := queue.next_host(now, at_random=self.outage.paused)) is None:
                self.limited_by = "host" if queue.blocked else None
                return queue.any_ready
            if host.down_with and host.fails_unasked(now):
                self.outcomes.failed(FailedAttempt(host.rows.popleft(), host, host.down_with, now), now)
            elif not self._health.paused_elsewhere(host, now):
                if (wait := self._driver.admit(host)) is None:
                    self._start(host, now)
                    room -= 1
                elif wait.host_only:
                    queue.rest(host, now + wait.seconds)
                    continue
                else:
                    self._capped_until, self.limited_by, room = now + wait.seconds, wait.flag, 0
            queue.review(host, now)
        return True

    def replied(self, attempt: Attempt, host: str, url: str, now: float) -> None:
        """The head of a reply has come, to any request."""
        attempt.replied = now
        self.outage.note_reply(attempt, host, url, now)
        if attempt in self.in_flight:
            if attempt.overdue:
                self._lately_late, self.blame.late_reply_at = self._lately_late + 1, now
            self._end_silence(attempt, self.in_flight[attempt][1])
            self._reply_seconds = towards_median(self._reply_seconds, now - attempt.started)

    def finished(self, attempt: Attempt, failure: Failure | None, now: float, served: KnownUrl | None = None) -> None:
        """Without a failure, the driver deals with the row: it has a body, or goes back into the queue."""
        row, host = self.in_flight.pop(attempt)
        self._end_silence(attempt, host)
        self._received += attempt.received - attempt.counted
        if attempt.status and not (failure and failure.transient):
            host.refusal_streak = 0
        if served:
            self._request_seconds = towards_median(self._request_seconds, now - attempt.started)
            self.outcomes.served(attempt, host, served, now)
        if failure is None:
            self.blame.answered(attempt, row, host, now)
        else:
            link_full = self._link_full_at >= attempt.started
            self.outcomes.failed(FailedAttempt(row, host, failure, now, attempt, link_full), now)
        cooled = attempt.started + host.turn_seconds
        if failure and failure.transient and host.rows and cooled > now:
            heapq.heappush(self._cooling, (cooled, row.number, host))
        else:
            self._free_place(host, now)

    def tick(self, now: float) -> None:
        """Call this about ten times a second. It raises NetworkError if our own network stays down."""
        elapsed, self._ticked = max(now - self._ticked, 1e-3), now
        receiving = self._watch_requests(now, elapsed)
        kept = 0.5 ** (elapsed / _LATELY_SECONDS)
        self._lately_overdue, self._lately_late = max(1, self._lately_overdue * kept), self._lately_late * kept
        load, held_back = self._load, self.limited_by == "link" and self.queue.any_ready
        rate = self._received / elapsed
        self.link.tick(now, LinkReport(rate, load, receiving, held_back, self._reply_seconds, len(self.in_flight)))
        self._received, self._link_full_at = 0, now if self.link.full else self._link_full_at
        self.blame.tick()
        self.cpu.tick(now, elapsed, load, self._reply_seconds, self._request_seconds)
        if self.queue.any_ready or not self._has_room or self.cpu.busy:
            self._spare_since = now
        if now - self._scouted_at > 1:
            self._scouts, self._scouted_at = 2, now
        self.outcomes.tick(now, idle=not self.in_flight and not self.queue.any_ready)

    def waits_in_vain(self, now: float) -> Host | None:
        """The host to blame, if all that is left is to wait for hosts that have asked for longer than the patience."""
        if self.in_flight or self.queue.any_ready or self.outcomes.undecided:
            return None
        host = min(self.queue.blocked, key=lambda host: host.not_before, default=None)
        return (
            host if host and host.state is HostState.PAUSED and host.not_before - now > self._rules.patience else None
        )

    def slowest_host(self) -> Host | None:
        return max(self.queue.blocked, key=lambda host: len(host.rows), default=None)

    def _host_of(self, row: QueuedRow) -> str | None:
        if isinstance(host := self._driver.host_of(row), Failure):
            self._driver.fail(row, host)
            return None
        return host

    @property
    def _load(self) -> int:
        """Requests that use the network, or will. Overdue ones count as far as such requests get a reply after all."""
        return len(self.in_flight) - int(self._overdue * max(0, 1 - self._lately_late / self._lately_overdue))

    def _room(self) -> tuple[int, str]:
        in_flight, load = len(self.in_flight), self._load
        if self.outage.paused:
            # All that answered before may have died while the network is fine, so a few rows go on being tried.
            return min(self._scouts, self._most - in_flight), "outage"
        return min(
            (self.cpu.room(load), "cpu" if self.cpu.busy else "ramp_up"),
            (int(self.link.share) - load, "link"),
            (self._most - in_flight, "thread_count" if self._rules.thread_count else "connections"),
            (int(max(self.blame.network.value, HARMLESS_LOAD - self.link.others.load)) - load, "router"),
            self._driver.room(in_flight),
        )

    def _start(self, host: Host, now: float) -> None:
        row, paused = self.queue.take_row(host), self.outage.paused
        self._scouts -= paused
        host.start(now)
        attempt = self._driver.start(row, host, fresh=paused)
        self.in_flight[attempt] = row, host
        if not paused:
            self.blame.started(attempt, host, self._load, len(self.in_flight) + self.link.others.in_flight)

    def _free_place(self, host: Host, now: float) -> None:
        host.active -= 1
        self.queue.review(host, now)

    def _end_silence(self, attempt: Attempt, host: Host) -> None:
        self._overdue -= attempt.overdue
        host.lingering -= attempt.lingering
        attempt.overdue = attempt.lingering = False

    def _watch_requests(self, now: float, elapsed: float) -> int:
        """Note how each is doing, and give the number that are receiving."""
        overdue_before, lingering_before = now - max(1.0, 2 * self._reply_seconds), now - LINGER_SECONDS
        # Time spent sharing a link that we have filled is not the server's slowness.
        respite = elapsed * (1 - _CLOCK_ON_FULL_LINK) if self.link.full else 0.0
        receiving = 0
        for attempt, (row, host) in self.in_flight.items():
            if attempt.replied is not None:
                receiving += 1
                self._received += attempt.received - attempt.counted
                attempt.counted = attempt.received
                attempt.deadline += respite
                if attempt.status == 200 and now - attempt.replied > _UNDER_WAY_SECONDS:
                    self._health.tell_served(host, KnownUrl(row.url), now)
                    if not attempt.graded:
                        self.blame.answered(attempt, row, host, now)
                        self.queue.review(host, now)
            elif attempt.started < lingering_before and not attempt.overdue and not attempt.holding:
                if not attempt.lingering:
                    attempt.lingering = True
                    host.lingering += 1
                    self.queue.review(host, now)
                if attempt.started < overdue_before:
                    attempt.overdue = True
                    self._overdue += 1
                    self._lately_overdue += 1
        return receiving
