"""Decide whose fault each refusal was, and give a rest to the hosts that have stopped serving."""

import dataclasses
import heapq
import itertools
import json
import math
import random
from typing import TYPE_CHECKING, NamedTuple

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.hosts import Host, HostQueue
from img2shards.fetch.scheduling.link import Link
from img2shards.fetch.scheduling.outage import Outage
from img2shards.fetch.scheduling.records import Attempt, Driver, QueuedRow
from img2shards.fetch.scheduling.window import Window
from img2shards.options.fetch import FetchOptions
from img2shards.reasons import BUSY, UNANSWERED
from img2shards.records import Failure

if TYPE_CHECKING:
    from img2shards.fetch.shared_state import SharedState

_BLOCKED = Failure("blocked_by_host", "The host now refuses even URLs that it has served")


class Refusal(NamedTuple):
    """A failure that is not yet its row's outcome."""

    row: QueuedRow
    host: Host
    attempt: Attempt
    failure: Failure
    ended: float
    window: Window
    """That of the host or, if the request vanished on its way, of our own link."""


class Judge:
    """Holds each refusal, with no place in any window, until the host has answered a later request.

    If no row would bring that answer, a trial is sent: a request for a URL that the host has answered before.
    """

    def __init__(
        self,
        options: FetchOptions,
        driver: Driver,
        peers: "SharedState",
        queue: HostQueue,
        link: Link,
        outage: Outage,
        chance: random.Random,
    ) -> None:
        self._options, self._driver, self._peers, self._link = options, driver, peers, link
        self._queue, self._outage, self._chance = queue, outage, chance
        self.our_fault_until = 0.0
        """The end of the last outage, or of the last time that our own process stood still."""
        self.waiting: list[tuple[float, int, Refusal]] = []
        self._order = itertools.count()

    def add(self, refusal: Refusal) -> None:
        row, host, attempt, failure, now, window = refusal
        state, seconds = host.state, attempt.retry_after
        row.refusals, row.crowding = row.refusals + 1, max(row.crowding, window.refused)
        # A 429 speaks of us. A 503 may speak of its URL alone, so after a long one we first see how others fare.
        believed = attempt.status == 429 or (
            seconds <= self._options.outage_patience and window.blame > constants.MOST_BLAME
        )
        if failure.reason in BUSY:
            self._obey(refusal, seconds if believed else min(seconds, 2 * constants.FIRST_BACKOFF), now)
            state.costs_no_wait = now - self._peers.network.success_at < constants.NEW_HOST_PATIENCE
        if row.ticket is None or (row.doubted and not host.resting):
            window.learn(mended=row.ticket is None)
        if row.ticket is None or host.resting:
            self._rest(refusal, now)
        if state.streak >= constants.SHORT_STREAK and state.rested_at <= state.served_at:
            self._try(host, now)
        if state.streak >= constants.SHORT_STREAK and host.rows and not host.good_url:
            # Bad URLs come in runs. Only a sample of all its rows can tell that the host itself is bad.
            host.rows.rotate(self._chance.randrange(len(host.rows)))
        doublings = min(row.failures, constants.MOST_DOUBLINGS) if row.failures < self._options.retries else 0
        if not (failure.transient or row.failures):
            # The window learns from a second try, so it comes soon. Without one, this verdict is the last.
            doublings = -2 if host.has_served() else 1
        host.undecided += 1
        self._look_again(refusal, now + constants.FIRST_BACKOFF * 2**doublings * self._chance.uniform(0.5, 1))

    def tick(self, now: float, *, idle: bool) -> None:
        while self.waiting and self.waiting[0][0] <= now:
            refusal = heapq.heappop(self.waiting)[2]
            if self._decide(refusal, now):
                refusal.host.undecided -= 1
                self._queue.review(refusal.host, now)
            else:
                poll = min(constants.LONGEST_POLL, (now - refusal.ended) * constants.WAIT_GROWTH)
                self._look_again(refusal, now + max(constants.SHORTEST_POLL, poll))
        for host in list(self._queue.blocked):
            if host.state.told_until > now:
                self._review_wait(host, now, idle=idle)
            # One failed trial speaks for the rows that waited in any process, or each would need a turn of its own.
            elif (
                host.waiting_since < host.state.rested_at
                and self._is_gone(host)
                and (note := self._peers.get(f"gone {host.key}"))
            ):
                self._give_up(host, Failure(*json.loads(note)), now)

    def end_trial(self, row: QueuedRow, now: float, refused_by: str | None = None, began: float = 0) -> None:
        """One that ends elsewhere, as at a redirect that has gone, cannot be held against the host."""
        host = self._queue.host(row.trial_of, now)
        if refused_by != host.key:
            host.state.answered, host.state.streak = max(host.state.answered, began or now), 0
        host.on_trial = False
        self._queue.review(host, now)

    def _look_again(self, refusal: Refusal, when: float) -> None:
        heapq.heappush(self.waiting, (when, next(self._order), refusal))

    def _decide(self, refusal: Refusal, now: float) -> bool:
        """Deal with the row and give True, unless the evidence is still to come."""
        row, host, attempt, failure, ended, _ = refusal
        state, unanswered = host.state, failure.reason in UNANSWERED
        if attempt.hindered or (unanswered and attempt.started < self.our_fault_until):
            return row.ticket is None or self._excuse(refusal, now)
        # The request that keeps the host too busy for this one may be about to get its reply.
        busy = now - state.busy_at < constants.FIRST_BACKOFF and now < ended + self._options.timeout
        if busy and state.served_at < ended and failure.reason != "timeout":
            return False
        # A host that has just served, and now closes connections, has answered as much as with a 503.
        closes = (
            failure.reason == "disconnected" and ended - state.served_at < self._options.timeout and state.served_at
        )
        if unanswered and not closes and not self._outage.was_up(ended, failure.reason, host):
            if not self._outage.unknowable:
                return False
            refusal = refusal._replace(failure=dataclasses.replace(failure, unconfirmed=True))
        if attempt.status == 503 and attempt.retry_after and state.served_at < attempt.started:
            self._obey(refusal, ended + attempt.retry_after - now, now)
        if self._is_gone(host):
            verdict = refusal.failure if failure.transient or not host.good_url else _BLOCKED
            self._peers.put(f"gone {host.key}", json.dumps(dataclasses.astuple(verdict)))
            host.rows.extend([row] if row.ticket is not None else [])
            return self._give_up(host, verdict, now)
        if row.ticket is None:
            return True
        if state.answered > ended:
            return self._excuse(refusal, now) if state.rested_at > attempt.started else self._count(refusal, now)
        resting = state.rested_at > state.served_at
        if resting and self._chance.random() < constants.KNOWN_TRIALS:
            self._try(host, now)
        if resting or state.told_until > now + 2 * constants.FIRST_BACKOFF:
            return self._requeue(row, now, first=False)
        if not host.has_served():
            return self._count(refusal, now)
        if not host.rows or state.streak >= constants.SHORT_STREAK:
            self._try(host, now)
        return False

    def _try(self, host: Host, now: float) -> None:
        if host.good_url and not host.on_trial:
            host.on_trial = True
            self._queue.put(QueuedRow(host.good_url, None, 0, host.key), now, first=True)

    def _risk(self, refusal: Refusal) -> float:
        """The chance that our load would make a sound URL fail like this. One failure among successes shows none."""
        row, host, attempt, failure, _, window = refusal
        by_load = window.blame * math.pow(crowding := max(row.crowding, window.refused), constants.CLUSTERING)
        if window is not host.state:  # TCP has tried several times, and our router would have had to drop them all.
            return max(math.pow(self._link.dropping, 2 * constants.CLUSTERING), by_load if window.mended > 1 else 0)
        if window.mended and window.size < constants.SMALL_WINDOW and host.has_served():
            return window.blame
        turned_away = (
            not failure.transient
            or failure.reason == "rate_limited"
            or attempt.retry_after
            or not (attempt.status or failure.reason == "timeout")
        )
        suspect = host.has_served() and (turned_away or window.mended or crowding > constants.CROWDED)
        return by_load if suspect else 0

    def _count(self, refusal: Refusal, now: float) -> bool:
        """Count the refusal against the row, which is tried again while our load may explain all of them."""
        row, host, attempt, failure, ended, window = refusal
        failures, wait = row.failures + 1, attempt.retry_after
        tries = 1 + self._options.retries if failure.transient else 1 + host.has_served()
        in_doubt = failures < constants.MOST_TRIES and self._risk(refusal) ** failures > constants.NEGLIGIBLE
        again = (failures < tries or in_doubt) and wait <= min(
            self._options.outage_patience, constants.MINOR_HOST_PATIENCE
        )
        # A second try that is refused says so at once, and one that mends only after a turn. Both must be in.
        # A Retry-After counts from the trial, or that would always take the one request that the host then allows.
        if now < (
            min(max(ended, host.state.served_at), ended + constants.LONGEST_GAP) + wait
            if again
            else ended + constants.VERDICT_TURNS * host.state.turn
        ):
            return False
        row.failures, row.doubted = failures, window
        if again:
            return self._requeue(row, now)
        if not host.has_served():  # It may give no other kind of answer.
            host.state.widen(1, host.active, constants.MOST_PER_HOST)
        self._driver.fail(row, failure)
        return True

    def _excuse(self, refusal: Refusal, now: float) -> bool:
        refusal.row.excuses += 1
        return (
            self._requeue(refusal.row, now)
            if refusal.row.excuses <= constants.MOST_TRIES
            else self._count(refusal, now)
        )

    def _requeue(self, row: QueuedRow, now: float, *, first: bool = True) -> bool:
        row.route = None
        # A second try comes soon, since the window learns from it. Further ones must not crowd out other rows.
        self._queue.put(row, now, first=first and row.refusals < 2)
        return True

    def _rest(self, refusal: Refusal, now: float) -> None:
        """Leave the host alone until its next trial."""
        _, host, attempt, failure, *_ = refusal
        state, patience = host.state, self._patience(host)
        if state.served_at > attempt.started:
            return
        if not state.streak:  # Our router may have dropped all that it was sent, which counts against no host.
            state.failing_since = now
        age = self._age(host, now)
        gap = min(constants.LONGEST_REST, max(constants.SHORTEST_REST, age * constants.WAIT_GROWTH))
        state.not_before = max(state.not_before, now + (min(gap, patience - age) if age < patience else gap))
        state.streak = max(state.streak, constants.STREAK)
        if refusal.row.ticket is None or state.rested_at > state.served_at or not host.has_served():
            state.rested_at = now
        if age > constants.NOTABLE_REST and host.good_url and state.streak > constants.STREAK:
            self._announce(host, f"has stopped serving ({failure.message}). Its rows wait for up to {patience:g} s")

    def _obey(self, refusal: Refusal, seconds: float, now: float) -> None:
        host, state = refusal.host, refusal.host.state
        if seconds > 0 and now + seconds > state.told_until:
            self._peers.put_wait(host.key, seconds)
            host.told_with, state.told_until = refusal.failure, now + seconds
            state.not_before = max(state.not_before, state.told_until)
            host.share(now)

    def _review_wait(self, host: Host, now: float, *, idle: bool) -> None:
        """If only this wait is left, the run ends for now. Otherwise its rows must not hold their shards for ever."""
        left, patience = host.state.told_until - now, self._patience(host) - self._age(host, now)
        hopeless = not self._is_major(host) or (host.was_waited_for and not host.state.served_at)
        if (hopeless and left > patience) or (patience < 0 and not (idle and left > self._options.outage_patience)):
            self._give_up(host, host.told_with, now)
        elif left > constants.NOTABLE_REST:
            self._announce(host, f"asked us to wait {left:,.0f} s. Its rows wait")

    def _give_up(self, host: Host, failure: Failure, now: float) -> bool:
        while host.rows:
            row = host.rows.popleft()
            self.end_trial(row, now, host.key) if row.ticket is None else self._driver.fail(row, failure)
        host.publish()
        self._queue.review(host, now)
        return True

    def _announce(self, host: Host, news: str) -> None:
        if not host.announced and self._is_major(host):
            host.announced = True
            self._driver.notify(f"{host.key} {news}, and others go on.")

    def _age(self, host: Host, now: float) -> float:
        return now - max(host.state.failing_since, self.our_fault_until)

    def _is_gone(self, host: Host) -> bool:
        return host.resting and self._age(host, host.state.rested_at) >= self._patience(host) - 1e-6

    def _is_major(self, host: Host) -> bool:
        return host.seen >= constants.MINOR_SHARE * self._queue.added or len(host.rows) >= constants.MINOR_ROWS

    def _patience(self, host: Host) -> float:
        if not (host.has_served() or host.state.told_until or host.state.costs_no_wait):
            return min(self._options.outage_patience, constants.NEW_HOST_PATIENCE)
        # Behind a router that drops connections, it takes many trials to show that a host is gone.
        if self._is_major(host) or self._link.dropping > constants.DROPPING:
            return self._options.outage_patience
        return min(self._options.outage_patience, constants.MINOR_HOST_PATIENCE)
