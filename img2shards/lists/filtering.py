"""Read a file's batches together with a test of each row. The test itself, which is SQL, is made elsewhere."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Any, NamedTuple

from img2shards.lists.readers.reader import ListReader, RowBatch


class RowTest(NamedTuple):
    columns: Sequence[str]
    passes: Callable[[Sequence[Any]], list[bool]]
    """From those columns of a batch to an answer for each row."""


RowFilter = Callable[[ListReader], AbstractContextManager[RowTest]]


def tested_batches(reader: ListReader, names: Sequence[str], where: RowFilter) -> Generator[RowBatch, None, None]:
    """A line that cannot be read cannot be judged. It stays, and so is counted as a failure."""
    with where(reader) as test:
        reader.check(wanted := list(dict.fromkeys([*names, *test.columns])))
        with closing(reader.batches(wanted)) as batches:
            for batch in batches:
                passes = test.passes([batch.columns[wanted.index(name)] for name in test.columns])
                kept = [passed or index in batch.problems for index, passed in enumerate(passes)]
                yield replace(batch, columns=batch.columns[: len(names)], kept=kept)


def passing_share(reader: ListReader, url_column: str, where: RowFilter) -> float:
    """Of the first batch. A condition that fails on real values then does so before anything is written."""
    with closing(tested_batches(reader, [url_column], where)) as batches:
        kept = next((batch.kept for batch in batches if batch.kept), [True])
    return sum(kept) / len(kept)
