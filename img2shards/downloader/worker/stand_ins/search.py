"""Look for stand-ins among a worker's replies: start the inquiries that are due, and record what they find."""

import asyncio
import random
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from cachetools import TTLCache

from img2shards.downloader.worker.stand_ins.impossible_url import impossible_url
from img2shards.downloader.worker.stand_ins.inquiry import STAMP_SECONDS, Ask, ask_all, inquire
from img2shards.downloader.worker.stand_ins.known import KnownStandIns
from img2shards.downloader.worker.stand_ins.look_alikes import ENOUGH_COPIES, Reply, Tries
from img2shards.downloader.worker.stand_ins.repeats import ASKED, Origin, Suspect, spread
from img2shards.folder.stand_ins import host_of, origin_of
from img2shards.records import Outcome, Sample

_AGAIN_AT = 8
"""A picture is looked into again once it has come this many times as often."""
_MOST_NOTED = 2000
"""Hosts and pictures, which take about a kilobyte each."""


class StandInSearch:
    def __init__(self, known: KnownStandIns, ask: Ask) -> None:
        self._known, self._ask = known, ask
        self._origins: dict[str, Origin] = {}
        self._noted = 0
        self._controls: TTLCache[tuple[str, ...], asyncio.Task[None]] = TTLCache(
            _MOST_NOTED, STAMP_SECONDS, asyncio.get_running_loop().time
        )
        """The latest calls of `_collect_copies`, which the rows that wait share."""

    def note(self, url: str, picture: str, size: int, outcome: Outcome) -> Coroutine[Any, Any, None] | None:
        """Take note of a reply, and of what became of it. If that calls for any work, give it to be run."""
        sketch = outcome.picture.sketch if isinstance(outcome, Sample) else ""
        reply = Reply(url, picture, size, sketch)
        if not picture:
            return None
        if known := self._known.find(reply):  # It may have become known while it was being decoded.
            if not known.stamped_size or self._known.is_looked_at(reply):
                return None
            # In another format it has quite another size, which must be looked at too.
            return self._known.add(known._replace(picture=f"like {picture}", stamped_size=size))
        if self._noted > _MOST_NOTED:
            self._forget()
        if (origin := self._origins.get(name := origin_of(url))) is None:
            origin = self._origins[name] = Origin()
            self._noted += 1
        self._noted += picture not in origin.pictures
        suspects = origin.note(reply, outcome, next(self._known.alike(reply), None))
        if origin.is_asked or not any(map(origin.is_due, suspects)):
            return None
        origin.is_asked = True
        return self._inquire(origin)

    async def wait_for_next_try(self, url: str, tries: Tries) -> None:
        """Let the stamp move on. If it does not, an impossible address shows that meanwhile."""
        await asyncio.sleep(STAMP_SECONDS + random.random())  # So the tries do not all come in one burst.
        if tries.look_alikes:
            # A URL may name the format or the quality, so the address must be like those of the rows that share it.
            latest = tries.look_alikes[-1]
            key = origin_of(url), tries.format, latest.picture if tries.look_alikes.count(latest) > 1 else ""
            # One that is still in the cache began after the URL's last try, too.
            if (control := self._controls.get(key)) is None:
                control = self._controls[key] = asyncio.create_task(self._collect_copies(url))
            await control

    async def _collect_copies(self, url: str) -> None:
        """Get copies from impossible addresses, and from a URL of quite another picture if the host is busy."""
        replies = self._origins.get(origin_of(url), Origin()).some_replies()
        unlike = [each for each in replies if not self._known.find(each)][:1]
        others = [each.url for each in spread(replies, ASKED) if each.url != url] or [""]
        made = [impossible_url(url, others), impossible_url(url, others, one_word=True)]
        answers = await ask_all(self._ask, [*made, *(each.url for each in unlike)])
        copies = (each for each in answers if self._known.find(each) and not any(map(each.is_like, unlike)))
        self._known.look_alikes[host_of(url)].add_copies(copies)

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
            suspect.due_at, suspect.is_urgent = _AGAIN_AT * suspect.count, False
            suspect.replies = [each for each in suspect.replies if not self._known.find(each)]
            if not suspect.replies:
                del origin.suspects[suspect.name]
                continue
            finding = await inquire(origin, suspect, self._known, self._ask)
            if finding and await self._record(origin, suspect, *finding):
                for each in origin.suspects.values():
                    each.due_at = 0  # It may have confused the inquiries into the others.
            else:
                origin.fruitless += 1
        origin.is_asked = False

    async def _record(self, origin: Origin, suspect: Suspect, busy: bool, copies: list[Reply]) -> bool:
        """Record a stand-in as stamped if it has shown several states, and otherwise as one exact picture.

        Give False if nothing is new.
        """
        if self._known.find(first := copies[0]):
            return False
        states = {each.picture: each.sketches[0] for each in self._known.alike(first) if each.busy == busy}
        states |= {each.picture: each.sketch for each in copies}
        exact = origin.suspects.get(first.picture)
        if len(states) > 1 or (busy and not exact):
            records = [
                each._replace(picture=f"like {first.picture}", stored=suspect.stored_sketch, stamped_size=first.size)
                for each in suspect.records.values()
                if each.stored
            ]
        elif exact:
            records = list(exact.records.values())
            # Other states of a stamp may have come before.
            if alike := [each for each in origin.some_replies() if each.is_like(first) and not exact.is_in(each)]:
                origin.suspects[first.sketch] = replace(
                    exact, name=first.sketch, is_exact=False, replies=spread(alike, ASKED)
                )
        else:
            return False
        for record in records:
            await self._known.add(record._replace(busy=busy, sketches=tuple(states.values())[:ENOUGH_COPIES]))
        return bool(records)
