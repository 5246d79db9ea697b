"""Move hosts between their states, on the evidence of this process's requests and of the others' notes."""

import random
from typing import NamedTuple

from img2shards.fetch.scheduling.driver import Driver, Rules
from img2shards.fetch.scheduling.host import FIRST_LIMIT, Host, HostEvent, HostState
from img2shards.fetch.scheduling.host_queue import HostQueue
from img2shards.fetch.scheduling.peers import Peers
from img2shards.fetch.scheduling.work import Attempt, KnownUrl
from img2shards.reasons import UNANSWERED
from img2shards.records import Failure

DOWN_AFTER = 20
"""Failures in a row."""
SHORT_WAIT = 60.0
"""The longest that a host with few rows can hold its shards up."""
TRIAL_SECONDS = 3.0

_MAJOR_SHARE = 0.005
_MOST_EARLIER = 256
_NOTE_SECONDS = 0.5
_FRESH_NOTE_SECONDS = 10.0
_NOTABLE_PAUSE = 10.0
_TOLD_TO_WAIT = Failure("rate_limited", "HTTP Error 429: Too Many Requests")


class _Service(NamedTuple):
    """The last image that a host gave any process, and how that process was faring there."""

    url: KnownUrl
    failure_share: float
    since_strain: float
    process: float
    age: float
    this_run: bool


class HostHealth:
    def __init__(self, rules: Rules, driver: Driver, peers: Peers, queue: HostQueue, chance: random.Random) -> None:
        self._rules, self._driver, self._peers, self._queue, self._chance = rules, driver, peers, queue, chance
        self._served_earlier: dict[str, KnownUrl] = {}
        self._name = chance.random()
        """Tells this process's notes from those of the others."""

    def add_served_earlier(self, urls: dict[str, KnownUrl]) -> None:
        """By host."""
        self._served_earlier = dict([*self._served_earlier.items(), *urls.items()][-_MOST_EARLIER:])

    def served(self, host: Host, url: KnownUrl, now: float) -> None:
        host.good_url, host.served = url, host.served + 1
        self.tell_served(host, url, now)

    def tell_served(self, host: Host, url: KnownUrl, now: float) -> None:
        """Also while a body is still coming, since it may be what keeps the host too full for the other processes."""
        if host.rows_seen > 1 and now - host.shared_at > _NOTE_SECONDS:
            host.shared_at = now
            self._peers.put(f"served {host.key}", (url, host.limit.recent_share, now - host.strained_at, self._name))

    def has_served(self, host: Host) -> bool:
        """Whether it has given an image to any process, in this run or an earlier one."""
        if host.good_url is None:
            note = self._last_served(host)
            host.good_url = KnownUrl(*note.url) if note else self._served_earlier.get(host.key)
        return host.good_url is not None

    def serves_others(self, host: Host) -> bool:
        """Whether its latest image, not long ago, went to another process."""
        note = self._last_served(host)
        return note is not None and note.age < _FRESH_NOTE_SECONDS and note.process != self._name

    def exchange_load(self, host: Host, now: float) -> float:
        """The most requests that another process has at a host which refuses some, if that is more than this one's."""
        if now - host.refused_at > _FRESH_NOTE_SECONDS:
            return 0
        note = self._peers.get(f"load {host.key}")
        if note and note.age < 2 * host.turn_seconds and note.value[0] != self._name and note.value[1] > host.active:
            return float(note.value[1])
        self._peers.put(f"load {host.key}", (self._name, host.active))
        return 0

    def failure_share_of_others(self, host: Host) -> float:
        note = self._last_served(host)
        return note.failure_share if note and note.age < _FRESH_NOTE_SECONDS else 1.0

    def paused_elsewhere(self, host: Host, now: float) -> bool:
        """Another process has been told to stay away from the host, and so this one does now."""
        if now - host.checked_at > _NOTE_SECONDS / 5:
            host.checked_at = now
            if (note := self._peers.get(f"paused {host.key}")) and note.this_run and note.value > note.age:
                self._pause(host, _TOLD_TO_WAIT, note.value - note.age, now)
                return True
        return False

    def failed(self, host: Host, attempt: Attempt, failure: Failure, now: float) -> None:
        silent = failure.reason == "timeout" and attempt.started >= host.replied_at and not host.has_hanging_urls
        swamped = (host.failure_streak > 2 and host.under_load) or host.limit.value < 2 or self._strains_others(host)
        if silent and swamped and self.has_served(host):
            # Its queue may have grown past our timeout, and then no reply comes to show the strain.
            host.strained_at = now
            host.limit.ease(host.limit.value / 8, floor=1)
            if host.limit.value <= 1:
                host.not_before = max(host.not_before, now + self._chance.uniform(0, 2 * self._rules.timeout))
        # A 429 speaks of us, but any other status may speak of its URL alone.
        if attempt.retry_after and (attempt.status == 429 or host.failure_streak >= 4):
            self._obey_retry_after(host, failure, attempt.retry_after, now)
        elif host.state is HostState.DOWN:
            # Requests from before then are no trials, or one bad moment would spend all the retries of every row.
            if attempt.started >= host.down_since:
                self.declare_down(host, failure, now)
        elif self._fails_everything(host, failure, now):
            self.declare_down(host, failure, now)

    def declare_down(self, host: Host, failure: Failure, now: float) -> None:
        host.on(HostEvent.FAILS_EVERYTHING)
        host.down_with, host.down_through, host.down_since = failure, self._queue.newest, now
        self._queue.review(host, now)

    def forget_failures(self, now: float) -> None:
        """They were our own network's."""
        for host in list(self._queue.hosts()):
            if host.failure_streak and now >= host.down_until:
                host.reset()
                self._queue.review(host, now)

    def _last_served(self, host: Host) -> _Service | None:
        note = self._peers.get(f"served {host.key}")
        return note and _Service._make((*note.value, note.age, note.this_run))

    def _strains_others(self, host: Host) -> bool:
        note = self._last_served(host)
        return note is not None and note.age + note.since_strain < 4 * self._rules.timeout

    def _is_major(self, host: Host) -> bool:
        return host.rows_seen >= _MAJOR_SHARE * self._queue.newest

    def _fails_everything(self, host: Host, failure: Failure, now: float) -> bool:
        if host.failure_streak < DOWN_AFTER or host.state is HostState.PAUSED:
            return False
        # It may be kept full by our other processes.
        note = self._last_served(host)
        quiet = min(now - host.failing_since, note.age) if note else now - host.failing_since
        if not host.served and not (note and note.this_run):
            return failure.reason in UNANSWERED or not failure.transient or quiet > TRIAL_SECONDS
        # Time for a server to restart, or for a quota to be renewed.
        if failure.reason != "rate_limited":
            return quiet > 2 * self._rules.timeout
        return quiet > (self._rules.patience if self._is_major(host) else min(SHORT_WAIT, self._rules.patience))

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
        # Among millions of hosts, some ask for hours whenever they are asked. Every shard would wait for one of them.
        too_long = seconds > SHORT_WAIT and not self._is_major(host)
        if too_long or self._waited_in_vain(host, now) or host.state is HostState.DOWN:
            host.down_until = host.not_before
            self.declare_down(host, failure, now)
        elif host.state is not HostState.PAUSED:
            host.on(HostEvent.ASKED_TO_WAIT)
            host.limit.restart_from(FIRST_LIMIT if host.pauses_in_a_row < 2 else 1)
            if seconds > _NOTABLE_PAUSE:
                self._driver.notify(f"{host.key} asked us to wait {seconds:,.0f} s. Its rows wait, and others go on.")

    def _waited_in_vain(self, host: Host, now: float) -> bool:
        note = self._last_served(host)
        long_enough = now - host.failing_since > SHORT_WAIT or host.pauses_in_a_row > DOWN_AFTER
        serves_others = note and note.age < SHORT_WAIT
        return host.pauses_in_a_row > self._rules.retries + 1 and long_enough and not serves_others
