"""How a machine's processes share a host. Each has its own state of it, until it refuses one of them."""

import zlib
from collections import deque

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.records import Attempt, QueuedRow
from img2shards.fetch.scheduling.state import Health, HostState
from img2shards.fetch.scheduling.window import HostWindow
from img2shards.fetch.shared_state import SharedState


class SharedHost:
    """The rules can treat a host as if there were one process, since this keeps its state and its load for all."""

    active, holds_connection, _joined = 0, False, False
    """This process's requests, and whether it has an idle connection."""
    not_before = _held_since = 0.0
    """When this process may next ask the host, and since when it has had that connection."""

    def __init__(self, key: str, size: int, peers: SharedState) -> None:
        self.key, self._peers, self._number = key, peers, zlib.crc32(key.encode()) + 1
        self.rows: deque[QueuedRow] = deque()
        self._own = HostState(window=HostWindow(size=size, round_size=size, gain=1))
        self._shared = peers.host_state(self._number)

    @property
    def state(self) -> HostState:
        return self._shared if self._shared.owner == self._number else self._own

    @property
    def window(self) -> HostWindow:
        return self.state.window

    @property
    def health(self) -> Health:
        return self.state.health

    @property
    def load(self) -> int:
        """The requests that count against its window."""
        return self.active + (self._peers.load(self._number) if self._shared.owner == self._number else 0)

    def share(self, now: float) -> None:
        """After a refusal, put its state in the shared memory, or keep it there.

        Another host may have its place, and gives that up early only to one that has a Retry-After.
        """
        if self._shared.owner != self._number and (
            self._shared.leased_until < now or self._shared.health.told_until < now < self._own.health.told_until
        ):
            memoryview(self._shared).cast("B")[:] = bytes(self._own)
            self._shared.owner, self._joined = self._number, True
        self.state.leased_until = max(now, self.health.not_before) + constants.LEASE

    def publish(self) -> None:
        """Tell the others of our load. An idle connection is one too, since the host may count connections."""
        if (is_shared := self._shared.owner == self._number) or self._joined:
            self._peers.set_load(self._number, (self.active or (self.holds_connection and bool(self.rows))) * is_shared)
        self._joined = is_shared

    def should_hand_over(self, now: float) -> bool:
        """Whether the next request should close its connection, so that another process can have a narrow host."""
        has_held_long = self._peers.workers > 1 and 0 < self._held_since < now - constants.HOLD_SECONDS
        return self.window.size < constants.SMALL_WINDOW and (has_held_long or len(self.rows) == 1)

    def release(self, attempt: Attempt, now: float) -> None:
        """A request has ended."""
        self.active -= 1
        self.holds_connection = attempt.succeeded and bool(self.rows) and not attempt.close
        self._held_since = 0 if attempt.close else self._held_since or now * attempt.succeeded
        self.not_before = now + constants.HANDOVER if attempt.close and self._peers.workers > 1 else self.not_before
        self.publish()
