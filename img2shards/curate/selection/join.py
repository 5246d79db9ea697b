"""--join: add the columns of a table to the samples that its rows name."""

import pyarrow as pa

from img2shards.curate.selection.files import (
    UID,
    Matches,
    comparable,
    file_errors,
    find_matches,
    no_match,
    open_files,
    pair_columns,
)
from img2shards.curate.selection.samples import SampleTable, free_name, spelled
from img2shards.dataset.query.columns import for_sql, sql_schema
from img2shards.dataset.query.database import quoted
from img2shards.dataset.schema import without_views
from img2shards.errors import ListError, OptionError
from img2shards.lists.side_tables import TableFile, with_types
from img2shards.options.reshard import ReshardOptions
from img2shards.records import OUTPUT_COLUMNS


class Join:
    """Making one declares the file's columns. They have values once `match` has been called."""

    def __init__(self, table: SampleTable, options: ReshardOptions) -> None:
        self._table = table
        with file_errors("--join"):
            opened = list(open_files(table, options.join or "", UID))
            files = [each for each in opened if isinstance(each, TableFile)]
            if len(files) < len(opened):
                raise ListError(f"{options.join} has an empty file.")
            self._on, self._compared = pair_columns(table, files[0], "--join", options.on)
            for other in (file for file in files if file.schema != files[0].schema):
                raise OptionError(
                    f"{other.label} has other columns or types than {files[0].label}. Give files that agree."
                )
            if not (added := [name for name in files[0].schema.names if name != self._on]):
                raise OptionError(
                    f"{files[0].label} has only the column {self._on}, so --join would add nothing. Try --keep."
                )
            self._files = with_types(
                files, [name for name in added if name != spelled(options.caption_col or "", added)]
            )
        self._added = without_views(pa.schema(map(self._files[0].schema.field, added)))
        self._columns = [f"c{position}" for position in range(len(added))]
        self.saved_as: dict[str, str] = {}
        """The name that each of the file's columns gets."""
        for name in added:
            self.saved_as[name] = free_name(
                name, "joined_", [*table.schema.names, *OUTPUT_COLUMNS, *self.saved_as.values()]
            )
            if self.saved_as[name] != name:
                table.observer.notice(f'The joined column "{name}" is saved as "{self.saved_as[name]}".')
        # A file may be huge, and is read only once every rule has been checked.
        self._load([])
        kinds = table.database.sql(f"SELECT {', '.join(self._columns)} FROM join_rows").to_arrow_table().schema
        table.add(pa.schema(zip(self.saved_as.values(), kinds.types, strict=True)), self._values)

    def _load(self, files: list[TableFile]) -> None:
        tables = (
            for_sql(rows, self._added).add_column(0, "value", comparable(rows[self._on], self._compared[0]))
            for file in files
            for rows in file.read([self._on, *self._added.names])
        )
        columns = {"value": pa.string()} | dict(zip(self._columns, sql_schema(self._added).types, strict=True))
        with file_errors("--join"):
            self._table.store("join_rows", columns, tables, "FROM rows WHERE value != ''")

    def match(self) -> tuple[Matches, int, str]:
        """Gives the file's counts, how many samples got values, and a digest of those."""
        table, columns = self._table, ", ".join(self._columns)
        self._load(self._files)
        find_matches(table, "join_rows", self._compared)
        matched = table.value("SELECT count(DISTINCT value) FROM matches")
        if not matched:
            raise no_match(table, "--join", "join_rows", self._compared)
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
