"""Open a list: find its files, check that they agree, and stream their rows."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.choosing import JobHistory, find_list
from img2shards.lists.chunks import SHARD_LIMIT, RowStream, beside_list, masked, row_for_each_url, to_table
from img2shards.lists.columns import (
    ChosenColumns,
    column_notices,
    describe,
    find,
    other_image_columns,
    output_names,
    select,
)
from img2shards.lists.files.source import ByteSource, ListClosed, ListFile
from img2shards.lists.inference import declared_type, infer_types
from img2shards.lists.readers.arrays import texts_of
from img2shards.lists.readers.columnar import as_table, identify_table, read_table
from img2shards.lists.readers.detect import open_reader
from img2shards.lists.readers.reader import Batches, ListReader
from img2shards.lists.urls import split_cells
from img2shards.machine import ordered_map, reading_threads
from img2shards.options.lists import ListOptions
from img2shards.records import CAPTION, CLASS_INDEX, EXPECTED_HASH, FALLBACK_RANK, LABEL, PROBLEM, SERVED_URL, URL
from img2shards.storage import remote

Notify = Callable[[str], None]
RowFilter = Callable[[ListReader, Sequence[str]], Batches]
"""Reads some columns of a file, and marks the rows that are kept."""
Share = Callable[[range], Sequence[range]]
"""From the positions of some rows in a file to those among them that are needed."""

_CHECKED_TEXT_FILES = 12
_CHECKED_JSON_BYTES = 4 << 20
_NOTICEABLE_PASS_BYTES = 100_000_000
_SPLIT_NOTICE = (
    "Some cells hold several URLs, and each becomes a row. To keep such a cell whole, pass --split_urls False."
)


@dataclass(frozen=True)
class UrlList:
    """A list whose layout is known, ready to give its rows."""

    rules: ClassVar[int] = 4
    """Counts the changes to how files become rows. Shards that were made by earlier rules are checked against these."""

    files: tuple[ListFile, ...]
    """In reading order."""
    options: ListOptions
    """As given, but with the list's own names for the columns, detected ones included."""
    schema: pa.Schema
    """Of every chunk."""
    description: str
    notices: tuple[str, ...]
    column_names: tuple[str, ...]
    boxes_column: str | None
    """The name of `bbox_col` within `schema`."""
    rereadable: bool
    estimated_rows: int | None
    first_kept: bytes
    """Which of the first rows meet --where, so that a run can tell if the condition now chooses others."""
    _first: ListReader = field(repr=False)
    _chosen: ChosenColumns
    _sources: Sequence[ByteSource]
    _reader: Callable[[int], ListReader]
    _notify: Notify
    _where: RowFilter | None
    _working_folder: str | None
    """None unless rows may name local files."""
    _masks: tuple[Sequence[pa.ChunkedArray], ...] = ()
    """Each has a mask for every file, over the rows that those before it leave."""
    _closed: threading.Event = field(default_factory=threading.Event)

    @property
    def can_skip(self) -> bool:
        """Whether row i of a file is row i of what it gives, so that rows can be counted without being read."""
        return self.rereadable and self.options.split_urls is False and not (self._where or self._masks)

    def starts_with_plain_urls(self) -> bool:
        """Whether each of the first cells is one URL and nothing else."""
        return not split_cells([cell and cell.strip() for cell in texts_of(self._first.sample[self._chosen.url])])

    def tables(self, file_index: int, share: Share | None = None) -> Iterator[pa.Table]:
        """The rows of one file, a few MB at a time. Those outside `share` may come without their columns."""
        tables = self._tables(file_index, share if share and self.can_skip else lambda rows: [rows])
        return reduce(masked, (masks[file_index] for masks in self._masks), tables)

    def rows(self, file_index: int, share: Share | None = None) -> RowStream:
        return RowStream(self.tables(file_index, share), SHARD_LIMIT)

    def chunks(self, file_index: int, rows: int) -> Iterator[pa.Table]:
        """The rows of one file, in tables of exactly `rows` rows, except the last."""
        return iter(partial(self.rows(file_index).take, rows), None)

    def keeping(self, mask: pa.ChunkedArray, counts: Sequence[int]) -> "UrlList":
        """The same list with only the rows for which the mask is true. It covers so many rows of each file."""
        masks = [mask[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
        rows = sum(chunk.true_count for chunk in mask.chunks)
        return replace(self, _masks=(*self._masks, masks), estimated_rows=min(rows, self.options.limit or rows))

    def other_image_columns(self) -> list[str]:
        """The columns besides the chosen one whose first rows look like URLs of images, the likeliest first."""
        return other_image_columns(self._first, self._chosen.url)

    def close(self) -> None:
        """From any thread, make `chunks` raise at its next batch, or at once if it is waiting on a pipe."""
        self._closed.set()
        for source in self._sources:
            source.close()

    def _tables(self, file_index: int, share: Share) -> Iterator[pa.Table]:
        reader, position = self._reader(file_index), 0
        for source in self._sources[file_index : file_index + 1]:
            source.start_last_pass()
        if reader.rows == 0:
            return
        chosen, location = select(reader, self.options, self._chosen.hash), self.files[file_index].location
        extras = [find(reader, name, "save_additional_columns") for name in self._chosen.extras]
        on_split = None if self.options.split_urls is False else partial(self._notify, _SPLIT_NOTICE)
        working_folder = self._working_folder if location.startswith("/") else None
        place = partial(beside_list, os.path.dirname(location), working_folder) if working_folder else None

        def wanted(count: int) -> list[range]:
            return [range(s.start - position, s.stop - position) for s in share(range(position, position + count))]

        with closing(
            self._where(reader, chosen.names) if self._where else reader.batches(chosen.names, wanted)
        ) as read:
            for batch in read:
                if self._closed.is_set():
                    raise ListClosed(f"{reader.label} was closed while it was being read.")
                position += len(batch.numbers)
                if batch.columns:
                    table = to_table(batch, reader, chosen, extras, self.schema)
                    yield from row_for_each_url(table, batch, reader.unit, on_split, place)
                else:
                    yield pa.table([pa.nulls(len(batch.numbers))], ["unread"])


def open_list(
    options: ListOptions,
    *,
    hash_column: str | None = None,
    computed_hash: str | None = None,
    measures: Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
    skip: Callable[[str], bool] = lambda name: False,
    working_folder: str | None = None,
    history: JobHistory | None = None,
    notify: Notify = lambda text: None,
    make_filter: Callable[[Sequence[ListReader], Notify], RowFilter] | None = None,
) -> UrlList:
    """Detect a list's layout, or raise ListError.

    `skip` tells which files of a folder or glob to leave out. `working_folder` is what relative paths count from, or
    None if rows may not name local files. `notify` gets the notices that cannot be in `UrlList.notices`: that of a
    long wait before this returns, and those that arise while the rows are read.
    """
    history, notices, returned = history or JobHistory(), list[str](), False

    def notice(text: str) -> None:
        if text not in notices:
            notices.append(text)
            if returned:
                notify(text)

    found: Sequence[ByteSource] | ListReader
    if not isinstance(options.url_list, str | os.PathLike):
        label, found = "url_list", read_table(as_table(options))
    else:
        label = remote.redact(os.fsdecode(options.url_list))
        found, options = find_list(options, storage_options, skip, history, notice, local_files=bool(working_folder))
    sources = [] if isinstance(found, ListReader) else found
    threads = reading_threads(remote=len(sources) > 1 and remote.local_path(label) is None)
    files = list(ordered_map(lambda source: source.identity, sources, threads))
    readers = {0: found} if isinstance(found, ListReader) else {}

    def reader_of(index: int) -> ListReader:
        return readers.get(index) or open_reader(sources[index], options, [hash_column] if hash_column else [], notice)

    for start in range(len(sources) or 1):
        if (first := readers.setdefault(start, reader_of(start))).rows != 0:
            break
    else:
        raise ListError(f"{first.label if len(sources) == 1 else label} has no rows. Check --url_list.")
    if options.caption_col not in (None, "", *first.all_names) and first.traits[0] == "txt":
        notice(f"--caption_col is ignored, since {first.label} has nothing but URLs. No captions are saved.")
        options = replace(options, caption_col="")
    if options.caption_col is None and history.columns is not None and CAPTION not in history.columns:
        options = replace(options, caption_col="")
    chosen = select(first, options, hash_column)
    # From here on, `reader_of` looks for the first file's columns.
    options, files = chosen.applied_to(options), files or [identify_table(first, chosen.url)]
    later = _worth_checking(sources, start, first)
    readers.update(zip(later, ordered_map(reader_of, later, threads), strict=True))
    filled = [reader for reader in readers.values() if reader.rows != 0]
    for reader in filled:
        select(reader, options, chosen.hash)

    where, rows = make_filter(filled, notice) if make_filter else None, _estimate(sources, readers)
    kept: Sequence[bool] = [True]
    # Columns that do not line up, or a condition that fails on real values, then show before anything is written.
    if where or first.is_json:
        with closing((where or ListReader.batches)(first, chosen.names)) as batches:
            kept = next((batch.kept or kept for batch in batches), kept)
        rows = round((rows or 0) * sum(kept) / len(kept)) or None
    of_labels = (LABEL, CLASS_INDEX) if chosen.label else ()
    names = output_names(chosen.extras, computed_hash, SERVED_URL if chosen.fallbacks else None, *measures, *of_labels)
    saved_as = dict(zip(chosen.extras, names, strict=True))
    if first.is_json and saved_as and not options.json_as_text:
        kinds = _json_types(sources, reader_of, saved_as, options.rows_read, history, notify)
    else:
        kinds = [declared_type(filled, extra) for extra in saved_as]
    marks = {name: {FALLBACK_RANK: str(rank)} for rank, name in enumerate(chosen.fallbacks)}
    extras = (pa.field(saved_as[own], kind, metadata=marks.get(own)) for own, kind in zip(saved_as, kinds, strict=True))
    ours = {CAPTION: chosen.caption, LABEL: chosen.label, EXPECTED_HASH: chosen.hash, URL: True, PROBLEM: True}
    returned = True
    return UrlList(
        files=tuple(files),
        options=options,
        schema=pa.schema([*extras, *((name, pa.string()) for name, used in ours.items() if used)]),
        description=describe(first, chosen, len(files)),
        notices=(*column_notices(first, chosen, saved_as), *notices),
        column_names=(*first.names, *first.partitions),
        boxes_column=chosen.boxes and saved_as[chosen.boxes],
        rereadable=all(source.rereadable for source in sources),
        estimated_rows=rows and min(rows, options.limit or rows),
        first_kept=bytes(kept),
        _first=first,
        _chosen=chosen,
        _sources=sources,
        _reader=reader_of,
        _notify=notice,
        _where=where,
        _working_folder=working_folder,
    )


def _worth_checking(sources: Sequence[ByteSource], start: int, first: ListReader) -> list[int]:
    """The later files to look into now: every parquet footer, since the schema needs them, but only some text."""
    # The keys of a JSON document are known only after a whole pass.
    later = [
        i for i in range(start + 1, len(sources)) if first.traits[0] != "json" or sources[i].size < _CHECKED_JSON_BYTES
    ]
    return later if first.schema is not None else later[::-1][:: -(-len(later) // _CHECKED_TEXT_FILES) or 1][::-1]


def _estimate(sources: Sequence[ByteSource], readers: Mapping[int, ListReader]) -> int | None:
    counts = [reader.rows for reader in readers.values() if reader.rows is not None]
    scale = sum(s.size for s in sources) / sum(sources[i].size for i in readers) if len(readers) < len(sources) else 1
    return round(sum(counts) * scale) if len(counts) == len(readers) else None


def _json_types(
    sources: Sequence[ByteSource],
    reader_of: Callable[[int], ListReader],
    saved_as: Mapping[str, str],
    limit: int | None,
    history: JobHistory,
    notify: Notify,
) -> list[pa.DataType]:
    """One pass over the files that the job does not know yet, as far as the batch in which --limit falls."""
    new = [index for index, source in enumerate(sources) if source.identity.fingerprint not in history.fingerprints]
    if sum(sources[index].size for index in new) > _NOTICEABLE_PASS_BYTES and limit is None:
        notify("Reading the list once to learn the types of its columns. --json_as_text skips this.")

    def columns() -> Iterator[Sequence[Any]]:
        rows = 0
        for reader in (reader for reader in map(reader_of, new) if reader.rows != 0):
            for batch in reader.batches([find(reader, name, "save_additional_columns") for name in saved_as]):
                yield batch.columns if reader.is_json else [[""]] * len(saved_as)
                if limit and (rows := rows + len(batch.numbers)) >= limit:
                    return

    known = {field.name: field.type for field in history.schema or ()}
    return infer_types(columns(), [known.get(name, pa.null()) for name in saved_as.values()])
