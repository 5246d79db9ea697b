"""robots.txt by RFC 9309, fetched once for each origin."""

from dataclasses import dataclass

from cachetools import LRUCache

from img2shards.fetch.http.attempt import FetchFile, HttpAttempt
from img2shards.fetch.policy.optout import agent_names
from img2shards.fetch.policy.robots_rules import RobotsRules
from img2shards.fetch.single_flight import SingleFlight
from img2shards.fetch.urls import Target
from img2shards.reasons import UNANSWERED
from img2shards.records import Failure

MAX_BYTES = 512 * 1024
CACHE_BYTES = 4_000_000
_BYTES_PER_ORIGIN = 200
_DAY = 86_400.0
_AFTER_ERRORS = (0.5, 2.0, 8.0, 30.0, 120.0)
"""How long an error stands. Briefly at first, so that a retry can get past a hiccup."""


@dataclass(slots=True)
class _Entry:
    rules: RobotsRules | Failure | None
    """None allows everything. A failure says why the file could not be had, and then nothing is allowed."""
    expires: float
    size: int = 0
    errors: int = 0


class Robots:
    def __init__(self, fetch_file: FetchFile, token: str | None) -> None:
        self._fetch_file = fetch_file
        self._names = agent_names(token)
        self._cache: LRUCache[str, _Entry] = LRUCache(CACHE_BYTES, lambda entry: _BYTES_PER_ORIGIN + entry.size)
        self._fetching = SingleFlight[_Entry]()

    async def objection(self, attempt: HttpAttempt) -> Failure | None:
        origin = attempt.target.site.origin
        entry = self._cache.get(origin)
        if entry is None or entry.expires <= attempt.clock.now():
            with attempt.hold():
                entry = self._cache[origin] = await self._fetching.call(origin, lambda: self._fetch(attempt))
        if entry.rules is None or isinstance(entry.rules, Failure):
            return entry.rules
        return entry.rules.objection(attempt.target.url)

    async def _fetch(self, attempt: HttpAttempt) -> _Entry:
        result = await self._fetch_file(Target(attempt.target.site, "/robots.txt"), attempt, attempt.first, MAX_BYTES)
        now = attempt.clock.now()
        if isinstance(result, bytes):
            if len(result) >= MAX_BYTES:
                result = result.rpartition(b"\n")[0]
            return _Entry(RobotsRules(result.decode("utf-8-sig", "replace"), self._names), now + _DAY, len(result))
        if isinstance(result, Failure) and result.reason in UNANSWERED:
            # Not kept, since the fault may be our own network's.
            return _Entry(result, now)
        if isinstance(result, Failure) and (result.transient or result.reason == "tls"):
            before = self._cache.get(attempt.target.site.origin)
            errors = min(before.errors if before else 0, len(_AFTER_ERRORS) - 1)
            failure = Failure(result.reason, f"{result.message} (for robots.txt)")
            return _Entry(failure, now + _AFTER_ERRORS[errors], errors=errors + 1)
        return _Entry(None, now + _DAY)
