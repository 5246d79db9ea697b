"""Arrow columns as SQL sees them."""

from collections.abc import Container, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from img2shards.formats.plain import with_children


def sql_names(names: Sequence[str]) -> list[str]:
    """SQL ignores case, so a list's WIDTH beside our width becomes input_WIDTH."""
    result, taken = list(names), set()
    for position in sorted(range(len(names)), key=lambda position: not names[position].islower()):
        while result[position].lower() in taken or not result[position]:
            result[position] = f"input_{result[position]}"
        taken.add(result[position].lower())
    return result


def _sql_type(kind: pa.DataType) -> pa.DataType:
    """DuckDB has neither half floats nor decimals of over 38 digits."""
    if pa.types.is_float16(kind):
        return pa.float32()
    return pa.float64() if pa.types.is_decimal256(kind) else with_children(kind, _sql_type)


def sql_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(zip(sql_names(schema.names), map(_sql_type, schema.types), strict=True))


def stored_names(schema: pa.Schema, in_sql: Container[str]) -> list[str]:
    return [name for name, sql_name in zip(schema.names, sql_names(schema.names), strict=True) if sql_name in in_sql]


def for_sql(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """The rows in `sql_schema(schema)`. A column that they lack is null. So is NaN, which would pass `score > 0.3`."""
    target, present, columns = sql_schema(schema), set(rows.column_names), []
    for name, kind in zip(schema.names, target.types, strict=True):
        column = rows[name].cast(kind) if name in present else pa.nulls(rows.num_rows, kind)
        columns.append(pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(kind) else column)
    return pa.Table.from_arrays(columns, schema=target)
