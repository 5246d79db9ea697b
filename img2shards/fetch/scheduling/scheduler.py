"""Start a row whenever its host, the link and the machine all have room, and tell each of them how it went."""

import random

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.doubt import Judge
from img2shards.fetch.scheduling.hosts import Host
from img2shards.fetch.scheduling.link import Link
from img2shards.fetch.scheduling.outage import Outage
from img2shards.fetch.scheduling.queue import HostQueue
from img2shards.fetch.scheduling.records import Attempt, Driver, QueuedRow
from img2shards.fetch.scheduling.refusal import REFUSALS, Refusal
from img2shards.fetch.scheduling.rest import Rests
from img2shards.fetch.shared_state import SharedState
from img2shards.options.fetch import FetchOptions
from img2shards.reasons import BUSY
from img2shards.records import Failure


class Scheduler:
    def __init__(self, options: FetchOptions, driver: Driver, peers: SharedState, chance: random.Random) -> None:
        self._options, self._driver, self._peers = options, driver, peers
        self.queue = HostQueue(options, peers, self._route)
        self.link = Link(options, peers)
        self.outage = Outage(options.outage_patience, driver, peers)
        self._rests = Rests(options, driver, peers, self.queue, self.link, self.outage, chance)
        self.judge = Judge(options, driver, self.queue, self.link, self.outage, self._rests, chance)
        self.in_flight: dict[Attempt, tuple[QueuedRow, Host]] = {}
        self.limited_by: str | None = None
        """Why no more rows started, or None if there were none."""
        self._now = self._capped_until = self._started_at = self._spare_since = 0.0

    # Questions from the driver

    def next_wakeup(self, now: float) -> float:
        """When `start_rows` is next worth calling, if no event comes first."""
        return self._capped_until if self._capped_until > now else self.queue.next_due

    def wants_rows(self, now: float) -> bool:
        """Whether more rows would be used. Whether there is memory for them is for the caller to say."""
        if self.queue.any_ready or self.limited_by not in (None, "host") or self.link.backlog >= 1:
            return False
        if not self.queue.blocked or self.queue.stuck_rows < constants.STUCK_SHARE * self.queue.shard_rows:
            return True
        is_deep = sum(len(host.rows) for host in self.queue.blocked) > constants.SHARDS_AHEAD * self.queue.shard_rows
        return now - max(self._spare_since, self._started_at if is_deep else 0) > constants.LOOK_AHEAD

    def long_wait(self, now: float) -> tuple[str, float] | None:
        """Give a host and its seconds, if all that is left is to wait for longer than the patience, as hosts ask."""
        first = min(((host.health.told_until - now, host.key) for host in self.queue.blocked), default=(0, ""))
        busy = self.in_flight or self.queue.any_ready or self.judge.waiting
        return None if busy or first[0] <= self._options.outage_patience else first[::-1]

    def is_told_to_wait(self, key: str, now: float) -> bool:
        self.queue.review(host := self.queue.host(key, now), now)
        return host.health.told_until > now

    # Events

    def start_rows(self, now: float) -> bool:
        """Give True if it stopped only to give the driver a turn."""
        if now < self._capped_until:
            return False
        if now >= self.queue.next_due:
            self.queue.review_blocked(now)
        self._spare_since = now if self.queue.hand_out(now) else self._spare_since
        room, self.limited_by = self._room(now)
        for _ in range(min(room, constants.BATCH)):
            if (host := self.queue.next_host(now)) is None:
                self.limited_by = "host" if self.queue.blocked else None
                return self.queue.any_ready
            self._start(host, now)
            self.queue.review(host, now)
            if now < self._capped_until:
                return False
        return room > constants.BATCH

    def finished(self, attempt: Attempt, failure: Failure | None, now: float, *, again: bool = False) -> None:
        """With no failure the driver has the row's body, unless the row is to queue `again`, as after a redirect."""
        row, host = self.in_flight.pop(attempt)
        self.link.load -= not attempt.overdue
        self.link.received += attempt.received
        failure = None if row.trial_of and attempt.succeeded else failure  # Its beginning has shown enough.
        refused = failure is not None and failure.reason in REFUSALS and bool(host.key)
        # A redirect within the host, as from http to https, does not show that it serves.
        stays = again and self.queue.put(row, now, first=True) is host
        if not attempt.succeeded:
            self._replied(attempt, row, host, now, success=not (refused or stays))
        if row.trial_of and not again:
            self._rests.end_trial(row, now, host.key if refused else None, attempt.started)
        # Many hosts refuse an address that cannot exist, as S3 does. That alone says nothing of our load.
        is_strained = (failure and host.evidence(failure).mended) or host.health.stumbling
        if failure and refused and (not row.is_inquiry or failure.reason in BUSY or is_strained):
            self._refused(attempt, row, host, failure, now)
        elif failure and not row.trial_of:
            self._driver.fail(row, failure)
        host.window.note_flakiness(refused=refused, was_alone=attempt.load == 1 and not host.health.stumbling)
        host.release(attempt, now)
        self.queue.review(host, now)

    def tick(self, now: float) -> None:
        """Call this about ten times a second. It raises NetworkError if our own network stays down."""
        elapsed, self._now = max(now - self._now, 1e-3), now
        self._watch(now, elapsed)
        self.link.tick(elapsed, [attempt.received for attempt in self.in_flight if attempt.status])
        if self.limited_by not in (None, "host") or self.link.backlog > constants.SHORT_OF_WORK:
            self._spare_since = now
        idle = not self.in_flight and not self.queue.any_ready
        self.outage.tick(now, idle=idle)
        if not self.outage.paused_at:
            self.judge.tick(now)
            self._rests.tick(now, idle=idle)
        self.queue.review_blocked(now)

    # Starting a row

    def _route(self, row: QueuedRow) -> str | None:
        if not isinstance(key := self._driver.route(row), Failure):
            return key
        self._rests.end_trial(row, self._now) if row.trial_of else self._driver.fail(row, key)
        return None

    def _room(self, now: float) -> tuple[int, str]:
        if self.outage.paused_at:
            # All that answered before may have died while the network is fine, so a few rows go on being tried.
            return int(now - self._started_at > constants.PROBE_GAP), "outage"
        in_flight, most = len(self.in_flight), self._options.thread_count
        fixed = (most or constants.MOST_PER_PROCESS) - in_flight, "thread_count" if most else "connections"
        return min((int(self.link.window.size) - self.link.load, "window"), fixed, self._driver.room(in_flight))

    def _start(self, host: Host, now: float) -> None:
        attempt = Attempt(
            now,
            keep_alive=bool(len(host.rows) > 1 or host.active),
            close=host.should_hand_over(now),
            heard=now,
            load=host.load + 1,
        )
        if (wait := self._driver.start(host.rows[0], host.key, attempt)) is None:
            self.in_flight[attempt], self._started_at = (row := host.rows.popleft(), host), now
            self.link.load += 1
            host.started(row, attempt)
        elif wait.limit == "max_per_host":
            host.not_before, host.limit = now + wait.seconds, wait.limit
        else:
            self._capped_until, self.limited_by = now + wait.seconds, wait.limit

    # Learning from a request

    def _refused(self, attempt: Attempt, row: QueuedRow, host: Host, failure: Failure, now: float) -> None:
        """Narrow the window that may be to blame, and leave the row to the judge."""
        if attempt.connected or host.has_served():
            host.share(now)
        row.window, dropped = host.window.size, failure.reason in ("timeout", "dns_timeout") and not attempt.connected
        if not (dropped and self.link.dropping > constants.DROPPING):
            host.refused(row, failure, attempt.started, now)
        if failure.reason == "timeout" and attempt.status and attempt.load > 1 and host.is_choked(attempt.speed(now)):
            host.window.size, attempt.hindered = min(host.window.size, max(1, host.load / 2)), True
        evidence = self.link.silences if dropped else host.evidence(failure)
        self.judge.add(Refusal(row, host, attempt, failure, now, evidence, evidence.refused))

    def _replied(self, attempt: Attempt, row: QueuedRow, host: Host, now: float, *, success: bool) -> None:
        """The request has ended, or its body is well under way."""
        self.outage.heard(attempt, host.key, row.url, now)
        if not attempt.status:
            return
        is_slow = now - attempt.replied >= constants.UNDER_WAY and (
            attempt.speed(now) < constants.STARVING_SPEED
            or attempt.lasts(now) > constants.STRAIN * self._options.attempt_seconds
        )
        # A body that is still coming frees no place, so it must gain one more for the windows to double.
        places = 2 if attempt in self.in_flight and attempt.speed(now) > constants.AMPLE_SPEED else 1
        # With most transfers at one host, the full link may be that host's own, and other hosts would have room.
        fills_host = is_slow and self.link.full and 2 * host.active > len(self.in_flight) and bool(host.key)
        self.link.answered(
            attempt, places, slow=is_slow, loss=0 if fills_host else 1, was_dropped=row.doubted is self.link.silences
        )
        if not success:
            return
        if row.doubted and attempt.status // 100 != 3:
            row.doubted.learn(mended=True, window=row.window)
        attempt.succeeded = True
        host.served(row, attempt, now)
        if fills_host:
            host.window.size = min(host.window.size, max(2, host.load - 1))
        else:
            host.widen(row, attempt, now, places)

    def _watch(self, now: float, elapsed: float) -> None:
        """Look at the requests that take a while."""
        respite = elapsed * (1 - constants.CLOCK_ON_FULL_LINK) * self.link.full
        for attempt, (row, host) in self.in_flight.items():
            waited, has_failed = now - attempt.started, bool(row.refusals or host.health.streak)
            if attempt.status:
                attempt.hindered, attempt.deadline = attempt.hindered or self.link.full, attempt.deadline + respite
                if attempt.status == 200 and now - attempt.replied > constants.UNDER_WAY and not attempt.succeeded:
                    self._replied(attempt, row, host, now, success=True)
            elif not (attempt.connected or attempt.holding):
                self.link.watch_connecting(attempt, now, has_failed=has_failed)
            if attempt.connected and waited > constants.SHORTEST_POLL:
                host.health.busy_at = now
                host.publish()
            overdue = attempt.silent > (constants.SILENT if has_failed else constants.OVERDUE) and not attempt.connected
            self.link.load, attempt.overdue = self.link.load + attempt.overdue - overdue, overdue
