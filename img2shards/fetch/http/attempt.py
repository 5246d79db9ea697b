"""One HTTP request in flight: what to ask, and what the layers below saw."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from img2shards.fetch.body import StartCheck
from img2shards.fetch.clock import Clock
from img2shards.fetch.http.cookies import Cookies
from img2shards.fetch.scheduling.work import Attempt
from img2shards.fetch.urls import Site, Target
from img2shards.records import Failure


@dataclass(slots=True, eq=False)
class HttpAttempt(Attempt):
    target: Target
    first: Site | None
    """The site of the list's URL, from which redirects may have led here."""
    clock: Clock
    public_only: bool
    fresh: bool = False
    """Use a new connection."""
    more_to_come: bool = False
    """Rows wait for this host, so the connection is worth keeping."""
    cookies: Cookies | None = None
    """Those that the row's redirects have set so far."""
    check_start: StartCheck | None = None
    task: "asyncio.Task[None] | None" = None

    held: float = 0.0
    """Seconds for which our own limits kept an open connection waiting."""
    expired: bool = False
    proxied: bool = False
    connected: bool = False
    public: bool = False
    """The server has a public address."""
    charged: int = 0
    objection: Failure | None = None
    """Why an address was not connected to."""
    errno: int | None = None
    incomplete_chain: tuple[bytes, ...] = ()
    """The certificates that the server sent, its own first, if they led to no authority."""
    added_issuers: tuple[bytes, ...] = ()
    """The fetched certificates that the handshake had besides."""

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Stop the time limits for a wait that is not the server's doing."""
        began = self.clock.now()
        self.holding = True
        try:
            yield
        finally:
            self.holding = False
            self.heard = self.clock.now()
            self.deadline += self.heard - began
            if self.received:
                self.held += self.heard - began

    def expire_if_due(self, now: float, timeout: float) -> None:
        """One sweep calls this for every request, which is far cheaper than a timer for each read."""
        if (now > self.deadline or now - self.heard > timeout) and not self.holding and not self.expired and self.task:
            self.expired = True
            self.task.cancel()


FetchFile = Callable[[Target, HttpAttempt, Site | None, int], Awaitable[bytes | Failure]]
"""`Requests.fetch_file`."""

CURRENT: ContextVar[HttpAttempt] = ContextVar("attempt")
"""aiohttp passes nothing from a request down to its connector, resolver and sockets."""
