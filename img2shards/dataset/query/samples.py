"""A folder's metadata as the table `samples`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from img2shards.dataset.query.columns import for_sql, sql_schema, stored_names
from img2shards.dataset.query.condition import Condition
from img2shards.dataset.query.database import Database, columns_read, connect, name_columns, user_errors
from img2shards.dataset.read.entries import sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import common_schema, conform
from img2shards.errors import OptionError
from img2shards.formats.parquet import LOCATION_COLUMNS
from img2shards.formats.samples import IMAGE_EXTENSIONS
from img2shards.threads import ordered_map

_READERS = 4


def sample_schema(manifest: Manifest) -> pa.Schema:
    """The columns that describe a sample: not its image, nor where it lies in its shard."""
    hidden = (*LOCATION_COLUMNS, *IMAGE_EXTENSIONS)
    return pa.schema([field for field in common_schema(manifest) if field.name not in hidden])


def shard_tables(manifest: Manifest, columns: Sequence[str] | None) -> Iterator[pa.Table]:
    """Each shard's `sample_rows`, read a few ahead."""
    return ordered_map(lambda shard: sample_rows(manifest, shard, columns), manifest.shards, _READERS)


def metadata_table(manifest: Manifest, columns: Sequence[str] | None) -> pa.Table:
    schema = sample_schema(manifest)
    names = schema.names if columns is None else [columns] if isinstance(columns, str) else list(columns)
    for name in (name for name in names if name not in schema.names):
        raise OptionError(f'{manifest.folder.name} has no column "{name}". {name_columns(schema)}')
    schema = pa.schema(map(schema.field, names))
    return pa.concat_tables([schema.empty_table(), *(conform(rows, schema) for rows in shard_tables(manifest, names))])


def matching(manifest: Manifest, where: str, flag: str = "--where") -> list[pa.BooleanArray]:
    """For each shard, which of its samples meet a condition, in stored order."""
    with connect(threads=1) as database:
        condition = Condition(database, where, sample_schema(manifest), flag)
        return [condition.mask(database, rows) for rows in shard_tables(manifest, condition.columns)]


class Stream:
    """A table that DuckDB reads as often as it needs to, and that is never whole in memory."""

    def __init__(self, schema: pa.Schema, tables: Callable[[], Iterator[pa.Table]]) -> None:
        self._schema, self._tables = schema, tables
        self._error: BaseException | None = None

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for table in self._tables():
                yield from table.to_batches()
        except GeneratorExit:
            raise
        except BaseException as error:
            self._error = error
            raise

    @contextmanager
    def registered(self, database: Database, name: str) -> Iterator[None]:
        """An error in reading comes out as itself, where DuckDB would keep only its text."""
        database.register(name, self)
        try:
            yield
        except Exception:
            if self._error is None:
                raise
            raise self._error from None


@contextmanager
def run_query(manifest: Manifest, query: str) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Run one SELECT on the table `samples`, and stream its result. Only the columns that it uses are read."""
    stored = sample_schema(manifest)
    schema, used = sql_schema(stored), list[str]()
    samples = Stream(schema, lambda: (for_sql(rows, stored) for rows in shard_tables(manifest, used)))
    with (
        connect(manifest.folder.options.work_dir) as database,
        samples.registered(database, "samples"),
        user_errors("The query", schema),
    ):
        statements = database.extract_statements(query)
        if [statement.type.name for statement in statements] != ["SELECT"]:
            raise OptionError('A query is one SELECT, such as "SELECT count(*) FROM samples".')
        used += stored_names(stored, columns_read(database, statements[0].query, schema))
        reader = database.sql(query).to_arrow_reader(8192)

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                yield from reader
            except (OSError, pa.ArrowException) as error:  # What DuckDB meets after the first rows comes as Arrow's.
                raise duckdb.InvalidInputException(str(error)) from error

        yield reader.schema, batches()
