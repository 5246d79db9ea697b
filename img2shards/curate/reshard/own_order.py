"""For a repair: the samples that a damaged shard's own metadata names, and where the sources have them now."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from img2shards.curate.reshard.writing import PLACE_COLUMNS, key_digest
from img2shards.curate.selection.samples import NUMBER, SampleTable, free_name
from img2shards.dataset.read.entries import ENTRY_COLUMNS
from img2shards.dataset.schema import conform
from img2shards.errors import DamageError, UsageError
from img2shards.folder.inventory import Inventory, Shard
from img2shards.folder.shard.rows import redact_rows
from img2shards.folder.shard.seal import measure
from img2shards.folder.takedowns import read_takedowns
from img2shards.formats.parquet import LOCATION_COLUMNS, read_metadata
from img2shards.formats.plain import plain_rows
from img2shards.formats.samples import ignore_damage
from img2shards.records import HASH_NAMES, URL


def _from_parquet(inventory: Inventory, stem: str) -> pa.Table:
    rows = read_metadata(inventory.folder.storage, stem)
    return rows.drop_columns([name for name in LOCATION_COLUMNS if name in rows.column_names])


def _from_samples(inventory: Inventory, stem: str) -> pa.Table:
    """Their JSON has no types, so those come from another shard."""
    fields = [
        stored.fields() or {} for stored in inventory.job.format.read(inventory.folder.storage, stem, ignore_damage)
    ]
    others = (
        shard.stem
        for shard in inventory.shards()
        if shard.stem != stem and f"{shard.stem}.parquet" in inventory.listing
    )
    rows = pa.Table.from_pylist(fields, next((_from_parquet(inventory, other).schema for other in others), None))
    if list(plain_rows(rows)) != fields:
        raise DamageError("its JSON does not give its columns back")
    return rows


def own_rows(inventory: Inventory, shard: Shard) -> pa.Table | None:
    """From whichever of the shard's files is as its marker records it. None if neither is."""
    data_file = f"{shard.stem}{inventory.job.format.suffix}"
    for name, read in ((f"{shard.stem}.parquet", _from_parquet), (data_file, _from_samples)):
        with suppress(FileNotFoundError, DamageError, pa.ArrowException, TypeError, KeyError):
            # In the parquet format the images share the file, and its pages' checksums vouch for the rest.
            if (
                not shard.marker
                or (name == data_file and read is _from_parquet)
                or measure(inventory.folder, name) == shard.marker.files[name]
            ):
                rows = read(inventory, shard.stem)
                if key_digest(rows) == shard.marker.digest if shard.marker else read is _from_parquet:
                    return rows
    return None


class OwnOrder:
    """Stands in for the `Order` that the rules gave. The sources may have grown, and the rules have changed, since."""

    scattered = True

    def __init__(self, table: SampleTable, inventory: Inventory, broken: Sequence[Shard]) -> None:
        self.table, self._inventory, self.broken = table, inventory, {shard.number: shard for shard in broken}
        # Another picture may have come to lie under a key, so a sample is also known by its URL and its hash.
        own = self._rows(broken[0].number).column_names
        names = [name for name in (URL, *HASH_NAMES, table.index_column) if name in own and name in table.schema.names]
        renumbered = free_name("source_key", "earlier_", table.schema.names) in own
        ours, theirs = (
            pa.schema(dict.fromkeys((key, *names), pa.string()))
            for key in ("source_key" if renumbered else "key", "key")
        )
        texts = {f"c{position}": pa.string() for position in range(len(ours))}
        wanted = (
            redact_rows(conform(rows, ours))
            .append_column("shard", pa.repeat(number, len(rows)))
            .append_column("place", pa.array(range(len(rows))))
            for number in self.broken
            for rows in [self._rows(number)]
        )
        table.store("wanted", texts | dict.fromkeys(("shard", "place"), pa.int64()), wanted)
        places = dict.fromkeys(("number", *PLACE_COLUMNS), pa.int64()) | {PLACE_COLUMNS[1]: pa.string()}
        held = (
            pa.table(
                [
                    *redact_rows(conform(rows, theirs)).columns,
                    rows[NUMBER],
                    pa.repeat(shard, len(rows)),
                    *rows.select(ENTRY_COLUMNS).columns,
                ],
                [*texts, *places],
            )
            for shard, rows in table.scan(names)
        )
        same = " AND ".join(f"wanted.{name} IS NOT DISTINCT FROM rows.{name}" for name in texts)
        table.store(
            "places",
            texts | places,
            held,
            f"SELECT DISTINCT ON (shard, place) shard, place, {', '.join(places)} "
            f"FROM wanted LEFT JOIN rows ON {same} ORDER BY shard, place, number",
        )
        self.chosen = table.mask_of("SELECT number FROM places WHERE number IS NOT NULL")

    def _rows(self, number: int) -> pa.Table:
        if (rows := own_rows(self._inventory, self.broken[number])) is None:
            raise DamageError(
                f"Shard {number} of {self._inventory.folder.name} changed during the repair. Run it again."
            )
        return rows

    def _placed(self, number: int) -> pa.Table:
        rows, folder = self._rows(number), self._inventory.folder
        with self.table.database.cursor() as cursor:
            places = cursor.sql(
                f"SELECT {', '.join(PLACE_COLUMNS)} FROM places WHERE shard = {number} ORDER BY place"
            ).to_arrow_table()
        absent = rows.filter(places[0].is_null())
        for key, taken_down in zip(absent["key"], read_takedowns(folder).among(absent), strict=True):
            if not taken_down:
                raise UsageError(f"{self.table.sources.name} no longer has its sample {key}.")
        return pa.table([*rows.columns, *places.columns], schema=pa.schema([*rows.schema, *places.schema]))

    @contextmanager
    def shards(self, wanted: Sequence[int], work_dir: str | Path | None) -> Iterator[Iterator[pa.Table]]:
        yield map(self._placed, wanted)
