"""A condition on one row, such as --where, written in SQL."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from img2shards.dataset.query.columns import for_sql, sql_schema, stored_names
from img2shards.dataset.query.database import Database, columns_read, name_columns, user_errors, values_under
from img2shards.errors import OptionError

_CHANGING = {
    *("random", "uuid", "uuidv4", "uuidv7", "gen_random_uuid", "now", "today", "get_current_time"),
    *("get_current_timestamp", "transaction_timestamp", "current_date", "current_time", "current_timestamp"),
}


class Condition:
    """Making one checks it against the columns. It holds no connection, so it may be pickled."""

    def __init__(self, database: Database, text: str, schema: pa.Schema, flag: str = "--where") -> None:
        self._text, self._schema, self._subject = text, schema, f"{flag} {text!r}"
        with self._over(database, schema.empty_table()):
            # As a filter it must be one expression, with no aggregate or window: those would see one batch only.
            database.table("batch").filter(text)
            if list(map(str, database.table("batch").project(text).types)) != ["BOOLEAN"]:
                raise OptionError(
                    f'{self._subject} is not one condition, such as "width >= 256 AND height >= 256". '
                    + name_columns(sql_schema(schema))
                )
            self._refuse_what_varies(database)
            self.columns = stored_names(schema, columns_read(database, self._query, sql_schema(schema)))
            """Those that it reads."""

    @property
    def _query(self) -> str:
        # The text may end in a comment.
        return f"SELECT coalesce(({self._text}\n), false) FROM batch"

    def _refuse_what_varies(self, database: Database) -> None:
        [(document,)] = database.execute("SELECT json_serialize_sql(?)", [self._query]).fetchall()
        tree = json.loads(document)
        names = {*values_under(tree, "function_name"), *(path[0] for path in values_under(tree, "column_names"))}
        if found := _CHANGING.intersection(map(str.lower, names)).difference(map(str.lower, self._schema.names)):
            raise OptionError(
                f"{self._subject} uses {min(found)}, so a resumed run or another rank would choose other rows. For a "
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
