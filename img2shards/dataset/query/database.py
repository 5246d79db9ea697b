"""The one way to open DuckDB: it sees only the tables that it is handed, and no file, network or extension."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from img2shards.errors import OptionError, StorageError, TemporaryError
from img2shards.machine import usable_cores, usable_memory

Database = duckdb.DuckDBPyConnection

_MOST_MEMORY = 4 << 30


@contextmanager
def connect(
    work_dir: str | Path | None = None, *, threads: int | None = None, spills: bool = True
) -> Iterator[Database]:
    """Open an empty database. What does not fit in its memory goes under `work_dir`, or the temp folder."""
    if work_dir is not None:
        (work_dir := Path(work_dir).expanduser()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="img2shards-sql-", dir=work_dir) if spills else nullcontext("") as spill:
        config: dict[str, Any] = {
            "temp_directory": spill,
            "memory_limit": f"{min(usable_memory() // 4, _MOST_MEMORY)}B",
            "threads": threads or usable_cores(),
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
        try:
            with duckdb.connect(config=config) as database:
                # The zone is fixed so that a condition on times means the same on every machine.
                database.sql("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                database.sql("SET enable_external_access = false; SET lock_configuration = true")
                yield database
        except duckdb.IOException as error:
            raise StorageError(f"{_cause(error)} Free some space in {spill}, or give another --work_dir.") from error
        except duckdb.OutOfMemoryException as error:
            raise TemporaryError(f"{_cause(error)} Allow more memory, or give a larger --work_dir.") from error
        except RuntimeError as error:
            # DuckDB turns whatever a signal's handler raised into "Query interrupted".
            if error.__cause__ is not None and not isinstance(error.__cause__, Exception):
                raise error.__cause__ from None
            raise


def _cause(error: Exception) -> str:
    return re.sub(r"^[\w ]+ Error: ", "", str(error)).partition("\n")[0].rstrip(".!") + "."


@contextmanager
def user_errors(subject: str, schema: pa.Schema, tables: Iterable[str] = ()) -> Iterator[None]:
    """Turn DuckDB's complaints about the user's SQL into an error that names the columns."""
    try:
        yield
    except (duckdb.IOException, duckdb.OutOfMemoryException):
        raise
    except duckdb.Error as error:
        also = f" The tables are: {', '.join(tables)}." if tables else ""
        raise OptionError(f"{subject} cannot run: {_cause(error)} {name_columns(schema)}{also}") from error


def name_columns(schema: pa.Schema) -> str:
    return f"The columns are: {', '.join(name if name.isidentifier() else quoted(name) for name in schema.names)}."


def quoted(name: str) -> str:
    """A column's name as SQL, whatever it holds."""
    return '"' + name.replace('"', '""') + '"'


def values_under(tree: Any, key: str) -> Iterator[Any]:
    """Every value that has this key, anywhere in one of DuckDB's JSON documents."""
    if isinstance(tree, dict) and key in tree:
        yield tree[key]
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from values_under(child, key)


def columns_read(database: Database, query: str, schema: pa.Schema) -> set[str]:
    """The columns that a query reads. DuckDB asks a stream for all of them, and only its plan tells which it uses."""
    [(_, plan)] = database.execute(f"EXPLAIN (FORMAT json) {query}").fetchall()
    projections = values_under(json.loads(plan), "Projections")
    lines = {line for each in projections for line in ([each] if isinstance(each, str) else each)}
    # The plan splits a name at its line ends, and gives a struct's field as a path.
    lines |= {line.partition(".")[0] for line in lines}
    return {name for name in schema.names if name in lines or not name.isidentifier()}
