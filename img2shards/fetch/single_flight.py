"""Let tasks that need the same thing at the same time share one call."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class SingleFlight(Generic[T]):
    """The first task makes the call. It may fail only by a fault of the run, which ends the waiting tasks too."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Future[T]] = {}

    async def call(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        if running := self._running.get(key):
            return await asyncio.shield(running)
        running = self._running[key] = asyncio.get_running_loop().create_future()
        try:
            running.set_result(await work())
        finally:
            del self._running[key]
        return running.result()
