"""What each section of the report shows."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from img2shards.curate.report.contents import NUMBERS, Contents, Example
from img2shards.curate.selection.pictures import Pictures
from img2shards.curate.selection.samples import SampleTable, Sources
from img2shards.dataset.provenance import DROPPED_SCHEMA, Provenance, read_record
from img2shards.dataset.query.samples import Stream
from img2shards.errors import DamageError
from img2shards.folder.takedowns import read_takedowns
from img2shards.options.job import RunOptions

# img2dataset records no offsets, so a look into one of its tars reads up to all of it.
_MOST_SCANNED = 8
_MOST_EXAMPLES, _MOST_LINES, _MOST_REPEATS, _BINS = 12, 12, 8, 30
_PERCENTILES = (0, 1, 5, 25, 50, 95, 100)

_SIDES = {
    "0": 0,
    "64": 64,
    "128": 128,
    "192": 192,
    "256": 256,
    "384": 384,
    "512": 512,
    "768": 768,
    "1k": 1024,
    "2k": 2048,
}
# Each bin lies around a common shape, so that rounding does not split that shape between two.
_RATIOS = {"tall": 0, "9:16": 1 / 2.4, "2:3": 1 / 1.63, "3:4": 1 / 1.41, "1:1": 1 / 1.15}
_RATIOS |= {"4:3": 1.15, "3:2": 1.41, "16:9": 1.63, "wide": 2.4}
_WORDS = {str(count): count for count in (0, 1, 2, 4, 7, 10, 15, 25, 50, 100)}


class Findings:
    """Each public method answers one section of the page, by SQL on the table `shown`."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._example = contents, contents.example
        self._database, self._options = contents.database, contents.options
        [self.rows] = self._one("SELECT (SELECT count(*) FROM counted) + (SELECT count(*) FROM failures)")
        self.shown, self.measured = self._one("SELECT count(*), count(entropy) FROM shown")

    def _all(self, query: str) -> list[Any]:
        return self._database.sql(query).fetchall()

    def _one(self, query: str) -> Any:
        return self._all(query)[0]

    def _drawn(self, condition: str, label: str = "''", most: int = _MOST_EXAMPLES) -> list[Example]:
        order = f"hash(_place, _position, {self._options.seed})"
        query = f"SELECT _place, _position, {label} FROM shown WHERE {condition} ORDER BY {order} LIMIT {most}"
        return list(itertools.starmap(self._example, self._all(query)))

    def _histogram(self, value: str, starts: Mapping[str, float]) -> dict[str, int]:
        values = np.asarray(
            self._database.sql(f"SELECT ({value})::DOUBLE AS v FROM shown WHERE isfinite(v)").to_arrow_table()[0]
        )
        return dict(zip(starts, np.histogram(values, [*starts.values(), np.inf])[0].tolist(), strict=True))

    def samples(self) -> list[Example]:
        order = f"hash(_place, {self._options.seed})"
        few = f"_place IN (SELECT _place FROM shown GROUP BY 1 ORDER BY {order} LIMIT {_MOST_SCANNED})"
        return self._drawn(few if self._contents.scans else "true", "_class", self._options.samples)

    def sides(self) -> dict[str, int]:
        return self._histogram("least(original_width, original_height)", _SIDES)

    def ratios(self) -> dict[str, int]:
        return self._histogram("original_width / original_height", _RATIOS)

    def caption_lengths(self) -> dict[str, int]:
        """Empty where no sample has a caption."""
        words = self._histogram(r"len(regexp_extract_all(coalesce(caption::TEXT, ''), '\S+'))", _WORDS)
        return words if words["0"] < self.shown else {}

    def repeated_captions(self) -> list[tuple[str, int]]:
        return self._all(
            "SELECT caption::TEXT AS text, count(*) AS n FROM shown WHERE trim(text) != '' GROUP BY text HAVING n > 1 "
            f"ORDER BY n DESC, text LIMIT {_MOST_REPEATS}"
        )

    def classes(self) -> list[tuple[str | None, int, dict[str, int] | None]]:
        """Each class with its samples, also by split, and the largest first."""
        found = self._all("SELECT _class, count(*) AS n, histogram(_split) FROM shown GROUP BY 1 ORDER BY n DESC, 1")
        return found if any(name is not None for name, _, _ in found) else []

    def failing_hosts(self) -> list[tuple[str, int, int, str]]:
        """Each host with its failed rows, all its rows, and its commonest reason."""
        return self._all(
            "SELECT coalesce(host, '(no host)'), failed, failed + coalesce(saved, 0), reason "
            "FROM (SELECT host, count(*) AS failed, mode(reason) AS reason FROM failures GROUP BY 1) "
            "LEFT JOIN (SELECT _host AS host, count(*) AS saved FROM counted GROUP BY 1) USING (host) "
            f"ORDER BY failed DESC, host LIMIT {_MOST_LINES}"
        )

    def repeats(self) -> tuple[int, list[tuple[int, Example]]]:
        """How many samples repeat another, and the commonest pictures, labelled with their hashes."""
        groups = self._all(
            "SELECT count(*) AS n, min((_place, _position)), _hash FROM shown WHERE _hash IS NOT NULL GROUP BY _hash "
            f"HAVING n > 1 ORDER BY n DESC, _hash LIMIT {_MOST_REPEATS}"
        )
        [total] = self._one("SELECT count(_hash) - count(DISTINCT _hash) FROM shown")
        return total, [(count, self._example(place, position, digest)) for count, (place, position), digest in groups]

    def measures(self) -> Iterator[tuple[str, dict[str, int], list[Example]]]:
        """Each measure's histogram, with samples from its lowest value to its highest."""
        ranks = ", ".join(str((self.measured - 1) * percent // 100 + 1) for percent in _PERCENTILES)
        for name in NUMBERS:
            most = max(1, self._one(f"SELECT max({name}) FROM shown")[0] or 0)
            # Sharpness spans four orders of magnitude, and the thresholds that matter are at the low end.
            starts = (
                np.geomspace(1, most + 1, _BINS, False) - 1
                if name == "sharpness"
                else np.linspace(0, most, _BINS, False)
            )
            picked = self._all(
                f"SELECT _place, _position, format('{{:,.4g}}', {name}) FROM shown WHERE {name} IS NOT NULL "
                f"QUALIFY row_number() OVER (ORDER BY {name}, key) IN ({ranks}) ORDER BY {name}"
            )
            bins = {f"{round(start, 2):,g}": start for start in starts}
            yield name, self._histogram(name, bins), list(itertools.starmap(self._example, picked))

    def judged(self, run: RunOptions) -> dict[str, Any]:
        """What --drop_near_duplicates and --drop_junk would remove. They look at the pictures as `reshard` does."""
        query = "SELECT _place, _position, concat(original_width, '×', original_height), entropy IS NOT NULL AND _shown"
        rows = self._database.sql(f"{query} FROM counted ORDER BY 1, 2").to_arrow_table()
        measured = np.asarray(rows[3].fill_null(False))
        try:
            sources = Sources.of(self._contents.manifests)
            if sources.total != len(rows):  # A shard could not be read, which the page says.
                return {}
            pictures = Pictures(
                SampleTable(self._database, sources, self._contents.observer), self._options.distance, run
            )
            (copies, keepers), junk = pictures.near_duplicates(measured), pictures.junk(measured)
        except DamageError as error:
            self._contents.problems.append(str(error))
            return {}
        chance = random.Random(self._options.seed)

        def examples(numbers: Sequence[int], most: int, note: str = "") -> list[Example]:
            chosen = rows.take(sorted(chance.sample(numbers, min(most, len(numbers)))) or pa.nulls(0, pa.int64()))
            return [
                self._example(place, at, size + note)
                for place, at, size, _ in zip(*chosen.to_pydict().values(), strict=True)
            ]

        sizes = Counter(keepers.tolist())
        shown = dict(sizes.most_common(_MOST_EXAMPLES // 2))
        shown |= {kept: sizes[kept] for kept in chance.sample(list(sizes), min(len(sizes), _MOST_EXAMPLES // 2))}
        groups = [
            (size + 1, examples([kept], 1, ", kept") + examples(copies[keepers == kept].tolist(), 4))
            for kept, size in shown.items()
        ]
        rules = [
            (name, int(mask.sum()), examples(np.flatnonzero(mask).tolist(), _MOST_EXAMPLES))
            for name, mask in junk.items()
        ]
        return {"copies": len(copies), "groups": groups, "junk": rules}

    def dropped(self) -> list[tuple[str, int, list[list[Example]]]]:
        """Each rule of the reshard that made the set, and some samples that it dropped, with any kept in their place.

        Their pictures come from the sources, since the set has none of them.
        """
        first, found = self._contents.manifests[0], []
        if first.job.resharded is None:
            return []
        with Stream(DROPPED_SCHEMA, lambda: read_record(first)).registered(self._database, "dropped"):
            rules = self._all(
                "SELECT concat_ws(': ', rule, detail), count(*), min_by((source, key, url, kept_key), "
                f"hash(key, {self._options.seed}), {_MOST_EXAMPLES}) FROM dropped WHERE key IS NOT NULL "
                "GROUP BY 1 ORDER BY 2 DESC, 1"
            )
        takedowns, locations = read_takedowns(first.folder), Provenance.decode(first.job.resharded, "").sources
        sources = cache(lambda source: self._contents.source(locations[source].location))
        for rule, count, rows in rules:
            pairs = []
            for source, key, url, kept_key in () if rule in ("drop", "takedown") else rows:
                query = "SELECT _place, _position, 'kept' FROM counted WHERE key = ? LIMIT 1"
                kept = self._database.execute(query, [kept_key]).fetchall()
                # After a takedown, only the copy of a sample that is still here is known to be another picture.
                if (kept or not takedowns) and (example := sources(source)(key, url)):
                    pairs.append([example, *itertools.starmap(self._example, kept)])
            found.append((rule, count, pairs))
        return found
