"""--join: add the columns of a table to the samples that its rows name."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from img2shards.curate.selection.listed import Matches
from img2shards.curate.selection.matching import UID, comparable, find_matches, no_match, pair_columns
from img2shards.curate.selection.samples import SampleTable, free_name, spelled
from img2shards.curate.selection.tables import TableFile, file_errors, files_at, open_file, read_csv
from img2shards.dataset.query.columns import for_sql, sql_schema
from img2shards.dataset.query.database import quoted
from img2shards.errors import OptionError
from img2shards.options.reshard import ReshardOptions
from img2shards.records import OUTPUT_COLUMNS

# A number with leading zeros is an id, and so is one that a BIGINT cannot hold.
_CSV_TYPES = {
    "BIGINT": r"-?(0|[1-9][0-9]{0,17})",
    "DOUBLE": r"(?i)[-+]?((0|[1-9][0-9]{0,17})(\.[0-9]*)?(e[-+]?[0-9]+)?|\.[0-9]+|inf|nan)",
    "BOOLEAN": r"(?i)true|false",
}


def _added_columns(files: list[TableFile], on: str) -> pa.Schema:
    first = files[0]
    for file in files:
        if file.schema != first.schema:
            raise OptionError(f"{file.label} has other columns or types than {first.label}. Give files that agree.")
    added = pa.schema([field for field in first.schema if field.name != on])
    if not added.names:
        raise OptionError(f"{first.label} has only the column {on}, so --join would add nothing. Try --keep.")
    return added


class Join:
    """Making one declares the file's columns. They have values once `match` has been called."""

    def __init__(self, table: SampleTable, options: ReshardOptions, storage_options: Mapping[str, Any] | None) -> None:
        self._table = table
        with file_errors("join"):
            opened = (open_file(source, UID) for source in files_at(options.join or "", storage_options))
            files = [each if isinstance(each, TableFile) else read_csv(each) for each in opened]
            on, self._compared = pair_columns(table, files[0], "join", options.on)
            self._on, self._added = on, _added_columns(files, on)
        added = self._added.names
        self._columns = [f"c{position}" for position in range(len(added))]
        self._caption = spelled(options.caption_col or "", added)
        # A file that knows its types may be huge, and is read only once every rule has been checked.
        self._load([] if (typed := all(file.typed for file in files)) else files)
        self._files = files if typed else []
        if not typed:
            self._infer_types(
                [column for column, name in zip(self._columns, added, strict=True) if name != self._caption]
            )
        self.saved_as: dict[str, str] = {}
        """The name that each of the file's columns gets."""
        for name in added:
            self.saved_as[name] = free_name(
                name, "joined_", [*table.schema.names, *OUTPUT_COLUMNS, *self.saved_as.values()]
            )
        kinds = table.database.sql(f"SELECT {', '.join(self._columns)} FROM join_rows LIMIT 0").to_arrow_table().schema
        table.add(pa.schema(zip(self.saved_as.values(), kinds.types, strict=True)), self._values)

    def _load(self, files: list[TableFile]) -> None:
        def tables() -> Iterator[pa.Table]:
            for rows in (rows for file in files for rows in file.read([self._on, *self._added.names])):
                yield for_sql(rows, self._added).add_column(0, "value", comparable(rows[self._on], self._compared[0]))

        columns = dict(zip(self._columns, sql_schema(self._added).types, strict=True))
        with file_errors("join"), self._table.view("file", {"value": pa.string()} | columns, tables):
            self._table.database.sql("CREATE OR REPLACE TABLE join_rows AS FROM file WHERE value != ''")

    def _infer_types(self, columns: list[str]) -> None:
        for column in columns:
            for kind, pattern in _CSV_TYPES.items():
                if self._table.value(f"SELECT bool_and(regexp_full_match(trim({column}), '{pattern}')) FROM join_rows"):
                    self._table.database.sql(f"ALTER TABLE join_rows ALTER {column} TYPE {kind}")
                    break

    def match(self) -> tuple[Matches, int, str]:
        """Gives the file's counts, how many samples got values, and a digest of those."""
        table, columns = self._table, ", ".join(self._columns)
        if self._files:
            self._load(self._files)
        find_matches(table, "join_rows", self._compared)
        matched = table.value("SELECT count(DISTINCT value) FROM matches")
        if not matched:
            raise no_match(table, "join", "join_rows", self._compared)
        counts = Matches(matched, table.value("SELECT count(DISTINCT value) FROM join_rows") - matched)
        table.database.sql(
            f"CREATE TABLE joined AS SELECT DISTINCT number, {columns} FROM join_rows JOIN matches USING (value) "
            "ORDER BY number"
        )
        torn = "SELECT min(number) FROM (SELECT number FROM joined GROUP BY number HAVING count(*) > 1)"
        if value := table.value(f"SELECT min(value) FROM matches WHERE number = ({torn})"):
            raise OptionError(
                f"The --join file has several rows for {value!r:.80}, with different values. Leave one, or join --on a "
                "column that tells them apart."
            )
        table.database.sql("DROP TABLE join_rows; DROP TABLE matches")
        digest = table.value("SELECT bit_xor(md5_number(joined::VARCHAR))::VARCHAR FROM joined")
        return counts, table.value("SELECT count(*) FROM joined"), f"{digest} {list(self.saved_as)}"

    def _values(self, shard: int, rows: pa.Table) -> pa.Table:
        numbers = self._table.sources.numbers(shard)
        columns = ", ".join(f"{c} AS {quoted(n)}" for c, n in zip(self._columns, self.saved_as.values(), strict=True))
        # Each reading thread needs a connection of its own.
        with self._table.database.cursor() as cursor:
            return cursor.sql(
                f"SELECT {columns} FROM range($1, $2) LEFT JOIN (FROM joined WHERE number >= $1 AND number < $2) "
                "AS own ON own.number = range ORDER BY range",
                params=[numbers.start, numbers.stop],
            ).to_arrow_table()
