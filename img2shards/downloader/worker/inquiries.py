"""Find out whether a picture that a host gives for several URLs stands in for the real ones.

A repeat alone proves nothing, so the host is asked. It is a stand-in for a refusal if it comes and goes in the place of
other pictures, and for a missing image if addresses that cannot exist give it too.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from img2shards.downloader.worker.impossible_url import impossible_url
from img2shards.downloader.worker.look_alikes import STAMP_SECONDS
from img2shards.downloader.worker.repeats import ASKED, Origin, Suspect
from img2shards.downloader.worker.stand_ins import KnownStandIns, Reply
from img2shards.folder.stand_ins import origin_of
from img2shards.images.decoding.sketch import are_alike, closest_group, common_pattern, fits, shares_a_mark
from img2shards.records import Outcome, Sample

_ROUNDS, _MOST_ROUNDS = 3, 8
"""The first is cheap, and ends most inquiries. The others rule out chance, or wait for a busy host to serve."""
_AGAIN_AT = 8
"""A picture is looked into again once it has come this many times as often."""
_LARGEST_REFUSAL = 2_000_000
"""A host that sheds load hardly sends more. A larger picture is not fetched again to see whether it stays."""
_MOST_NOTED = 2000
"""Hosts and pictures, which take about a kilobyte each."""
_LOOKED_AT = 128
"""The URLs to compare with are chosen among so many."""


class _Finding(NamedTuple):
    busy: bool
    """It stands for a refusal. Otherwise it stands for a missing image."""
    copies: list[Reply]


class Inquiries:
    """`ask` requests a URL ahead of the waiting rows."""

    def __init__(self, known: KnownStandIns, ask: Callable[[str], Awaitable[Reply]]) -> None:
        self._known, self._ask = known, ask
        self._origins: dict[str, Origin] = {}
        self._noted = 0

    def note(self, url: str, picture: str, size: int, outcome: Outcome) -> Coroutine[Any, Any, None] | None:
        """Take note of a reply, and of what became of it. If that calls for an inquiry, give it to be run."""
        sketch = outcome.picture.sketch if isinstance(outcome, Sample) and size < _LARGEST_REFUSAL else ""
        reply = Reply(url, picture, size, sketch)
        if not picture or self._known.find(reply):  # It may have become known while it was being decoded.
            return None
        if self._noted > _MOST_NOTED:
            self._forget()
        if (origin := self._origins.get(name := origin_of(url))) is None:
            origin = self._origins[name] = Origin()
            self._noted += 1
        self._noted += picture not in origin.pictures
        if not any(map(origin.is_due, origin.note(reply, outcome))) or origin.is_asked:
            return None
        origin.is_asked = True
        return self._inquire(origin)

    def _forget(self) -> None:
        """Most hosts of a list have a single row. Those go first, so that the others are remembered for longer."""
        kept = {name: each for name, each in self._origins.items() if each.samples > 1}
        self._noted = sum(1 + len(each.pictures) for each in kept.values())
        if self._noted > _MOST_NOTED / 2:
            kept, self._noted = {name: each for name, each in kept.items() if each.is_asked}, 0
        self._origins = kept

    async def _inquire(self, origin: Origin) -> None:
        while due := list(filter(origin.is_due, origin.suspects.values())):
            suspect = max(due, key=lambda each: each.count)
            suspect.due_at = _AGAIN_AT * suspect.count
            suspect.replies = [each for each in suspect.replies if not self._known.find(each)]
            if not suspect.replies:
                del origin.suspects[suspect.name]
            elif finding := await (self._judge_exact if suspect.is_exact else self._judge_alike)(origin, suspect):
                # It may have confused the inquiries into the others.
                for each in origin.suspects.values():
                    each.due_at = 0
                origin.fruitless += not suspect.is_exact  # Alike ones stay suspects, and must not be asked for ever.
                await self._record(origin, suspect, *finding)
            else:
                origin.fruitless += 1
        origin.is_asked = False

    async def _record(self, origin: Origin, suspect: Suspect, busy: bool, copies: list[Reply]) -> None:
        """A stamp that changes only every second or minute shows once two of its states have been found."""
        alike = [each for kind, each in origin.proven if kind == busy and are_alike(copies[0].sketch, each.sketch)]
        origin.proven += [(busy, each) for each in copies]
        # An alike picture that repeats may be an earlier state. With a pattern, its rows are fetched again.
        repeats = [each.replies[0] for each in origin.suspects.values() if each.is_exact]
        states = copies + alike + [each for each in repeats if are_alike(copies[0].sketch, each.sketch)]
        is_stamped = any(each.picture != suspect.name for each in states)
        pattern = _pattern_of(copies + alike) if is_stamped else ""
        for record in [each._replace(busy=busy) for each in suspect.records.values()]:
            if copies[0].picture == suspect.name:
                await self._known.add(record)
            if pattern and record.stored:
                await self._known.add(
                    record._replace(picture=pattern, stored=suspect.stored_sketch, stamped_size=copies[0].size)
                )

    async def _judge_exact(self, origin: Origin, suspect: Suspect) -> _Finding | None:
        displaced, alike, has_moved_on = set[str](), Suspect(suspect.replies[0].sketch, False, suspect.replies), False
        for count in (len(suspect.replies), *[ASKED] * (_ROUNDS - 1)):
            if not (others := self._others(origin, suspect)):
                return None
            own = (suspect.replies * count)[:count] if suspect.replies[0].size < _LARGEST_REFUSAL else []
            answers = await self._ask_again(origin, suspect, [*own, *(others * count)[:count]])
            own_now = {now.picture for before, now in answers if suspect.is_in(before)}
            controls = [now for before, now in answers if not suspect.is_in(before)]
            has_moved_on |= any(
                alike.is_in(now) and now.picture not in (suspect.name, old.picture) for old, now in answers
            )
            displaced |= own_now - {suspect.name} | {now.url for now in controls if suspect.is_in(now)}
            is_steady = controls and (own_now or not own)
            if _changes_anyway(suspect, answers) or not (
                displaced or (is_steady and await self._ask_impossible(suspect, others))
            ):
                break
        else:
            if len(displaced) != 1:  # A picture that gives way to just one other may simply have been updated.
                # What displaced it may be itself, with a later stamp.
                missing = await self._find_stamped_missing(alike, others) if has_moved_on else None
                return missing or _Finding(bool(displaced), suspect.replies[:1])
        return await self._judge_alike(origin, alike) if has_moved_on else None

    async def _judge_alike(self, origin: Origin, suspect: Suspect) -> _Finding | None:
        """Real pictures may be among them, as on a site that draws all on one template.

        So what a stand-in's copies have in common is taken only from those that cannot be their URLs' own.
        """
        others, count, may_be_missing = self._others(origin, suspect), suspect.count, True
        given = {each.url: [each] for each in (*_worth_asking(origin, suspect), *others)}
        for turn in range(_MOST_ROUNDS):
            await asyncio.sleep(STAMP_SECONDS if turn else 0)
            for reply in await self._ask_all(given):
                given[reply.url] += [reply] if reply.picture else []
            own, copies = _own_pictures(given, origin), []
            for first, *later in given.values():
                # A first reply that is like none that repeats was its URL's own too.
                if own[first.url] or not (suspect.is_in(first) or origin.is_rival(suspect, first)):
                    copies += [each for each in (first, *later) if suspect.is_in(each) and each not in own[first.url]]
            if len(copies) >= _ROUNDS and len({each.url for each in copies}) > 1:
                return _Finding(True, copies)
            steady = [each[0] for url, each in given.items() if len(set(each)) == 1 or own[url] == set(each)]
            has_sign = bool(copies) or any(len(set(map(suspect.is_in, each))) > 1 for each in given.values())
            if len(steady) == len(given):
                return await self._find_stamped_missing(suspect, others or steady) if may_be_missing else None
            if may_be_missing and turn and (others or steady) and not has_sign:
                if finding := await self._find_stamped_missing(suspect, others or steady):
                    return finding
                may_be_missing = False  # The URLs that keep changing may have found the host busy each time so far.
        if has_sign or may_be_missing:
            suspect.due_at = count + 1  # Later URLs, or a calmer host, may show more.
        return None

    async def _find_stamped_missing(self, suspect: Suspect, others: Sequence[Reply]) -> _Finding | None:
        """A stamp is what changes while an impossible address stays the same. Another such must give the rest too."""
        ask_elsewhere = partial(self._ask_impossible, suspect, others)
        if not (copies := (await ask_elsewhere())[:1]):
            return None
        for turn in range(_MOST_ROUNDS):
            await asyncio.sleep(STAMP_SECONDS)
            copies += filter(suspect.is_in, replies := await self._ask_all([copies[0].url] * (ASKED if turn else 1)))
            if not all(each.picture for each in replies):
                return None
            if (has_changed := len({each.picture for each in copies}) > 1) and turn + 1 >= _ROUNDS:
                break
            # One that stands still has a slow stamp, unless it is drawn from the address.
            if not (has_changed or turn) and copies[0].picture not in {each.picture for each in await ask_elsewhere()}:
                return None
        else:
            return None  # It has no stamp. Rows that get it repeat it exactly, which starts an inquiry of its own.
        pattern, elsewhere = _pattern_of(copies), await ask_elsewhere()
        return _Finding(False, copies) if any(fits(pattern, each.sketch) for each in elsewhere) else None

    def _others(self, origin: Origin, suspect: Suspect) -> list[Reply]:
        """A few replies with other pictures, if possible such as cannot be stand-ins too."""
        looked_at = _spread(list(origin.pictures.values()), _LOOKED_AT)
        others = [each for each in looked_at if not (suspect.is_in(each) or self._known.find(each))]
        plain = [each for each in others if not origin.is_rival(suspect, each)]
        return _spread(plain or others, ASKED)

    async def _ask_again(self, origin: Origin, suspect: Suspect, earlier: Sequence[Reply]) -> list[tuple[Reply, Reply]]:
        """Each earlier reply with its URL's new one, where that says something of the suspect."""
        pairs = zip(earlier, await self._ask_all(each.url for each in earlier), strict=True)
        return [(before, now) for before, now in pairs if now.picture and not origin.is_rival(suspect, now)]

    async def _ask_impossible(self, suspect: Suspect, others: Sequence[Reply]) -> list[Reply]:
        """The replies that show the suspect. The host may ignore a word, so one alone changes only in another's URL."""
        own_urls, other_urls = [each.url for each in suspect.replies], [each.url for each in others]
        made = (
            impossible_url(random.choice([url for url in own_urls if url not in other_urls] or own_urls), other_urls),
            impossible_url(other_urls[0], [*other_urls, *own_urls], one_word=True),
        )
        return list(filter(suspect.is_in, await self._ask_all(filter(None, made))))

    async def _ask_all(self, urls: Iterable[str]) -> list[Reply]:
        return await asyncio.gather(*map(self._ask, urls))


def _changes_anyway(suspect: Suspect, answers: Iterable[tuple[Reply, Reply]]) -> bool:
    """Whether a URL has given two quite different pictures, neither of which is the suspect."""
    unrelated = (pair for pair in answers if not any(map(suspect.is_in, pair)))
    return any(before.picture != now.picture and not are_alike(before.sketch, now.sketch) for before, now in unrelated)


def _worth_asking(origin: Origin, suspect: Suspect) -> list[Reply]:
    """Among real pictures of one template, those of a stand-in are closest to one another. One other is a control."""
    alike = list(filter(suspect.is_in, _spread(list(origin.pictures.values()), _LOOKED_AT)))
    if len(alike) <= ASKED:
        return suspect.replies
    return [alike[at] for at in closest_group([each.sketch for each in alike], ASKED - 1)]


def _own_pictures(given: Mapping[str, Sequence[Reply]], origin: Origin) -> dict[str, set[Reply]]:
    """A picture is its URL's own if that URL has given it, or a part of it, in two rounds, and no other URL has."""
    own: dict[str, set[Reply]] = {url: set() for url in given}
    for url, replies in given.items():
        strangers = [each for other in given if other != url for each in given[other]]
        for at, reply in enumerate(replies):
            relatives = [*replies[:at], *replies[at + 1 :]]
            is_shared = reply.picture in origin.suspects or any(reply.picture == each.picture for each in strangers)
            sketches = [each.sketch for each in relatives], [each.sketch for each in strangers]
            if not is_shared and (replies[1:].count(reply) > 1 or shares_a_mark(reply.sketch, *sketches)):
                own[url].add(reply)
    return own


def _pattern_of(copies: Sequence[Reply]) -> str:
    return common_pattern([each.sketch for each in copies])


def _spread(replies: list[Reply], count: int) -> list[Reply]:
    return replies[:: max(1, len(replies) // count)][:count]
