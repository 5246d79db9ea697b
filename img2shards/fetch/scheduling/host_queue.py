"""The rows that have not started, by host, and which of them goes next."""

import heapq
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator

from img2shards.fetch.scheduling.host import Host
from img2shards.fetch.scheduling.work import QueuedRow

IDLE_HOSTS = 1024
"""Hosts with no rows whose state is remembered."""
_LOOK_AHEAD = 1024
"""Hosts that are ready to start a row. Sorting further ahead would take memory for each host of a shard."""
_FEW_ROWS = 256


class HostQueue:
    def __init__(self, most_per_host: int, host_of: Callable[[QueuedRow], str | None], chance: random.Random) -> None:
        """`host_of` gives None for a row that needs no request, and deals with it."""
        self.newest = 0
        """The number of the last row added."""
        self.blocked: dict[Host, None] = {}
        """Hosts whose rows cannot start now."""
        self._most_per_host, self._host_of, self._chance = most_per_host, host_of, chance
        self._unsorted: deque[QueuedRow] = deque()
        self._hosts: dict[str, Host] = {}
        self._idle: OrderedDict[str, Host] = OrderedDict()
        self._ready: list[tuple[int, int, Host]] = []
        self._resting: list[tuple[float, int, Host]] = []
        self._rests: dict[Host, float] = {}
        self._order = 0
        self._batch, self._batch_begins, self._batch_open = 0, 0, False

    def add(self, url: str, ticket: object) -> None:
        if not self._batch_open:
            self._batch, self._batch_begins, self._batch_open = self._batch + 1, self.newest, True
        self.newest += 1
        self._unsorted.append(QueuedRow(url, ticket, self.newest))

    @property
    def any_ready(self) -> bool:
        return bool(self._ready or self._unsorted)

    @property
    def next_wakeup(self) -> float:
        return self._resting[0][0] if self._resting else float("inf")

    def hosts(self) -> Iterator[Host]:
        yield from self._hosts.values()
        yield from self._idle.values()

    def more_rows_would_start(self, now: float) -> bool:
        """No row can start. Going by the last batch, the next has rows for hosts that could take them."""
        flowing = [host for host in self.blocked if host.flowing(now)]
        if sum(len(host.rows) for host in flowing) < min(_FEW_ROWS, self._most_per_host):
            return True
        stuck = sum(host.batch[1] for host in flowing if host.batch[0] == self._batch)
        return stuck < 0.9 * (self.newest - self._batch_begins)

    def sort(self, now: float, most: int) -> bool:
        """Hand new rows to their hosts, and wake hosts whose rest is over. True if it stopped because of `most`."""
        self._batch_open = False
        while self._resting and self._resting[0][0] <= now:
            until, _, host = heapq.heappop(self._resting)
            if self._rests.get(host) == until:
                del self._rests[host]
                self.review(host, now)
        for _ in range(most):
            if not self._unsorted or len(self._ready) >= _LOOK_AHEAD:
                return False
            if placed := self.put(self._unsorted.popleft(), now, first=False):
                placed.batch = (self._batch, placed.batch[1] + 1 if placed.batch[0] == self._batch else 1)
        return True

    def put(self, row: QueuedRow, now: float, *, first: bool) -> Host | None:
        if (key := self._host_of(row)) is None:
            return None
        if (host := self._hosts.get(key)) is None:
            host = self._hosts[key] = self._idle.pop(key) if key in self._idle else Host(key, self._most_per_host)
        host.rows_seen += 1
        if first:
            host.rows.appendleft(row)
        else:
            host.rows.append(row)
        if first or len(host.rows) == 1:
            self.review(host, now)
        return host

    def next_host(self, now: float, *, at_random: bool = False) -> Host | None:
        """The host with the oldest row that can start or is sure to fail. The caller must `review` it afterwards."""
        while self._ready:
            if at_random:
                host = self._ready.pop(self._chance.randrange(len(self._ready)))[2]
                heapq.heapify(self._ready)
            else:
                host = heapq.heappop(self._ready)[2]
            host.queued = False
            if host.can_start(now) or host.fails_unasked(now):
                return host
            self.review(host, now)
        return None

    def take_row(self, host: Host) -> QueuedRow:
        if not host.in_doubt:
            return host.rows.popleft()
        # Bad URLs come in runs. Only a sample of all its rows can tell that the host itself is bad.
        index = self._chance.randrange(len(host.rows))
        row = host.rows[index]
        del host.rows[index]
        return row

    def review(self, host: Host, now: float) -> None:
        """File the host anew after any change to it."""
        if host.queued:
            return
        if not host.rows:
            self.blocked.pop(host, None)
            if not host.active and self._hosts.get(host.key) is host:
                self._idle[host.key] = self._hosts.pop(host.key)
                if len(self._idle) > IDLE_HOSTS:
                    self._idle.popitem(last=False)
        elif host.can_start(now) or host.fails_unasked(now):
            self.blocked.pop(host, None)
            host.queued = True
            self._order += 1
            heapq.heappush(self._ready, (host.rows[0].number, self._order, host))
        elif host.not_before > now:
            self.rest(host, host.not_before)
        else:
            self.blocked[host] = None

    def rest(self, host: Host, until: float) -> None:
        """Review the host again at that time."""
        self.blocked[host] = None
        if until < self._rests.get(host, float("inf")):
            self._rests[host] = until
            self._order += 1
            heapq.heappush(self._resting, (until, self._order, host))
