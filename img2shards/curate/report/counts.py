"""Count hosts, sizes and repeated hashes, a shard's metadata at a time."""

import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa

from img2shards.dataset.read.entries import computed_hash
from img2shards.folder.img2dataset.error_messages import reason_for_message
from img2shards.records import HASH_NAMES, URL

_SIZE_COLUMNS = ("original_width", "original_height")
COLUMNS = (URL, "key", "status", "reason", "error_message", *_SIZE_COLUMNS, *HASH_NAMES)

SIDE_EDGES = (64, 128, 192, 256, 384, 512, 768, 1024, 2048)
SIDE_LABELS = ("<64", *map(str, SIDE_EDGES[:-1]), "2048+")
# Each bin lies around a common shape, so that rounding does not split that shape between two.
RATIO_EDGES = (1 / 2.4, 1 / 1.63, 1 / 1.41, 1 / 1.15, 1.15, 1.41, 1.63, 2.4)
RATIO_LABELS = ("taller", "9:16", "2:3", "3:4", "1:1", "4:3", "3:2", "16:9", "wider")


@dataclass(frozen=True)
class FailingHost:
    name: str
    rows: int
    failed: int
    reason: str
    """The commonest."""


def _host_of(url: object) -> str:
    try:
        return urlsplit(str(url or "").strip()).hostname or "(no host)"
    except ValueError:
        return "(no host)"


class RowCounts:
    """Counts of the rows that the report has read, by host, size, shape and hash."""

    def __init__(self) -> None:
        self.rows = 0
        self.hash_name: str | None = None
        self.sides = [0] * len(SIDE_LABELS)
        self.ratios = [0] * len(RATIO_LABELS)
        self.repeats = Counter[str]()
        """By hash, the copies after the first."""
        self.examples: dict[str, tuple[int, int]] = {}
        """By hash, the shard of one copy and its position among the samples there."""
        self._host_rows = Counter[str]()
        self._host_reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._seen: set[int] = set()

    def add(self, shard: int, table: pa.Table) -> None:
        hash_name = computed_hash(table.column_names)
        self.hash_name = self.hash_name or hash_name
        self.rows += table.num_rows
        index = 0
        for batch in table.to_batches(1024):
            for row in batch.to_pylist():
                host = _host_of(row.get(URL))
                self._host_rows[host] += 1
                if row.get("status") == "success":
                    self._add_sample(row, row.get(hash_name), (shard, index))
                    index += 1
                else:
                    reason = row.get("reason") or reason_for_message(row.get("error_message") or "")
                    self._host_reasons[host][reason] += 1

    def worst_hosts(self, most: int) -> list[FailingHost]:
        ranked = sorted(self._host_reasons.items(), key=lambda item: (-item[1].total(), item[0]))
        return [
            FailingHost(name, self._host_rows[name], reasons.total(), reasons.most_common(1)[0][0])
            for name, reasons in ranked[:most]
        ]

    def _add_sample(self, row: dict[str, Any], digest: str | None, position: tuple[int, int]) -> None:
        width, height = (row.get(name) for name in _SIZE_COLUMNS)
        if width and height:
            self.sides[bisect.bisect_right(SIDE_EDGES, min(width, height))] += 1
            self.ratios[bisect.bisect_right(RATIO_EDGES, width / height)] += 1
        if digest and hash(digest) in self._seen:
            self.repeats[digest] += 1
            self.examples.setdefault(digest, position)
        self._seen.add(hash(digest))
