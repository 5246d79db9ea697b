"""A failure that is not yet its row's outcome, and what its host has shown about it."""

from typing import NamedTuple

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.evidence import Evidence
from img2shards.fetch.scheduling.hosts import Host
from img2shards.fetch.scheduling.records import Attempt, QueuedRow
from img2shards.reasons import TRANSIENT, UNANSWERED
from img2shards.records import Failure

REFUSALS = TRANSIENT | UNANSWERED | {"http_401", "http_403", "http_4xx", "tls"}
"""The failures that a host may give a sound URL when it has had enough of us."""


class Refusal(NamedTuple):
    row: QueuedRow
    host: Host
    attempt: Attempt
    failure: Failure
    ended: float
    evidence: Evidence
    """That of the host or, if the request vanished on its way, of our own link."""
    crowding: float
    """The share of requests that were being refused at the time."""

    def may_be_due_to_load(self) -> bool:
        """One 500 or timeout among successes is no sign of a limit, and gets no more tries than --retries gives."""
        return self.host.has_served() and bool(
            not self.failure.transient  # A 403 or the like.
            or self.failure.reason == "rate_limited"
            or self.attempt.retry_after
            or not (self.attempt.status or self.failure.reason == "timeout")  # It closed or refused the connection.
            or self.evidence.mended
            or max(self.crowding, self.evidence.refused) > constants.CROWDED
        )

    def awaits_other_reply(self, now: float, timeout: float) -> bool:
        """Whether the request that kept the host too busy for this one may be about to get its reply."""
        return (
            self.host.health.served_at < self.ended
            and now - self.host.health.busy_at < constants.FIRST_BACKOFF
            and now < self.ended + timeout
            and self.failure.reason != "timeout"
        )

    def was_unanswered(self, timeout: float) -> bool:
        """A host that has just served, and now closes connections, has answered as much as with a 503."""
        return self.failure.reason in UNANSWERED and not (
            self.failure.reason == "disconnected" and 0 < self.host.health.served_at > self.ended - timeout
        )
