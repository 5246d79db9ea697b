"""Find out whether a picture that a host gives for several URLs stands in for the real ones.

A repeat alone proves nothing, so the host is asked. It is a stand-in for a refusal if it comes and goes in the place of
other pictures, and for a missing image if addresses that cannot exist give it too.
"""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachetools import TTLCache

from img2shards.fetch.body import Body
from img2shards.folder.stand_ins import FILTERED, PLACEHOLDER, StandIn, fingerprint, host_of, origin_of
from img2shards.records import Failure

_ASKED = 4
"""So many URLs that gave the picture are asked again, and as many that gave others."""
_FREE_INQUIRIES = 4
"""After so many that found nothing, each further one doubles the repeats that start another on that host."""
_SAMPLES_PER_INQUIRY = 50
"""Where most of a host's pictures repeat, inquiries that find nothing must stay a small part of its requests."""
_AGAIN_AT = 8
"""A picture is looked into again once it has come this many times as often."""
_LARGEST_REFUSAL = 2_000_000
"""A host that sheds load hardly sends more. A larger picture is not fetched again to see whether it stays."""
_MOST_RECENT, _ADDRESS_SECONDS = 1024, 2.0
"""An address that gave a busy host's picture may soon give real ones again."""
_COMEBACK_SHARE, _COMEBACK_SECONDS = 0.05, 10.0
"""A few missing images appear a moment later, as when they are made on demand. More in so long are no chance."""
_MOST_NOTED = 10_000
"""Hosts and pictures, which take about as much memory as each other."""
_UNGUESSABLE = 12
"""A hash or number of this length cannot be hit by chance."""
_WORD = re.compile(rf"([0-9a-fA-F]{{{_UNGUESSABLE},}}|\d+|[^\W\d_]+)")

_BUSY = Failure("rate_limited", "The host kept giving the picture that it gives when it is busy")
MISSING = Failure(PLACEHOLDER, "The host gave the picture that it gives for an address that does not exist")


class _Seen(NamedTuple):
    """The first URL that gave a picture, and the size of its reply."""

    url: str
    size: int


@dataclass
class _Suspect:
    body: str
    urls: list[str]
    count: int = 1
    due_at: int = 2


@dataclass(slots=True)
class _Origin:
    pictures: dict[str, _Seen] = field(default_factory=dict)
    suspects: dict[str, _Suspect] = field(default_factory=dict)
    samples: int = 0
    fruitless: int = 0
    is_asked: bool = False

    @property
    def repeats_are_usual(self) -> bool:
        return len(self.suspects) > max(2, len(self.pictures) / 2)

    def is_due(self, picture: str) -> bool:
        if self.repeats_are_usual and self.samples < _SAMPLES_PER_INQUIRY * self.fruitless:
            return False
        suspect, least = self.suspects[picture], 2 << max(0, self.fruitless - _FREE_INQUIRIES)
        return len(self.pictures) > 1 and suspect.count >= max(suspect.due_at, least)


def impossible_url(url: str, others: Sequence[str], *, one_word: bool = False) -> str | None:
    """A URL of the same shape that cannot exist: each word in which it differs from any of the others is random.

    A host may accept only a few values of some, such as a size. With `one_word`, only the likeliest id among them is.
    """

    def words(text: str) -> list[str]:
        return _WORD.split(text.removeprefix(origin_of(text)).partition("#")[0])

    own, theirs = words(url), list(map(words, others))
    values = {at: {own[at], *("".join(other[at : at + 1]) for other in theirs)} for at in range(1, len(own), 2)}
    extensions = {at for at in values if own[at - 1].endswith(".") and own[at].isalpha() and len(own[at]) <= 4}
    varying = [at for at in values if len(values[at]) > 1 and at not in extensions]
    if len(varying) <= one_word:
        return None
    likeliest = max(varying, key=lambda at: (len(own[at]) >= _UNGUESSABLE, len(values[at]), at))
    for at in [likeliest] if one_word else varying:
        length = len(own[at]) if len(own[at]) >= _UNGUESSABLE else 17
        own[at] = "".join(random.choices("123456789" if own[at].isdigit() else "abcdef", k=length))
    return origin_of(url) + "".join(own)


def _size(body: str) -> int:
    return int(body.partition("-")[0])


class StandInDetector:
    """`ask` requests a URL ahead of the waiting rows, and gives its image's fingerprint, or None if it has none."""

    def __init__(
        self, ask: Callable[[str], Awaitable[str | None]], found: Callable[[StandIn], Awaitable[None]]
    ) -> None:
        self._ask, self._found = ask, found
        self._only_busy: TTLCache[tuple[str, str], bool] = TTLCache(_MOST_RECENT, _ADDRESS_SECONDS)
        """Whether an address to which a host redirects has given nothing but its busy picture of late."""
        self._second_tries: TTLCache[str, Counter[str | None]] = TTLCache(_MOST_RECENT, _COMEBACK_SECONDS)
        """What each host's URLs have lately given after the picture for a missing image. None is that again."""
        self._origins: dict[str, _Origin] = {}
        self._noted = 0
        self._known: dict[int, dict[tuple[str, str], StandIn]] = {}
        """By size first, so that no other reply need be read."""

    def learn(self, stand_ins: Iterable[StandIn]) -> None:
        for each in stand_ins:
            if each.busy or not self._find(each.host, each.body):
                self._known.setdefault(_size(each.body), {})[each.host, each.body] = each

    def failure_for(self, url: str, target: str, body: Body | None) -> Failure | None:
        """What a known stand-in stands for, or a redirect to one. The scheduler treats a busy host's like a 429."""
        if not self._known:
            return None
        address = host_of(url), target.partition("?")[0]
        if body is None:
            return _BUSY if self._only_busy.get(address) else None
        if (known := self._recognise(url, body)) and known.busy:
            self._only_busy.setdefault(address, True)
            return _BUSY
        self._only_busy[address] = False
        return MISSING if known else None

    def _recognise(self, url: str, body: Body) -> StandIn | None:
        return self._find(host_of(url), fingerprint(body.read())) if body.size in self._known else None

    def _find(self, host: str, body: str) -> StandIn | None:
        return self._known.get(_size(body), {}).get((host, body))

    def _is_known(self, picture: str, seen: _Seen) -> bool:
        return any(each.picture in (picture, FILTERED) for each in self._known.get(seen.size, {}).values())

    async def note_second_try(self, url: str, body: str | None) -> None:
        """If some of the URLs that gave the picture for a missing image now give their own, the host was busy."""
        tries = self._second_tries.setdefault(host := host_of(url), Counter())
        tries[body] += 1
        was_busy = len(tries.keys() - {None}) > max(1, _COMEBACK_SHARE * tries[None])
        known = [each for sized in self._known.values() for each in sized.values()] if was_busy else []
        for each in (each for each in known if each.host == host and not each.busy):
            # This record also has the rows that have failed with it fetched again.
            await self._add(StandIn(host, PLACEHOLDER, each.body, busy=True))

    async def _add(self, stand_in: StandIn) -> None:
        self.learn([stand_in])
        await self._found(stand_in)

    def note(self, url: str, picture: str, body: Body) -> Coroutine[Any, Any, None] | None:
        """Take note of a sample. If that calls for an inquiry, give it to be run."""
        if self._recognise(url, body):  # It was being decoded when it became known.
            return None
        if self._noted > _MOST_NOTED:
            self._origins, self._noted = {name: each for name, each in self._origins.items() if each.is_asked}, 0
        if (origin := self._origins.get(name := origin_of(url))) is None:
            origin = self._origins[name] = _Origin()
            self._noted += 1
        origin.samples += 1
        if (first := origin.pictures.get(picture)) is None:
            origin.pictures[picture] = _Seen(url, body.size)
            self._noted += 1
            # Until now the host may have had no other picture to compare with.
            due: Iterable[str] = origin.suspects if len(origin.pictures) == 2 else ()
        elif url != first.url and host_of(url):
            if (suspect := origin.suspects.get(picture)) is None:
                suspect = origin.suspects[picture] = _Suspect(fingerprint(body.read()), [first.url])
            if url not in suspect.urls:
                suspect.urls, suspect.count = [*suspect.urls[1 - _ASKED :], url], suspect.count + 1
            due = (picture,)
        else:
            return None
        if not due or origin.is_asked or not any(map(origin.is_due, due)):
            return None
        origin.is_asked = True
        return self._inquire(origin)

    async def _inquire(self, origin: _Origin) -> None:
        while due := list(filter(origin.is_due, origin.suspects)):
            picture = max(due, key=lambda each: origin.suspects[each].count)
            suspect = origin.suspects[picture]
            suspect.due_at = _AGAIN_AT * suspect.count
            if self._find(host := host_of(suspect.urls[0]), suspect.body):
                del origin.pictures[picture], origin.suspects[picture]
            elif (busy := await self._judge(origin, picture)) is None:
                origin.fruitless += 1
            else:
                # It may have confused the inquiries into the others.
                for each in origin.suspects.values():
                    each.due_at = 0
                await self._add(StandIn(host, picture, suspect.body, busy))
        origin.is_asked = False

    async def _judge(self, origin: _Origin, picture: str) -> bool | None:
        """True for a busy host's stand-in, False for that of a missing image, and None without evidence."""
        suspect, displaced = origin.suspects[picture], set[str]()
        # The first round is cheap, and ends most inquiries. The others rule out chance.
        for count in (len(suspect.urls), _ASKED, _ASKED):
            # Another picture that repeats may be a stand-in too, and then says nothing of this one.
            rivals = {} if origin.repeats_are_usual else {key: each.body for key, each in origin.suspects.items()}
            unknown = {
                key: seen for key, seen in origin.pictures.items() if key != picture and not self._is_known(key, seen)
            }
            others = [seen for key, seen in unknown.items() if key not in rivals] or list(unknown.values())
            if not others:
                return None
            others = others[:: max(1, len(others) // _ASKED)][:_ASKED]
            controls = (others * count)[:count]
            own_urls = (suspect.urls * count)[:count] if _size(suspect.body) < _LARGEST_REFUSAL else []
            replies = await asyncio.gather(*map(self._ask, (*own_urls, *(each.url for each in controls))))
            replies = [None if reply != suspect.body and reply in rivals.values() else reply for reply in replies]
            own_replies = set(filter(None, replies[: len(own_urls)]))
            answered = [(each, reply) for each, reply in zip(controls, replies[len(own_urls) :], strict=True) if reply]
            if any(reply != suspect.body and _size(reply) != each.size for each, reply in answered):
                return None  # This host's URLs change their pictures anyway.
            displaced |= own_replies - {suspect.body} | {each.url for each, reply in answered if reply == suspect.body}
            is_steady = answered and (own_replies or not own_urls)
            if not (displaced or (is_steady and await self._is_for_missing(suspect, others))):
                return None
        # A picture that gives way to just one other may simply have been updated.
        return None if len(displaced) == 1 else bool(displaced)

    async def _is_for_missing(self, suspect: _Suspect, others: Sequence[_Seen]) -> bool:
        """One word is changed only in the URL of another picture, since the host may ignore that word."""
        urls = [each.url for each in others]
        made = (
            impossible_url(random.choice(suspect.urls), urls),
            impossible_url(urls[0], [*urls, *suspect.urls], one_word=True),
        )
        return suspect.body in await asyncio.gather(*map(self._ask, filter(None, made)))
