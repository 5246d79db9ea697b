"""Recognise the stand-in pictures that are known, and keep the folder's record of them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from cachetools import TTLCache

from img2shards.downloader.worker.look_alikes import LookAlikes
from img2shards.fetch.body import Body
from img2shards.folder.folder import Folder
from img2shards.folder.stand_ins import StandIn, Trace, host_of, read_stand_ins, updating_stand_ins
from img2shards.images.decoding.sketch import fits
from img2shards.images.identity import picture_id
from img2shards.records import Failure
from img2shards.storage.disk import storage_errors

_MOST_RECENT, _ADDRESS_SECONDS = 1024, 2.0
"""An address that gave a busy host's picture may soon give real ones again."""
_COMEBACK_SHARE, _COMEBACK_SECONDS = 0.05, 10.0
"""A few missing images appear a moment later, as when they are made on demand. More in so long are no chance."""

_STAMP_BYTES, _STAMP_SHARE = 200, 0.25
"""A stamp is taken to change its file's size by no more than the sum of these."""

_BUSY = Failure("rate_limited", "The host kept giving the picture that it gives when it is busy", False, "placeholder")
MISSING = Failure("placeholder", "The host gave the picture that it gives for an address that does not exist")
UNSURE = Failure("placeholder", "The picture looks like a stand-in")
"""No row ends with it. Its URL must be asked for again."""


class Reply(NamedTuple):
    """What a URL gave."""

    url: str
    picture: str = ""
    """Its `picture_id`, which is empty if it gave none."""
    size: int = 0
    sketch: str = ""


class KnownStandIns:
    """`make_sketch` decodes the body that a URL gave."""

    def __init__(
        self, folder: Folder, notify: Callable[[str], None], make_sketch: Callable[[str, Body], Awaitable[str]]
    ) -> None:
        self._folder, self._notify, self._make_sketch = folder, notify, make_sketch
        self._look_alikes = LookAlikes()
        self._by_host: dict[str, dict[str, StandIn]] = {}
        self._only_busy: TTLCache[tuple[str, str], bool] = TTLCache(_MOST_RECENT, _ADDRESS_SECONDS)
        """Whether an address to which a host redirects has given nothing but its busy picture of late."""
        self._second_tries: TTLCache[str, Counter[str]] = TTLCache(_MOST_RECENT, _COMEBACK_SECONDS)
        """The pictures that each host's URLs have lately given after that for a missing image. "" is no new one."""

    def find(self, reply: Reply) -> StandIn | None:
        if not (known := self._by_host and self._by_host.get(host_of(reply.url))):
            return None
        stamped = (each for each in known.values() if each.stamped_size and fits(each.picture, reply.sketch))
        return known.get(reply.picture) or next(stamped, None)

    async def failure_for(self, url: str, target: str, body: Body | None) -> Failure | None:
        """What a known stand-in stands for, or a redirect to one. The scheduler treats a busy host's like a 429."""
        if not self._by_host or (host := host_of(url)) not in self._by_host:
            return None
        address = host, target.partition("?")[0]
        if body is None:
            return _BUSY if self._only_busy.get(address) else None
        if (failure := await self._recognise(host, url, body)) is _BUSY:
            self._only_busy.setdefault(address, True)  # Not renewed, so that the address is looked at again.
        else:
            self._only_busy[address] = False
        return failure

    async def _recognise(self, host: str, url: str, body: Body) -> Failure | None:
        reply = Reply(url, picture_id(body.read()))
        if not self.find(reply) and self._may_have_stamp(host, body.size):
            reply = reply._replace(sketch=await self._make_sketch(url, body))
        if (known := self.find(reply)) is None:
            return None
        verdict = self._look_alikes.judge(known, url, reply.picture, reply.sketch) if known.stamped_size else "stand-in"
        return {"own": None, "unsure": UNSURE, "stand-in": _BUSY if known.busy else MISSING}[verdict]

    def _may_have_stamp(self, host: str, size: int) -> bool:
        sizes = filter(None, (each.stamped_size for each in self._by_host[host].values()))
        return any(abs(size - each) < _STAMP_BYTES + _STAMP_SHARE * each for each in sizes)

    async def note_second_try(self, url: str, picture: str, size: int) -> None:
        """If some of the URLs that gave the picture for a missing image now give their own, the host was busy."""
        tries = self._second_tries.setdefault(host := host_of(url), Counter())
        tries["" if self._may_have_stamp(host, size) else picture] += 1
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
