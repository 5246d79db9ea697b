"""The hosts, the rows that wait for each, and which of them goes next."""

import heapq
import itertools
import math
import random
from collections import OrderedDict, deque
from collections.abc import Callable

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.records import Attempt, Peers, QueuedRow, Rules
from img2shards.fetch.scheduling.window import Window, towards_median
from img2shards.records import Failure


class Host:
    """A name, with its port unless that is the scheme's own."""

    # Most hosts have a row or two and no trouble, so they never set most of these.
    seen = active = 0
    undecided = 0
    """Its failures that wait to be judged."""
    queued = False
    not_before = 0.0
    good_url: str | None = None
    """A URL that it has served to any process, in this run or an earlier one."""
    answered = -math.inf
    """When the latest request began that it has answered."""
    served_at = busy_at = -math.inf
    """When it last sent any process an image, and when it last kept one waiting."""
    shared_with_at = -math.inf
    """When another process was last seen to use it."""
    streak = 0.0
    """Its refusals since its last answer. Those of a host that is known for bad URLs count for less."""
    failing_since = 0.0
    told_until = -math.inf
    """The end of its Retry-After."""
    told_with = Failure("rate_limited", "The host has asked us to wait")
    trial: QueuedRow | None = None
    """The trial that waits to start."""
    on_trial = resting = announced = False
    """A trial is out. The last trial failed. The user has been told."""
    rested_at = cleared_at = -math.inf
    """When a trial was last refused, and when one was last answered."""
    limit = "host"
    """What last kept it from starting a row."""
    turn = 0.0
    """How long a request usually lasts."""
    _quickest, _best_speed = math.inf, 0.0
    _strained = True
    _read_at = _shared_at = _served_shared_at = -math.inf

    def __init__(self, key: str, most: int) -> None:
        self.key = key
        self.rows: deque[QueuedRow] = deque()
        self.window = Window(constants.FIRST_PER_HOST if key else most, most)

    @property
    def least(self) -> float:
        return min(1, (self.turn or constants.FIRST_TURN) / constants.LONGEST_GAP)

    def can_start(self, now: float) -> bool:
        places = (
            self.window.size
            if self.streak < constants.SHORT_STREAK
            else min(self.window.size, constants.FIRST_PER_HOST)
        )
        allowed = self.trial or self.streak < constants.STREAK
        return bool(allowed) and now >= self.not_before and (not self.active or self.active + 1 <= places)

    def place_seconds(self, *, refused: bool) -> float:
        """How long a request keeps its place at the least. Refusals come back soon, and must not raise our rate."""
        turn = self.turn or constants.FIRST_TURN
        if self.window.size < 1 and not self.resting:
            return turn / self.window.size
        return turn * self.window.blame if refused else 0.0

    def succeeded(self, attempt: Attempt, speed: float, lasts: float, share: float, rules: Rules) -> None:
        """It has given an answer that is no refusal, and that will take `lasts` seconds in all."""
        if self.resting:
            self.window.size = max(self.window.size, 1)
        if attempt.started - self.answered > constants.LONGEST_GAP + 2 * self.turn and self.window.size >= 1:
            # After a rest, or a wait for our turn, the limit may have moved.
            self.window.gain = max(self.window.gain, constants.FRESH_GAIN)
        self.answered, self.streak, self.resting = max(self.answered, attempt.started), 0, False
        self.turn = towards_median(self.turn, lasts)
        waited = attempt.replied - attempt.started
        self._quickest, self._best_speed = min(self._quickest, waited), max(self._best_speed, speed)
        # A host that queues requests, or shares one thin link among them, shows it long before any times out.
        queued = waited > max(constants.STRAIN * rules.timeout, 2 * self._quickest)
        self._strained = queued or (lasts > constants.STRAIN * rules.total_timeout and 2 * speed < self._best_speed)
        if self._strained:
            self.window.narrow(constants.STRAIN_LOSS, least=1)
        else:
            self.window.succeeded(self.active, share if self.window.gain == constants.FIRST_GAIN else 1)

    def refused(self, row: QueuedRow, attempt: Attempt, failure: Failure, now: float) -> None:
        silent = failure.reason == "timeout" and not self._strained
        if silent and attempt.connected and self.answered > attempt.started:
            return  # It was in no queue, since a later request was answered promptly.
        if not self.streak:
            self.failing_since = now
        if silent or not self.good_url:
            least = float(constants.FIRST_PER_HOST)
        else:
            # Requests are spaced out only for a status that speaks of pace, or where second tries mostly succeed.
            about_pace = attempt.status in (429, 503) or (self.window.risk and self.window.blame > constants.MOST_BLAME)
            least = self.least if about_pace else 1
        weight = self.window.refused(
            max(self.active, attempt.load), least, now, 0 if attempt.status == 429 else row.refusals
        )
        shared = self.shared_with_at > now - constants.FRESH_NOTE
        if shared and attempt.status and self.window.size < constants.TAKE_TURNS_BELOW:
            # Other processes have crowded it out, so it must not rush back in when they pause.
            self.window.gain = min(self.window.gain, constants.CROWDED_OUT_GAIN)
        if self.good_url and self.window.blame < constants.LITTLE_BLAME:
            weight *= constants.LITTLE_BLAME
        # A host that forbids every URL from the first is not in trouble, so each row gets its own answer.
        self.streak = self.streak + weight if self.good_url or failure.transient else 0
        self.resting &= self.streak > 0

    def tell_peers(self, peers: Peers, url: str | None, now: float) -> None:
        """Note that it is serving this URL, or else keeping us waiting, which may be why it refuses the others."""
        if url:
            self.good_url, self.served_at = url, now
            if self.seen > 1 and now - self._served_shared_at > constants.SHARE_EVERY:
                self._served_shared_at = now
                peers.put(f"served {self.key}", url)
        else:
            self.busy_at = now
        if self.seen > 1 and now - self._shared_at > constants.SHARE_EVERY:
            self._shared_at = now
            peers.put(f"busy {self.key}", "")

    def hear_peers(self, peers: Peers, now: float) -> None:
        if note := peers.get(f"served {self.key}", any_run=True):
            self.good_url, self.served_at = self.good_url or note[0], max(self.served_at, now - note[1])
        # A note that is newer than our own last one is another process's.
        if (note := peers.get(f"busy {self.key}")) and now - note[1] > self._shared_at + constants.SHORTEST_TURN:
            self.busy_at = self.shared_with_at = now - note[1]

    def told_elsewhere(self, peers: Peers, now: float) -> bool:
        """Whether it turns out that another process or an earlier run was told to stay away."""
        if now - self._read_at < constants.SHARE_EVERY / 4:
            return False
        self._read_at, seconds = now, peers.get_wait(self.key)
        if seconds > 0:
            self.told_until = self.not_before = now + seconds
            self.failing_since = self.failing_since if self.streak else now
        return seconds > 0


class HostQueue:
    """The oldest row whose host has room goes next, so shards are finished in order."""

    def __init__(self, most_per_host: int, route: Callable[[QueuedRow], str | None], chance: random.Random) -> None:
        """`route` gives a row's host, or deals with the row and gives None."""
        self.added = 0
        self.blocked: dict[Host, None] = {}
        """The hosts whose rows cannot start now."""
        self.hosts: dict[str, Host] = {}
        self._most_per_host, self._route, self._chance = most_per_host, route, chance
        self._unsorted: deque[tuple[str, object, bool]] = deque()
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._ready: list[tuple[int, int, Host]] = []
        self.warm: deque[Host] = deque()
        """Hosts with an idle connection. They go first, since a new one costs as much CPU time as an image."""
        self._order = itertools.count()
        self._batch = self._stuck = 0

    @property
    def any_ready(self) -> bool:
        return bool(self._ready or self._unsorted)

    @property
    def stuck(self) -> bool:
        """Whether nearly all the rows of the last shard had to queue behind full hosts, and many still do."""
        many = sum(len(host.rows) for host in self.blocked) >= self._most_per_host
        return many and self._stuck >= constants.STUCK_SHARE * self._batch

    def add(self, url: str, ticket: object, *, first: bool = False) -> None:
        if not self._unsorted:
            self._batch = self._stuck = 0
        self._batch += 1
        self._unsorted.insert(0 if first else len(self._unsorted), (url, ticket, first))

    def sort(self, now: float) -> None:
        """Hand some new rows to their hosts."""
        for _ in range(min(constants.BATCH, len(self._unsorted))):
            if len(self._ready) >= constants.READY_HOSTS:
                return
            self.added += 1
            url, ticket, first = self._unsorted.popleft()
            if (host := self.put(QueuedRow(url, ticket, self.added), now, first=first)) and len(host.rows) > 1:
                self._stuck += 1

    def host(self, key: str) -> Host:
        self._idle.pop(key, None)
        if (host := self.hosts.get(key)) is None:
            host = self.hosts[key] = Host(key, self._most_per_host)
        return host

    def put(self, row: QueuedRow, now: float, *, first: bool = False) -> Host | None:
        if (key := self._route(row)) is None:
            return None
        host = self.host(key)
        host.seen += not (row.refusals or row.trial_of)
        if row.trial_of == key:
            host.trial = row
        elif first:
            host.rows.appendleft(row)
        else:
            host.rows.append(row)
        if first or row.refusals or len(host.rows) == 1:
            self.review(host, now)
        return host

    def next_host(self, now: float) -> Host | None:
        """Give a host that has a row and room for it. The caller must `review` it afterwards."""
        while self.warm:
            if (host := self.warm.popleft()).rows and host.can_start(now):
                return host
        while self._ready:
            host = heapq.heappop(self._ready)[2]
            host.queued = False
            if (host.rows or host.trial) and host.can_start(now):
                return host
            self.review(host, now)
        return None

    def take(self, host: Host, *, in_order: bool = False) -> QueuedRow:
        if row := host.trial:
            host.trial = None
            return row
        if in_order or host.streak < constants.SHORT_STREAK:
            return host.rows.popleft()
        # Bad URLs come in runs. Only a sample of all its rows can tell that the host itself is bad.
        row = host.rows[index := self._chance.randrange(len(host.rows))]
        del host.rows[index]
        return row

    def review(self, host: Host, now: float) -> None:
        """File the host anew after any change to it."""
        if host.queued:
            return
        self.blocked.pop(host, None)
        if not (host.rows or host.trial):
            if not (host.active or host.undecided or host.on_trial):
                self._idle[host.key] = None
                if len(self._idle) > constants.IDLE_HOSTS:
                    del self.hosts[self._idle.popitem(last=False)[0]]
        elif host.can_start(now):
            host.queued = True
            heapq.heappush(self._ready, (0 if host.trial else host.rows[0].number, next(self._order), host))
        else:
            self.blocked[host] = None
