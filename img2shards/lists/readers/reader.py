"""What every format's reader gives: a file's column names, and its cells in batches."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from img2shards.lists.first_release import CURRENT_RULES
from img2shards.options.lists import ListOptions

BATCH_ROWS = 4096
BATCH_BYTES = 4 << 20
"""A batch ends at whichever comes first, so that wide rows cost no more memory than narrow ones."""


@dataclass(frozen=True)
class ReadRequest:
    """What a job asks of a file's reader."""

    options: ListOptions
    columns: Sequence[str] = ()
    """The names of the columns that the job needs."""
    rules: int = CURRENT_RULES
    notify: Callable[[str], None] = lambda text: None


@dataclass(frozen=True)
class RowBatch:
    """Some consecutive rows of a file, by column."""

    columns: Sequence[Any]
    """The columns asked for, each an Arrow array, a JsonColumn, or a sequence of str or None."""
    numbers: Sequence[int]
    """Where each row is in the file, counted from 1."""
    problems: Mapping[int, str] = field(default_factory=dict)
    """By position in the batch, the end of a sentence: "has 5 fields, expected 2"."""
    kept: Sequence[bool] | None = None
    """Which rows meet --where, if there is one."""


@dataclass(frozen=True)
class ListReader:
    """One file of a list, with its layout detected."""

    label: str
    traits: Sequence[str]
    """What was detected, the format first."""
    unit: str
    """What `RowBatch.numbers` counts: line, record or row."""
    names: Sequence[str]
    rows: int | None
    """An estimate, but 0 only if the file surely has no row."""
    sample: Callable[[], Mapping[str, Sequence[object]]]
    """The first cells of the columns that could hold URLs."""
    batches: Callable[[Sequence[str]], Generator[RowBatch, None, None]]
    schema: pa.Schema | None = None
    """None if the file declares no types."""
    caption: str | None = None
    """The column that is the caption even if none is asked for."""
    named: bool = True
    """The file itself names its columns."""
    check: Callable[[Sequence[str]], None] = lambda names: None
    """Raises ListError if these columns cannot be read side by side."""
    bare: bool = False
    """The file is a txt list, with nothing but URLs."""
    nested: Sequence[str] = ()
    """Dotted names for the fields within columns, which `batches` takes too."""
    partitions: Sequence[str] = ()
    """Names for the columns that the file's folders give, which `batches` takes too."""
    deep_sample: Callable[[], Mapping[str, Sequence[object]]] = dict
    """The first cells of the nested fields, and of the columns of lists that `sample` leaves out."""

    @property
    def all_names(self) -> list[str]:
        return [*self.names, *self.nested, *self.partitions]

    @property
    def is_json(self) -> bool:
        return self.traits[0] in ("json", "jsonl")


def rows_per_batch(row_bytes: float) -> int:
    return max(1, min(BATCH_ROWS, int(BATCH_BYTES / max(row_bytes, 1))))


def fold(name: str) -> str:
    """A column's name without what people vary: case, stray spaces, and the sign between words."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
