"""The values that pass between the scheduler and whoever runs it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.evidence import Evidence
from img2shards.records import Failure


@dataclass(slots=True, eq=False)
class QueuedRow:
    """A URL that has no outcome yet."""

    url: str
    ticket: Any
    number: int = 0
    """Its place among the rows that this process has been given."""
    trial_of: str = ""
    """The host that has served this URL, if it is asked for only to see whether that host still does."""
    is_inquiry: bool = False
    """No row needs it, and it may be for an address that cannot exist."""
    route: Any = None
    """The driver's note of where redirects have led. A retry clears it, since a redirect's target may expire."""
    refusals: int = 0
    failures: int = 0
    """The refusals that have been counted against it."""
    chance: float = 1.0
    """The chance that any request made at the same times would have met all of those."""
    window: float = 0.0
    """The size of its host's window at its last refusal."""
    doubted: Evidence | None = None
    """What learns from its next try whether our load caused its refusal."""


@dataclass(slots=True, eq=False)
class Attempt:
    """One request. The scheduler sets the first and last groups of fields, and the driver keeps the second current."""

    started: float
    probe: bool = False
    """Send HEAD, on a new connection and after a new lookup, to show that our own network works."""
    keep_alive: bool = False
    """More rows wait for this host, so the connection is worth keeping."""
    close: bool = False
    """The host takes few connections, and another process may be waiting for this one to end."""

    deadline: float = math.inf
    heard: float = 0.0
    """When something last arrived."""
    holding: bool = False
    """It waits for something of ours, such as a rate cap, and no time limit runs."""
    hindered: bool = False
    """Something of ours may have made it fail, as when we had filled our link or its host's."""
    connected: bool = False
    reused: bool = False
    looked_up: bool = False
    """A resolver answered for it, even if only that the name does not exist."""
    status: int = 0
    replied: float = 0.0
    """When the head of the reply came."""
    expected: int = 0
    """The size that the reply declared."""
    received: int = 0
    retry_after: float = 0.0

    load: int = 0
    """Its host's load when it began, itself included."""
    silent: float = 0.0
    """The seconds for which it was seen to wait for a connection."""
    overdue: bool = False
    """It has been silent for so long that it probably uses nothing but a socket."""
    succeeded: bool = False
    """The windows have been widened for it."""

    def speed(self, now: float) -> float:
        """Bytes a second since the reply began."""
        return max(self.received, 1) / max(now - self.replied, constants.SHORTEST_POLL / 2)

    def lasts(self, now: float) -> float:
        """The seconds that it will have taken in all, at that speed."""
        return now - self.started + max(0, self.expected - self.received) / self.speed(now)


class Wait(NamedTuple):
    """A cap that the user has set allows no request now."""

    seconds: float
    limit: str
    """The name of its option."""


class Driver(Protocol):
    """What the scheduler needs from the event loop, or from the simulator."""

    def route(self, row: QueuedRow) -> str | Failure:
        """Give the host to ask, which is empty if none is needed, or why none may be asked."""

    def room(self, in_flight: int) -> tuple[int, str]:
        """Give the number of further requests that the machine can hold, and what sets that number."""

    def start(self, row: QueuedRow, host: str, attempt: Attempt) -> Wait | None:
        """Begin a request and report its end to `Scheduler.finished`, unless a cap of the user's forbids it now."""

    def probe(self, url: str) -> None:
        """Ask for any reply on a new connection, and report the end to `Outage.heard`."""

    def fail(self, row: QueuedRow, failure: Failure) -> None:
        """Deliver the row's outcome."""

    def forget_connections(self) -> None:
        """Drop idle connections and known addresses, since the network may have changed."""

    def notify(self, text: str, /) -> None:
        """Tell the user."""
