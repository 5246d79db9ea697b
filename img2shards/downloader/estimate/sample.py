"""Draw rows from the whole of a list, in one pass and in bounded memory. Every row has the same chance."""

import math
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from img2shards.dataset.schema import without_views
from img2shards.fetch import urls
from img2shards.records import URL

_POOL_ROWS = 10_000


@dataclass(frozen=True)
class ListSample:
    list_rows: int
    rows: pa.Table
    """In random order."""
    hosts: list[str]
    """Of those rows, and empty for a row that asks no host."""
    host_shares: dict[str, float]
    """Of the list, the largest first."""


def _draw_pool(chunks: Iterable[pa.Table], least: int, chance: random.Random) -> tuple[pa.Table | None, int]:
    """Between about `least` rows and twice as many, or all, and the list's length, which is not known beforehand."""
    parts: list[pa.Table] = []
    rate, upcoming, total, held = 1.0, 0, 0, 0

    def gap() -> int:
        return 0 if rate == 1 else int(math.log(1 - chance.random()) / math.log1p(-rate))

    for chunk in chunks:
        picked = []
        while upcoming < chunk.num_rows:
            picked.append(upcoming)
            upcoming += 1 + gap()
        upcoming, total, held = upcoming - chunk.num_rows, total + chunk.num_rows, held + len(picked)
        if picked:
            parts.append(chunk.cast(without_views(chunk.schema)).take(picked))
        while held > 2 * least:
            kept = [index for index in range(held) if chance.random() < 0.5]
            parts, held, rate = [pa.concat_tables(parts).take(kept)], len(kept), rate / 2
            upcoming = gap()
    return pa.concat_tables(parts) if parts else None, total


def draw_sample(chunks: Iterable[pa.Table], size: int, seed: int) -> ListSample | None:
    """None for a list with no rows."""
    chance = random.Random(seed)
    pool, total = _draw_pool(chunks, max(_POOL_ROWS, 2 * size), chance)
    if pool is None:
        return None
    listed = [url or "" for url in pool[URL].to_pylist()]
    hosts = [target.site.host if (target := urls.parse(url)) else "" for url in listed]
    # Links die by host, and images of one host are alike. One row from each stretch of the sorted pool gives every
    # host its due share, which plain chance would not.
    ordered = sorted(range(len(listed)), key=lambda index: (hosts[index], listed[index]))
    size = min(size, len(ordered))
    edges = [stretch * len(ordered) // size for stretch in range(size + 1)]
    picked = [ordered[chance.randrange(edges[stretch], edges[stretch + 1])] for stretch in range(size)]
    chance.shuffle(picked)
    shares = {host: count / len(hosts) for host, count in Counter(hosts).most_common() if host}
    return ListSample(total, pool.take(picked), [hosts[index] for index in picked], shares)
