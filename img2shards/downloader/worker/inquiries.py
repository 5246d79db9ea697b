"""Find out whether a picture that a host gives for several URLs stands in for the real ones.

A repeat alone proves nothing, so the host is asked. It is a stand-in for a refusal if it comes and goes in the place of
other pictures, and for a missing image if addresses that cannot exist give it too.
"""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from img2shards.downloader.worker.stand_ins import KnownStandIns
from img2shards.folder.stand_ins import StandIn, Trace, host_of, origin_of
from img2shards.images.identity import picture_id
from img2shards.records import Outcome, Sample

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
_MOST_NOTED = 10_000
"""Hosts and pictures, which take about as much memory as each other."""
_UNGUESSABLE = 12
"""A hash or number of this length cannot be hit by chance."""
_WORD = re.compile(rf"([0-9a-fA-F]{{{_UNGUESSABLE},}}|\d+|[^\W\d_]+)")


@dataclass
class _Suspect:
    size: int
    urls: list[str]
    records: dict[str, StandIn] = field(default_factory=dict)
    """By the look of their traces, since one row may take a picture that another's expected hash turns down."""
    count: int = 1
    due_at: int = 2


@dataclass(slots=True)
class _Origin:
    pictures: dict[str, str] = field(default_factory=dict)
    """The first URL that gave each."""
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


class Inquiries:
    """`ask` requests a URL ahead of the waiting rows, and gives the `picture_id` of the reply."""

    def __init__(self, known: KnownStandIns, ask: Callable[[str], Awaitable[str]]) -> None:
        self._known, self._ask = known, ask
        self._origins: dict[str, _Origin] = {}
        self._noted = 0

    def note(self, url: str, picture: str, size: int, outcome: Outcome) -> Coroutine[Any, Any, None] | None:
        """Take note of a reply, and of what became of it. If that calls for an inquiry, give it to be run."""
        if not picture or self._known.find(url, picture):  # It may have become known while it was being decoded.
            return None
        if self._noted > _MOST_NOTED:
            self._origins, self._noted = {name: each for name, each in self._origins.items() if each.is_asked}, 0
        if (origin := self._origins.get(name := origin_of(url))) is None:
            origin = self._origins[name] = _Origin()
            self._noted += 1
        origin.samples += 1
        if (first_url := origin.pictures.get(picture)) is None:
            origin.pictures[picture] = url
            self._noted += 1
            # Until now the host may have had no other picture to compare with.
            due: Iterable[str] = origin.suspects if len(origin.pictures) == 2 else ()
        elif url != first_url and (host := host_of(url)):
            suspect = origin.suspects.setdefault(picture, _Suspect(size, [first_url]))
            if (trace := Trace.of(outcome)).look not in suspect.records:
                stored = picture_id(outcome.picture.data) if isinstance(outcome, Sample) else ""
                suspect.records[trace.look] = StandIn(host, picture, False, trace, stored)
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
            if self._known.find(suspect.urls[0], picture):
                del origin.pictures[picture], origin.suspects[picture]
            elif (busy := await self._judge(origin, picture)) is None:
                origin.fruitless += 1
            else:
                # It may have confused the inquiries into the others.
                for each in origin.suspects.values():
                    each.due_at = 0
                for record in list(suspect.records.values()):
                    await self._known.add(record._replace(busy=busy))
        origin.is_asked = False

    async def _judge(self, origin: _Origin, picture: str) -> bool | None:
        """True for a busy host's stand-in, False for that of a missing image, and None without evidence."""
        suspect, displaced = origin.suspects[picture], set[str]()
        # The first round is cheap, and ends most inquiries. The others rule out chance.
        for count in (len(suspect.urls), _ASKED, _ASKED):
            # Another picture that repeats may be a stand-in too, and then says nothing of this one.
            rivals = set() if origin.repeats_are_usual else origin.suspects.keys() - {picture}
            unknown = [(url, key) for key, url in origin.pictures.items() if not self._known.find(url, key)]
            unknown = [(url, key) for url, key in unknown if key != picture]
            if not (others := [(url, key) for url, key in unknown if key not in rivals] or unknown):
                return None
            others = others[:: max(1, len(others) // _ASKED)][:_ASKED]
            controls = (others * count)[:count]
            own_urls = (suspect.urls * count)[:count] if suspect.size < _LARGEST_REFUSAL else []
            replies = await asyncio.gather(*map(self._ask, (*own_urls, *(url for url, _ in controls))))
            replies = ["" if reply in rivals else reply for reply in replies]
            own_replies = set(filter(None, replies[: len(own_urls)]))
            answered = [(*each, reply) for each, reply in zip(controls, replies[len(own_urls) :], strict=True) if reply]
            if any(reply not in (before, picture) for _, before, reply in answered):
                return None  # This host's URLs change their pictures anyway.
            displaced |= own_replies - {picture} | {url for url, _, reply in answered if reply == picture}
            is_steady = answered and (own_replies or not own_urls)
            if not (displaced or (is_steady and picture in await self._ask_impossible(suspect, list(dict(others))))):
                return None
        # A picture that gives way to just one other may simply have been updated.
        return None if len(displaced) == 1 else bool(displaced)

    async def _ask_impossible(self, suspect: _Suspect, other_urls: Sequence[str]) -> list[str]:
        """One word is changed only in the URL of another picture, since the host may ignore that word."""
        made = (
            impossible_url(random.choice(suspect.urls), other_urls),
            impossible_url(other_urls[0], [*other_urls, *suspect.urls], one_word=True),
        )
        return await asyncio.gather(*map(self._ask, filter(None, made)))
