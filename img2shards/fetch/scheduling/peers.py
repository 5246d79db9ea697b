"""What the processes of a job on one machine tell each other."""

from typing import Any, NamedTuple, Protocol


class LinkReport(NamedTuple):
    """One process's use of the link, and its view of how the link is to be shared."""

    bytes_per_second: float = 0.0
    load: float = 0.0
    """Requests that use the link, or are expected to soon."""
    receiving: float = 0.0
    held_back: float = 0.0
    """1 if only the link's limit keeps it from starting more."""
    reply_seconds: float = 0.0
    """How long a reply usually takes to begin. 0 before the first."""
    in_flight: float = 0.0
    """Silent requests too, since they keep their places in a router's table."""
    limit: float = 0.0
    share: float = 0.0
    full: float = 0.0


class Note(NamedTuple):
    value: Any
    age: float
    this_run: bool


class Peers(Protocol):
    def exchange(self, report: LinkReport) -> tuple[list[LinkReport], bool]:
        """Publish ours. Gives those of all live processes, in one order for all, and whether ours is first."""

    def put(self, key: str, value: Any) -> None:
        """Leave a note for the others. It may be lost."""

    def get(self, key: str) -> Note | None: ...
