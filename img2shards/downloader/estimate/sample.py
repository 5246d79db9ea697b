"""Draw rows from the whole of a list, in one pass and in bounded memory. Every row has the same chance."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable

import pyarrow as pa

from img2shards.dataset.schema import without_views
from img2shards.errors import ListError
from img2shards.fetch import urls
from img2shards.records import URL


def _thin_out(chunks: Iterable[pa.Table], least: int, chance: random.Random) -> tuple[pa.Table, int]:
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
    return pa.concat_tables(parts), total


class RowPool:
    """Holds at least about `least` of a list's rows, from which samples are drawn. No row is drawn twice."""

    def __init__(self, chunks: Iterable[pa.Table], least: int, seed: int) -> None:
        self._chance = random.Random(seed)
        chunks = filter(len, chunks)
        if (first := next(chunks, None)) is None:
            raise ListError("The list has no rows, so there is nothing to estimate.")
        self.first = first
        """The list's first rows. As in its download, they decide what may be requested and who gets a header."""
        self.rows, self.list_rows = _thin_out(itertools.chain([first], chunks), least, self._chance)
        listed = [url or "" for url in self.rows[URL].to_pylist()]
        self._hosts = [target.site.host if (target := urls.parse(url)) else "" for url in listed]
        self.left = sorted(range(len(listed)), key=lambda index: (self._hosts[index], listed[index]))
        self.drawn_hosts: list[str] = []
        """Of each row drawn so far, and empty for a row that asks no host."""

    def host_shares(self) -> dict[str, float]:
        """Of the list, the largest first."""
        return {host: count / len(self._hosts) for host, count in Counter(self._hosts).most_common() if host}

    def draw(self, size: int) -> pa.Table:
        """So many rows, of those that are left, in random order."""
        # Links die by host, and images of one host are alike. One row from each stretch of the sorted pool gives every
        # host its due share, which plain chance would not.
        edges = [stretch * len(self.left) // size for stretch in range(size + 1)]
        picked = [self.left[self._chance.randrange(*stretch)] for stretch in itertools.pairwise(edges)]
        self._chance.shuffle(picked)
        self.left = list(itertools.filterfalse(set(picked).__contains__, self.left))
        self.drawn_hosts += (self._hosts[index] for index in picked)
        return self.rows.take(picked)
