"""One HTTP request in flight: what to ask, and what the layers below have seen."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from aiohttp import StreamReader

from img2shards.fetch.body import StartCheck
from img2shards.fetch.clock import Clock
from img2shards.fetch.scheduling.records import Attempt
from img2shards.fetch.urls import Target
from img2shards.records import Failure


@dataclass(slots=True, eq=False)
class Hop:
    target: Target
    headers: dict[str, str]
    attempt: Attempt
    """What the scheduler is told."""
    clock: Clock
    public_only: bool
    seconds: float
    """What is left of the row's total timeout."""
    fresh: bool = False
    """Use a new connection."""
    first_bytes: int | None = None
    """Read no more than this, and take a longer body as cut there."""
    check_headers: Callable[[Iterable[tuple[str, str]]], Failure | None] | None = None
    check_start: StartCheck | None = None

    proxy: str | None = None
    public: bool = False
    """The server has a public address."""
    ready: bool = False
    """The connection stands, with its handshake."""
    content: StreamReader | None = None
    charged: int = 0
    """Bytes that the cap on bandwidth has counted."""
    incomplete_chain: tuple[bytes, ...] = ()
    """The certificates that the server sent, its own first, if they led to no authority."""
    task: "asyncio.Task[object] | None" = None
    """Cancelled, and then forgotten, when the time is up."""

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Stop the time limits for a wait that is not the server's doing."""
        attempt, began = self.attempt, self.clock.now()
        attempt.holding = True
        try:
            yield
        finally:
            attempt.holding, attempt.heard = False, self.clock.now()
            attempt.deadline += attempt.heard - began
