"""robots.txt by RFC 9309, fetched once for each origin."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cachetools import LRUCache
from protego import Protego

from img2shards.fetch.http.attempt import HttpAttempt
from img2shards.fetch.http.headers import PRODUCT
from img2shards.fetch.single_flight import SingleFlight
from img2shards.fetch.urls import Target
from img2shards.reasons import UNANSWERED
from img2shards.records import Failure

FORBIDDEN = Failure("robots_txt", "Disallowed by robots.txt")

MAX_BYTES = 512 * 1024
CACHE_BYTES = 4_000_000
_BYTES_PER_ORIGIN = 200
_MAX_REDIRECTS = 5
_DAY = 86_400.0
_AFTER_ERRORS = (0.5, 2.0, 8.0, 30.0, 120.0)
"""How long an error stands. Briefly at first, so that a retry can get past a hiccup."""
_AGENT_LINE = re.compile(r"\s*user[- ]?agent[\s:]+([^\s/#]+)", re.IGNORECASE)


@dataclass(slots=True)
class _Entry:
    rules: Protego | Failure | None
    """None allows everything. A failure says why the file could not be had, and then nothing is allowed."""
    expires: float
    size: int = 0
    errors: int = 0


Ask = Callable[[Target, HttpAttempt, int], Awaitable[tuple[HttpAttempt, bytes | Failure | Target]]]


class Robots:
    def __init__(self, ask: Ask, token: str | None) -> None:
        self._ask = ask
        self._names = {PRODUCT, (token or PRODUCT).lower().partition("/")[0]}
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
        return None if entry.rules.can_fetch(attempt.target.url, PRODUCT) else FORBIDDEN

    async def _fetch(self, attempt: HttpAttempt) -> _Entry:
        result: bytes | Failure | Target = Target(attempt.target.site, "/robots.txt")
        asked = attempt
        for _ in range(1 + _MAX_REDIRECTS):
            if isinstance(result, Target):
                asked, result = await self._ask(result, asked, MAX_BYTES)
        now = attempt.clock.now()
        if isinstance(result, bytes):
            if len(result) >= MAX_BYTES:
                result = result.rpartition(b"\n")[0]
            return _Entry(self._parse(result.decode("utf-8-sig", "replace")), now + _DAY, len(result))
        if isinstance(result, Failure) and result.reason in UNANSWERED:
            # Not kept, since the fault may be our own network's.
            attempt.errno = asked.errno
            return _Entry(result, now)
        if isinstance(result, Failure) and (result.transient or result.reason == "tls"):
            before = self._cache.get(attempt.target.site.origin)
            errors = min(before.errors if before else 0, len(_AFTER_ERRORS) - 1)
            failure = Failure(result.reason, f"{result.message} (for robots.txt)")
            return _Entry(failure, now + _AFTER_ERRORS[errors], errors=errors + 1)
        return _Entry(None, now + _DAY)

    def _parse(self, text: str) -> Protego:
        """The RFC matches whole names. Protego would take a group for "img" as ours, so it is told whose each is."""

        def addressed(line: str) -> str:
            if not (match := _AGENT_LINE.match(line)) or match[1] == "*":
                return line
            return f"User-agent: {PRODUCT if match[1].lower().strip('*') in self._names else 'other'}"

        return Protego.parse("\n".join(map(addressed, text.splitlines())))
