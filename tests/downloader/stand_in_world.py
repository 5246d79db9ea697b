"""A host with a stand-in and a worker that downloads from it, on a clock of their own.

The pictures, the scheduler and the search for stand-ins are real. Seeded delays put requests, replies and decoding in
any order, as a busy machine does.
"""

import asyncio
import functools
import io
import random
import selectors
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

from PIL import Image, ImageDraw, ImageFont

from img2shards.downloader.worker.stand_ins.known import KnownStandIns, needs_another_try
from img2shards.downloader.worker.stand_ins.look_alikes import Reply, Tries
from img2shards.downloader.worker.stand_ins.search import StandInSearch
from img2shards.fetch.scheduling.scheduler import Scheduler
from img2shards.fetch.shared_state import SharedState
from img2shards.folder.folder import Folder
from img2shards.folder.stand_ins import Trace, read_stand_ins
from img2shards.images import identity
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure, Picture, Sample
from tests.running import picture

sketch_of, picture_id = functools.cache(identity.sketch_of), functools.cache(identity.picture_id)
photo, font = functools.cache(picture), functools.cache(ImageFont.load_default)


@functools.cache
def card(headline, stamp="", top=170, quality=75):
    image, buffer = Image.new("RGB", (300, 200), "lavender"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((100, 20, 200, 120), "gray")
    ImageDraw.Draw(image).text((5, top), stamp, "black", font(12))
    ImageDraw.Draw(image).text((5, 128), headline, "black", font(16))
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


@dataclass(frozen=True)
class Site:
    stands_for: str
    """Either "missing" or "busy"."""
    stamp: str
    """What it changes with: "request", "round", "second", "minute" or "never"."""
    real: str
    """Its real pictures are "photos", or "cards" of the stand-in's template. These may also be "stamped", come "with a
    clock", differ from the stand-in only "under the stamp", and then be "encoded anew" for each request."""
    moves: bool = False
    urls_per_picture: int = 1
    has_photos: bool = True
    """Every other real picture is a photo."""
    rows: int = 120


class World:
    def __init__(self, site, seed, folder):
        self.site, self.chance, self.folder = site, random.Random(seed), Folder(str(folder))
        self.missing = set(range(0, site.rows, self.chance.choice((4, 10)))) if site.stands_for == "missing" else set()
        self.stalls, self.epoch = self.chance.choice((0, 0.01, 0.1)), self.chance.uniform(0, 600)
        self.options = FetchOptions(thread_count=self.chance.choice((1, None) if self.missing else (16, None)))
        self.urls = [f"http://host/photos/{number}.jpg" for number in range(site.rows)]
        self.asked, self.shown, self.stand_ins, self.serving, self.outcomes = Counter(), Counter(), set(), 0, {}

    def run(self):
        """Give what became of each row: "own", "stand-in" or a reason."""
        (self.folder.work / "tmp").mkdir(parents=True)
        with (
            asyncio.Runner(loop_factory=_SimulatedLoop) as runner,
            patch.object(asyncio, "to_thread", lambda call, *arguments: asyncio.sleep(0, call(*arguments))),
            patch.object(identity, "sketch_of", sketch_of),
            patch.multiple(random, random=self.chance.random, choice=self.chance.choice, choices=self.chance.choices),
        ):
            self.seconds = runner.run(asyncio.wait_for(self._download(), 3600))
        return [
            each.reason if isinstance(each, Failure) else "stand-in" if each.picture.data in self.stand_ins else "own"
            for each in map(self.outcomes.get, self.urls)
        ]

    def right_results(self):
        return ["placeholder" if number in self.missing else "own" for number in range(self.site.rows)]

    async def _download(self):
        """As at the end of a run, a new worker corrects the rows that came before a stand-in was known."""
        began, corrected = _now(), 0
        await _Worker(self).complete(self.urls)
        while len(found := read_stand_ins(self.folder).found) > corrected:
            corrected = len(found)
            await _Worker(self).complete([])
        return _now() - began

    async def delay(self):
        await asyncio.sleep(self.chance.uniform(0, 2 if self.chance.random() < self.stalls else 0.01))

    async def get(self, url):
        """None is a 404."""
        await self.delay()
        self.asked[url] += 1
        if self.site.stands_for == "busy" and self.serving >= 3:
            body = self._stand_in()
        else:
            self.serving += 1
            await asyncio.sleep(0.03)
            self.serving -= 1
            if url in self.urls and (number := self.urls.index(url)) not in self.missing:
                body = self._real(number // self.site.urls_per_picture)
            else:
                body = self._stand_in() if self.missing else None
        await self.delay()
        return body

    def _stand_in(self):
        state = {
            "request": self.asked.total() * 7919,
            "round": max(self.asked.values()) * 7919,
            "second": 1_700_000_000 + int(self.epoch + _now()),
            "minute": 28_000_000 + int((self.epoch + _now()) / 60),
            "never": 0,
        }[self.site.stamp]
        self.stand_ins.add(body := card("Sorry", f"Request {state}", state * 71 % 185 if self.site.moves else 170))
        return body

    def _real(self, number):
        if self.site.real == "photos" or (self.site.has_photos and number % 2):
            return photo(number)
        self.shown[number] += 1
        words = "".join(random.Random(number).choices("0123456789abcdef", k=24))
        stamps = {"cards": "", "stamped": self.shown[number] * 7919, "with a clock": int(_now())}
        if self.site.real in stamps:
            return card(words, str(stamps[self.site.real]))
        return card("Sorry", words, quality=self.chance.randrange(70, 90) if self.site.real == "encoded anew" else 75)


class _Worker:
    """It does what `RowFlow` and `Fetcher` do, and is the scheduler's driver."""

    def __init__(self, world):
        self._world, self._checked, self._inquiring = world, set(), []
        self._known = KnownStandIns(world.folder, self.notify, self._make_sketch)
        self._search = StandInSearch(self._known, self._inquire)
        self._peers, self._tasks = SharedState(1, None, None), asyncio.TaskGroup()
        self._scheduler = Scheduler(world.options, self, self._peers, world.chance)

    async def complete(self, urls):
        with self._peers.resources:
            async with self._tasks:
                ticking = self._tasks.create_task(self._keep_ticking())
                await self._known.refresh()
                while urls := urls or self._got_stand_ins():
                    await asyncio.gather(*map(self._fetch_row, urls))
                    await asyncio.gather(*self._inquiring)
                    urls = []
                ticking.cancel()

    def _got_stand_ins(self):
        world = self._world
        outcomes = [world.outcomes[url] for url in world.urls]
        found = read_stand_ins(world.folder).among(
            zip(world.urls, map(Trace.of, outcomes), strict=True),
            lambda places: [outcomes[at].picture.data for at in places],
        )
        self._checked.update(urls := sorted({world.urls[at] for at in found} - self._checked))
        return urls

    async def _fetch_row(self, url):
        tries = Tries()
        result = await self._fetch(url, tries)
        while needs_another_try(tries, result):
            await self._search.wait_for_next_try(url, tries)
            result = await self._fetch(url, tries, first=True)
        name = "" if isinstance(result, Failure) else picture_id(result)
        if tries.was_missing:
            await self._known.note_second_try(url, name)
        if name:
            self._checked.update([url] if tries.look_alikes else [])
            await self._world.delay()
            size, body = Image.open(io.BytesIO(result)).size, result
            result = Sample(Picture(body, "jpg", *size, *size, sketch=sketch_of(body)), name)
            if inquiry := self._search.note(url, name, len(body), result):
                self._inquiring.append(self._tasks.create_task(inquiry))
        self._world.outcomes[url] = result

    async def _inquire(self, url):
        if isinstance(body := await self._fetch(url, None, first=True, is_inquiry=True), Failure):
            return Reply(url)
        return Reply(url, picture_id(body), len(body), sketch_of(body))

    async def _make_sketch(self, url, body):
        await self._world.delay()
        return sketch_of(body.read())

    async def _fetch(self, url, tries, **options):
        self._scheduler.queue.add(url, (result := asyncio.Future(), tries), **options)
        asyncio.get_running_loop().call_soon(self._start_rows)
        return await result

    def _start_rows(self):
        while self._scheduler.start_rows(_now()):
            pass

    async def _keep_ticking(self):
        while True:
            self._scheduler.tick(_now())
            self._start_rows()
            await asyncio.sleep(0.1)

    async def _request(self, row, attempt):
        attempt.connected = True
        body, (result, tries) = await self._world.get(row.url), row.ticket or (asyncio.Future(), Tries())
        attempt.status, attempt.replied, attempt.received = 200 if body else 404, _now(), len(body or b"")
        failure = None if body else Failure("http_404", "")
        if body and self._known.any_at(row.url):
            reply = SimpleNamespace(read=lambda: body, size=len(body))
            failure = await self._known.failure_for(row.url, row.url, reply, tries)
        self._scheduler.finished(attempt, failure, _now())
        if failure is None:
            result.set_result(body)
        self._start_rows()

    def route(self, row):
        return "host"

    def room(self, in_flight):
        return 1000, "memory"

    def start(self, row, host, attempt):
        self._tasks.create_task(self._request(row, attempt))

    def fail(self, row, failure):
        row.ticket[0].set_result(failure)

    def notify(self, text):
        pass


def _now():
    return asyncio.get_running_loop().time()


class _SimulatedLoop(asyncio.SelectorEventLoop):
    """It skips ahead wherever it would wait."""

    def __init__(self):
        self._now, selector = 1000.0, selectors.DefaultSelector()
        selector.select = self._skip
        super().__init__(selector)

    def time(self):
        return self._now

    def _skip(self, seconds):
        self._now += seconds
        return []
