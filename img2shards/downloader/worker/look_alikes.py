"""Keep the real pictures that only look like a stand-in with a stamp: their URLs give the same again."""

import math
import time
from collections import deque
from typing import Literal

from cachetools import LRUCache

from img2shards.folder.stand_ins import StandIn
from img2shards.images.decoding.sketch import completed, shares_a_mark

STAMP_SECONDS = 1.0
"""Most stamps change within so long."""
_NEW_PER_STAND_IN = 4
"""A URL's newest picture may be its own. Taking each for a refusal would slow its host to a crawl."""
_MOST_RECENT = 4096
"""More replies than a worker gets between the two tries of a row."""
_COMPARED = 16


class LookAlikes:
    def __init__(self) -> None:
        self._given: LRUCache[str, dict[str, tuple[float, str]]] = LRUCache(_MOST_RECENT)
        """The pictures that each URL has given, with when it first did, and their sketches."""
        self._first: LRUCache[str, tuple[str, float]] = LRUCache(_MOST_RECENT)
        """The URL that gave each picture, or "" if several did, and when a newer one came at its host."""
        self._newest: dict[str, str] = {}
        self._has_several = set[str]()
        """The hosts that have gone on giving a picture after a newer one, which no clock does."""
        self._has_none: dict[str, bool] = {}
        """Whether such pictures have only proved to be stand-ins at a host. Then a first one needs no second look."""
        self._passing: deque[tuple[str, str]] = deque(maxlen=_COMPARED)
        """The URL and sketch of the latest pictures that gave way to others."""

    def judge(self, known: StandIn, url: str, picture: str, sketch: str) -> Literal["own", "stand-in", "unsure"]:
        """Take a picture that fits the pattern of a stand-in."""
        now, is_first, given = time.monotonic(), url not in self._given, self._given.setdefault(url, {})
        if self._is_latest_stamp(known.host, url, picture, now):
            # A missing row's next try is its last, and other URLs' second tries must come first to show what this is.
            return "unsure" if is_first and not known.busy else "stand-in"
        stand_ins = [completed(known.picture, sketch), *(each for other, each in self._passing if other != url)]
        seen_at = [
            at for name, (at, each) in given.items() if name == picture or shares_a_mark(sketch, [each], stand_ins)
        ]
        if seen_at and now > min(seen_at) + STAMP_SECONDS:
            self._has_none[known.host] = False
            return "own"
        if seen_at:
            return "unsure"
        if given:
            self._has_none.setdefault(known.host, True)
            self._passing.append((url, next(reversed(given.values()))[1]))
        given[picture] = now, sketch
        return "stand-in" if self._has_none.get(known.host) or len(given) % _NEW_PER_STAND_IN == 0 else "unsure"

    def _is_latest_stamp(self, host: str, url: str, picture: str, now: float) -> bool:
        """A slow stamp stays the same for one URL too, but then other URLs have it as well."""
        if picture not in self._first:
            if (last := self._newest.get(host, "")) in self._first:
                self._first[last] = self._first[last][0], now
            self._newest[host], self._first[picture] = picture, (url, math.inf)
        first_url, outdated_at = self._first[picture]
        self._first[picture] = url if url == first_url else "", outdated_at
        if now > outdated_at + STAMP_SECONDS:
            self._has_several.add(host)
        return url != first_url and picture == self._newest[host] and host not in self._has_several
