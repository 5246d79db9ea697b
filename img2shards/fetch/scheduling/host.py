"""One host: its waiting rows, how many requests it may have at once, and its state."""

from collections import deque
from enum import Enum, auto

from img2shards.fetch.scheduling.adaptive_limit import AdaptiveLimit
from img2shards.fetch.scheduling.work import Attempt, KnownUrl, QueuedRow, towards_median
from img2shards.reasons import UNANSWERED
from img2shards.records import Failure

FIRST_LIMIT = 6
"""As many connections as a browser opens."""
MOST_PER_HOST = 256
"""In each process, unless --thread_count gives another number."""
LINGER_SECONDS = 0.5
_LONGEST_GAP = 2.0

_MOST_LINGERING = 24
_SAMPLED_ROWS = 32
_SHORTEST_TURN = 0.05
_QUIET_SECONDS = 2.0
_OBJECTION_SECONDS = 20.0


class HostState(Enum):
    OPEN = auto()
    """Each reply raises the limit."""
    SLOWED = auto()
    """Our load makes it fail, so the limit only creeps, and its failures spend no retry."""
    PAUSED = auto()
    """It has asked us to stay away."""
    DOWN = auto()
    """It gets one trial request at a time. Each one that fails stands for all the rows that were waiting."""


class HostEvent(Enum):
    OVERLOADED = auto()
    RECOVERED = auto()
    ASKED_TO_WAIT = auto()
    WAIT_ENDED = auto()
    FAILS_EVERYTHING = auto()
    SERVED = auto()


# An event that is not listed for a state leaves it as it is.
_TRANSITIONS = {
    (HostState.OPEN, HostEvent.OVERLOADED): HostState.SLOWED,
    (HostState.OPEN, HostEvent.ASKED_TO_WAIT): HostState.PAUSED,
    (HostState.OPEN, HostEvent.FAILS_EVERYTHING): HostState.DOWN,
    (HostState.SLOWED, HostEvent.RECOVERED): HostState.OPEN,
    (HostState.SLOWED, HostEvent.ASKED_TO_WAIT): HostState.PAUSED,
    (HostState.SLOWED, HostEvent.FAILS_EVERYTHING): HostState.DOWN,
    (HostState.PAUSED, HostEvent.WAIT_ENDED): HostState.SLOWED,
    (HostState.PAUSED, HostEvent.FAILS_EVERYTHING): HostState.DOWN,
    (HostState.DOWN, HostEvent.SERVED): HostState.OPEN,
}


class Host:
    """A name, with its port unless that is the scheme's own."""

    # Most hosts have a row or two and no trouble, so they never set these.
    state = HostState.OPEN
    active = 0
    lingering = 0
    not_before = 0.0
    queued = False
    rows_seen = 0
    batch = (0, 0)
    """The number of the last batch that had rows for it, and how many."""
    good_url: KnownUrl | None = None
    served = 0
    shared_at = checked_at = -1e9
    """When the other processes were last told of it, and last asked about it."""
    replied_at = strained_at = refused_at = failed_together_at = unslowed_at = -1e9
    prompt_start = -1e9
    """When the last request began that it answered with no sign of strain."""
    recovered_rows = failed_rows = 0
    """Of the rows that it refused: those that it served later, and those that it never did."""
    failure_streak = refusal_streak = 0
    failing_since = 0.0
    pauses_in_a_row = 0
    has_hanging_urls = False
    """It has answered promptly while older requests stayed silent, so those were not in a queue."""
    down_with: Failure | None = None
    down_through = 0
    """Rows up to this number fail with `down_with`, and no request is made for them."""
    down_since = down_until = 0.0

    _busy_since = 0.0
    _rows_to_sample = 0
    _usual_seconds = 0.0
    _quickest_reply = float("inf")
    _best_speed = 0.0

    def __init__(self, key: str, most: int) -> None:
        self.key, self._most = key, most
        self.rows: deque[QueuedRow] = deque()
        self.limit = self._new_limit()

    def on(self, event: HostEvent) -> None:
        self.state = _TRANSITIONS.get((self.state, event), self.state)

    def follow_limit(self) -> None:
        self.on(HostEvent.OVERLOADED if self.limit.slowed else HostEvent.RECOVERED)

    def reset(self) -> None:
        """Forget its failures: it is back, or they were our own network's."""
        self.failure_streak, self.down_with = 0, None
        if self.state is not HostState.PAUSED:
            self.state, self.not_before, self.limit = HostState.OPEN, 0.0, self._new_limit()

    def note_failure(self, now: float) -> None:
        self.failing_since = self.failing_since if self.failure_streak else now
        self.failure_streak += 1
        if self.failure_streak > 1:
            self._rows_to_sample, self.failed_together_at = _SAMPLED_ROWS, now

    def can_start(self, now: float) -> bool:
        if now < self.not_before or (self.refusal_streak > 2 and self.active >= FIRST_LIMIT):
            return False
        if self.state is HostState.OPEN:
            # A run of URLs that hang must not hide a host that works.
            objected = now - max(self.strained_at, self.refused_at) < _OBJECTION_SECONDS
            spared = 0 if objected else min(self.lingering, _MOST_LINGERING, (self._most + 3) // 4)
            return self.active + 1 <= min(self._most, self.limit.value + spared)
        return not self.active or (self.state is not HostState.DOWN and self.active + 0.5 <= self.limit.value)

    def fails_unasked(self, now: float) -> bool:
        """Whether its next row is to fail without a request."""
        if self.down_with is None:
            return False
        row = self.rows[0]
        # Silence may be our own network's doing, so one silent trial spends only one retry of each row.
        spent = self.down_with.reason in UNANSWERED and row.failed_at >= self.down_since
        return now < self.down_until or (row.number <= self.down_through and not spent)

    def flowing(self, now: float) -> bool:
        """Whether its rows are being served, however slowly."""
        quiet = now - max(self.replied_at, self._busy_since)
        return self.failure_streak < FIRST_LIMIT and quiet < max(_QUIET_SECONDS, 2 * self._usual_seconds)

    @property
    def in_doubt(self) -> bool:
        """Nothing good has come back lately, through the host's fault or that of a run of its URLs."""
        return self._rows_to_sample > 0 or self.failure_streak > 1 or self.lingering >= self.limit.value

    @property
    def under_load(self) -> bool:
        """It has more than a trifle of the requests that it has shown it can take."""
        return self.active > self.limit.value / 16

    @property
    def relents(self) -> bool:
        """Most rows that it refuses are served later, so its refusals are not about their URLs."""
        return self.recovered_rows > self.failed_rows

    @property
    def turn_seconds(self) -> float:
        """How long a request keeps its place. Failures come back sooner, and must not raise the rate of requests."""
        return max(_SHORTEST_TURN / 5, self._usual_seconds or _SHORTEST_TURN)

    def start(self, now: float) -> None:
        if self.state is HostState.PAUSED:
            self.on(HostEvent.WAIT_ENDED)
        if not self.active:
            self._busy_since = now
        self.active += 1
        if self._rows_to_sample:
            self._rows_to_sample -= 1
        if self.state is HostState.DOWN:
            self.not_before = now + min(_LONGEST_GAP, max(0.25, (now - self.failing_since) / 8))
        elif self.limit.value < 1:
            self.not_before = now + min(_LONGEST_GAP, self.turn_seconds / self.limit.value)

    def answered(self, attempt: Attempt, now: float, timeout: float, total_timeout: float) -> None:
        """A reply that is no failure of the host's, with its body whole or well under way."""
        if self.state is HostState.DOWN:
            self.on(HostEvent.SERVED)
            self.reset()
        self.replied_at, self.failure_streak, self.pauses_in_a_row = now, 0, 0
        replied = attempt.replied or now
        waited, speed = replied - attempt.started, attempt.received / max(now - replied, _SHORTEST_TURN)
        lasts = now - replied + max(0, attempt.expected - attempt.received) / max(speed, 1)
        self._usual_seconds = towards_median(self._usual_seconds, waited + lasts)
        self.limit.least = min(1, self.turn_seconds / _LONGEST_GAP)
        self.limit.value = max(self.limit.value, self.limit.least)
        self._quickest_reply, self._best_speed = min(self._quickest_reply, waited), max(self._best_speed, speed)
        # A host that queues requests, or shares one thin link among them, shows it long before any times out.
        strained = waited > max(LINGER_SECONDS, timeout / 4, min(2 * self._quickest_reply, 0.7 * timeout)) or (
            lasts > total_timeout / 4 and speed < self._best_speed / 2
        )
        overtook = self.lingering > 0 and waited < LINGER_SECONDS
        self.has_hanging_urls = not strained and (self.has_hanging_urls or overtook)
        if strained:
            self.strained_at = now
            self.limit.ease(0.25, floor=1 if waited > timeout / 2 else 2)
        else:
            self.prompt_start = max(self.prompt_start, attempt.started)
        wanted = not strained and bool(self.rows) and self.active + 2 > self.limit.value / 2
        self.limit.succeeded(attempt.host_round, wanted=wanted)
        self.follow_limit()

    def _new_limit(self) -> AdaptiveLimit:
        return AdaptiveLimit(
            min(FIRST_LIMIT, (self._most + 1) // 2), _SHORTEST_TURN / _LONGEST_GAP, self._most, most_usual=0.6
        )
