"""Find out whether a picture that a host gives for several URLs stands in for the real ones.

A repeat alone proves nothing, so the host is asked. It is a stand-in for a refusal if it comes and goes in the place of
other pictures, and for a missing image if addresses that cannot exist give it too. Pictures that merely look alike
count as one with a stamp drawn on it, if none of their URLs gives the very same picture again.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from img2shards.downloader.worker.impossible_url import impossible_url
from img2shards.downloader.worker.stand_ins import STAMP_SECONDS, KnownStandIns, Reply
from img2shards.folder.stand_ins import StandIn, Trace, host_of, origin_of
from img2shards.images.decoding.sketch import are_alike, outline
from img2shards.images.identity import picture_id, sketch_of
from img2shards.records import Outcome, Sample

T = TypeVar("T")

_ASKED, _LOOKED_AT = 4, 256
"""So many URLs that gave the picture are asked again, and as many that gave others, chosen among so many."""
_FREE_INQUIRIES = 4
"""After so many that found nothing, each further one doubles the repeats that start another on that host."""
_SAMPLES_PER_INQUIRY = 50
"""Where most of a host's pictures repeat, inquiries that find nothing must stay a small part of its requests."""
_AGAIN_AT = 8
"""A picture is looked into again once it has come this many times as often."""
_LARGEST_REFUSAL = 2_000_000
"""A host that sheds load hardly sends more. A larger picture is not fetched again to see whether it stays."""
_MOST_NOTED = 10_000
"""Hosts, pictures and sketches, which take about as much memory as each other."""


@dataclass
class _Suspect:
    """A picture that several URLs gave. Its name is its `picture_id`, or a sketch if they only gave alike ones."""

    size: int
    urls: list[str]
    is_sketch: bool
    has_changed: bool = False
    """Its URLs were seen not to give the very same picture again."""
    records: dict[str, StandIn] = field(default_factory=dict)
    """By the look of their traces, since one row may take a picture that another's expected hash turns down."""
    count: int = 1
    due_at: int = 2


@dataclass(slots=True)
class _Origin:
    pictures: dict[str, Reply] = field(default_factory=dict)
    """The first reply with each."""
    by_outline: dict[str, Reply] = field(default_factory=dict)
    suspects: dict[str, _Suspect] = field(default_factory=dict)
    samples: int = 0
    fruitless: int = 0
    is_asked: bool = False

    @property
    def repeats_are_usual(self) -> bool:
        return len(self.suspects) > max(2, len(self.pictures) / 2)

    def add(self, reply: Reply) -> tuple[str, Reply] | None:
        """Give the name of what it repeats, and the first reply with that."""
        if (first := self.pictures.setdefault(reply.picture, reply)) is not reply:
            return reply.picture, first
        if (alike := self.by_outline.get(key := outline(reply.sketch))) and are_alike(alike.sketch, reply.sketch):
            return alike.sketch, alike
        self.by_outline[key] = reply
        return None

    def came_before(self, reply: Reply) -> bool:
        return reply.picture in self.pictures and self.pictures[reply.picture].url == reply.url

    def stamped(self, asked_about: str) -> list[str]:
        """The sketches that stand for pictures with a stamp, to an inquiry into this suspect."""
        changing = [name for name, suspect in self.suspects.items() if suspect.has_changed]
        return [asked_about, *changing] if self.suspects[asked_about].is_sketch else changing

    def name(self, reply: Reply, asked_about: str) -> str:
        alike = (sketch for sketch in self.stamped(asked_about) if are_alike(sketch, reply.sketch))
        return asked_about if reply.picture == asked_about else next(alike, reply.picture)

    def rivals(self, asked_about: str) -> set[str]:
        return set() if self.repeats_are_usual else self.suspects.keys() - {asked_about}

    def is_due(self, picture: str) -> bool:
        if self.repeats_are_usual and self.samples < _SAMPLES_PER_INQUIRY * self.fruitless:
            return False
        suspect, least = self.suspects[picture], 2 << max(0, self.fruitless - _FREE_INQUIRIES)
        has_others = len(self.by_outline if suspect.is_sketch else self.pictures) > 1
        return has_others and suspect.count >= max(suspect.due_at, least)


class Inquiries:
    """`ask` requests a URL ahead of the waiting rows, and decodes the reply if a sketch is wanted."""

    def __init__(self, known: KnownStandIns, ask: Callable[[str, bool], Awaitable[Reply]]) -> None:
        self._known, self._ask = known, ask
        self._origins: dict[str, _Origin] = {}
        self._noted = 0

    def note(self, url: str, picture: str, size: int, outcome: Outcome) -> Coroutine[Any, Any, None] | None:
        """Take note of a reply, and of what became of it. If that calls for an inquiry, give it to be run."""
        stored = outcome.picture if isinstance(outcome, Sample) else None
        reply = Reply(url, picture, stored.sketch if stored and size < _LARGEST_REFUSAL else "")
        if not picture or self._known.find(reply):  # It may have become known while it was being decoded.
            return None
        if self._noted > _MOST_NOTED:
            self._origins, self._noted = {name: each for name, each in self._origins.items() if each.is_asked}, 0
        if (origin := self._origins.get(name := origin_of(url))) is None:
            origin = self._origins[name] = _Origin()
            self._noted += 1
        origin.samples += 1
        self._noted += 2 * (picture not in origin.pictures)
        due: Iterable[str] = ()
        if (repeat := origin.add(reply)) and url != repeat[1].url and (host := host_of(url)):
            name, first = repeat
            suspect = origin.suspects.setdefault(name, _Suspect(size, [first.url], is_sketch=name != picture))
            if (trace := Trace.of(outcome)).look not in suspect.records:
                kept = (sketch_of if suspect.is_sketch else picture_id)(stored.data) if stored else ""
                suspect.records[trace.look] = StandIn(host, name, False, trace, kept, size * suspect.is_sketch)
            if url not in suspect.urls:
                suspect.urls, suspect.count = [*suspect.urls[1 - _ASKED :], url], suspect.count + 1
            due = (name,)
        if 2 in (len(origin.pictures), len(origin.by_outline)):
            due = origin.suspects  # Until now the host may have had no other picture to compare with.
        if not due or origin.is_asked or not any(map(origin.is_due, due)):
            return None
        origin.is_asked = True
        return self._inquire(origin)

    async def _inquire(self, origin: _Origin) -> None:
        while due := list(filter(origin.is_due, origin.suspects)):
            picture = max(due, key=lambda each: origin.suspects[each].count)
            suspect = origin.suspects[picture]
            suspect.due_at = _AGAIN_AT * suspect.count
            if self._known.find(origin.pictures.get(picture) or Reply(suspect.urls[0], sketch=picture)):
                del origin.suspects[picture]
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
        await asyncio.sleep(STAMP_SECONDS * suspect.is_sketch)
        # The first round is cheap, and ends most inquiries. The others rule out chance.
        for count in (len(suspect.urls), _ASKED, _ASKED):
            if not (others := self._others(origin, picture)):
                return None
            controls = (list(others) * count)[:count]
            own_urls = (suspect.urls * count)[:count] if suspect.size < _LARGEST_REFUSAL else []
            replies = await self._ask_all(origin, picture, [*own_urls, *controls])
            if suspect.is_sketch:
                suspect.has_changed = not any(map(origin.came_before, replies[:count]))
            # Another picture that repeats may be a stand-in too, and then says nothing of this one.
            rivals = origin.rivals(picture)
            names = ["" if (name := origin.name(reply, picture)) in rivals else name for reply in replies]
            own_names = set(filter(None, names[: len(own_urls)]))
            answered = [(url, name) for url, name in zip(controls, names[len(own_urls) :], strict=True) if name]
            if any(name not in (others[url], picture) for url, name in answered):
                return None  # This host's URLs change their pictures anyway.
            if suspect.is_sketch and not suspect.has_changed:
                return None
            displaced |= own_names - {picture} | {url for url, name in answered if name == picture}
            is_steady = answered and (own_names or not own_urls)
            if not (displaced or (is_steady and await self._is_given_for_nothing(origin, picture, list(others)))):
                return None
        # A picture that gives way to just one other may simply have been updated.
        return None if len(displaced) == 1 else bool(displaced)

    def _others(self, origin: _Origin, picture: str) -> dict[str, str]:
        """A few URLs that gave other pictures, with the names of those."""
        unknown = (each for each in _spread(list(origin.pictures.values()), _LOOKED_AT) if not self._known.find(each))
        others = [(each.url, name) for each in unknown if (name := origin.name(each, picture)) != picture]
        rivals = origin.rivals(picture)
        return dict(_spread([(url, name) for url, name in others if name not in rivals] or others, _ASKED))

    async def _is_given_for_nothing(self, origin: _Origin, picture: str, other_urls: Sequence[str]) -> bool:
        """One word is changed only in the URL of another picture, since the host may ignore that word."""
        own_urls = origin.suspects[picture].urls
        made = (
            impossible_url(random.choice(own_urls), other_urls),
            impossible_url(other_urls[0], [*other_urls, *own_urls], one_word=True),
        )
        replies = await self._ask_all(origin, picture, filter(None, made))
        return any(origin.name(reply, picture) == picture for reply in replies)

    async def _ask_all(self, origin: _Origin, picture: str, urls: Iterable[str]) -> list[Reply]:
        return await asyncio.gather(*(self._ask(url, bool(origin.stamped(picture))) for url in urls))


def _spread(items: list[T], count: int) -> list[T]:
    return items[:: max(1, len(items) // count)][:count]
