"""Recognise the stand-in pictures that are known, and keep the folder's record of them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from cachetools import TTLCache

from img2shards.downloader.worker.stand_ins.look_alikes import LookAlikes, Reply, Tries
from img2shards.fetch.body import Body
from img2shards.folder.folder import Folder
from img2shards.folder.stand_ins import StandIn, Trace, host_of, read_stand_ins, updating_stand_ins
from img2shards.images.decoding.signatures import identify
from img2shards.images.decoding.sketch import are_alike
from img2shards.images.identity import picture_id
from img2shards.records import Failure
from img2shards.storage.disk import storage_errors

_MOST_RECENT, _ADDRESS_SECONDS = 1024, 2.0
"""An address that gave a busy host's picture may soon give real ones again."""
_COMEBACK_SHARE, _COMEBACK_SECONDS = 0.05, 10.0
"""A few missing images appear a moment later, as when they are made on demand. More in so long are no chance."""

_STAMP_GROWTH = 2
"""A stamp is taken to change its file's size by less than this factor. Other replies are not decoded twice."""

_BUSY = Failure("rate_limited", "The host kept giving the picture that it gives when it is busy", False, "placeholder")
MISSING = Failure("placeholder", "The host gave the picture that it gives for an address that does not exist")
UNSURE = Failure("placeholder", "The picture looks like a stand-in")
"""No row ends with it. Its URL must be asked for again."""


def needs_another_try(tries: Tries, result: Body | Failure) -> bool:
    """An image may appear a moment later, so the picture for missing ones must come twice."""
    is_first = result is MISSING and not tries.was_missing
    tries.was_missing |= is_first
    return is_first or result is UNSURE


class KnownStandIns:
    """`make_sketch` decodes the body that a URL gave."""

    def __init__(
        self, folder: Folder, notify: Callable[[str], None], make_sketch: Callable[[str, Body], Awaitable[str]]
    ) -> None:
        self._folder, self._notify, self._make_sketch = folder, notify, make_sketch
        self.look_alikes = defaultdict[str, LookAlikes](LookAlikes)
        """By host."""
        self._by_host: dict[str, dict[str, StandIn]] = {}
        clock = asyncio.get_running_loop().time
        self._only_busy: TTLCache[tuple[str, str], bool] = TTLCache(_MOST_RECENT, _ADDRESS_SECONDS, clock)
        """Whether an address to which a host redirects has given nothing but its busy picture of late."""
        self._second_tries: TTLCache[str, Counter[str]] = TTLCache(_MOST_RECENT, _COMEBACK_SECONDS, clock)
        """The pictures that each host's URLs have lately given after that for a missing image. "" is no new one."""

    def any_at(self, url: str) -> bool:
        return bool(self._of(url))

    def _of(self, url: str) -> dict[str, StandIn]:
        return self._by_host.get(host_of(url), {}) if self._by_host else {}

    def alike(self, reply: Reply) -> Iterator[StandIn]:
        return (each for each in self._of(reply.url).values() if are_alike(each.sketches[0], reply.sketch))

    def find(self, reply: Reply) -> StandIn | None:
        """The stand-in that it is or, if that has a stamp, that it may be."""
        stamped = (each for each in self.alike(reply) if each.stamped_size)
        return self._of(reply.url).get(reply.picture) or next(stamped, None)

    def is_looked_at(self, reply: Reply) -> bool:
        """Whether it has about the size of a stand-in with a stamp."""
        sizes = (each.stamped_size for each in self._of(reply.url).values())
        return any(each / _STAMP_GROWTH < reply.size < each * _STAMP_GROWTH for each in sizes)

    async def failure_for(self, url: str, target: str, body: Body | None, tries: Tries | None) -> Failure | None:
        """What a known stand-in stands for, or a redirect to one. The scheduler treats a busy host's like a 429.

        An inquiry has no `tries`. It is shown every picture but a certain refusal.
        """
        address = host_of(url), target.partition("?")[0]
        if body is None:
            return _BUSY if self._only_busy.get(address) else None
        reply = Reply(url, picture_id(body.read()), body.size)
        if tries:
            failure = await self._judge(reply, body, tries)
        else:
            failure = _BUSY if (known := self.find(reply)) and known.busy else None
        if failure is _BUSY:
            self._only_busy.setdefault(address, True)  # Not renewed, so that the address is looked at again.
        else:
            self._only_busy[address] = False
        return failure

    async def _judge(self, reply: Reply, body: Body, tries: Tries) -> Failure | None:
        if known := self.find(reply):
            return _BUSY if known.busy else MISSING
        look_alikes = self.look_alikes[host_of(reply.url)]
        if tries.look_alikes or self.is_looked_at(reply):
            reply = replace(reply, sketch=await self._make_sketch(reply.url, body))
        if (known := self.find(reply)) is None:
            look_alikes.note_displaced([each for each in tries.look_alikes if not each.is_like(reply)])
            tries.look_alikes = []
            return None
        verdict, tries.format = look_alikes.judge(known, reply, tries), identify(body.read())
        return {"own": None, "unsure": UNSURE, "stand-in": _BUSY if known.busy else MISSING}[verdict]

    async def note_second_try(self, url: str, picture: str) -> None:
        """If some of the URLs that gave the picture for a missing image now give their own, the host was busy."""
        tries = self._second_tries.setdefault(host := host_of(url), Counter())
        tries[picture] += 1
        # One that several URLs give is no URL's own. It may be the stand-in with a later stamp.
        if sum(urls == 1 for each, urls in tries.items() if each) > max(1, _COMEBACK_SHARE * tries[""]):
            for each in [each for each in self._by_host[host].values() if not each.busy]:
                # With this trace, the rows that have failed with it are fetched again.
                await self.add(each._replace(busy=True, trace=Trace.of(MISSING), stored=""))

    async def refresh(self) -> None:
        """Other workers, and earlier runs, have found some too."""
        with storage_errors(self._folder.name):
            for each in (await asyncio.to_thread(read_stand_ins, self._folder)).found:
                self._learn(each)

    async def add(self, stand_in: StandIn) -> None:
        def record() -> None:
            with storage_errors(self._folder.name), updating_stand_ins(self._folder) as record:
                record.found += {stand_in}.difference(record.found)

        if not (stand_in.busy or stand_in.stored):  # Its rows have failed rightly, and need no second look.
            stand_in = stand_in._replace(trace=Trace(""))
        is_news = all(each.busy != stand_in.busy for each in self._by_host.get(stand_in.host, {}).values())
        self._learn(stand_in)
        await asyncio.to_thread(record)
        cause = "when it is busy, so it is asked more slowly" if stand_in.busy else "for the images that it lacks"
        if is_news:
            self._notify(f"{stand_in.host} gives a stand-in picture {cause}. No row will keep that picture.")

    def _learn(self, stand_in: StandIn) -> None:
        known = self._by_host.setdefault(stand_in.host, {})
        if stand_in.busy or stand_in.picture not in known:
            known[stand_in.picture] = stand_in
