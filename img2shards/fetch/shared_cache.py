"""A cache whose missing values are made once, however many tasks ask for them at the same time."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import TLRUCache

T = TypeVar("T")


class SharedCache(Generic[T]):
    """`seconds` says how long a value is kept, which may be 0. `size` says how much of `capacity` it takes."""

    def __init__(self, capacity: int, seconds: Callable[[T], float], size: Callable[[T], int] | None = None) -> None:
        self.kept: TLRUCache[Hashable, T] = TLRUCache(capacity, lambda _, new, now: now + seconds(new), getsizeof=size)
        self.making: dict[Hashable, asyncio.Future[T]] = {}

    async def get(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        """`make` may raise only for a fault of the run, which ends the tasks that wait for it too."""
        if (value := self.kept.get(key)) is not None:
            return value
        if key in self.making:
            return await asyncio.shield(self.making[key])
        self.making[key] = asyncio.get_running_loop().create_future()
        value = self.kept[key] = await make()
        self.making.pop(key).set_result(value)
        return value
