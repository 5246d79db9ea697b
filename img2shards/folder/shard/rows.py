"""A shard's input rows: their digest, their trip to a worker, and their way back from a shard's metadata."""

import hashlib
import json
from collections.abc import Iterator, Sequence

import pyarrow as pa

from img2shards.errors import DamageError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job
from img2shards.formats.parquet import read_metadata
from img2shards.formats.plain import plain_values
from img2shards.records import EXPECTED_HASH, FALLBACK_RANK, PROBLEM, URL, Row
from img2shards.redaction import redact_value

_DIGEST_ROWS = 256
_OF_BUFFERS = "2:"
"""Starts a digest that took its vectors from their buffers. Any other took every value as JSON text."""


def _is_vector(kind: pa.DataType) -> bool:
    """Whether a type is a list of numbers, at any depth."""
    types = pa.types
    if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
        return False
    return bool(types.is_floating(kind.value_type) or types.is_integer(kind.value_type) or _is_vector(kind.value_type))


def _buffers(array: pa.Array) -> Iterator[pa.Buffer]:
    """The bytes of a vector column, without what lies under a null or outside a slice."""

    def values(numbers: pa.Array) -> pa.Buffer:
        width = numbers.type.byte_width
        return numbers.buffers()[1].slice(numbers.offset * width, len(numbers) * width) if len(numbers) else b""

    yield values(array.is_valid().cast(pa.uint8()))
    array = array.drop_null()
    if _is_vector(array.type):
        yield values(array.value_lengths().cast(pa.int64()))
        yield from _buffers(array.flatten())
    else:
        yield values(array)


def redact_rows(rows: pa.Table) -> pa.Table:
    """The rows as they are stored: no URL has its password or its signature, in whichever column it stands."""
    for position, field in enumerate(rows.schema):
        if "string" in str(field.type) and redact_value(cells := plain_values(rows[position])) != cells:
            rows = rows.set_column(position, field, pa.array(redact_value(rows[position].to_pylist()), field.type))
    return rows


def digest_rows(rows: pa.Table, *, as_text: bool = False) -> str:
    """It depends on the values alone: not on the list's format, nor on how Arrow lays them out."""
    digest, prefix = hashlib.sha256(), ""
    for field in (field for field in rows.schema if field.name != PROBLEM):
        digest.update(f"[{json.dumps(field.name)}, [".encode())
        for start in range(0, rows.num_rows, _DIGEST_ROWS):
            part = rows[field.name].slice(start, _DIGEST_ROWS)
            if _is_vector(field.type) and not as_text:
                prefix = _OF_BUFFERS
                for buffer in _buffers(part.combine_chunks()):
                    digest.update(buffer)
            else:
                digest.update((", " * bool(start) + json.dumps(plain_values(part))[1:-1]).encode())
        digest.update(b"]]")
    return prefix + digest.hexdigest()[:32]


def has_digest(rows: pa.Table, digest: str) -> bool:
    """A digest leaves out secrets, so a list that is signed anew still fits. Those of the first releases kept them."""
    as_text = not digest.startswith(_OF_BUFFERS)
    return digest_rows(redact_rows(rows), as_text=as_text) == digest or digest_rows(rows, as_text=as_text) == digest


def pack_rows(rows: pa.Table) -> bytearray:
    """Pickling a slice would carry the whole table that it was cut from."""

    def write(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)

    # Measuring first saves a copy of the shard.
    write(counter := pa.MockOutputStream())
    data = bytearray(counter.size())
    write(pa.FixedSizeBufferWriter(pa.py_buffer(data)))
    return data


def unpack_rows(data: bytearray) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def fallback_columns(schema: pa.Schema) -> list[str]:
    ranks = {int(rank): field.name for field in schema if (rank := (field.metadata or {}).get(FALLBACK_RANK))}
    return [ranks[rank] for rank in sorted(ranks)]


def _fallback_urls(rows: pa.Table) -> list[tuple[str, ...]]:
    """Each row's mirrors, in order and without repeats. Like the URL's cell, a mirror's may hold several."""
    if not (names := fallback_columns(rows.schema)):
        return [()] * rows.num_rows
    from img2shards.lists.readers.arrays import texts_of
    from img2shards.lists.urls import split_urls

    def mirrors(own: str | None, *cells: str | None) -> tuple[str, ...]:
        found = (url for cell in cells if cell for url in split_urls(cell.strip()))
        return tuple(dict.fromkeys(url for url in found if url and url != own))

    return list(map(mirrors, *(texts_of(rows[name]) for name in (URL, *names))))


def rows_to_fetch(rows: pa.Table, indexes: Sequence[int], boxes_column: str | None) -> Iterator[Row]:
    absent = [None] * rows.num_rows
    urls = rows[URL].to_pylist()
    boxes = rows[boxes_column].to_pylist() if boxes_column else absent
    hashes = rows[EXPECTED_HASH].to_pylist() if EXPECTED_HASH in rows.column_names else absent
    mirrors = _fallback_urls(rows)
    return (Row(index, urls[index], boxes[index], hashes[index], mirrors[index]) for index in indexes)


def stored_rows(folder: Folder, job: Job, shard: int, count: int | None) -> pa.Table:
    """The input rows, from the shard's own parquet file. Raises DamageError or FileNotFoundError."""
    stem, schema = job.naming.stem(shard), job.schema
    table = read_metadata(folder.storage, stem)
    # Ours is whole or absent. img2dataset's may lack rows, which only its marker would show.
    if count is None and "reason" not in table.column_names:
        raise DamageError(f"{stem}.parquet belongs to a shard that img2dataset never finished")
    count = table.num_rows if count is None else count
    is_whole = {"key", "error_message", *schema.names} - {PROBLEM} <= set(table.column_names) and len(table) == count
    if is_whole and table["key"].to_pylist() != job.keys(shard, table):
        table = table.sort_by("key")  # img2dataset stores rows as they come.
    if not is_whole or table["key"].to_pylist() != job.keys(shard, table):
        raise DamageError(f"{stem}.parquet does not hold every row of its shard")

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
