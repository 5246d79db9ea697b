"""One host: whether it has room for a request, and what each answer does to its window.

A request goes through `can_start` and `started`, then through `served` and `widen` or through `refused`, then `ended`.
"""

import zlib
from collections import deque
from typing import NamedTuple

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.records import Attempt, QueuedRow
from img2shards.fetch.scheduling.window import Evidence, HostState
from img2shards.fetch.shared_state import SharedState
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure


class Host:
    """A name, with its port unless that is the scheme's own.

    Its state is this process's own until it refuses any process. From then on they all have the same one.
    """

    # Most hosts have a row or two and no trouble, so they never set most of these.
    seen = active = 0
    undecided = lone_tries = 0
    """Its refusals that wait to be judged, and the rows that were sent alone to see whether it serves at all."""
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

    def __init__(self, key: str, options: FetchOptions, peers: SharedState) -> None:
        self.key, self._options, self._peers = key, options, peers
        self.rows: deque[QueuedRow] = deque()
        self._number = zlib.crc32(key.encode()) + 1
        self._most = options.thread_count or constants.MOST_PER_HOST
        size = constants.FIRST_PER_HOST if key else self._most
        self._own = HostState(size=size, round_size=size, gain=1)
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

    @property
    def failed_trial(self) -> bool:
        """Whether it has served nothing since it refused a trial."""
        return self.state.rested_at > self.state.served_at

    def share(self, now: float) -> None:
        """Let the other processes know of it. Calling again renews the lease.

        Another host may have its place in the shared memory, and gives that up only to one that has a Retry-After.
        """
        if self._shared.owner != self._number and (
            self._shared.leased_until < now or self._shared.told_until < now < self._own.told_until
        ):
            memoryview(self._shared).cast("B")[:] = bytes(self._own)
            self._shared.owner, self._joined = self._number, True
        self.state.leased_until = max(now, self.state.not_before) + constants.LEASE

    def publish(self) -> None:
        """An idle connection takes a place too, since the host may count connections."""
        if (is_shared := self._shared.owner == self._number) or self._joined:
            self._peers.set_load(self._number, (self.active or (self._holds and bool(self.rows))) * is_shared)
        self._joined = is_shared

    def evidence(self, failure: Failure) -> Evidence:
        return self.state.of_transient if failure.transient else self.state.of_others

    def has_served(self) -> bool:
        self.good_url = self.good_url or self._peers.get(self.key)
        return bool(self.good_url)

    def can_start(self, now: float) -> bool:
        state, load = self.state, self.load
        # One request goes first after a Retry-After. No row joins a trial, which may have a narrow host's one place.
        is_single = (
            self.resting or state.answered < state.told_until or (state.in_trial and load < constants.SMALL_WINDOW)
        )
        has_room = not load or (self._holds and not self.active) or (load + 1 <= state.size and not is_single)
        return has_room and self.active < self._most and now >= max(state.not_before, self.not_before)

    def started(self, row: QueuedRow, attempt: Attempt) -> None:
        self.active, self.limit, self.state.in_trial = self.active + 1, "host", bool(row.trial_of)
        self.publish()
        if self.state.size < 1 and not self.resting:
            self.state.not_before = attempt.started + (self.state.turn or constants.FIRST_TURN) / self.state.size

    def ends_turn(self, now: float) -> bool:
        """Whether its next request should close its connection, so that another process can have a narrow host."""
        is_long = self._peers.workers > 1 and 0 < self._turn_began < now - constants.TURN_SECONDS
        return self.state.size < constants.SMALL_WINDOW and (is_long or len(self.rows) == 1)

    def ended(self, attempt: Attempt, now: float, *, refused: bool) -> None:
        self.active, state = self.active - 1, self.state
        if (
            attempt.load == 1
            and state.streak < constants.SHORT_STREAK
            and state.turn >= constants.FAR_APART * state.size
        ):
            state.flaky += (refused - state.flaky) * 2 * constants.SMOOTHING
        if self._joined:
            self.share(now)
        self._holds = attempt.succeeded and bool(self.rows) and not attempt.close
        self._turn_began = 0 if attempt.close else self._turn_began or now * attempt.succeeded
        self.not_before = now + constants.HANDOVER if attempt.close and self._peers.workers > 1 else self.not_before
        self.publish()

    def is_choked(self, speed: float, lasts: float = 0) -> bool:
        """Whether this transfer or its usual one takes long, at half the speed that the host has shown it can give."""
        is_long = max(lasts, self.state.turn) > constants.STRAIN * self._options.attempt_seconds
        return is_long and 2 * speed < self._best_speed

    def served(self, row: QueuedRow, attempt: Attempt, lasts: float, now: float) -> None:
        """It has given an answer that is no refusal, and that will take `lasts` seconds in all."""
        state = self.state
        if not self.good_url:
            self._peers.put(self.key, row.url)
        if attempt.replied >= state.failing_since:  # A long body may have begun before the refusals did.
            state.not_before = state.told_until if self.resting else state.not_before
            state.streak = 0
        state.dry_spell = state.dry_spell if row.trial_of else 0
        self.good_url, state.served_at, self._peers.network.success_at = row.url, now, now
        state.answered = max(state.answered, attempt.started)
        state.time_turn(lasts)

    def widen(self, row: QueuedRow, attempt: Attempt, speed: float, lasts: float, places: float) -> None:
        """Let a success gain so many places, unless it shows that the host is strained."""
        state, waited = self.state, attempt.replied - attempt.started
        self._quickest, self._best_speed = min(self._quickest, waited), max(self._best_speed, speed)
        # A host that queues requests, or shares one thin link among them, shows it long before any times out.
        if waited > max(constants.STRAIN * self._options.timeout, 2 * self._quickest) or self.is_choked(speed, lasts):
            state.narrow(constants.STRAIN_LOSS, least=1)
        elif attempt.replied >= state.told_until:  # Replies to what it has objected to are no reason to send more.
            state.of_transient.count(refused=False)
            state.of_others.count(refused=False)
            # A success gains for the bad URLs beside it too, so that they do not slow the start.
            sound_share = 1 - state.of_others.refused * (1 - state.of_others.blame)
            gain = max(places * state.gain / sound_share, 0 if row.trial_of else constants.FLAKY_GAIN * state.flaky)
            state.widen(min(gain, constants.MOST_GAIN), self.load, self._most * self._peers.workers)

    def refused(self, row: QueuedRow, failure: Failure, started: float, now: float) -> None:
        """Bring it nearer to a rest, and narrow its window, as far as the URL is likely to be sound."""
        state, is_overtaken = self.state, started < self.state.answered
        if failure.reason == "timeout" and is_overtaken:
            return  # It was in no queue, since a later request has been answered.
        soundness = 1 if row.trial_of else self.evidence(failure).soundness(row.refusals)
        state.failing_since = state.failing_since if state.streak else now
        if not is_overtaken:
            state.dry_spell += 1
            # A host that forbids every URL from the first is not in trouble, so each row gets its own answer.
            is_down = failure.transient and not row.refusals
            state.streak += min(1, soundness / constants.LITTLE_BLAME) if self.has_served() else is_down
        self._narrow(row, failure, soundness, now)

    def _narrow(self, row: QueuedRow, failure: Failure, places: float, now: float) -> None:
        state, has_served, evidence = self.state, self.has_served(), self.evidence(failure)
        if state.streak >= constants.SHORT_STREAK or evidence.mended >= 1 or now < state.told_until:
            # It has a limit, so the places that are not in use go at once.
            state.size = min(state.size, max(self.load, constants.FIRST_PER_HOST))
        # Bad URLs come in runs, and then only trials can tell whether the host wants fewer requests.
        is_run = has_served and state.dry_spell > constants.SHORT_STREAK + state.size and not row.trial_of
        if self.resting or is_run or not places:
            return
        evidence.count(refused=True)
        least = min(1, (state.turn or constants.FIRST_TURN) / constants.LONGEST_GAP)
        if not has_served or failure.reason == "timeout":
            state.narrow(places, least=constants.FIRST_PER_HOST)  # With fewer, the waits of dead hosts would add up.
        # A 403 or a stand-in may well belong to its URL, so it narrows only as far as second tries give cause.
        elif (is_ours := failure.lasting.transient) or evidence.mended:
            state.narrow(places, least if is_ours else max(least, evidence.too_wide / 2))
            state.adapt_gain(places)


class Refusal(NamedTuple):
    """A failure that is not yet its row's outcome."""

    row: QueuedRow
    host: Host
    attempt: Attempt
    failure: Failure
    ended: float
    evidence: Evidence
    """That of the host or, if the request vanished on its way, of our own link."""
    crowding: float
    """The share of requests that were being refused at the time."""
