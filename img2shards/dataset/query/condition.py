"""A condition on one row, such as --where, written in SQL."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from img2shards.dataset.query.columns import for_sql, sql_schema, stored_names
from img2shards.dataset.query.database import Database, columns_read, name_columns, user_errors, values_under
from img2shards.errors import OptionError

_VARYING_FUNCTIONS = """
    SELECT function_name FROM duckdb_functions()
    WHERE stability = 'VOLATILE' AND function_name != 'error'
       OR stability = 'CONSISTENT_WITHIN_QUERY' AND (len(parameters) = 0 OR function_name = 'current_setting')
       OR macro_definition ILIKE '%current_timestamp%'
"""
"""DuckDB also marks all that depends on the time zone, which is fixed here. Those functions have arguments."""
_AGE_TODAY = re.compile(r"\bage\s*\([^,]*$|\bage\s*\([^,()]*\)", re.IGNORECASE)
"""With one argument, age counts from today."""


def require_one_condition(database: Database, text: str, table: str, subject: str, schema: pa.Schema) -> None:
    # The text may end in a comment.
    query = f"SELECT ({text}\n) FROM {table}"
    if len(database.extract_statements(query)) > 1 or database.sql(query).types != ["BOOLEAN"]:
        raise OptionError(
            f'{subject} is not one condition, such as "width >= 256 AND height >= 256". {name_columns(schema)}'
        )


class Condition:
    """Making one checks it against the columns. It holds no connection, so it may be pickled."""

    def __init__(self, database: Database, text: str, schema: pa.Schema, flag: str = "--where") -> None:
        self._text, self._schema, self._subject = text, schema, f"{flag} {text!r}"
        with self._over(database, schema.empty_table()):
            # As a filter it must be one expression, with no aggregate or window: those would see one batch only.
            database.table("batch").filter(text)
            require_one_condition(database, text, "batch", self._subject, sql_schema(schema))
            self._refuse_what_varies(database)
            self.columns = stored_names(schema, columns_read(database, self._query, sql_schema(schema)))
            """Those that it reads."""

    @property
    def _query(self) -> str:
        # The text may end in a comment.
        return f"SELECT coalesce(({self._text}\n), false) FROM batch"

    def _refuse_what_varies(self, database: Database) -> None:
        """Two plans of one condition must be the same. What changes only by the day, DuckDB's catalog knows."""

        def serialized(kind: str, query: str) -> Any:
            return json.loads(database.execute(f"SELECT json_serialize_{kind}(?)", [query]).fetchall()[0][0])

        # DuckDB cannot show a plan that reads from Arrow.
        database.execute("CREATE OR REPLACE TEMPORARY TABLE planned AS FROM batch")
        plan, again = (serialized("plan", f"WITH batch AS (FROM planned) {self._query}") for _ in range(2))
        database.execute("DROP TABLE planned")
        tree, varying = (
            serialized("sql", self._query),
            {name for (name,) in database.sql(_VARYING_FUNCTIONS).fetchall()},
        )
        # Keywords such as localtime are parsed as columns.
        words = {path[0].lower() for path in values_under(tree, "column_names")} - set(
            map(str.lower, self._schema.names)
        )
        names = {
            *values_under(tree, "function_name"),
            *(start + w for w in words for start in ("", "get_", "current_")),
        }
        found = sorted(varying.intersection(names)) + ["a sample"] * any(values_under(plan, "sample_options"))
        found += ["the time"] * (plan != again or ("age" in names and bool(_AGE_TODAY.search(self._text))))
        if found:
            raise OptionError(
                f"{self._subject} uses {found[0]}, so a resumed run or another rank would choose other rows. For a "
                'random tenth, use "md5_number(url) % 10 = 0". Write a date out.'
            )

    @contextmanager
    def _over(self, database: Database, rows: pa.Table) -> Iterator[None]:
        with user_errors(self._subject, sql_schema(self._schema)):
            database.register("batch", for_sql(rows, self._schema))
            yield

    def mask(self, database: Database, rows: pa.Table) -> pa.BooleanArray:
        """For each row, whether it holds. As in SQL, it does not where it comes to null."""
        with self._over(database, rows.select([name for name in self.columns if name in rows.column_names])):
            return database.sql(self._query).to_arrow_table().column(0).combine_chunks()
