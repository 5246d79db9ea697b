"""Rule 2: decide whose fault each refusal was: that of its URL, of our load, or of the host's mood.

After a backoff, the first line that applies decides what becomes of it:

    We hindered the request, or our network was down        excused: the row is tried again, and spends no retry
    The host is busy with another request of ours           waits
    It got no answer, and our network may be down           waits, while `outage.py` finds out
    The host has rested for longer than the patience        given up, with all the host's rows
    The host answered a later request                       counted, or excused if the host had a rest in between
    The host has refused a trial, or sent Retry-After       the row goes back to its queue
    The host has never served                               counted, but after a 403 a few rows first go alone
    Otherwise                                               waits for a later answer, to a row or else to a trial

A counted refusal is final once the row has had its retries, and our load is very unlikely to explain them all.
"""

import dataclasses
import heapq
import itertools
import math
import random

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.link import Link
from img2shards.fetch.scheduling.outage import Outage
from img2shards.fetch.scheduling.queue import HostQueue
from img2shards.fetch.scheduling.records import Driver, QueuedRow
from img2shards.fetch.scheduling.refusal import Refusal
from img2shards.fetch.scheduling.rest import Rests
from img2shards.options.fetch import FetchOptions
from img2shards.reasons import UNANSWERED


class Judge:
    """Holds each refusal, with no place in any window. A method that gives True has dealt with its row."""

    def __init__(
        self,
        options: FetchOptions,
        driver: Driver,
        queue: HostQueue,
        link: Link,
        outage: Outage,
        rests: Rests,
        chance: random.Random,
    ) -> None:
        self._options, self._driver, self._chance = options, driver, chance
        self._queue, self._link, self._outage, self._rests = queue, link, outage, rests
        self.waiting: list[tuple[float, int, Refusal]] = []
        self._order, self._longest_wait = itertools.count(), min(options.outage_patience, constants.MINOR_HOST_PATIENCE)

    def add(self, refusal: Refusal) -> None:
        refusal.row.refusals += 1
        refusal.host.undecided += 1
        if refusal.row.trial_of:  # Its URL is sound, so it shows as much as a second try that succeeds.
            refusal.evidence.learn(mended=True, window=refusal.row.window)
        self._rests.note(refusal)
        self._look_again(refusal, refusal.ended + self._backoff(refusal) * self._chance.uniform(0.5, 1))

    def tick(self, now: float) -> None:
        while self.waiting and self.waiting[0][0] <= now:
            refusal = heapq.heappop(self.waiting)[2]
            if self._decide(refusal, now):
                refusal.host.undecided -= 1
                self._queue.review(refusal.host, now)
            else:
                poll = min(constants.LONGEST_POLL, (now - refusal.ended) * constants.WAIT_GROWTH)
                self._look_again(refusal, now + max(constants.SHORTEST_POLL, poll))

    def _backoff(self, refusal: Refusal) -> float:
        failures = refusal.row.failures
        if refusal.failure.transient:
            doublings = min(failures, constants.MOST_DOUBLINGS) if failures < self._options.retries else 0
        else:  # The window learns from a second try, so it comes soon. Without one, this verdict is the last.
            doublings = min(0, failures - 2) if refusal.host.has_served() else 1
        return math.ldexp(constants.FIRST_BACKOFF, doublings)

    def _look_again(self, refusal: Refusal, when: float) -> None:
        heapq.heappush(self.waiting, (when, next(self._order), refusal))

    def _decide(self, refusal: Refusal, now: float) -> bool:
        """The table above, line by line."""
        row, host, attempt, failure, ended, *_ = refusal
        if attempt.hindered or (failure.reason in UNANSWERED and attempt.started < self._outage.ended_at):
            return bool(row.trial_of) or self._excuse(refusal, now)
        if refusal.awaits_other_reply(now, self._options.timeout):
            return False
        if refusal.was_unanswered(self._options.timeout) and not self._outage.was_up(ended, failure.reason, host):
            if not self._outage.unknowable:
                return False
            refusal = refusal._replace(failure=dataclasses.replace(failure, unconfirmed=True))
        if self._rests.gives_up(refusal, now) or row.trial_of:
            return True
        if host.health.last_success_began > ended:
            return self._excuse(refusal, now) if host.health.rested_at > attempt.started else self._count(refusal, now)
        if host.health.failed_trial or host.health.told_until > now + 2 * constants.FIRST_BACKOFF:
            return self._requeue(row, now, first=False)
        if not host.has_served():
            return self._decide_at_new_host(refusal, now)
        if not host.rows:
            self._rests.send_trial(host, now)
        return False

    def _decide_at_new_host(self, refusal: Refusal, now: float) -> bool:
        """A bad URL may have held the host's only place, while it forbade the others for that."""
        row, host, attempt, failure, ended, *_ = refusal
        was_crowded = attempt.load > 1 and attempt.status and not failure.transient
        if not was_crowded or host.lone_tries > constants.LONE_TRIES or now > ended + constants.NEW_HOST_PATIENCE:
            return self._count(refusal, now)
        host.lone_tries += (is_idle := not (host.rows or host.load))
        return is_idle and self._requeue(row, now)

    def _count(self, refusal: Refusal, now: float) -> bool:
        """Count the refusal against the row, which is tried again while our load may explain all of them."""
        row, host, attempt, failure, ended, evidence, crowding = refusal
        failures, tries = row.failures + 1, 1 + (self._options.retries if failure.transient else host.has_served())
        chance = row.chance * max(crowding, evidence.refused, constants.SMOOTHING) ** constants.CLUSTERING
        in_doubt = failures < constants.MOST_TRIES and self._risk(refusal, failures, chance) > constants.NEGLIGIBLE
        again = (failures < tries or in_doubt) and attempt.retry_after <= self._longest_wait
        # A trial may take the one request that a slow host allows. So the wait counts from that, and varies.
        wait = attempt.retry_after or row.failures % constants.MOST_GAPS * host.window.gap
        if again and now < min(max(ended, host.health.served_at), ended + constants.LONGEST_GAP) + wait:
            return False
        if row.doubted and failures == 2:  # Only now, since the second tries that succeed take longer to show it.
            row.doubted.learn(mended=False)
        row.failures, row.chance, row.doubted = failures, chance, evidence
        if again:
            return self._requeue(row, now)
        self._driver.fail(row, failure.lasting if host.has_served() else failure)
        return True

    def _risk(self, refusal: Refusal, failures: int, chance: float) -> float:
        """The chance that our load would make a sound URL fail so often."""
        by_load = chance * refusal.evidence.blame**failures
        if refusal.evidence is not self._link.silences:
            return by_load if refusal.may_be_due_to_load() else 0
        # TCP has tried several times, and our router would have had to drop them all.
        by_router = math.pow(self._link.dropping, 2 * constants.CLUSTERING * failures)
        return max(by_router, by_load if refusal.evidence.mended > 1 else 0)

    def _excuse(self, refusal: Refusal, now: float) -> bool:
        """Hold the refusal against nobody, unless that has happened so often that the run might never end."""
        is_endless = refusal.row.refusals - refusal.row.failures > constants.MOST_TRIES
        return self._count(refusal, now) if is_endless else self._requeue(refusal.row, now)

    def _requeue(self, row: QueuedRow, now: float, *, first: bool = True) -> bool:
        row.route = None
        # A second try comes soon, since the window learns from it. Further ones must not crowd out other rows.
        self._queue.put(row, now, first=first and row.refusals < 2)
        return True
