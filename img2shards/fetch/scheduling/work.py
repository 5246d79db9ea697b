"""The scheduler's records of a row and of a request for it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from img2shards.records import Failure

if TYPE_CHECKING:
    from img2shards.fetch.scheduling.adaptive_limit import AdaptiveLimit, Round
    from img2shards.fetch.scheduling.host import Host


@dataclass(slots=True, eq=False)
class QueuedRow:
    """A URL that has no outcome yet."""

    url: str
    ticket: Any
    number: int
    route: Any = None
    """The driver's note of where redirects have led. A retry clears it, since a redirect's target may expire."""
    failures: int = 0
    """Retries spent."""
    excused: float = 0.0
    """How much it has used of its allowance for failures that were our own fault, from 0 to 1."""
    failed_at: float = -1.0
    outages: int = 0
    refused: bool = False
    """A host has answered it with a status that may pass."""
    unanswered_in: "list[tuple[AdaptiveLimit, Round]] | None" = None
    """The rounds in which it got no answer. If it gets one later, the load of those may have been to blame."""


class KnownUrl(NamedTuple):
    """A URL that has answered, and so can show whether things have changed since."""

    url: str
    listed: bool = True
    """It is from the list, not from a redirect, so the user's headers may go with it."""


@dataclass(slots=True, eq=False, kw_only=True)
class Attempt:
    """One request. The driver keeps the first group of fields current, and the scheduler owns the second."""

    started: float
    deadline: float
    heard: float
    """When something last arrived."""
    holding: bool = False
    """It waits for something of ours, such as a rate cap, and no time limit runs."""
    hindered: bool = False
    """Something of ours may have made it fail."""
    reused: bool = False
    received: int = 0
    expected: int = 0
    """The size that the reply declared."""
    status: int = 0
    retry_after: float | None = None

    load: float = 0.0
    """The requests that the machine had in flight when it began."""
    replied: float | None = None
    overdue: bool = False
    """It has been silent for longer than replies usually take, so it probably uses nothing but a socket."""
    lingering: bool = False
    """It has been silent for long enough that its host may be sent another."""
    overtaken: bool = False
    """While it stayed silent its host answered a later request promptly, so it was not waiting in a queue."""
    graded: bool = False
    """Its host's limit has been told how it went."""
    counted: int = 0
    """Bytes already added to the link's rate."""
    host_round: "Round | None" = None
    network_round: "Round | None" = None


class FailedAttempt(NamedTuple):
    """A failure that is not yet the row's outcome: it may be retried, or turn out to be our own fault."""

    row: QueuedRow
    host: "Host"
    failure: Failure
    ended: float
    attempt: Attempt | None = None
    """None if the row was failed without a request, because its host is down."""
    link_full: bool = False

    @property
    def started(self) -> float:
        return self.attempt.started if self.attempt else self.ended


def towards_median(estimate: float, value: float) -> float:
    """A running median of durations in one number: it steps towards each value, however far off that is."""
    if not estimate:
        return max(value, 1e-3)
    return estimate * 1.05 if value > estimate else max(estimate / 1.05, 1e-3)
