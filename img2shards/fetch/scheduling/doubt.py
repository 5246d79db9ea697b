"""Decide whose fault each failure was, and give a rest to the hosts that have stopped serving."""

import dataclasses
import heapq
import itertools
import math
import random
from typing import NamedTuple

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.hosts import Host, HostQueue
from img2shards.fetch.scheduling.link import Link
from img2shards.fetch.scheduling.outage import Outage
from img2shards.fetch.scheduling.records import Attempt, Driver, Peers, QueuedRow, Rules
from img2shards.fetch.scheduling.window import Window
from img2shards.reasons import UNANSWERED
from img2shards.records import Failure

_BLOCKED = Failure("blocked_by_host", "The host now refuses even URLs that it has served")
_BUSY = ("rate_limited", "http_503", "disconnected")


class Refusal(NamedTuple):
    """A failure that is not yet its row's outcome."""

    row: QueuedRow
    host: Host
    attempt: Attempt
    failure: Failure
    ended: float
    alone: bool
    """This process had no other request at the host."""

    @property
    def dropped(self) -> bool:
        """Whether the request vanished on its way, which our own router or resolver may have caused."""
        return self.failure.reason in ("timeout", "dns_timeout") and not self.attempt.connected


class Judge:
    """Holds each refusal, with no place in any window, until later requests show what it meant.

    A trial is a single request for a URL that the host has served, or else for any of its rows. If
    the trial is answered, the refusals before it count against their rows. If not, the host rests.
    """

    def __init__(
        self,
        rules: Rules,
        driver: Driver,
        peers: Peers,
        queue: HostQueue,
        link: Link,
        outage: Outage,
        chance: random.Random,
    ) -> None:
        self._rules, self._driver, self._peers, self._queue = rules, driver, peers, queue
        self._link, self._outage, self._chance = link, outage, chance
        self.our_fault_until = -math.inf
        """The end of the last outage, or of the last time that our own process stood still."""
        self.waited_for: set[str] = set()
        """Hosts whose Retry-After ended an earlier run. If they only ask for another, they are as good as gone."""
        self.waiting: list[tuple[float, int, Refusal]] = []
        self._order = itertools.count()

    def add(self, refusal: Refusal) -> None:
        row, host, attempt, failure, now, _ = refusal
        host.undecided += 1
        if row.trial_of == host.key and host.streak:
            host.resting, host.rested_at, host.streak = True, now, max(host.streak, constants.STREAK)
        if seconds := attempt.retry_after:
            # A 429 speaks of us. A 503 may speak of its URL alone, as other statuses do.
            believable = (
                attempt.status == 503 and seconds <= self._rules.patience and host.window.blame > constants.MOST_BLAME
            )
            if attempt.status == 429 or believable or host.streak >= constants.SHORT_STREAK:
                self._obey(host, failure, now + seconds, now)
        spent = row.failures if row.failures < self._rules.retries else 0
        if not failure.transient and row.refusals == 1:
            spent = -2  # Its second try tells whether the window should narrow, so it must come soon.
        elif spent + 1 == self._rules.retries > 1 and failure.reason in _BUSY and not host.good_url:
            spent += 2  # No trial can show whether it is busy, so the last try must not meet the same spell.
        backoff = min(constants.LONGEST_BACKOFF, constants.FIRST_BACKOFF * 2 ** min(spent, constants.MOST_TRIES))
        self._look_again(refusal, now + backoff * self._chance.uniform(0.5, 1))

    def tick(self, now: float, *, idle: bool) -> None:
        while self.waiting and self.waiting[0][0] <= now:
            refusal = heapq.heappop(self.waiting)[2]
            if self._decide(refusal, now):
                refusal.host.undecided -= 1
                self._queue.review(refusal.host, now)
            else:
                poll = (now - refusal.ended) * constants.WAIT_GROWTH
                self._look_again(refusal, now + min(constants.LONGEST_POLL, max(constants.SHORTEST_POLL, poll)))
        for host in list(self._queue.blocked):
            if host.told_until > now:
                self._review_wait(host, now, idle=idle)
            elif host.streak >= constants.STREAK:
                self._try(host, now)

    def settle(self, row: QueuedRow, failure: Failure | None, now: float) -> None:
        """The row has a body, or a failure that is final."""
        if host := self._end_trial(row, now):
            if row.ticket is None and host.window.size < constants.SMALL_WINDOW and host.undecided:
                # The trial may have used up a limit on the rate, and the row that it was for must not meet that.
                host.not_before = max(host.not_before, now + min(constants.LONGEST_TRIAL_GAP, now - host.failing_since))
            host.answered, host.cleared_at, host.streak, host.resting = now, now, 0, False
        if failure and row.ticket is not None:
            self._driver.fail(row, failure)

    def _requeue(self, row: QueuedRow, now: float) -> None:
        self._end_trial(row, now)
        if row.ticket is not None:
            row.route = None
            # A second try comes soon, since the window learns from it. Further ones must not crowd out other rows.
            self._queue.put(row, now, first=row.refusals < 2)

    def _look_again(self, refusal: Refusal, when: float) -> None:
        heapq.heappush(self.waiting, (when, next(self._order), refusal))

    def _decide(self, refusal: Refusal, now: float) -> bool:
        """Deal with the row and give True, unless the evidence is still to come."""
        row, host, attempt, failure, ended, _ = refusal
        host.hear_peers(self._peers, now)
        unanswered = failure.reason in UNANSWERED
        starved = attempt.status and self._link.full_at > attempt.started
        ours = attempt.hindered or (unanswered and (starved or attempt.started < self.our_fault_until))
        if ours and self._excuse(row, now):
            return True
        if host.served_at < ended:
            # The request that keeps the host too busy for this one may be about to get its reply.
            busy = now - host.busy_at < constants.FRESH_NOTE and failure.reason != "timeout"
            unproven = attempt.status and not (failure.transient or host.good_url)
            if now < ended + (self._rules.timeout if busy else 2 * constants.FIRST_BACKOFF if unproven else 0):
                return False
            # A host that has just served, and now closes connections, is as much of an answer as a 503.
            closes = failure.reason == "disconnected" and ended - host.served_at < self._rules.timeout
            if unanswered and not closes and not self._outage.was_up(ended, failure.reason):
                self._outage.suspect(ended, failure.reason, host.key)
                if not self._outage.unknowable:
                    return False
                failure = dataclasses.replace(failure, unconfirmed=True)
        return self._decide_by_host(refusal._replace(failure=failure), now)

    def _decide_by_host(self, refusal: Refusal, now: float) -> bool:
        """Our own network was up, so the fault is the host's or the URL's."""
        row, host, attempt, failure, ended, _ = refusal
        nothing_since = host.answered < ended
        if attempt.retry_after and attempt.status == 503 and host.served_at < attempt.started and not host.active:
            self._obey(host, failure, ended + attempt.retry_after, now)
        if host.resting or row.ticket is None:
            was_trial = row.trial_of == host.key
            self._requeue(row, now)
            if was_trial and host.resting:
                self._rest(host, failure, now)
            return True
        its_mood = host.rested_at > attempt.started or (host.told_until > ended and nothing_since)
        if its_mood and self._excuse(row, now):
            return True
        if host.good_url and row.failures and host.window.mostly_refused and host.cleared_at < ended:
            # A limit on our rate looks like a list of mostly bad URLs, until a URL that was served meets it too.
            self._try(host, now)
            return False
        if not (nothing_since and host.good_url):
            return self._count(refusal, now)
        rows_will_tell = host.rows and host.streak < constants.SHORT_STREAK
        if not rows_will_tell and (not host.active or now - ended > constants.LONGEST_GAP + 2 * host.turn):
            self._try(host, now)
        return False

    def _count(self, refusal: Refusal, now: float) -> bool:
        """Count the failure against the row, which is tried again while our load may explain all its failures."""
        row, host, attempt, failure, ended, _ = refusal
        window = self._link.window if refusal.dropped else host.window
        tries, row.risk = self._least_tries(refusal, window), max(row.risk, window.risk)
        if window.size < constants.SMALL_WINDOW and window.blame > constants.MOST_BLAME and window.risk:
            row.risk = max(row.risk, window.blame)  # A row's tries can fall into step with a limit on the rate.
        failures, wait = row.failures + 1, attempt.retry_after or 0.0
        in_doubt = failures < constants.MOST_TRIES and row.risk**failures > constants.NEGLIGIBLE
        if (failures >= tries and not in_doubt) or wait > min(self._rules.patience, constants.MINOR_HOST_PATIENCE):
            if host.window.blame < constants.LITTLE_BLAME or not host.good_url:
                # It was an answer like any other, and a host may give no other kind.
                host.window.succeeded(host.active)
            self.settle(row, failure, now)
        elif now < ended + wait:
            return False
        else:
            row.failures = failures
            self._requeue(row, now)
        return True

    def _least_tries(self, refusal: Refusal, window: Window) -> int:
        _, host, attempt, failure, ended, alone = refusal
        tries = 1 + self._rules.retries if failure.transient else 1
        if not (host.good_url or refusal.dropped):
            # Its first success may have gone to another process.
            unproven = (
                attempt.status and not failure.transient and host.seen > 1 and window.blame > constants.MOST_BLAME
            )
            return 2 if unproven else tries
        crowded = window.crowded_at >= attempt.started
        turned_away = not attempt.status and failure.reason in ("connect", "disconnected")
        narrow = (window.size < constants.SMALL_WINDOW or turned_away) and window.blame > constants.LITTLE_BLAME
        moody = host.rested_at > ended - constants.LONGEST_TRIAL_GAP
        if moody or (narrow and (not alone or host.shared_with_at > ended - constants.FRESH_NOTE)):
            return max(tries, constants.TRIES_ON_NARROW_HOST)
        if not failure.transient:
            return 2 if window.blame < constants.LITTLE_BLAME else 5 if crowded else 3
        return max(tries, 2) if turned_away or crowded or attempt.status == 429 else tries

    def _excuse(self, row: QueuedRow, now: float) -> bool:
        row.excuses += 1
        if row.excuses <= constants.MOST_EXCUSES:
            self._requeue(row, now)
        return row.excuses <= constants.MOST_EXCUSES

    def _try(self, host: Host, now: float) -> None:
        if not host.on_trial and now >= host.not_before:
            # The one request that a narrow host takes should mostly do some good.
            useful = host.resting and host.rows and self._age(host, now) < self._patience(host)
            known = host.good_url and not (useful and self._chance.random() > constants.KNOWN_TRIALS)
            row = QueuedRow(host.good_url or "", None, 0) if known else self._queue.take(host)
            host.on_trial, row.trial_of = True, host.key
            self._queue.put(row, now, first=True)

    def _end_trial(self, row: QueuedRow, now: float) -> Host | None:
        if row.trial_of is None:
            return None
        host, row.trial_of = self._queue.host(row.trial_of), None
        host.on_trial = False
        self._queue.review(host, now)
        return host

    def _rest(self, host: Host, failure: Failure, now: float) -> None:
        """Its trial has failed. After the patience, each one that does stands for all the rows that wait."""
        age = self._age(host, now)
        gap = min(constants.LONGEST_TRIAL_GAP, max(constants.SHORTEST_TRIAL_GAP, age * constants.WAIT_GROWTH))
        patience = self._patience(host)
        host.not_before = max(host.not_before, now + (min(gap, patience - age) if age < patience else gap))
        if age >= patience:
            self._give_up(host, failure if failure.transient or not host.good_url else _BLOCKED, now)
        elif age > constants.NOTABLE_REST and host.good_url and self._announce(host):
            self._driver.notify(
                f"{host.key} has stopped serving ({failure.message}). Its rows wait for up to {patience:g} s, "
                "and others go on."
            )

    def _obey(self, host: Host, failure: Failure, until: float, now: float) -> None:
        if until > host.told_until:
            self._peers.put_wait(host.key, until - now)
            host.told_until, host.told_with, host.not_before = until, failure, max(host.not_before, until)

    def _review_wait(self, host: Host, now: float, *, idle: bool) -> None:
        """If only this wait is left, the run ends for now. Otherwise its rows must not hold their shards for ever."""
        deadline = now - self._age(host, now) + self._patience(host)
        hopeless = not self._is_major(host) or (host.key in self.waited_for and host.answered == -math.inf)
        ends_run = idle and host.told_until - now > self._rules.patience
        if (hopeless and host.told_until > deadline) or (now > deadline and not ends_run):
            self._give_up(host, host.told_with, now)
        elif host.told_until - now > constants.NOTABLE_REST and self._announce(host):
            self._driver.notify(
                f"{host.key} asked us to wait {host.told_until - now:,.0f} s. Its rows wait, and others go on."
            )

    def _give_up(self, host: Host, failure: Failure, now: float) -> None:
        while host.rows or host.trial:
            self.settle(self._queue.take(host, in_order=True), failure, now)
        self._queue.review(host, now)

    def _announce(self, host: Host) -> bool:
        first, host.announced = not host.announced, True
        return first and self._is_major(host)

    def _age(self, host: Host, now: float) -> float:
        return now - max(host.failing_since, host.served_at)

    def _is_major(self, host: Host) -> bool:
        return host.seen >= constants.MINOR_SHARE * self._queue.added or len(host.rows) >= constants.MINOR_ROWS

    def _patience(self, host: Host) -> float:
        if not host.good_url and host.told_until == -math.inf:
            return min(self._rules.patience, constants.NEW_HOST_PATIENCE)
        return min(self._rules.patience, math.inf if self._is_major(host) else constants.MINOR_HOST_PATIENCE)
