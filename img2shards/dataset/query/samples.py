"""A set's metadata as the tables `samples`, `failures` and `dropped`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from img2shards.dataset.provenance import DROPPED, DROPPED_SCHEMA, read_record
from img2shards.dataset.query.columns import for_sql, sql_schema, stored_names
from img2shards.dataset.query.condition import Condition
from img2shards.dataset.query.database import Database, columns_read, connect, name_columns, user_errors
from img2shards.dataset.read.entries import sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import common_schema, conform, merged_schema
from img2shards.dataset.splits import SPLIT, set_of
from img2shards.errors import OptionError
from img2shards.folder.folder import Folder
from img2shards.folder.shard.rows import redact_rows
from img2shards.folder.shard.seal import failures_of
from img2shards.formats.parquet import LOCATION_COLUMNS, read_metadata
from img2shards.formats.samples import IMAGE_EXTENSIONS
from img2shards.machine import ordered_map
from img2shards.records import URL, stored_url
from img2shards.storage.retry import reread

FAILURES = pa.schema(dict.fromkeys(("key", URL, "host", "reason", "message"), pa.string()))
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
        self.schema, self._tables = schema, tables
        self._error: BaseException | None = None

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__()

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


def with_split(rows: pa.Table, split: str | None) -> pa.Table:
    """In a split set, the folder's name takes the place of any column of that name."""
    if split is None:
        return rows
    others = rows.select([name for name in rows.column_names if name != SPLIT])
    return others.append_column(SPLIT, pa.repeat(split, rows.num_rows))


def set_schema(manifests: Mapping[str | None, Manifest]) -> pa.Schema:
    """The columns of the samples of all splits."""
    return merged_schema(with_split(sample_schema(each).empty_table(), name).schema for name, each in manifests.items())


def hosts_of(urls: pa.ChunkedArray) -> pa.ChunkedArray:
    found = pc.extract_regex(urls.cast(pa.string()), r"^\s*(?:\w+:)?//(?:[^/?#]*@)?(?P<host>\[[^]/]*\]|[^/:?#\s]+)")
    return pc.utf8_lower(pc.struct_field(found, "host"))


def failure_rows(manifest: Manifest, shard: int) -> pa.Table:
    """A shard's failed rows, in FAILURES."""
    stem, columns = manifest.stem(shard), ("key", URL, "status", "reason", "error_message")
    table = reread(
        lambda: read_metadata(manifest.folder.storage, stem, columns), f"{manifest.folder.name}/{stem}.parquet"
    )
    table = conform(table, pa.schema(dict.fromkeys(columns, pa.string())))
    table = table.filter(pc.not_equal(table["status"], "success"))
    reasons = [failure.reason for failure in failures_of(table)]
    shown = [url and stored_url(url) for url in table[URL].to_pylist()]
    return pa.table([table["key"], shown, hosts_of(table[URL]), reasons, table["error_message"]], schema=FAILURES)


@contextmanager
def run_query(
    folder: Folder, manifests: Mapping[str | None, Manifest], query: str
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Run one SELECT on a set's tables, and stream its result. Of `samples`, only the columns that it uses are read."""
    stored = set_schema(manifests)
    schema, used = sql_schema(stored), list[str]()

    def each_shard(read: Callable[[Manifest, int], pa.Table]) -> Iterator[pa.Table]:
        for split, manifest in manifests.items():
            for rows in ordered_map(partial(read, manifest), manifest.shards, _READERS):
                yield with_split(rows, split)

    tables = {
        "samples": Stream(
            schema,
            lambda: (for_sql(redact_rows(rows), stored) for rows in each_shard(partial(sample_rows, columns=used))),
        ),
        "failures": Stream(
            with_split(FAILURES.empty_table(), next(iter(manifests))).schema, lambda: each_shard(failure_rows)
        ),
    }
    first = next(iter(manifests.values()))
    # A set from before there was such a record has no table, since an empty one would say that nothing was dropped.
    if (made := first.job.resharded) and (
        set_of(first.folder, first.job).storage.exists(DROPPED) or not any((made.get("left_out") or {}).values())
    ):
        tables["dropped"] = Stream(DROPPED_SCHEMA, lambda: read_record(first))
    named = {name: table.schema for name, table in tables.items() if re.search(rf"(?i)\b{name}\b", query)}
    with connect(folder.options.work_dir) as database, ExitStack() as stack:
        for name, table in tables.items():
            stack.enter_context(table.registered(database, name))
        stack.enter_context(user_errors("The query", next(iter(named.values()), schema), tables))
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
