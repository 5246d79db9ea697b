"""Tell failures that our own load caused from those of the URL. Ours spend no retry and are never recorded."""

import math

from img2shards.fetch.scheduling.adaptive_limit import AdaptiveLimit
from img2shards.fetch.scheduling.driver import Rules
from img2shards.fetch.scheduling.host import FIRST_LIMIT, Host, HostState
from img2shards.fetch.scheduling.host_health import HostHealth
from img2shards.fetch.scheduling.peers import Peers
from img2shards.fetch.scheduling.work import Attempt, FailedAttempt, QueuedRow
from img2shards.reasons import UNANSWERED

_LEAST_CONNECTIONS = 4
HARMLESS_LOAD = 32
"""So many requests from one machine are too few to fill any router's or resolver's table."""
_CROWDED = "crowded"
_SETTLING_SECONDS = 3.0
"""Until the other processes have backed off too, a full host fails us as often whatever we send it."""
_LEAST_CHARGE = 1 / 64
_BAD_LUCK = 1e-5
"""A row is excused until so many failures in a row would be this unlikely for a sound URL."""


class Blame:
    """It tells the limits on load how each request went, and so knows when that load was too high."""

    def __init__(self, rules: Rules, health: HostHealth, peers: Peers, most_connections: int) -> None:
        self._rules, self._health, self._peers, self._most = rules, health, peers, most_connections
        self.stalled_at = -1.0
        """When our own process last stood still. The requests of that time may have suffered from it."""
        self.late_reply_at = -1.0
        """When an overdue request last got a reply after all, as one does whose first packets were dropped."""
        self._mass_silence_at = -1.0
        self.reset_network()

    def reset_network(self) -> None:
        self.network = AdaptiveLimit(self._most, min(self._most, _LEAST_CONNECTIONS), self._most, most_usual=0.1)
        """Connections over all hosts, which a router or a resolver may drop past some count."""

    def tick(self) -> None:
        if self.network.slowed:
            self._peers.put(_CROWDED, True)

    def started(self, attempt: Attempt, host: Host, load: float, machine_load: float) -> None:
        attempt.load = machine_load
        attempt.host_round = host.limit.start(host.active, self._health.exchange_load(host, attempt.started))
        if host.state is HostState.OPEN:
            attempt.network_round = self.network.start(load)

    def answered(self, attempt: Attempt, row: QueuedRow, host: Host, now: float) -> None:
        """The host did not fail this request."""
        if attempt.graded or attempt.replied is None:
            self.withdraw(attempt, host)
            return
        for limit, round in row.unanswered_in or ():
            limit.recovered(round)
        host.recovered_rows += row.refused
        row.refused = False
        host.answered(attempt, now, self._rules.timeout, self._rules.total_timeout)
        self.network.succeeded(attempt.network_round, wanted=True)
        attempt.graded, attempt.host_round, attempt.network_round, row.unanswered_in = True, None, None, None

    def withdraw(self, attempt: Attempt, host: Host) -> None:
        """The request says nothing about the load."""
        if attempt.host_round:
            host.limit.withdraw(attempt.host_round)
        if attempt.network_round:
            self.network.withdraw(attempt.network_round)
        attempt.host_round = attempt.network_round = None

    def failed(self, failed: FailedAttempt, attempt: Attempt, now: float) -> None:
        row, host, failure = failed.row, failed.host, failed.failure
        # A row that has failed before by its own fault is likely to again, whatever the load.
        silent_again = failure.reason in UNANSWERED and row.unanswered_in is not None
        telling = (not row.failures or (row.refused and host.relents)) and not silent_again
        attempt.overtaken = not attempt.status and host.prompt_start > attempt.started and not self._router_drops()
        _still_unanswered(row)
        if failure.transient and failure.reason not in UNANSWERED:
            row.refused, host.refused_at = True, now
            host.refusal_streak += 1
        if telling and failure.reason in UNANSWERED:
            # Silence at a load that any host can take points to our own network.
            own = attempt.host_round if attempt.host_round and attempt.host_round.load > FIRST_LIMIT else None
            rounds = ((host.limit, own), (self.network, attempt.network_round))
            row.unanswered_in = [(limit, round) for limit, round in rounds if round]
            for limit, round in row.unanswered_in:
                limit.unanswered(round)
                if round.unanswered >= max(4, round.started / 4):
                    self._mass_silence_at = now
            attempt.host_round, attempt.network_round = None if own else attempt.host_round, None
        elif silent_again and attempt.network_round and self._router_drops():
            row.unanswered_in = [(self.network, attempt.network_round)]
            self.network.unanswered(attempt.network_round)
            attempt.network_round = None
        elif telling and failure.transient and attempt.host_round:
            host.limit.failed(attempt.host_round, 1, self._most_usual_share(host, now))
            attempt.host_round = None
        host.follow_limit()
        self.withdraw(attempt, host)
        # At one request at a time a host has had all the relief that we can give, and no overload is silent for long.
        relieved = host.limit.value <= 1 or now - host.replied_at > self._rules.total_timeout
        hosts_own = telling or attempt.status or now - attempt.started < 1 or relieved
        if attempt.started >= host.replied_at and hosts_own:
            host.note_failure(now)

    def gave_up(self, failed: FailedAttempt) -> None:
        _still_unanswered(failed.row)
        failed.host.failed_rows += failed.row.refused

    def is_ours(self, failed: FailedAttempt, now: float) -> bool:
        attempt, host, reason = failed.attempt, failed.host, failed.failure.reason
        if failed.failure.unconfirmed:
            return False
        if reason in UNANSWERED and (failed.link_full or failed.started < self.stalled_at or self._was_crowded(failed)):
            return True
        if attempt is None or host.state is HostState.DOWN:
            return False
        if reason in UNANSWERED:
            # If a working host drops several connections in a row, their URLs are not the cause.
            restarted = reason != "timeout" and host.served > 0 and host.failed_together_at >= failed.started
            return attempt.hindered or restarted or self._was_strained(failed) or host.state is not HostState.OPEN
        if host.state is HostState.PAUSED or host.pauses_in_a_row or host.relents:
            return True
        if reason == "rate_limited":
            # Some hosts say so to every robot. One that has served nobody yet gets the benefit of the doubt twice.
            doubted = self._rules.retries and attempt.load > 1 and failed.row.excused < 2 * _LEAST_CHARGE
            if doubted or host.state is HostState.SLOWED or self._health.has_served(host):
                return True
        # Refusals come sooner than images, and other processes may be getting all of those.
        unserved = host.replied_at < host.failing_since <= failed.ended or not host.served
        crowded = host.state is HostState.SLOWED or host.under_load or self._health.serves_others(host)
        return bool(self._rules.retries and attempt.status) and unserved and crowded

    def excuse(self, failed: FailedAttempt) -> bool:
        """Charge the failure to the row's allowance, if any is left. It ends, or a bad URL's requests never would."""
        row, host = failed.row, failed.host
        if row.excused >= 1:
            return False
        # A failure tells of its URL only if the host was serving others meanwhile.
        alone = host.replied_at >= failed.started
        if failed.attempt is None or failed.ended - failed.started < self._rules.timeout / 2:
            row.excused += max(_LEAST_CHARGE, alone * _charge(max(host.limit.recent_share, 0.3)))
        elif host.state is HostState.SLOWED or host.limit.value < FIRST_LIMIT / 2:
            row.excused += 1 / 32 if host.good_url and not alone else 1 / 12
        elif self._health.has_served(host):
            row.excused += 1 / 12
        else:
            row.excused += max(1 / 12, _charge(max(self.network.recent_share, 0.02)))
        return True

    def router_is_suspect(self, attempt: Attempt) -> bool:
        """A router is the whole machine's, and is still there once a process's limit has recovered."""
        note = self._peers.get(_CROWDED) if attempt.load > HARMLESS_LOAD else None
        return note is not None and note.this_run and note.age < self._rules.total_timeout

    def _most_usual_share(self, host: Host, now: float) -> float:
        """Of failures that could be the host's own. Those would hit the other processes as often."""
        if not host.limit.slowed:
            host.unslowed_at = now
        settled = now - host.unslowed_at > _SETTLING_SECONDS
        return min(2 * self._health.failure_share_of_others(host) + 0.05, 1 if settled else 0.15)

    def _router_drops(self) -> bool:
        note = self._peers.get(_CROWDED)
        return note is not None and note.this_run

    def _was_crowded(self, failed: FailedAttempt) -> bool:
        """Whether our own router may have dropped it. Only asking again can tell, even with no retries."""
        if failed.attempt and self.router_is_suspect(failed.attempt):
            return True
        suspicious = min(self._mass_silence_at, self.late_reply_at) > failed.started
        return suspicious and not self._rules.retries and bool(failed.row.unanswered_in)

    def _was_strained(self, failed: FailedAttempt) -> bool:
        overtaken = failed.attempt is not None and failed.attempt.overtaken
        return not overtaken and failed.host.strained_at > failed.started - 2 * self._rules.timeout


def _charge(failure_share: float) -> float:
    return math.log(failure_share) / math.log(_BAD_LUCK)


def _still_unanswered(row: QueuedRow) -> None:
    if row.unanswered_in:
        for limit, round in row.unanswered_in:
            limit.failed_again(round)
        row.unanswered_in = []
