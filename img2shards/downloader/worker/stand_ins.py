"""Find out whether a picture that a host gives for several URLs stands in for the real ones.

A repeat alone proves nothing, so the host is asked. It is a stand-in for a refusal if it comes and goes in the place of
other pictures, and for a missing image if addresses that cannot exist give it too.
"""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from img2shards.fetch.body import Body
from img2shards.folder.stand_ins import StandIn, fingerprint, host_of, origin_of

_ASKED = 4
"""So many URLs that gave the picture are asked again, and as many that gave others."""
_FREE_INQUIRIES = 4
"""After so many that found nothing, each further one doubles the repeats that start another on that host."""
_SAMPLES_PER_INQUIRY = 50
"""Where most of a host's pictures repeat, inquiries that find nothing must stay a small part of its requests."""
_AGAIN_AT = 8
"""A picture is looked into again once it has come this many times as often."""
MOST_REFUSALS = 16
"""So many stand-ins in a row are not chance, even from a host that gives one for every third request."""
_REFUSAL_SECONDS = 0.25
_MOST_NOTED = 10_000
"""Hosts and pictures, which take about as much memory as each other."""
_WORD = re.compile(r"(\d+|[^\W\d_]+)")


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

    def is_due(self, picture: str) -> bool:
        repeats_are_usual = len(self.suspects) > max(2, len(self.pictures) / 2)
        if repeats_are_usual and self.samples < _SAMPLES_PER_INQUIRY * self.fruitless:
            return False
        suspect, least = self.suspects[picture], 2 << max(0, self.fruitless - _FREE_INQUIRIES)
        return len(self.pictures) > 1 and suspect.count >= max(suspect.due_at, least)


def impossible_url(url: str, others: Sequence[str]) -> str | None:
    """A URL of the same shape that cannot exist: each word in which it differs from any of the others is random."""

    def words(text: str) -> list[str]:
        return _WORD.split(text.removeprefix(origin_of(text)).partition("#")[0])

    own, theirs = words(url), list(map(words, others))
    made = own.copy()
    for at in range(1, len(own), 2):
        is_extension = own[at - 1].endswith(".") and own[at].isalpha() and len(own[at]) <= 4
        if not is_extension and any(other[at : at + 1] != [own[at]] for other in theirs):
            made[at] = "".join(random.choices("123456789" if own[at].isdigit() else "abcdef", k=17))
    return None if made == own else origin_of(url) + "".join(made)


def _size(body: str) -> int:
    return int(body.partition("-")[0])


class StandInDetector:
    """`ask` requests a URL ahead of the waiting rows, and gives its image's fingerprint, or None if it has none."""

    def __init__(
        self, ask: Callable[[str], Awaitable[str | None]], found: Callable[[StandIn], Awaitable[None]]
    ) -> None:
        self._ask_once, self._found = ask, found
        self._origins: dict[str, _Origin] = {}
        self._noted = 0
        self._known: dict[int, dict[tuple[str, str], StandIn]] = {}
        """By size first, so that no other reply need be read."""

    def learn(self, stand_ins: Iterable[StandIn]) -> None:
        for each in stand_ins:
            self._known.setdefault(_size(each.body), {})[each.host, each.body] = each

    def recognise(self, url: str, body: Body) -> StandIn | None:
        return self._find(url, fingerprint(body.read())) if body.size in self._known else None

    def _find(self, url: str, body: str) -> StandIn | None:
        return self._known.get(_size(body), {}).get((host_of(url), body))

    async def _ask(self, url: str) -> str | None:
        """A host may have both kinds of stand-in, and the one for a refusal is no answer."""
        for _ in range(MOST_REFUSALS):
            reply = await self._ask_once(url)
            if not (reply and (known := self._find(url, reply)) and known.busy):
                return reply
            await asyncio.sleep(_REFUSAL_SECONDS)
        return None

    def note(self, url: str, picture: str, body: Body) -> Coroutine[Any, Any, None] | None:
        """Take note of a sample. If that calls for an inquiry, give it to be run."""
        if self.recognise(url, body):  # It was being decoded when it became known.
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
            if self._find(suspect.urls[0], suspect.body):
                del origin.pictures[picture], origin.suspects[picture]
            elif (busy := await self._judge(origin, picture)) is None:
                origin.fruitless += 1
            else:
                self.learn([stand_in := StandIn(host_of(suspect.urls[0]), picture, suspect.body, busy)])
                # It may have confused the inquiries into the others.
                for each in origin.suspects.values():
                    each.due_at = 0
                await self._found(stand_in)
        origin.is_asked = False

    async def _judge(self, origin: _Origin, picture: str) -> bool | None:
        """True for a busy host's stand-in, False for that of a missing image, and None without evidence."""
        suspect, displaced = origin.suspects[picture], set[str]()
        # The first round is cheap, and ends most inquiries. The others rule out chance.
        for count in (len(suspect.urls), _ASKED, _ASKED):
            others = [
                seen for each, seen in origin.pictures.items() if each != picture and seen.size not in self._known
            ]
            if not others:
                return None
            others = others[:: max(1, len(others) // _ASKED)][:_ASKED]
            own_urls, controls = (suspect.urls * count)[:count], (others * count)[:count]
            replies = await asyncio.gather(*map(self._ask, (*own_urls, *(each.url for each in controls))))
            own_replies = set(filter(None, replies[:count]))
            answered = [(each, reply) for each, reply in zip(controls, replies[count:], strict=True) if reply]
            if any(reply != suspect.body and _size(reply) != each.size for each, reply in answered):
                return None  # This host's URLs change their pictures anyway.
            displaced |= own_replies - {suspect.body} | {each.url for each, reply in answered if reply == suspect.body}
            if not displaced:
                made = impossible_url(random.choice(own_urls), [each.url for each in others])
                if not (own_replies and answered and made and await self._ask(made) == suspect.body):
                    return None
        # A picture that gives way to just one other may simply have been updated.
        return None if len(displaced) == 1 else bool(displaced)
