"""Rule 3: leave a host alone that has stopped serving or has asked us to wait, and in the end give its rows up."""

import dataclasses
import json
import random

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.hosts import Host
from img2shards.fetch.scheduling.link import Link
from img2shards.fetch.scheduling.outage import Outage
from img2shards.fetch.scheduling.queue import HostQueue
from img2shards.fetch.scheduling.records import Driver, QueuedRow
from img2shards.fetch.scheduling.refusal import Refusal
from img2shards.fetch.shared_state import SharedState
from img2shards.options.fetch import FetchOptions
from img2shards.reasons import BUSY
from img2shards.records import Failure

_BLOCKED = Failure("blocked_by_host", "The host now refuses even URLs that it has served")


class Rests:
    """A trial is a request for a URL that the host has served. If even that is refused, the host gets a rest."""

    def __init__(
        self,
        options: FetchOptions,
        driver: Driver,
        peers: SharedState,
        queue: HostQueue,
        link: Link,
        outage: Outage,
        chance: random.Random,
    ) -> None:
        self._options, self._driver, self._peers, self._chance = options, driver, peers, chance
        self._queue, self._link, self._outage = queue, link, outage

    def note(self, refusal: Refusal) -> None:
        row, host, attempt, failure, now, evidence, _ = refusal
        health, seconds = host.health, attempt.retry_after
        if failure.reason in BUSY:
            # A 429 speaks of us. A 503 may speak of its URL alone, so after a long one we first see how others fare.
            believed = attempt.status == 429 or (
                seconds <= self._options.outage_patience and evidence.blame > constants.MOST_BLAME
            )
            self._obey(host, failure, seconds if believed else min(seconds, 2 * constants.FIRST_BACKOFF), now)
            health.busy_while_others_serve = now - self._peers.network.served_at < constants.NEW_HOST_PATIENCE
        if (row.trial_of or health.resting) and health.served_at <= attempt.started:
            self._rest(row, host, failure, now)
        # A trial downloads an image again, so a host that is known for bad URLs gets fewer.
        is_due = (
            health.resting or health.dry_spell * max(evidence.blame, constants.LITTLE_BLAME) >= constants.SHORT_STREAK
        )
        if (health.resting and not health.failed_trial) or (is_due and self._chance.random() < constants.TRIAL_SHARE):
            self.send_trial(host, now)
        if health.stumbling and host.rows and not host.good_url:
            # Bad URLs come in runs. Only a sample of all its rows can tell that the host itself is bad.
            host.rows.rotate(self._chance.randrange(len(host.rows)))

    def tick(self, now: float, *, idle: bool) -> None:
        for host in list(self._queue.blocked):
            if host.health.told_until > now:
                self._review_wait(host, now, idle=idle)
            # One failed trial speaks for the rows that waited in any process, or each would need a turn of its own.
            elif (
                host.waiting_since < host.health.rested_at
                and self._is_gone(host)
                and (note := self._peers.get(f"gone {host.key}"))
            ):
                self._fail_rows(host, Failure(*json.loads(note)), now)

    def send_trial(self, host: Host, now: float) -> None:
        if host.good_url and not host.on_trial:
            host.on_trial = True
            self._queue.put(QueuedRow(host.good_url, None, trial_of=host.key), now, first=True)

    def end_trial(self, row: QueuedRow, now: float, refused_by: str | None = None, began: float = 0) -> None:
        """One that ends elsewhere, as at a redirect that has gone, cannot be held against the host."""
        host = self._queue.host(row.trial_of, now)
        if refused_by != host.key:
            host.health.last_success_began, host.health.streak = max(host.health.last_success_began, began or now), 0
        else:  # The URL may have turned bad, or have given a stand-in all along, so two URLs take turns.
            host.good_url = self._peers.get(host.key) or host.good_url
            self._peers.put(host.key, row.url)
        host.on_trial = host.health.in_trial = False
        self._queue.review(host, now)

    def _obey(self, host: Host, failure: Failure, seconds: float, now: float) -> None:
        """Send the host nothing for so long, from any process."""
        if seconds > 0 and now + seconds > host.health.told_until:
            self._peers.put_wait(host.key, seconds)
            host.told_with, host.health.told_until = failure, now + seconds
            host.health.not_before = max(host.health.not_before, now + seconds)
            host.share(now)

    def gives_up(self, refusal: Refusal, now: float) -> bool:
        """If the host is gone, fail this row and those that wait for it, in such a way that `retry` asks again."""
        row, host, attempt, failure, ended, *_ = refusal
        if attempt.status == 503 and attempt.retry_after and host.health.served_at < attempt.started:
            self._obey(host, failure, ended + attempt.retry_after - now, now)  # Nothing has been served since.
        if is_gone := self._is_gone(host):
            verdict = failure if failure.transient or not host.good_url else _BLOCKED
            self._peers.put(f"gone {host.key}", json.dumps(dataclasses.astuple(verdict)))
            host.rows.append(row)
            self._fail_rows(host, verdict, now)
        return is_gone

    def _is_gone(self, host: Host) -> bool:
        return host.health.resting and self._age(host, host.health.rested_at) >= self._patience(host) - 1e-6

    def _rest(self, row: QueuedRow, host: Host, failure: Failure, now: float) -> None:
        """Leave the host alone until its next trial."""
        health = host.health
        # Our router may have dropped all that it was sent, which counts against no host.
        health.failing_since = health.failing_since if health.streak else now
        age, patience = self._age(host, now), self._patience(host)
        gap = min(constants.LONGEST_REST, max(constants.SHORTEST_REST, age * constants.WAIT_GROWTH))
        health.not_before = max(health.not_before, now + (min(gap, patience - age) if age < patience else gap))
        health.streak = max(health.streak, constants.STREAK)
        if row.trial_of or health.failed_trial or not host.has_served():
            health.rested_at = now
        if age > constants.NOTABLE_REST and host.good_url and health.streak > constants.STREAK:
            self._announce(host, f"has stopped serving ({failure.message}). Its rows wait for up to {patience:g} s")

    def _review_wait(self, host: Host, now: float, *, idle: bool) -> None:
        """If only this wait is left, the run ends for now. Otherwise its rows must not hold their shards for ever."""
        left, patience = host.health.told_until - now, self._patience(host) - self._age(host, now)
        hopeless = not self._is_major(host) or (host.was_waited_for and not host.health.served_at)
        if (hopeless and left > patience) or (patience < 0 and not (idle and left > self._options.outage_patience)):
            self._fail_rows(host, host.told_with, now)
        elif left > constants.NOTABLE_REST:
            self._announce(host, f"asked us to wait {left:,.0f} s. Its rows wait")

    def _fail_rows(self, host: Host, failure: Failure, now: float) -> None:
        while host.rows:
            row = host.rows.popleft()
            self.end_trial(row, now, host.key) if row.trial_of else self._driver.fail(row, failure)
        host.publish()
        self._queue.review(host, now)

    def _announce(self, host: Host, news: str) -> None:
        if not host.announced and self._is_major(host):
            host.announced = True
            self._driver.notify(f"{host.key} {news}, and others go on.")

    def _age(self, host: Host, now: float) -> float:
        return now - max(host.health.failing_since, self._outage.ended_at)

    def _is_major(self, host: Host) -> bool:
        return host.seen >= constants.MINOR_SHARE * self._queue.added or len(host.rows) >= constants.MINOR_ROWS

    def _patience(self, host: Host) -> float:
        if not (host.has_served() or host.health.told_until or host.health.busy_while_others_serve):
            return min(self._options.outage_patience, constants.NEW_HOST_PATIENCE)
        # Behind a router that drops connections, it takes many trials to show that a host is gone.
        if self._is_major(host) or self._link.dropping > constants.DROPPING:
            return self._options.outage_patience
        return min(self._options.outage_patience, constants.MINOR_HOST_PATIENCE)
