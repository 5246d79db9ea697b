"""Keep the real pictures that only look like a stand-in with a stamp: their URLs give the very same again."""

import time
from typing import Literal

from cachetools import LRUCache

STAMP_SECONDS = 1.0
"""A stamp is taken to change after so long."""
_NEW_PER_STAND_IN = 4
"""A URL's newest picture may be its own. Taking each for a refusal would slow its host to a crawl."""
_MOST_RECENT = 8192
"""More replies than a worker gets between the two tries of a row."""


class LookAlikes:
    def __init__(self) -> None:
        self._given: LRUCache[str, dict[str, float]] = LRUCache(_MOST_RECENT)
        """The pictures that each URL has given, and when it first did."""
        self._only_url: LRUCache[str, str] = LRUCache(_MOST_RECENT)
        """The URL that gave each picture, or "" if several did."""
        self._has_none: dict[str, bool] = {}
        """Whether such pictures have only proved to be stand-ins at a host. Then a first one needs no second look."""

    def judge(self, host: str, url: str, picture: str) -> Literal["own", "stand-in", "unsure"]:
        """Take a picture that fits the pattern of a stand-in."""
        now, given = time.monotonic(), self._given.setdefault(url, {})
        if self._only_url.setdefault(picture, url) != url:
            self._only_url[picture] = ""
            return "stand-in"
        if picture not in given:
            given[picture] = now
            has_none = self._has_none.setdefault(host, True) if len(given) > 1 else self._has_none.get(host)
            return "stand-in" if has_none or len(given) % _NEW_PER_STAND_IN == 0 else "unsure"
        if now < given[picture] + STAMP_SECONDS:
            return "unsure"
        self._has_none[host] = False
        return "own"
