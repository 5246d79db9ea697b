"""What the scheduler needs from whoever runs it: the event loop, or the simulator."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from img2shards.fetch.scheduling.host import Host
from img2shards.fetch.scheduling.work import Attempt, KnownUrl, QueuedRow
from img2shards.records import Failure


@dataclass(frozen=True)
class Rules:
    timeout: float
    total_timeout: float
    retries: int
    patience: float
    """How long the run may stand still, for an outage or for a host that has asked it to."""
    thread_count: int | None = None


class Wait(NamedTuple):
    """A cap that the user set allows no request now."""

    seconds: float
    flag: str
    host_only: bool = False


class Room(NamedTuple):
    """How many more requests the machine can take, and what sets that number."""

    requests: int
    limit: str


class Driver(Protocol):
    def host_of(self, row: QueuedRow) -> str | Failure:
        """The key of the host to ask, or why none may be asked."""

    def room(self, in_flight: int) -> Room: ...

    def admit(self, host: Host) -> Wait | None:
        """Unless it gives a wait, `start` follows."""

    def start(self, row: QueuedRow, host: Host, *, fresh: bool) -> Attempt:
        """Begin a request, on a new connection if `fresh`. Report its end to `Scheduler.finished`."""

    def probe(self, url: str) -> None:
        """Ask for any reply on a new connection. Report it to `Scheduler.replied`, and the end to `probe_ended`."""

    def recheck(self, host: Host, url: KnownUrl) -> None:
        """Ask for the URL as a row would, without its body. Report the end to `Outcomes.rechecked`."""

    def fail(self, row: QueuedRow, failure: Failure) -> None:
        """The row's outcome."""

    def forget_connections(self) -> None:
        """The network may have changed."""

    def notify(self, text: str) -> None: ...
