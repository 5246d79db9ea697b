"""How a machine's processes share a host. Each has its own state of it, until it refuses one of them."""

import zlib

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.records import Attempt
from img2shards.fetch.scheduling.state import HostState
from img2shards.fetch.scheduling.window import HostWindow
from img2shards.fetch.shared_state import SharedState


class Share:
    """This process's part in one host."""

    holds_connection = _joined = False
    not_before = _turn_began = 0.0
    """When this process may next ask the host, and since when it has had the connection."""

    def __init__(self, key: str, size: int, peers: SharedState) -> None:
        self._peers, self._number = peers, zlib.crc32(key.encode()) + 1
        self._own = HostState(window=HostWindow(size=size, round_size=size, gain=1))
        self._shared = peers.host_state(self._number)

    @property
    def state(self) -> HostState:
        return self._shared if self._shared.owner == self._number else self._own

    @property
    def load_of_others(self) -> int:
        return self._peers.load(self._number) if self._shared.owner == self._number else 0

    def lease(self, now: float) -> None:
        """Put the host's state in the shared memory, or keep it there.

        Another host may have its place, and gives that up early only to one that has a Retry-After.
        """
        shared, own = self._shared, self._own
        if shared.owner != self._number and (
            shared.leased_until < now or shared.health.told_until < now < own.health.told_until
        ):
            memoryview(shared).cast("B")[:] = bytes(own)
            shared.owner, self._joined = self._number, True
        self.state.leased_until = max(now, self.state.health.not_before) + constants.LEASE

    def publish(self, load: int) -> None:
        if (is_shared := self._shared.owner == self._number) or self._joined:
            self._peers.set_load(self._number, load * is_shared)
        self._joined = is_shared

    def should_hand_over(self, now: float, *, is_last_row: bool) -> bool:
        """Whether the next request should close its connection, so that another process can have a narrow host."""
        has_had_turn = self._peers.workers > 1 and 0 < self._turn_began < now - constants.TURN_SECONDS
        return self.state.window.size < constants.SMALL_WINDOW and (has_had_turn or is_last_row)

    def ended(self, attempt: Attempt, now: float, *, has_rows: bool) -> None:
        if self._joined:
            self.lease(now)
        self.holds_connection = attempt.succeeded and has_rows and not attempt.close
        self._turn_began = 0 if attempt.close else self._turn_began or now * attempt.succeeded
        self.not_before = now + constants.HANDOVER if attempt.close and self._peers.workers > 1 else self.not_before
