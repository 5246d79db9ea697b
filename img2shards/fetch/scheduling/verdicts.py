"""What the end of a request means for its host and for its row: whose fault a failure was, and what follows."""

import dataclasses
import math
import random

from img2shards.fetch.scheduling.adaptive_limit import AdaptiveLimit
from img2shards.fetch.scheduling.blocking import BLOCKED, DENIALS, BlockDetector
from img2shards.fetch.scheduling.driver import Driver, Rules
from img2shards.fetch.scheduling.host import FIRST_LIMIT, Host, HostEvent, HostState
from img2shards.fetch.scheduling.host_queue import HostQueue
from img2shards.fetch.scheduling.outage import OutageDetector
from img2shards.fetch.scheduling.peers import Peers
from img2shards.fetch.scheduling.retries import LONGEST_WAIT, RetryQueue
from img2shards.fetch.scheduling.work import Attempt, FailedAttempt, KnownUrl, QueuedRow
from img2shards.reasons import UNANSWERED
from img2shards.records import Failure

DOWN_AFTER = 20
"""Failures in a row."""
SHORT_WAIT = 60.0
"""The longest that a host with few rows can hold its shards up."""

_MAJOR_SHARE = 0.005
_SAME_FOR_ALL_URLS = frozenset({"tls", "dns_not_found"})
_MOST_OUTAGES = 10
_MOST_EARLIER = 256
_LEAST_CONNECTIONS = 4
_NOTE_SECONDS = 0.5
_TRIAL_SECONDS = 3.0
_QUOTE_SECONDS = 10.0
_TOLD_TO_WAIT = Failure("rate_limited", "HTTP Error 429: Too Many Requests")


class Verdicts:
    def __init__(
        self, rules: Rules, driver: Driver, peers: Peers, queue: HostQueue, chance: random.Random, most: int
    ) -> None:
        self._rules, self._driver, self._peers, self._queue, self._most = rules, driver, peers, queue, most
        self.outage = OutageDetector(rules.patience, peers, driver.probe, driver.notify)
        self.network = self._new_network_limit()
        """Connections over all hosts, which a router or a resolver may drop past some count."""
        self.stalled_at = -1.0
        """When our own process last stood still. The requests of that time may have suffered from it."""
        self._served_earlier: dict[str, KnownUrl] = {}
        self._chance = chance
        self._blocks = BlockDetector(driver.recheck)
        self._retries = RetryQueue(rules.retries, chance)

    @property
    def undecided(self) -> bool:
        return bool(self._retries or self._blocks.holds_any or self.outage.holds_any)

    def add_served_earlier(self, urls: dict[str, KnownUrl]) -> None:
        """By host."""
        self._served_earlier = dict([*self._served_earlier.items(), *urls.items()][-_MOST_EARLIER:])
        self.outage.add_earlier(known.url for known in urls.values())

    def started(self, attempt: Attempt, host: Host, in_flight: int) -> None:
        if self.outage.paused:
            return
        attempt.host_round = host.limit.start(host.active)
        if host.state is HostState.OPEN:
            attempt.network_round = self.network.start(in_flight)

    def served(self, attempt: Attempt, host: Host, url: KnownUrl, now: float) -> None:
        host.good_url, host.served = url, host.served + 1
        if host.rows_seen > 1 and now - host.shared_at > _NOTE_SECONDS:
            host.shared_at = now
            self._peers.put(f"served {host.key}", (url, host.limit.recent_share))
        for failed in self._blocks.release(host, attempt):
            self._driver.fail(failed.row, failed.failure)

    def grade(self, attempt: Attempt, row: QueuedRow, host: Host, now: float) -> None:
        """Tell the limits of a request that the host did not fail."""
        if attempt.graded or attempt.replied is None:
            self._withdraw(attempt, host)
            return
        for limit, round in row.unanswered_in or ():
            limit.recovered(round)
        host.recovered_rows += row.refused
        row.refused = False
        host.answered(attempt, now, self._rules.timeout, self._rules.total_timeout)
        self.network.succeeded(attempt.network_round, wanted=True)
        attempt.graded, attempt.host_round, attempt.network_round, row.unanswered_in = True, None, None, None

    def failed(self, failed: FailedAttempt, now: float) -> None:
        host, failure, attempt = failed.host, failed.failure, failed.attempt
        if attempt and attempt.status in DENIALS and self._has_served(host):
            self._withdraw(attempt, host)
            self._blocks.hold(failed)
            return
        if attempt and (failure.transient or failure.reason in _SAME_FOR_ALL_URLS):
            self._count_against_host(failed, attempt, now)
        elif attempt:
            self.grade(attempt, failed.row, host, now)
        # Bytes that were still coming show that the network is up.
        if failure.reason in UNANSWERED and not (attempt and attempt.status and now - attempt.heard < 0.2):
            self.outage.hold(failed)
        else:
            self._confirmed(failed, now)

    def rechecked(self, host: Host, attempt: Attempt, failure: Failure | None, now: float) -> None:
        self._blocks.rechecked(host)
        blocked = attempt.status in DENIALS
        if blocked:
            if host.down_with is not BLOCKED:
                self._driver.notify(
                    f"{host.key} now answers {attempt.status} even to URLs that it has served, so it seems to have "
                    "blocked us. Its rows are recorded as blocked_by_host, which `img2shards retry` asks for again."
                )
                host.failing_since = now
            self._declare_down(host, BLOCKED, now)
        for failed in self._blocks.release(host, attempt):
            if blocked:
                self._retries.add(failed._replace(failure=BLOCKED))
            elif not (failure and failure.transient and self._excuse(failed, now)):
                self._driver.fail(failed.row, failed.failure)

    def paused_elsewhere(self, host: Host, now: float) -> bool:
        """Another process has been told to stay away from the host, and so this one does now."""
        if now - host.checked_at > _NOTE_SECONDS / 5:
            host.checked_at = now
            if (note := self._peers.get(f"paused {host.key}")) and note.this_run and note.value > note.age:
                self._pause(host, _TOLD_TO_WAIT, note.value - note.age, now)
                return True
        return False

    def tick(self, now: float, *, idle: bool) -> None:
        was_paused = self.outage.paused
        released = list(self.outage.review(now, idle=idle))
        if was_paused != self.outage.paused:
            self._forget_outage(now)
        for failed, network_was_up in released:
            if failed.started < self.outage.ended_at and failed.row.outages < _MOST_OUTAGES:
                failed.row.outages += 1
                self._requeue(failed.row, now, first=True)
            else:
                unconfirmed = dataclasses.replace(failed.failure, unconfirmed=True)
                self._confirmed(failed if network_was_up else failed._replace(failure=unconfirmed), now)
        self._blocks.tick(now)
        for failed in self._retries.due(now):
            if self._our_fault(failed, now) and self._excuse(failed, now):
                continue
            if self._has_retry(failed):
                failed.row.failures += 1
                self._requeue(failed.row, now, first=True)
            else:
                self._still_unanswered(failed.row)
                failed.host.failed_rows += failed.row.refused
                self._driver.fail(failed.row, failed.failure)

    def _new_network_limit(self) -> AdaptiveLimit:
        return AdaptiveLimit(self._most, min(self._most, _LEAST_CONNECTIONS), self._most, most_usual=0.1)

    def _has_served(self, host: Host) -> bool:
        if host.good_url is None:
            note = self._peers.get(f"served {host.key}")
            host.good_url = KnownUrl(*note.value[0]) if note else self._served_earlier.get(host.key)
        return host.good_url is not None

    def _withdraw(self, attempt: Attempt, host: Host) -> None:
        if attempt.host_round:
            host.limit.withdraw(attempt.host_round)
        if attempt.network_round:
            self.network.withdraw(attempt.network_round)
        attempt.host_round = attempt.network_round = None

    def _count_against_host(self, failed: FailedAttempt, attempt: Attempt, now: float) -> None:
        host, failure = failed.host, failed.failure
        # A row that has failed before by its own fault is likely to again, whatever the load.
        row = failed.row
        telling = (not row.failures or (row.refused and host.relents)) and row.unanswered_in is None
        self._still_unanswered(row)
        if failure.transient and failure.reason not in UNANSWERED:
            failed.row.refused, host.refused_at = True, now
            host.refusal_streak += 1
        if telling and failure.reason in UNANSWERED:
            # Silence at a load that any host can take points to our own network.
            own = attempt.host_round if attempt.host_round and attempt.host_round.load > FIRST_LIMIT else None
            rounds = ((host.limit, own), (self.network, attempt.network_round))
            failed.row.unanswered_in = [(limit, round) for limit, round in rounds if round]
            for limit, round in failed.row.unanswered_in:
                limit.unanswered(round)
            attempt.host_round, attempt.network_round = None if own else attempt.host_round, None
        elif telling and failure.transient and attempt.host_round:
            note = self._peers.get(f"served {host.key}")
            host.limit.failed(attempt.host_round, 1, note.value[1] if note and note.age < _QUOTE_SECONDS else 1.0)
            attempt.host_round = None
        host.follow_limit()
        self._withdraw(attempt, host)
        if attempt.started >= host.replied_at and (telling or attempt.status or now - attempt.started < 1):
            host.failing_since = host.failing_since if host.failure_streak else now
            host.failure_streak += 1
        silent = failure.reason == "timeout" and attempt.started >= host.replied_at
        if silent and (host.failure_streak > 2 or host.limit.value < 2) and self._has_served(host):
            # Its queue may have grown past our timeout, and then no reply comes to show the strain.
            host.strained_at = now
            host.limit.ease(host.limit.value / 8, floor=1)
            if host.limit.value <= 1:
                host.not_before = max(host.not_before, now + self._chance.uniform(0, 2 * self._rules.timeout))
        # A 429 speaks of us, but any other status may speak of its URL alone.
        if attempt.retry_after and (attempt.status == 429 or host.failure_streak >= 4):
            self._obey_retry_after(host, failure, attempt.retry_after, now)
        elif host.state is HostState.DOWN or self._fails_everything(host, failure, now):
            self._declare_down(host, failure, now)

    def _still_unanswered(self, row: QueuedRow) -> None:
        if row.unanswered_in:
            for limit, round in row.unanswered_in:
                limit.failed_again(round)
            row.unanswered_in = []

    def _fails_everything(self, host: Host, failure: Failure, now: float) -> bool:
        if host.failure_streak < DOWN_AFTER or host.state is HostState.PAUSED:
            return False
        # It may be kept full by our other processes.
        note = self._peers.get(f"served {host.key}")
        quiet = min(now - host.failing_since, note.age) if note else now - host.failing_since
        if not host.served and not (note and note.this_run):
            return failure.reason in UNANSWERED or not failure.transient or quiet > _TRIAL_SECONDS
        # Time for a server to restart, or for a quota to be renewed.
        return quiet > (self._longest_wait(host) if failure.reason == "rate_limited" else 2 * self._rules.timeout)

    def _longest_wait(self, host: Host) -> float:
        major = host.rows_seen >= _MAJOR_SHARE * self._queue.newest
        return self._rules.patience if major else min(SHORT_WAIT, self._rules.patience)

    def _declare_down(self, host: Host, failure: Failure, now: float) -> None:
        host.on(HostEvent.FAILS_EVERYTHING)
        host.down_with, host.down_through = failure, self._queue.newest
        self._queue.review(host, now)

    def _obey_retry_after(self, host: Host, failure: Failure, seconds: float, now: float) -> None:
        if host.state is not HostState.PAUSED:
            note = self._peers.get(f"paused {host.key}")
            waited_between_runs = note and not note.this_run and note.age >= note.value > self._rules.patience
            host.pauses_in_a_row += self._rules.retries + 2 if waited_between_runs else 1
            if not note or note.this_run or note.age >= note.value:
                self._peers.put(f"paused {host.key}", seconds)
        self._pause(host, failure, seconds, now)

    def _pause(self, host: Host, failure: Failure, seconds: float, now: float) -> None:
        host.not_before = max(host.not_before, now + seconds)
        minor = host.rows_seen < _MAJOR_SHARE * self._queue.newest
        # Among millions of hosts, some ask for hours whenever they are asked. Every shard would wait for one of them.
        if (minor and seconds > SHORT_WAIT) or self._waited_in_vain(host, now) or host.state is HostState.DOWN:
            host.down_until = host.not_before
            self._declare_down(host, failure, now)
        elif host.state is not HostState.PAUSED:
            host.on(HostEvent.ASKED_TO_WAIT)
            host.limit.restart_from(FIRST_LIMIT if host.pauses_in_a_row < 2 else 1)
            if seconds > LONGEST_WAIT / 3:
                self._driver.notify(f"{host.key} asked us to wait {seconds:,.0f} s. Its rows wait, and others go on.")

    def _waited_in_vain(self, host: Host, now: float) -> bool:
        note = self._peers.get(f"served {host.key}")
        long_enough = now - host.failing_since > SHORT_WAIT or host.pauses_in_a_row > DOWN_AFTER
        serves_others = note and note.age < SHORT_WAIT
        return host.pauses_in_a_row > self._rules.retries + 1 and long_enough and not serves_others

    def _forget_outage(self, now: float) -> None:
        self._driver.forget_connections()
        self.network = self._new_network_limit()
        for host in list(self._queue.hosts()):
            if host.failure_streak and now >= host.down_until:
                host.reset()
                self._queue.review(host, now)

    def _confirmed(self, failed: FailedAttempt, now: float) -> None:
        row = failed.row
        if not failed.failure.transient:
            self._driver.fail(row, failed.failure)
        elif self._rules.retries or not any(round.mostly_unanswered for _, round in row.unanswered_in or ()):
            self._retries.add(failed, min(self._lone_wait(failed), LONGEST_WAIT) if self._has_retry(failed) else 0)
        elif row.number % 4 or row.excused:
            self._retries.add(failed, _TRIAL_SECONDS)
        else:
            # Only asking again can show that so much silence was our own doing, so a few rows are, retries or not.
            self._excuse(failed, now)

    def _has_retry(self, failed: FailedAttempt) -> bool:
        return failed.row.failures < self._rules.retries and self._lone_wait(failed) <= SHORT_WAIT

    def _lone_wait(self, failed: FailedAttempt) -> float:
        """A Retry-After that its host as a whole is not keeping."""
        seconds = failed.attempt.retry_after or 0.0 if failed.attempt else 0.0
        return seconds if failed.host.not_before < failed.ended + seconds - 0.01 else 0.0

    def _our_fault(self, failed: FailedAttempt, now: float) -> bool:
        attempt, host, reason = failed.attempt, failed.host, failed.failure.reason
        if failed.failure.unconfirmed:
            return False
        if reason in UNANSWERED and (failed.link_full or self.network.slowed or failed.started < self.stalled_at):
            return True
        if attempt is None or host.state is HostState.DOWN:
            return False
        if reason in UNANSWERED:
            strained = now - host.strained_at < 3 * self._rules.timeout
            return attempt.hindered or strained or host.state is not HostState.OPEN
        if host.state is HostState.PAUSED or host.pauses_in_a_row or host.relents:
            return True
        if reason == "rate_limited" and (host.state is HostState.SLOWED or self._has_served(host)):
            return True
        # Refusals come sooner than images, and other processes may be getting all of those.
        unserved = host.replied_at < host.failing_since <= failed.ended or not host.served
        crowded = host.state is HostState.SLOWED or host.active > 0 or self._serves_others(host)
        return bool(self._rules.retries and attempt.status) and unserved and crowded

    def _serves_others(self, host: Host) -> bool:
        note = self._peers.get(f"served {host.key}")
        return note is not None and note.age < _QUOTE_SECONDS and host.shared_at < host.refused_at - _QUOTE_SECONDS

    def _excuse(self, failed: FailedAttempt, now: float) -> bool:
        """Put the row back without spending a retry. The allowance ends, or a URL that always fails never would."""
        row = failed.row
        if row.excused >= 1:
            return False
        host = failed.host
        # A failure tells of its URL only if the host was serving others meanwhile.
        alone = host.replied_at >= failed.started
        if failed.attempt is None or failed.ended - failed.started < self._rules.timeout / 2:
            # Until that many failures in a row would be bad luck of one in 100,000.
            row.excused += max(1 / 64, alone * math.log(max(host.limit.recent_share, 0.3)) / math.log(1e-5))
        elif self.network.slowed or host.state is HostState.SLOWED or host.limit.value < FIRST_LIMIT / 2:
            row.excused += 1 / 32 if host.good_url and not alone else 1 / 12
        else:
            row.excused += 1 / 3
        self._requeue(row, now, first=False)
        return True

    def _requeue(self, row: QueuedRow, now: float, *, first: bool) -> None:
        row.route = None
        self._queue.put(row, now, first=first)
