"""Drive a Fetcher as a worker does."""

import asyncio
import importlib.util
import time
from collections.abc import Callable, Iterable

from img2shards.fetch.body import Body
from img2shards.fetch.fetcher import Fetcher
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

BODY = bytes(range(256)) * 20


class Driver:
    """An async context manager. Outcomes are kept by the order of submission."""

    def __init__(self, *, release=True, shared_dir=None, reserved_files=48, check_start=None, workers=1, **options):
        self.outcomes: dict[int, bytes | Failure] = {}
        self.notices: list[str] = []
        self.unreleased: list[Body] = []
        self.appetites = 0
        self.submitted = 0
        self.releasing = release
        named = {"shared_dir": shared_dir, "reserved_files": reserved_files, "check_start": check_start}
        self._settings = FetchOptions(**{"public_only": False, **options}), named | {"workers": workers}

    async def __aenter__(self):
        options, named = self._settings
        self.fetcher = Fetcher(
            options, deliver=self._deliver, notify=self.notices.append, changed=self._changed, **named
        )
        self.task = asyncio.create_task(self.fetcher.run())
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *error):
        self.task.cancel()
        await asyncio.wait([self.task])
        if not self.task.cancelled() and error[0] is None:
            self.task.result()

    @property
    def hungry(self):
        return self.fetcher.scheduler.wants_rows(time.monotonic())

    @property
    def long_wait(self):
        return self.fetcher.scheduler.long_wait(time.monotonic())

    def submit(self, urls: Iterable[str]) -> range:
        first = self.submitted
        for url in urls:
            self.fetcher.submit(url, self.submitted)
            self.submitted += 1
        return range(first, self.submitted)

    async def until(self, condition: Callable[[], object]) -> None:
        async with asyncio.timeout(90):
            while not condition():
                if self.task.done():
                    self.task.result()
                await asyncio.sleep(0.005)

    async def collect(self, tickets: range) -> list[bytes | Failure]:
        await self.until(lambda: all(ticket in self.outcomes for ticket in reversed(tickets)))
        return [self.outcomes[ticket] for ticket in tickets]

    async def fetch(self, urls: Iterable[str]) -> list[bytes | Failure]:
        return await self.collect(self.submit(urls))

    def _deliver(self, ticket, outcome):
        assert ticket not in self.outcomes
        self.outcomes[ticket] = outcome.read() if isinstance(outcome, Body) else outcome
        if isinstance(outcome, Body):
            self.unreleased.append(outcome)
        if self.releasing:
            self.release()

    def release(self):
        while self.unreleased:
            self.fetcher.release(self.unreleased.pop())

    def _changed(self):
        self.appetites += self.submitted and self.hungry


def run(coroutine, *, plain=False):
    factory = None
    if not plain and importlib.util.find_spec("uvloop"):
        factory = importlib.import_module("uvloop").new_event_loop
    with asyncio.Runner(loop_factory=factory) as runner:
        return runner.run(coroutine)


def fetch(urls: Iterable[str], *, plain=False, **options) -> list[bytes | Failure]:
    async def main():
        async with Driver(**options) as driver:
            return await driver.fetch(urls)

    return run(main(), plain=plain)


def reasons(outcomes: Iterable[bytes | Failure]) -> list[str]:
    return [outcome.reason if isinstance(outcome, Failure) else "ok" for outcome in outcomes]
