"""One host: whether it has room for a request, and what each answer does to its window and its health.

A request goes through `can_start` and `started`, then `served` and `widen` or else `refused`, and then `release`.
"""

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.evidence import Evidence
from img2shards.fetch.scheduling.records import Attempt, QueuedRow
from img2shards.fetch.scheduling.sharing import SharedHost
from img2shards.fetch.shared_state import SharedState
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure


class Host(SharedHost):
    """A name, with its port unless that is the scheme's own."""

    # Most hosts have a row or two and no trouble, so they never set most of these.
    seen = undecided = lone_tries = 0
    """Its rows so far, its refusals that wait to be judged, and the rows sent alone to see whether it serves at all."""
    queued = on_trial = announced = False
    """It is among the hosts that are ready; a trial waits or is under way; the user has been told of its rest."""
    was_waited_for = False
    """Its Retry-After ended an earlier run. If it only asks for another, it is as good as gone."""
    good_url: str | None = None
    """A URL that it has served, in this run or an earlier one."""
    told_with = Failure("rate_limited", "The host has asked us to wait")
    limit = "host"
    """What last kept it from starting a row."""
    waiting_since, _quickest, _best_speed = 0.0, float("inf"), 0.0

    def __init__(self, key: str, options: FetchOptions, peers: SharedState) -> None:
        self._options, self._most = options, options.thread_count or constants.MOST_PER_HOST
        super().__init__(key, constants.FIRST_PER_HOST if key else self._most, peers)

    def evidence(self, failure: Failure) -> Evidence:
        return self.state.of_transient if failure.transient else self.state.of_others

    def has_served(self) -> bool:
        self.good_url = self.good_url or self._peers.get(self.key)
        return bool(self.good_url)

    def can_start(self, now: float) -> bool:
        health, load = self.health, self.load
        goes_singly = (
            health.resting
            or health.last_success_began < health.told_until  # One request goes first after a Retry-After.
            or (health.in_trial and load < constants.SMALL_WINDOW)  # The trial may have a narrow host's one place.
        )
        has_room = (
            not load
            or (self.holds_connection and not self.active)
            or (load + 1 <= self.window.size and not goes_singly)
        )
        return has_room and self.active < self._most and now >= max(health.not_before, self.not_before)

    def started(self, row: QueuedRow, attempt: Attempt) -> None:
        self.active, self.limit, self.health.in_trial = self.active + 1, "host", bool(row.trial_of)
        self.publish()
        if (gap := self.window.gap) and not self.health.resting:
            self.health.not_before = attempt.started + gap

    # Successes

    def served(self, row: QueuedRow, attempt: Attempt, now: float) -> None:
        if not self.good_url:
            self._peers.put(self.key, row.url)
        if attempt.replied >= (health := self.health).failing_since:  # A long body may be older than the refusals.
            health.not_before = health.told_until if health.resting else health.not_before
            health.streak = 0
        health.dry_spell = health.dry_spell if row.trial_of else 0
        self.good_url, health.served_at, self._peers.network.served_at = row.url, now, now
        health.last_success_began = max(health.last_success_began, attempt.started)
        self.window.time_turn(attempt.lasts(now))

    def widen(self, row: QueuedRow, attempt: Attempt, now: float, places: float) -> None:
        """Let a success gain so many places, unless it shows that the host is strained."""
        state, window, waited, speed = self.state, self.window, attempt.replied - attempt.started, attempt.speed(now)
        self._quickest, self._best_speed = min(self._quickest, waited), max(self._best_speed, speed)
        # A host that queues requests, or shares one thin link among them, shows it long before any times out.
        if waited > max(constants.STRAIN * self._options.timeout, 2 * self._quickest) or self.is_choked(
            speed, attempt.lasts(now)
        ):
            window.narrow(constants.STRAIN_LOSS, least=1)
        elif attempt.replied >= state.health.told_until:  # Replies to what it objected to are no reason to send more.
            state.of_transient.count(refused=False)
            state.of_others.count(refused=False)
            # A success gains for the bad URLs beside it too, so that they do not slow the start.
            sound_share = 1 - state.of_others.refused * (1 - state.of_others.blame)
            gain = max(places * window.gain / sound_share, 0 if row.trial_of else constants.FLAKY_GAIN * window.flaky)
            window.widen(min(gain, constants.MOST_GAIN), self.load, self._most * self._peers.workers)

    def is_choked(self, speed: float, lasts: float = 0) -> bool:
        """Whether this transfer or its usual one takes long, at half the speed that the host has shown it can give."""
        is_long = max(lasts, self.window.turn) > constants.STRAIN * self._options.attempt_seconds
        return is_long and 2 * speed < self._best_speed

    # Refusals

    def refused(self, row: QueuedRow, failure: Failure, started: float, now: float) -> None:
        """Bring it nearer to a rest, and narrow its window, as far as the URL is likely to be sound."""
        health, is_overtaken = self.health, started < self.health.last_success_began
        if failure.reason == "timeout" and is_overtaken:
            return  # It was in no queue, since a later request has been answered.
        soundness = 1 if row.trial_of else self.evidence(failure).soundness(row.refusals)
        health.failing_since = health.failing_since if health.streak else now
        if not is_overtaken:
            health.dry_spell += 1
            # A host that forbids every URL from the first is not in trouble, so each row gets its own answer.
            is_down = failure.transient and not row.refusals
            health.streak += min(1, soundness / constants.LITTLE_BLAME) if self.has_served() else is_down
        self._narrow(row, failure, soundness, now)

    def _narrow(self, row: QueuedRow, failure: Failure, places: float, now: float) -> None:
        window, health, evidence = self.window, self.health, self.evidence(failure)
        if health.stumbling or evidence.mended >= 1 or now < health.told_until:
            # It has a limit, so the places that are not in use go at once.
            window.size = min(window.size, max(self.load, constants.FIRST_PER_HOST))
        # Bad URLs come in runs, and then only trials can tell whether the host wants fewer requests.
        is_run = self.has_served() and health.dry_spell > constants.SHORT_STREAK + window.size and not row.trial_of
        if health.resting or is_run or not places:
            return
        evidence.count(refused=True)
        if not self.has_served() or failure.reason == "timeout":
            window.narrow(places, least=constants.FIRST_PER_HOST)  # With fewer, the waits of dead hosts would add up.
        # A 403 or a stand-in may well belong to its URL, so it narrows only as far as second tries give cause.
        elif failure.lasting.transient or evidence.mended:
            window.back_off(places, least=0 if failure.lasting.transient else evidence.too_wide / 2)
