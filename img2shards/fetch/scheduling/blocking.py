"""Tell a URL that is forbidden from a host that has begun to forbid us everything."""

from collections.abc import Callable

from img2shards.fetch.scheduling.host import Host
from img2shards.fetch.scheduling.work import Attempt, FailedAttempt, KnownUrl
from img2shards.records import Failure

DENIALS = (401, 403, 451)
BLOCKED = Failure("blocked_by_host", "The host now refuses even URLs that it has served")

_WAIT_FOR_SUCCESS = 0.3


class BlockDetector:
    """Holds a host's denials until it serves a later request, or until a URL that it has served is asked for again."""

    def __init__(self, recheck: Callable[[Host, KnownUrl], None]) -> None:
        self._recheck = recheck
        self._held: dict[Host, list[FailedAttempt]] = {}
        self._checking: set[Host] = set()

    @property
    def holds_any(self) -> bool:
        return bool(self._held)

    def hold(self, failed: FailedAttempt) -> None:
        self._held.setdefault(failed.host, []).append(failed)

    def release(self, host: Host, attempt: Attempt) -> list[FailedAttempt]:
        """The denials that came before this attempt began, and so are explained by its result."""
        if host not in self._held:
            return []
        held = self._held.pop(host)
        if later := [failed for failed in held if failed.ended > attempt.started]:
            self._held[host] = later
        return [failed for failed in held if failed.ended <= attempt.started]

    def rechecked(self, host: Host) -> None:
        self._checking.discard(host)

    def tick(self, now: float) -> None:
        for host, held in list(self._held.items()):
            due = now - held[0].ended > _WAIT_FOR_SUCCESS or not (host.active or host.rows)
            if due and host.good_url and host not in self._checking and now >= host.not_before:
                self._checking.add(host)
                self._recheck(host, host.good_url)
