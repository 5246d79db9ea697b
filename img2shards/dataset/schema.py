"""One schema for all of a folder's metadata. A folder that was taken over has img2dataset's and ours."""

import pyarrow as pa

from img2shards.dataset.read.manifest import Manifest
from img2shards.errors import UsageError
from img2shards.formats.parquet import open_file
from img2shards.formats.plain import with_children
from img2shards.storage.retry import reread
from img2shards.threads import ordered_map, reading_threads


def _plain_type(kind: pa.DataType) -> pa.DataType:
    types = pa.types
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return pa.large_string() if types.is_string_view(kind) else pa.large_binary()
    return with_children(kind, _plain_type)


def without_views(schema: pa.Schema) -> pa.Schema:
    """Arrow can neither filter nor reorder string views, which a list from Polars brings."""
    return pa.schema([field.with_type(_plain_type(field.type)) for field in schema])


def _schema_of(manifest: Manifest, shard: int) -> pa.Schema:
    def read() -> pa.Schema:
        with open_file(manifest.folder.storage, manifest.stem(shard)) as file:
            return without_views(file.schema_arrow)

    return reread(read, f"{manifest.folder.name}/{manifest.stem(shard)}.parquet")


def common_schema(manifest: Manifest) -> pa.Schema:
    """Every column that any shard's parquet file has."""
    common = pa.schema([])
    threads = reading_threads(remote=not manifest.folder.root)
    for shard, schema in enumerate(ordered_map(lambda shard: _schema_of(manifest, shard), manifest.shards, threads)):
        try:
            common = common if schema == common else pa.unify_schemas([common, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise UsageError(
                f"The columns of {manifest.folder.name}/{manifest.stem(shard)}.parquet do not fit those of the shards "
                f"before it ({error}). Keep shards of different lists in different folders."
            ) from error
    return common


def conform(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """With null for a column that the rows lack."""
    present = set(rows.column_names)
    columns = [rows[field.name] if field.name in present else pa.nulls(rows.num_rows, field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)
