"""The values that pass between the scheduler and whoever runs it."""

import math
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Attempt:
    """One request. The scheduler sets the first group of fields, and whoever makes the request keeps the second."""

    started: float
    probe: bool = False
    """Send HEAD, on a new connection and after a new lookup, to show that our own network works."""
    keep_alive: bool = False
    """More rows wait for this host, so the connection is worth keeping."""

    deadline: float = math.inf
    heard: float = 0.0
    """When something last arrived."""
    holding: bool = False
    """It waits for something of ours, such as a rate cap, and no time limit runs."""
    hindered: bool = False
    """Something of ours may have made it fail."""
    short: bool = False
    """This machine had no descriptor or buffer for it."""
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
    retry_after: float | None = None
