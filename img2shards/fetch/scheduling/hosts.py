"""The hosts, the rows that wait for each, and which of them goes next."""

import heapq
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.records import Attempt, QueuedRow
from img2shards.fetch.scheduling.window import HostState, towards_median
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

if TYPE_CHECKING:
    from img2shards.fetch.shared_state import SharedState


class Host:
    """A name, with its port unless that is the scheme's own.

    Its state is this process's own until it refuses any process. From then on they all have the same one.
    """

    # Most hosts have a row or two and no trouble, so they never set most of these.
    seen = active = 0
    undecided = 0
    """Its refusals that wait to be judged."""
    queued = on_trial = announced = _joined = False
    was_waited_for = False
    """Its Retry-After ended an earlier run. If it only asks for another, it is as good as gone."""
    good_url: str | None = None
    """A URL that it has answered, in this run or an earlier one."""
    told_with = Failure("rate_limited", "The host has asked us to wait")
    limit = "host"
    """What last kept it from starting a row."""
    not_before = waiting_since = 0.0
    """For this process alone: when it may next be asked, and when its oldest row came."""
    _turn_began = 0.0
    _holds = False
    """This process has an open connection to it."""
    _quickest, _best_speed = float("inf"), 0.0

    def __init__(self, key: str, options: FetchOptions, peers: "SharedState") -> None:
        self.key, self._options, self._peers = key, options, peers
        self.rows: deque[QueuedRow] = deque()
        self._number = zlib.crc32(key.encode()) + 1
        self._most = options.thread_count or constants.MOST_PER_HOST
        size = constants.FIRST_PER_HOST if key else self._most
        self._own = HostState(size=size, round_size=size, gain=1, presumed=1)
        self._shared = peers.host_state(self._number)

    @property
    def state(self) -> HostState:
        return self._shared if self._shared.owner == self._number else self._own

    @property
    def load(self) -> int:
        """The requests that count against its window."""
        return self.active + (self._peers.load(self._number) if self._shared.owner == self._number else 0)

    @property
    def resting(self) -> bool:
        return self.state.streak >= constants.STREAK

    def share(self, now: float) -> None:
        """Let the other processes know of it. Calling again renews the lease.

        Another host may have its place in the shared memory, and gives that up only to one that has a Retry-After.
        """
        if self._shared.owner != self._number and (
            self._shared.leased_until < now or self._shared.told_until < now < self._own.told_until
        ):
            memoryview(self._shared).cast("B")[:] = bytes(self._own)
            self._shared.owner = self._number
            self._joined = True
        if self._shared.owner == self._number:
            self._shared.leased_until = max(now, self._shared.not_before) + constants.LEASE

    def publish(self) -> None:
        """An idle connection takes a place too, since the host may count connections."""
        if (is_shared := self._shared.owner == self._number) and not self._joined:
            # Its requests come with their places, so that one refusal does not cut the window of many processes.
            self._shared.size += self.active
        if is_shared or self._joined:
            self._peers.set_load(self._number, (self.active or (self._holds and bool(self.rows))) * is_shared)
        self._joined = is_shared

    def has_served(self) -> bool:
        self.good_url = self.good_url or self._peers.get(self.key)
        return bool(self.good_url)

    def can_start(self, now: float) -> bool:
        state = self.state
        places = 1 if state.streak >= constants.STREAK else state.size
        has_room = (self._holds and not self.active) or (self.load or -1) + 1 <= places
        return bool(has_room) and self.active < self._most and now >= max(state.not_before, self.not_before)

    def started(self, attempt: Attempt) -> None:
        self.active, self.limit = self.active + 1, "host"
        self.publish()
        if self.state.size < 1 and not self.resting:
            self.pace(1, attempt.started)

    def ends_turn(self, now: float) -> bool:
        """Whether its next request should close its connection, so that another process can have a narrow host."""
        is_long = self._peers.workers > 1 and 0 < self._turn_began < now - constants.TURN_SECONDS
        return self.state.size < constants.SMALL_WINDOW and (is_long or len(self.rows) == 1)

    def ended(self, attempt: Attempt, now: float, *, refused: bool) -> None:
        self.active, state = self.active - 1, self.state
        is_far_apart = attempt.load == 1 and state.turn / state.size >= constants.FAR_APART
        if is_far_apart and state.streak < constants.SHORT_STREAK:
            state.flaky += (refused - state.flaky) * 2 * constants.SMOOTHING
        if self._joined:
            self.share(now)
        self._holds = attempt.succeeded and bool(self.rows) and not attempt.close
        self._turn_began = 0 if attempt.close else self._turn_began or now * attempt.succeeded
        self.not_before = now + constants.HANDOVER if attempt.close and self._peers.workers > 1 else self.not_before
        self.publish()

    def pace(self, share: float, now: float) -> None:
        """Let some of the time go by in which the window would turn over one place."""
        gap = share * (self.state.turn or constants.FIRST_TURN) / self.state.size
        self.state.not_before = max(self.state.not_before, now + gap)

    def is_choked(self, speed: float, lasts: float = 0) -> bool:
        """Whether this transfer or its usual one takes long, at half the speed that the host has shown it can give."""
        is_long = max(lasts, self.state.turn) > constants.STRAIN * self._options.attempt_seconds
        return is_long and 2 * speed < self._best_speed

    def succeeded(self, url: str, attempt: Attempt, speed: float, lasts: float, share: float, now: float) -> None:
        """It has given an answer that is no refusal, and that will take `lasts` seconds in all.

        `share` is the places that this gains, and 0 if the host's transfers have filled a link.
        """
        state, options, waited = self.state, self._options, attempt.replied - attempt.started
        if not self.good_url:
            self._peers.put(self.key, url)
        if attempt.replied >= state.failing_since:  # A long body may have begun before the refusals did.
            state.not_before = state.told_until if self.resting else state.not_before
            state.streak = 0
        self.good_url, state.served_at, self._peers.network.success_at = url, now, now
        state.answered, state.turn = max(state.answered, attempt.started), towards_median(state.turn, lasts)
        self._quickest, self._best_speed = min(self._quickest, waited), max(self._best_speed, speed)
        # A host that queues requests, or shares one thin link among them, shows it long before any times out.
        queued = waited > max(constants.STRAIN * options.timeout, 2 * self._quickest)
        if not share:
            state.size = min(state.size, max(1, self.load))
            state.narrow(1, least=2)
        elif queued or self.is_choked(speed, lasts):
            state.narrow(constants.STRAIN_LOSS, least=1)
        elif now >= state.told_until:  # Replies to what it has objected to are no reason to send more.
            # Where the refusals belong to URLs, there is no limit to go gently with.
            gain = share if state.gain == 1 else max(state.gain, 1 - state.blame / constants.LITTLE_BLAME)
            least_gain = min(constants.MOST_GAIN, constants.FLAKY_GAIN * state.flaky)
            state.widen(max(gain, least_gain), self.load, self._most * self._peers.workers)

    def refused(self, failure: Failure, started: float, now: float, repeats: int) -> None:
        """`repeats` counts the earlier refusals of the same row."""
        state, has_served = self.state, self.has_served()
        if failure.reason == "timeout" and started < state.answered:
            return  # It was in no queue, since a later request has been answered.
        if not state.streak:
            state.failing_since = now
        if started >= state.answered and not (repeats and state.blame < constants.LITTLE_BLAME):
            # A host that forbids every URL from the first is not in trouble, so each row gets its own answer.
            weight = 1 if state.blame > constants.LITTLE_BLAME else constants.LITTLE_BLAME
            state.streak += weight if has_served else failure.transient
        if state.streak >= constants.SHORT_STREAK:
            state.size = min(state.size, max(self.load, constants.FIRST_PER_HOST))
        if state.streak < constants.STREAK:
            # A URL that is refused again and again may be a bad one, so it never starts the spacing of requests.
            is_telling = repeats < 2 or state.size < 1
            # It gets less than a new host only on a sign that this helps. The waits of dead hosts would add up.
            helps = has_served and failure.reason != "timeout" and (failure.transient or state.mended)
            slowest = min(1, (state.turn or constants.FIRST_TURN) / constants.LONGEST_GAP) if is_telling else 1
            state.refuse(slowest if helps else constants.FIRST_PER_HOST, is_repeat=repeats > 0)
            if helps and is_telling:
                self.pace(state.blame, now)


class HostQueue:
    """The oldest row whose host has room goes next, so shards are finished in order."""

    def __init__(self, options: FetchOptions, peers: "SharedState", route: Callable[[QueuedRow], str | None]) -> None:
        """`route` gives a row's host, or deals with the row and gives None."""
        self.added = self.shard_rows = self.stuck_rows = 0
        """All rows so far, those of the last shard, and how many of these queued behind others of their host."""
        self.hosts: dict[str, Host] = {}
        self.blocked: dict[Host, None] = {}
        """The hosts whose rows cannot start now."""
        self.warm: deque[Host] = deque()
        """Hosts with an idle connection. They go first, since a new one costs as much CPU time as an image."""
        self.next_due = float("inf")
        """When the first of those that are only pausing can go on."""
        self._options, self._peers, self._route = options, peers, route
        self._unsorted: deque[tuple[str, object, bool]] = deque()
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._ready: list[tuple[int, str, Host]] = []

    @property
    def any_ready(self) -> bool:
        return bool(self._ready or self._unsorted)

    def add(self, url: str, ticket: object, *, is_inquiry: bool = False) -> None:
        if not self._unsorted:  # They come a shard at a time.
            self.shard_rows = self.stuck_rows = 0
        self.shard_rows += 1
        self._unsorted.insert(0 if is_inquiry else len(self._unsorted), (url, ticket, is_inquiry))

    def sort(self, now: float) -> int:
        """Hand some new rows to their hosts, and give their number."""
        for _ in range(count := min(constants.BATCH, len(self._unsorted), constants.READY_HOSTS - len(self._ready))):
            self.added += 1
            url, ticket, is_inquiry = self._unsorted.popleft()
            host = self.put(QueuedRow(url, ticket, self.added, is_inquiry=is_inquiry), now, first=is_inquiry)
            self.stuck_rows += host is not None and len(host.rows) > 1
        return count

    def host(self, key: str, now: float) -> Host:
        self._idle.pop(key, None)
        if (host := self.hosts.get(key)) is None:
            host = self.hosts[key] = Host(key, self._options, self._peers)
            until, seconds = self._peers.waits.get(key, (0, 0))
            host.was_waited_for = until < now and seconds > self._options.outage_patience
            if until > now and not host.state.told_until:
                host.state.failing_since, host.state.told_until, host.state.not_before = now, until, until
        return host

    def put(self, row: QueuedRow, now: float, *, first: bool = False) -> Host | None:
        if (key := self._route(row)) is None:
            return None
        host = self.host(key, now)
        host.seen += bool(row.number and not row.refusals)
        host.rows.insert(0 if first else len(host.rows), row)
        if len(host.rows) == 1:
            host.waiting_since = now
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
            if now < (due := max(host.state.not_before, host.not_before)):
                self.next_due = min(self.next_due, due)
        elif not (host.active or host.undecided or host.on_trial):
            self._idle[host.key] = None
            if len(self._idle) > constants.IDLE_HOSTS:
                del self.hosts[self._idle.popitem(last=False)[0]]

    def review_blocked(self, now: float) -> None:
        self.next_due = float("inf")
        for host in list(self.blocked):
            self.review(host, now)
