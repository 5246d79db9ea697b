"""The rows that wait for each host, and which of them goes next."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.hosts import Host
from img2shards.fetch.scheduling.records import QueuedRow
from img2shards.fetch.shared_state import SharedState
from img2shards.options.fetch import FetchOptions


class HostQueue:
    """The oldest row whose host has room goes next, so shards are finished in order."""

    def __init__(self, options: FetchOptions, peers: SharedState, route: Callable[[QueuedRow], str | None]) -> None:
        """`route` gives a row's host, or deals with the row and gives None."""
        self.added = self.shard_rows = self.stuck_rows = 0
        """All rows so far, those of the last shard, and how many of these queued behind others of their host."""
        self.hosts: dict[str, Host] = {}
        self.blocked: dict[Host, None] = {}
        """The hosts whose rows cannot start now."""
        self.next_due = float("inf")
        """When the first of those that are only pausing can go on."""
        self._options, self._peers, self._route = options, peers, route
        self._new: deque[tuple[str, object, bool, bool]] = deque()
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._ready: list[tuple[int, str, Host]] = []

    @property
    def any_ready(self) -> bool:
        return bool(self._ready or self._new)

    def add(self, url: str, ticket: object, *, first: bool = False, is_inquiry: bool = False) -> None:
        if not self._new:  # They come a shard at a time.
            self.shard_rows = self.stuck_rows = 0
        self.shard_rows += 1
        self._new.insert(0 if first else len(self._new), (url, ticket, first, is_inquiry))

    def hand_out(self, now: float) -> int:
        """Hand some new rows to their hosts, and give their number."""
        for _ in range(count := min(constants.BATCH, len(self._new), constants.READY_HOSTS - len(self._ready))):
            self.added += 1
            url, ticket, first, is_inquiry = self._new.popleft()
            host = self.put(QueuedRow(url, ticket, self.added, is_inquiry=is_inquiry), now, first=first)
            self.stuck_rows += host is not None and len(host.rows) > 1
        return count

    def host(self, key: str, now: float) -> Host:
        self._idle.pop(key, None)
        if (host := self.hosts.get(key)) is None:
            host = self.hosts[key] = Host(key, self._options, self._peers)
            until, seconds = self._peers.waits.get(key, (0, 0))
            host.was_waited_for = until < now and seconds > self._options.outage_patience
            if until > now and not host.health.told_until:
                host.health.failing_since, host.health.told_until, host.health.not_before = now, until, until
        return host

    def put(self, row: QueuedRow, now: float, *, first: bool = False) -> Host | None:
        if (key := self._route(row)) is None:
            return None
        host = self.host(key, now)
        host.seen += bool(row.number and not row.refusals)
        # Nothing passes a trial, since a resting host takes only one row at each of its long intervals.
        host.rows.insert((host.on_trial and not row.trial_of) if first else len(host.rows), row)
        if len(host.rows) == 1:
            host.waiting_since = now
            self.review(host, now)
        return host

    def next_host(self, now: float) -> Host | None:
        """Give a host that has a row and room for it. The caller must `review` it afterwards."""
        while self._ready:
            host = heapq.heappop(self._ready)[2]
            host.queued = False
            if host.rows and host.can_start(now):
                return host
            self.review(host, now)
        return None

    def review(self, host: Host, now: float) -> None:
        """File the host anew after any change to it."""
        if host.queued:
            return
        self.blocked.pop(host, None)
        if host.rows and host.can_start(now):
            host.queued = True
            heapq.heappush(self._ready, (host.rows[0].number, host.key, host))
        elif host.rows:
            self.blocked[host] = None
            if now < (due := max(host.health.not_before, host.not_before)):
                self.next_due = min(self.next_due, due)
        elif not (host.active or host.undecided or host.on_trial):
            self._idle[host.key] = None
            if len(self._idle) > constants.IDLE_HOSTS:
                del self.hosts[self._idle.popitem(last=False)[0]]

    def review_blocked(self, now: float) -> None:
        self.next_due = float("inf")
        for host in list(self.blocked):
            self.review(host, now)
