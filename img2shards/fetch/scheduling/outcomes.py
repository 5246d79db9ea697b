"""Take a failed request to its row's outcome, or back into the queue.

A denial is held until it is known whether the host has blocked us, and silence until it is known whether our own
network was up. Then the row waits out its backoff, and is excused, retried or failed.
"""

import dataclasses
import random

from img2shards.fetch.scheduling.blame import Blame
from img2shards.fetch.scheduling.blocking import BLOCKED, DENIALS, BlockDetector
from img2shards.fetch.scheduling.driver import Driver, Rules
from img2shards.fetch.scheduling.host import Host
from img2shards.fetch.scheduling.host_health import SHORT_WAIT, HostHealth
from img2shards.fetch.scheduling.host_queue import HostQueue
from img2shards.fetch.scheduling.outage import OutageDetector
from img2shards.fetch.scheduling.retries import LONGEST_WAIT, RetryQueue
from img2shards.fetch.scheduling.work import Attempt, FailedAttempt, KnownUrl, QueuedRow
from img2shards.reasons import UNANSWERED
from img2shards.records import Failure

_SAME_FOR_ALL_URLS = frozenset({"tls", "dns_not_found"})
_MOST_OUTAGES = 10


class Outcomes:
    def __init__(
        self,
        rules: Rules,
        driver: Driver,
        queue: HostQueue,
        health: HostHealth,
        blame: Blame,
        outage: OutageDetector,
        chance: random.Random,
    ) -> None:
        self._rules, self._driver, self._queue = rules, driver, queue
        self._health, self._blame, self._outage = health, blame, outage
        self._blocks = BlockDetector(driver.recheck)
        self._retries = RetryQueue(rules.retries, chance)

    @property
    def undecided(self) -> bool:
        return bool(self._retries or self._blocks.holds_any or self._outage.holds_any)

    def served(self, attempt: Attempt, host: Host, url: KnownUrl, now: float) -> None:
        self._health.served(host, url, now)
        for failed in self._blocks.release(host, attempt):
            self._driver.fail(failed.row, failed.failure)

    def failed(self, failed: FailedAttempt, now: float) -> None:
        host, failure, attempt = failed.host, failed.failure, failed.attempt
        failed.row.failed_at = now
        if attempt and attempt.status in DENIALS and self._health.has_served(host):
            self._blame.withdraw(attempt, host)
            self._blocks.hold(failed)
            return
        if attempt and (failure.transient or failure.reason in _SAME_FOR_ALL_URLS):
            self._blame.failed(failed, attempt, now)
            if not (failure.reason in UNANSWERED and self._blame.router_is_suspect(attempt)):
                self._health.failed(host, attempt, failure, now)
        elif attempt:
            self._blame.answered(attempt, failed.row, host, now)
        # Bytes that were still coming show that the network is up.
        if failure.reason in UNANSWERED and not (attempt and attempt.status and now - attempt.heard < 0.2):
            self._outage.hold(failed)
        else:
            self._back_off(failed, now)

    def rechecked(self, host: Host, attempt: Attempt, failure: Failure | None, now: float) -> None:
        """A URL that the host has served was asked for again, after it denied others."""
        self._blocks.rechecked(host)
        blocked = attempt.status in DENIALS
        if blocked:
            if host.down_with is not BLOCKED:
                self._driver.notify(
                    f"{host.key} now answers {attempt.status} even to URLs that it has served, so it seems to have "
                    "blocked us. Its rows are recorded as blocked_by_host, which `img2shards retry` asks for again."
                )
                host.failing_since = now
            self._health.declare_down(host, BLOCKED, now)
        for failed in self._blocks.release(host, attempt):
            if blocked:
                self._retries.add(failed._replace(failure=BLOCKED))
            elif not (failure and failure.transient and self._excuse(failed, now)):
                self._driver.fail(failed.row, failed.failure)

    def tick(self, now: float, *, idle: bool) -> None:
        self._review_outage(now, idle=idle)
        self._blocks.tick(now)
        for failed in self._retries.due(now):
            if self._blame.is_ours(failed, now) and self._excuse(failed, now):
                continue
            if self._has_retry(failed):
                failed.row.failures += 1
                self._requeue(failed.row, now, first=True)
            else:
                self._blame.gave_up(failed)
                self._driver.fail(failed.row, failed.failure)

    def _review_outage(self, now: float, *, idle: bool) -> None:
        was_paused = self._outage.paused
        released = list(self._outage.review(now, idle=idle))
        if was_paused != self._outage.paused:
            self._driver.forget_connections()
            self._blame.reset_network()
            self._health.forget_failures(now)
        for failed, network_was_up in released:
            if failed.started < self._outage.ended_at and failed.row.outages < _MOST_OUTAGES:
                failed.row.outages += 1
                self._requeue(failed.row, now, first=True)
            else:
                unconfirmed = dataclasses.replace(failed.failure, unconfirmed=True)
                self._back_off(failed if network_was_up else failed._replace(failure=unconfirmed), now)

    def _back_off(self, failed: FailedAttempt, now: float) -> None:
        if not failed.failure.transient:
            self._driver.fail(failed.row, failed.failure)
        else:
            self._retries.add(failed, min(_own_wait(failed), LONGEST_WAIT) if self._has_retry(failed) else 0)

    def _has_retry(self, failed: FailedAttempt) -> bool:
        return failed.row.failures < self._rules.retries and _own_wait(failed) <= SHORT_WAIT

    def _excuse(self, failed: FailedAttempt, now: float) -> bool:
        if excused := self._blame.excuse(failed):
            self._requeue(failed.row, now, first=False)
        return excused

    def _requeue(self, row: QueuedRow, now: float, *, first: bool) -> None:
        row.route = None
        self._queue.put(row, now, first=first)


def _own_wait(failed: FailedAttempt) -> float:
    """A Retry-After that its host as a whole is not keeping."""
    seconds = failed.attempt.retry_after or 0.0 if failed.attempt else 0.0
    return seconds if failed.host.not_before < failed.ended + seconds - 0.01 else 0.0
