"""A shard's input rows: their digest, their trip to a worker, and their way back from a shard's metadata."""

import hashlib
import json
from collections.abc import Iterator, Sequence

import pyarrow as pa

from img2shards.errors import DamageError
from img2shards.formats.parquet import read_metadata
from img2shards.formats.plain import plain_values
from img2shards.records import EXPECTED_HASH, PROBLEM, URL, Row
from img2shards.store.folder import Folder
from img2shards.store.job.record import Job


def digest_rows(rows: pa.Table) -> str:
    """Depends on the values alone: not on the list's format, nor on how Arrow lays them out."""
    digest = hashlib.sha256()
    for name in rows.column_names:
        if name != PROBLEM:
            digest.update(json.dumps([name, plain_values(rows[name])]).encode())
    return digest.hexdigest()[:32]


def pack_rows(rows: pa.Table) -> bytes:
    """Pickling a slice would carry the whole table that it was cut from."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return bytes(sink.getvalue())


def unpack_rows(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def rows_to_fetch(rows: pa.Table, indexes: Sequence[int], boxes_column: str | None) -> Iterator[Row]:
    absent = [None] * rows.num_rows
    urls = rows[URL].to_pylist()
    boxes = rows[boxes_column].to_pylist() if boxes_column else absent
    hashes = rows[EXPECTED_HASH].to_pylist() if EXPECTED_HASH in rows.column_names else absent
    return (Row(index, urls[index], boxes[index], hashes[index]) for index in indexes)


def stored_rows(folder: Folder, job: Job, shard: int, count: int | None) -> pa.Table:
    """The input rows, from the shard's own parquet file. Raises DamageError or FileNotFoundError."""
    stem, schema = job.naming.stem(shard), job.schema
    table = read_metadata(folder.storage, stem)
    # Ours is whole or absent. img2dataset's may lack rows, which only its marker would show.
    if count is None and "reason" not in table.column_names:
        raise DamageError(f"{stem}.parquet belongs to a shard that img2dataset never finished")
    count = table.num_rows if count is None else count
    expected = [job.naming.key(shard, index) for index in range(count)]
    needed = {"key", "error_message", *schema.names} - {PROBLEM}
    if not needed <= set(table.column_names) or sorted(map(str, table["key"].to_pylist())) != expected:
        raise DamageError(f"{stem}.parquet does not hold every row of its shard")
    if table["key"].to_pylist() != expected:
        table = table.sort_by("key")

    def column(field: pa.Field) -> pa.ChunkedArray | pa.Array:
        if field.name == PROBLEM:
            pairs = zip(table[URL].to_pylist(), table["error_message"].to_pylist(), strict=True)
            return pa.array([None if url else message or "the row has no URL" for url, message in pairs], pa.string())
        stored = table[field.name]
        try:
            return stored if stored.type == field.type else stored.cast(field.type)
        except pa.ArrowException:
            if field.type != pa.string():
                raise DamageError(f"{stem}.parquet holds {field.name} as {stored.type}, not {field.type}") from None
            return pa.array(
                [None if value is None else json.dumps(value) for value in plain_values(stored)], field.type
            )

    return pa.table([column(field) for field in schema], schema=schema)
