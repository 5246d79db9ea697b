"""Start requests no faster than the CPU takes their bodies."""

_FIRST_WINDOW, _LEAST_WINDOW = 64, 4
_AMPLE_BODIES, _AMPLE_BYTES = 48, 8_000_000


class CpuLimit:
    """A window that holds the requests under way and the bodies that wait, so each body taken lets one request start.

    It widens while the CPU is short of work, and narrows by whatever backlog stood for a whole request's time.
    """

    def __init__(self, most: float) -> None:
        self.bodies = self.bytes = 0
        self._most = most
        self._window = float(min(most, _FIRST_WINDOW))
        self._least_surplus = self._since = 0.0

    @property
    def pressure(self) -> float:
        """The backlog, where 1 is ample to keep the CPU busy."""
        return max(self.bodies / _AMPLE_BODIES, self.bytes / _AMPLE_BYTES if self.bodies > 2 else 0)

    @property
    def busy(self) -> bool:
        return self.pressure >= 0.25

    def add(self, size: int) -> None:
        self.bodies, self.bytes = self.bodies + 1, self.bytes + size

    def remove(self, size: int) -> None:
        self.bodies, self.bytes = self.bodies - 1, self.bytes - size

    def room(self, load: int) -> int:
        return int(self._window) - load - self.bodies

    def tick(self, now: float, elapsed: float, load: int, reply_seconds: float, request_seconds: float) -> None:
        pressure = self.pressure
        if not self.busy and self.room(load) < self._window / 8:
            self._window = min(self._most, self._window * 2 ** (elapsed / max(0.15, reply_seconds)))
        self._least_surplus = min(self._least_surplus, self.bodies * (1 - 1 / pressure) if pressure > 1 else 0)
        if now - self._since > max(0.3, request_seconds):
            self._window = max(min(self._most, _LEAST_WINDOW), self._window - self._least_surplus)
            self._least_surplus, self._since = self._window, now
