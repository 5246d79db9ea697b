"""One schema for all of a folder's metadata. A folder that was taken over has img2dataset's and ours."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.dataset.read.manifest import Manifest, open_manifest
from img2shards.dataset.splits import for_each_split, split_folders
from img2shards.errors import DamageError, UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.locks import reading
from img2shards.folder.shard.seal import metadata_table
from img2shards.folder.sidecars import MATCHED_BY, Sidecar
from img2shards.formats.parquet import open_file
from img2shards.formats.plain import with_children
from img2shards.machine import ordered_map, reading_threads
from img2shards.storage.retry import reread

T = TypeVar("T")


def _plain_type(kind: pa.DataType) -> pa.DataType:
    types = pa.types
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return pa.large_string() if types.is_string_view(kind) else pa.large_binary()
    return with_children(kind, _plain_type)


def without_views(schema: pa.Schema) -> pa.Schema:
    """Arrow can neither filter nor reorder string views, which a list from Polars brings."""
    return pa.schema([field.with_type(_plain_type(field.type)) for field in schema])


def from_sidecar(manifest: Manifest, sidecar: Sidecar, read: Callable[[pq.ParquetFile], T]) -> T:
    """Read something from a side-car. The remedy for a damaged one is not that for a damaged shard."""

    def attempt() -> T:
        with sidecar.open(manifest.folder) as file:
            return read(file)

    name = f"{manifest.folder.name}/{sidecar.name}"
    try:
        return reread(attempt, name)
    except DamageError as error:
        remedy = f"Delete it, and run img2shards annotate with --step {sidecar.step} again"
        raise DamageError(f"The side-car {name} is damaged or gone. {remedy}.") from error


def shard_schema(manifest: Manifest, shard: int, sidecars: bool = True) -> pa.Schema:
    def read() -> pa.Schema:
        with open_file(manifest.folder.storage, manifest.stem(shard)) as file:
            return without_views(file.schema_arrow)

    schema = reread(read, f"{manifest.folder.name}/{manifest.stem(shard)}.parquet")
    for sidecar in manifest.sidecars.of(shard, manifest.stem(shard)) if sidecars else ():
        fields = from_sidecar(manifest, sidecar, lambda file: file.schema_arrow)
        added = {field.name: field for field in fields if field.name not in MATCHED_BY}
        schema = pa.schema([*(field for field in schema if field.name not in added), *added.values()])
    return schema


def common_schema(manifest: Manifest, *, sidecars: bool = True) -> pa.Schema:
    """Every column that any shard's parquet file has, and by default those of its side-cars."""
    if not manifest.shards and manifest.job.input_schema:  # These are the columns that the first shard will have.
        return without_views(metadata_table(manifest.job, 0, manifest.job.schema.empty_table(), []).schema)
    common = pa.schema([])
    threads = reading_threads(remote=not manifest.folder.root)
    schemas = ordered_map(lambda shard: shard_schema(manifest, shard, sidecars), manifest.shards, threads)
    for shard, schema in enumerate(schemas):
        try:
            common = common if schema == common else pa.unify_schemas([common, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise UsageError(
                f"The columns of {manifest.folder.name}/{manifest.stem(shard)}.parquet do not fit those of the shards "
                f"before it ({error}). Keep shards of different lists in different folders."
            ) from error
    return common


def merged_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column that any split of a set has."""
    try:
        return pa.unify_schemas(list(schemas), promote_options="permissive")
    except pa.ArrowException as error:
        raise UsageError(
            f"The columns of the splits do not fit together ({error}). Name one split's folder."
        ) from error


def open_splits(folder: Folder, *, remedy: str | None) -> dict[str | None, Manifest]:
    """The shards of each split, or under None those of a plain folder. With a `remedy`, all must be complete."""

    # The name is the user's own spelling, which only a URL's secrets would change.
    manifests, unbegun = for_each_split(
        folder, lambda part: open_manifest(part.name if part.root else part.url, part.options, remedy=remedy)
    )
    if unbegun and remedy:
        raise UsageError(f"{folder.name} is not complete: {unbegun[0]} is missing. See img2shards status, or {remedy}.")
    return manifests


@contextmanager
def reading_set(folder: Folder, *, remedy: str | None) -> Iterator[dict[str | None, Manifest]]:
    """Open a set's splits, and keep other commands from rewriting them until the block ends."""
    with ExitStack() as locks:
        for part in split_folders(folder).values():
            locks.enter_context(reading(part))
        yield open_splits(folder, remedy=remedy)


def conform(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """With null for a column that the rows lack."""
    present = set(rows.column_names)
    columns = [rows[field.name] if field.name in present else pa.nulls(rows.num_rows, field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)
