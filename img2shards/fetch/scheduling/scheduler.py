"""Start a row whenever its host, the link and the machine all have room, and tell each of them how it went."""

import heapq
import itertools
import math
import random

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.doubt import Judge, Refusal
from img2shards.fetch.scheduling.hosts import Host, HostQueue
from img2shards.fetch.scheduling.link import Link
from img2shards.fetch.scheduling.outage import Outage
from img2shards.fetch.scheduling.records import Attempt, Driver, Peers, QueuedRow, Rules, Wait
from img2shards.reasons import TRANSIENT, UNANSWERED
from img2shards.records import Failure

_REFUSALS = TRANSIENT | UNANSWERED | {"http_401", "http_403", "http_4xx", "tls"}
"""The failures that a host may give any URL when it has had enough of us."""


class Scheduler:
    def __init__(self, rules: Rules, driver: Driver, peers: Peers, chance: random.Random) -> None:
        self._rules, self._driver, self._peers = rules, driver, peers
        self.queue = HostQueue(rules.thread_count or constants.MOST_PER_HOST, self._route, chance)
        self.link = Link(rules, peers)
        self.outage = Outage(rules.patience, driver, peers)
        self.judge = Judge(rules, driver, peers, self.queue, self.link, self.outage, chance)
        self.in_flight: dict[Attempt, tuple[QueuedRow, Host, tuple[int, ...]]] = {}
        self.limited_by: str | None = None
        """Why no more rows started, or None if there were none."""
        self._alarms: list[tuple[float, int, Host, tuple[int, ...] | None]] = []
        """When to look at a host again, with the places to free then if a request has kept its own."""
        self._order = itertools.count()
        self._now = self._capped_until = self._scouted_at = self._spare_since = 0.0

    @property
    def next_wakeup(self) -> float:
        """When `start_rows` is next worth calling, if no event comes first."""
        capped = self._capped_until if self._capped_until > self._now else math.inf
        return min(capped, self._alarms[0][0] if self._alarms else math.inf)

    def add_served_earlier(self, urls: dict[str, str], now: float) -> None:
        """Take URLs that gave a sample in an earlier run, by host."""
        self.outage.add_earlier(urls.values())
        for key, url in urls.items():
            host = self.queue.host(key)
            host.good_url = host.good_url or url
            self.queue.review(host, now)

    def wants_rows(self, now: float) -> bool:
        """Whether more rows would be used. Whether there is memory for them is for the caller to say."""
        if self.queue.any_ready or self.limited_by not in (None, "host") or self.link.backlog >= 1:
            return False
        return not self.queue.stuck or (now - self._spare_since > constants.LOOK_AHEAD and not self.link.full)

    def long_wait(self, now: float) -> Host | None:
        """Give a host, if all that is left is to wait for longer than the patience, as hosts have asked."""
        if self.in_flight or self.queue.any_ready or self.judge.waiting:
            return None
        host = min(self.queue.blocked, key=lambda host: host.told_until, default=None)
        return host if host and host.told_until - now > self._rules.patience else None

    def bottleneck(self) -> tuple[str | None, str]:
        """Give the kind of limit that holds the run back, and its host if it is one."""
        link, kind = self.link, self.limited_by
        if link.backlog >= constants.SHORT_OF_WORK * (1 if kind == "window" else 2):
            kind = "cpu"
        elif kind in ("window", "host", None) and link.full:
            kind = "link"
        elif kind == "window":
            kind = "router" if link.window.risk > constants.SMOOTHING else None
        elif kind == "host" and self.queue.blocked:
            host = max(self.queue.blocked, key=lambda host: len(host.rows))
            return host.limit, host.key if host.limit == "host" else ""
        elif kind in ("host", None):
            kind = "slow_replies" if self.in_flight else None
        return kind, ""

    def start_rows(self, now: float) -> bool:
        """Give True if it stopped only to give the driver a turn."""
        queue = self.queue
        while self._alarms and self._alarms[0][0] <= now:
            _, _, due, kept = heapq.heappop(self._alarms)
            self._free(due, kept, now)
        if now < self._capped_until:
            return False
        queue.sort(now)
        room, self.limited_by = self._room(now)
        for _ in range(min(room, constants.BATCH)):
            if (host := queue.next_host(now)) is None:
                self.limited_by = "host" if queue.blocked else None
                return queue.any_ready
            if not host.key:
                self._start(host, (), now)
            elif not host.told_elsewhere(self._peers, now):
                places = self._admit(host)
                if not isinstance(places, Wait):
                    self._start(host, places, now)
                elif not places.whole_machine:
                    host.not_before, host.limit = now + places.seconds, places.limit
                    self._alarm(host.not_before, host, None)
                else:
                    self._capped_until, self.limited_by = now + places.seconds, places.limit
                    queue.review(host, now)
                    return False
            queue.review(host, now)
        return room > 0 and self._room(now)[0] > 0

    def finished(self, attempt: Attempt, failure: Failure | None, now: float, *, again: bool = False) -> None:
        """With no failure the driver has the row's body, unless the row is to queue `again`, as after a redirect."""
        row, host, places = self.in_flight.pop(attempt)
        if attempt.overdue:
            self.link.end_silence(attempt)
        self.link.load -= 1
        self.link.received += attempt.received - attempt.counted
        refused = failure is not None and failure.reason in _REFUSALS and bool(host.key)
        # A redirect within the host, as from http to https, does not show that it serves.
        stays = again and self.queue.put(row, now, first=True) is host
        if not attempt.succeeded and (attempt.status or attempt.looked_up):
            self._replied(attempt, row, host, now, success=not (refused or stays))
        if failure and refused:
            self._refused(Refusal(row, host, attempt, failure, now, alone=host.active == 1))
        elif failure or (row.trial_of and not again):
            self.judge.settle(row, failure, now)
        free_at = attempt.started + host.place_seconds(refused=refused)
        if free_at > now:
            self._alarm(free_at, host, places)
        else:
            self._free(host, places, now)
            if host.rows and not refused and self.limited_by == "window":
                self.queue.warm.append(host)

    def stood_in(self, key: str, now: float) -> None:
        """Count a success of this host as the refusal that it was, and take back what it gained."""
        host = self.queue.host(key)
        host.window.narrow(2 * constants.FIRST_GAIN, host.least)
        host.window.refused(host.active + 1, host.least, now)
        self.queue.review(host, now)

    def tick(self, now: float) -> None:
        """Call this about ten times a second. It raises NetworkError if our own network stays down."""
        elapsed, self._now = max(now - self._now, 1e-3), now
        self.link.tick(now, elapsed, self._watch(now, elapsed))
        if self.queue.any_ready or self.limited_by not in (None, "host") or self.link.backlog > constants.SHORT_OF_WORK:
            self._spare_since = now
        idle, was_paused = not self.in_flight and not self.queue.any_ready, self.outage.paused
        self.outage.tick(now, idle=idle)
        if was_paused and not self.outage.paused:
            self._recover(now)
        if not self.outage.paused:
            self.judge.tick(now, idle=idle)
        for host in list(self.queue.blocked):
            self.queue.review(host, now)

    def _route(self, row: QueuedRow) -> str | None:
        if isinstance(key := self._driver.route(row), Failure):
            self.judge.settle(row, key, self._now)
            return None
        return key

    def _room(self, now: float) -> tuple[int, str]:
        if self.outage.paused:
            # All that answered before may have died while the network is fine, so a few rows go on being tried.
            return int(now - self._scouted_at > constants.PROBE_GAP), "outage"
        in_flight, most = len(self.in_flight), self._rules.thread_count
        fixed = (most or constants.MOST_PER_PROCESS) - in_flight, "thread_count" if most else "connections"
        return min((int(self.link.window.size) - self.link.taken, "window"), fixed, self._driver.room(in_flight))

    def _admit(self, host: Host) -> Wait | tuple[int, ...]:
        """On a narrow host, a process that was refused waits its turn. One that is being served keeps it, if it can."""
        places = self._driver.admit(host.key, take_turns=host.window.size < constants.SMALL_WINDOW or host.resting)
        must_wait = host.resting or (host.streak and host.window.size < constants.TAKE_TURNS_BELOW)
        if isinstance(places, Wait) and places.limit == "host" and not must_wait:
            return self._driver.admit(host.key, take_turns=False)
        return places

    def _start(self, host: Host, places: tuple[int, ...], now: float) -> None:
        row, self._scouted_at = self.queue.take(host), now
        attempt = Attempt(now, keep_alive=bool(host.rows or host.active), heard=now, load=host.active + 1)
        attempt.close = not host.rows and host.window.size < constants.SMALL_WINDOW
        self.in_flight[attempt] = row, host, places
        host.active, host.limit = host.active + 1, "host"
        self.link.load += 1
        self._driver.start(row, attempt)

    def _alarm(self, when: float, host: Host, places: tuple[int, ...] | None) -> None:
        heapq.heappush(self._alarms, (when, next(self._order), host, places))

    def _free(self, host: Host, places: tuple[int, ...] | None, now: float) -> None:
        host.active -= places is not None
        if places:
            self._driver.give_back(places)
        self.queue.review(host, now)

    def _replied(self, attempt: Attempt, row: QueuedRow, host: Host, now: float, *, success: bool) -> None:
        """The request has ended, or its body is well under way."""
        self.outage.heard(attempt, host.key, row.url, now)
        if not attempt.status:
            return
        flowed = max(now - attempt.replied, constants.SHORTEST_POLL / 2)
        speed = max(attempt.received, 1) / flowed
        lasts = now - attempt.started + max(0, attempt.expected - attempt.received) / speed
        slow = speed < constants.STARVING_SPEED or lasts > constants.STRAIN * self._rules.total_timeout
        # A body that is still coming frees no place, so it must gain one more for the windows to double.
        share = 2 if attempt in self.in_flight and speed > constants.AMPLE_SPEED else 1
        self.link.answered(attempt, share, slow=slow and flowed >= constants.UNDER_WAY)
        if success:
            # The end of a rest shows, as a second try does, that sound URLs were refused.
            if (window := host.window if host.resting else row.doubted) and attempt.status // 100 != 3:
                window.retried(mended=True)
                row.doubted = None
            attempt.succeeded = True
            host.succeeded(attempt, speed, lasts, share, self._rules)
            if attempt.status < 400:
                host.tell_peers(self._peers, row.url, now)

    def _refused(self, refusal: Refusal) -> None:
        row, host, attempt, failure, now, alone = refusal
        if not host.good_url:
            host.hear_peers(self._peers, now)
        host.refused(row, attempt, failure, now)
        # On a narrow host, a second try that fails beside another request is no evidence against its URL.
        beside = failure.transient and not alone and host.window.size < constants.SMALL_WINDOW
        if row.doubted and row.refusals == 1 and not beside:
            row.doubted.retried(mended=row.doubted is self.link.window and attempt.connected)
        row.refusals, row.doubted = row.refusals + 1, self.link.window if refusal.dropped else host.window
        self.judge.add(refusal)

    def _watch(self, now: float, elapsed: float) -> int:
        """Look at the requests that take a while, and give the number that are receiving."""
        link, transfers = self.link, 0
        under_way, silent = now - constants.UNDER_WAY, now - link.silent_seconds
        respite = elapsed * (1 - constants.CLOCK_ON_FULL_LINK) * link.full
        for attempt, (row, host, _) in self.in_flight.items():
            if attempt.status:
                transfers += 1
                link.received += attempt.received - attempt.counted
                attempt.counted, attempt.deadline = attempt.received, attempt.deadline + respite
                if attempt.overdue:
                    link.end_silence(attempt)
                if attempt.status == 200 and attempt.replied < under_way:
                    if not attempt.succeeded:
                        self._replied(attempt, row, host, now, success=True)
                    elif attempt.heard > under_way:
                        host.tell_peers(self._peers, row.url, now)
            elif attempt.started < now - constants.SHORTEST_POLL and host.key and not attempt.holding:
                host.tell_peers(self._peers, None, now)
                if attempt.started < silent and not (attempt.connected or attempt.dropped):
                    attempt.dropped = True
                    link.unanswered(now, row.refusals)
                if attempt.started < silent - link.overdue_seconds and not attempt.overdue:
                    attempt.overdue, link.overdue, link.load = True, link.overdue + 1, link.load - 1
        return transfers

    def _recover(self, now: float) -> None:
        """Forget the failures of an outage."""
        self.judge.our_fault_until = now
        self._driver.forget_connections()
        self.link.open_window()
        for host in self.queue.hosts.values():
            if host.streak and host.told_until < now:
                host.streak, host.resting, host.not_before = 0, False, now
                host.window.size = max(host.window.size, constants.FIRST_PER_HOST)
