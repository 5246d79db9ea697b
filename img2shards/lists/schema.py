"""One schema for all of a list's files: each extra column gets a type that holds its values in every one of them."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.columns import ChosenColumns, find
from img2shards.lists.readers.arrays import plain_type
from img2shards.lists.readers.json.types import infer_types
from img2shards.lists.readers.reader import ListReader
from img2shards.records import CAPTION, EXPECTED_HASH, FALLBACK_RANK, LABEL, PROBLEM, URL


def output_schema(chosen: ChosenColumns, names: Sequence[str], kinds: Sequence[pa.DataType]) -> pa.Schema:
    ours = {CAPTION: chosen.caption, LABEL: chosen.label, EXPECTED_HASH: chosen.hash, URL: True, PROBLEM: True}
    marks = {name: {FALLBACK_RANK: str(rank)} for rank, name in enumerate(chosen.fallbacks)}
    extras = (
        pa.field(name, kind, metadata=marks.get(own))
        for own, name, kind in zip(chosen.extras, names, kinds, strict=True)
    )
    return pa.schema([*extras, *((name, pa.string()) for name, used in ours.items() if used)])


def inferred_types(
    readers: Iterable[ListReader],
    extras: Sequence[str],
    names: Sequence[str],
    recorded: pa.Schema | None,
    limit: int | None,
) -> list[pa.DataType]:
    """`names` are those that the extra columns are saved under."""
    known = {field.name: field.type for field in recorded or ()}
    files = ((reader, [find(reader, extra, "save_additional_columns") for extra in extras]) for reader in readers)
    return infer_types(files, [known.get(name) for name in names], limit)


def declared_type(readers: Sequence[ListReader], extra: str, flag: str = "save_additional_columns") -> pa.DataType:
    """Text, in a file that declares none."""
    merged = pa.null()
    for reader in readers:
        name = find(reader, extra, flag)
        kind = pa.string() if reader.schema is None else plain_type(reader.schema.field(name).type)
        if pa.types.is_null(merged):
            merged = kind
        elif kind != merged:
            try:
                schemas = [pa.schema([(name, merged)]), pa.schema([(name, kind)])]
                merged = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            except pa.ArrowException:
                raise ListError(
                    f'The column "{name}" is {kind} in {reader.label}, but {merged} in the files before it. '
                    f"Give it one type, or leave it out of --{flag}."
                ) from None
    return merged
