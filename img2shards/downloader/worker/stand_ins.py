"""Recognise the stand-in pictures that are known, and keep the folder's record of them."""

import asyncio
from collections import Counter
from collections.abc import Callable

from cachetools import TTLCache

from img2shards.fetch.body import Body
from img2shards.folder.folder import Folder
from img2shards.folder.stand_ins import StandIn, Trace, host_of, read_stand_ins, updating_stand_ins
from img2shards.images.identity import picture_id
from img2shards.records import Failure
from img2shards.storage.disk import storage_errors

_MOST_RECENT, _ADDRESS_SECONDS = 1024, 2.0
"""An address that gave a busy host's picture may soon give real ones again."""
_COMEBACK_SHARE, _COMEBACK_SECONDS = 0.05, 10.0
"""A few missing images appear a moment later, as when they are made on demand. More in so long are no chance."""

_BUSY = Failure("rate_limited", "The host kept giving the picture that it gives when it is busy")
MISSING = Failure("placeholder", "The host gave the picture that it gives for an address that does not exist")


class KnownStandIns:
    def __init__(self, folder: Folder, notify: Callable[[str], None]) -> None:
        self._folder, self._notify = folder, notify
        self._by_host: dict[str, dict[str, StandIn]] = {}
        self._only_busy: TTLCache[tuple[str, str], bool] = TTLCache(_MOST_RECENT, _ADDRESS_SECONDS)
        """Whether an address to which a host redirects has given nothing but its busy picture of late."""
        self._second_tries: TTLCache[str, Counter[str]] = TTLCache(_MOST_RECENT, _COMEBACK_SECONDS)
        """The pictures that each host's URLs have lately given after that for a missing image. "" is no new one."""

    def find(self, url: str, picture: str) -> StandIn | None:
        return self._by_host.get(host_of(url), {}).get(picture) if self._by_host else None

    def failure_for(self, url: str, target: str, body: Body | None) -> Failure | None:
        """What a known stand-in stands for, or a redirect to one. The scheduler treats a busy host's like a 429."""
        if not self._by_host or (host := host_of(url)) not in self._by_host:
            return None
        address = host, target.partition("?")[0]
        if body is None:
            return _BUSY if self._only_busy.get(address) else None
        if (known := self.find(url, picture_id(body.read()))) and known.busy:
            self._only_busy.setdefault(address, True)
            return _BUSY
        self._only_busy[address] = False
        return MISSING if known else None

    async def note_second_try(self, url: str, picture: str) -> None:
        """If some of the URLs that gave the picture for a missing image now give their own, the host was busy."""
        tries = self._second_tries.setdefault(host := host_of(url), Counter())
        tries[picture] += 1
        if len(tries.keys() - {""}) > max(1, _COMEBACK_SHARE * tries[""]):
            for each in [each for each in self._by_host[host].values() if not each.busy]:
                # With this trace, the rows that have failed with it are fetched again.
                await self.add(StandIn(host, each.picture, busy=True, trace=Trace.of(MISSING)))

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
        self._learn(stand_in)
        await asyncio.to_thread(record)
        cause = "when it is busy, so it is asked more slowly" if stand_in.busy else "for the images that it lacks"
        self._notify(f"{stand_in.host} gives a stand-in picture {cause}. No row will keep that picture.")

    def _learn(self, stand_in: StandIn) -> None:
        known = self._by_host.setdefault(stand_in.host, {})
        if stand_in.busy or stand_in.picture not in known:
            known[stand_in.picture] = stand_in
