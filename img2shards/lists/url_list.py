"""Open a list: find its files, check that they agree, and stream their rows."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.choosing import choose_files, read_image_folder
from img2shards.lists.chunks import RowStream, masked, to_tables
from img2shards.lists.columns import output_names, select_alike
from img2shards.lists.files.image_folder import SUBFOLDER
from img2shards.lists.files.locate import NoListFile, locate
from img2shards.lists.files.source import ByteSource, ListClosed, ListFile
from img2shards.lists.filtering import RowFilter, passing_share, tested_batches
from img2shards.lists.first_release import FIRST_RULES
from img2shards.lists.history import JobHistory
from img2shards.lists.notices import SPLIT_NOTICE, column_notices, describe, other_image_columns
from img2shards.lists.opening import OpenedFiles, open_files, open_table
from img2shards.lists.readers.detect import given_format
from img2shards.lists.readers.json.types import first_rows
from img2shards.lists.readers.reader import ListReader
from img2shards.lists.readers.tables import as_table, read_table
from img2shards.lists.schema import declared_type, inferred_types, output_schema
from img2shards.options.lists import ListOptions
from img2shards.records import CLASS_INDEX, LABEL, SERVED_URL
from img2shards.storage import remote

_NOTICEABLE_PASS_BYTES = 100_000_000


@dataclass(frozen=True)
class UrlList:
    """A list whose layout is known, ready to give its rows."""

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
    rules: int
    """The version of the rules by which the files become rows. A job records it, and keeps to it."""
    _opened: OpenedFiles = field(repr=False)
    _notify: Callable[[str], None] = field(repr=False)
    _closed: threading.Event = field(default_factory=threading.Event, repr=False)
    _where: RowFilter | None = field(default=None, repr=False)
    _masks: tuple[Sequence[pa.ChunkedArray], ...] = field(default=(), repr=False)
    """Each has a mask for every file, over the rows that those before it leave."""

    def rows(self, file_index: int) -> RowStream:
        return RowStream(reduce(masked, (masks[file_index] for masks in self._masks), self._tables(file_index)))

    def chunks(self, file_index: int, rows: int) -> Iterator[pa.Table]:
        """The rows of one file, in tables of exactly `rows` rows, except the last."""
        if rows < 1:
            raise ValueError("a chunk needs at least one row")
        return iter(partial(self.rows(file_index).take, rows), None)

    def keeping(self, mask: pa.ChunkedArray, counts: Sequence[int]) -> "UrlList":
        """The same list with only the rows for which the mask is true. It covers so many rows of each file."""
        masks = [mask[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
        rows = sum(chunk.true_count for chunk in mask.chunks)
        return replace(self, _masks=(*self._masks, masks), estimated_rows=min(rows, self.options.limit or rows))

    def other_image_columns(self) -> list[str]:
        """The columns besides the chosen one whose first rows look like URLs of images, the likeliest first."""
        return other_image_columns(self._opened.readers[0], self._opened.chosen.url)

    def close(self) -> None:
        """From any thread, make `chunks` raise at its next batch, or at once if it is waiting on a pipe."""
        self._closed.set()
        for source in self._opened.sources:
            source.close()

    def _tables(self, file_index: int) -> Iterator[pa.Table]:
        reader = self._opened.start(file_index)
        if reader.rows == 0:
            return
        chosen, extras = select_alike(reader, self.options, self._opened.chosen)
        splits = self.rules != FIRST_RULES and self.options.split_urls is not False
        on_split = partial(self._notify, SPLIT_NOTICE) if splits else None
        batches = tested_batches(reader, chosen.names, self._where) if self._where else reader.batches(chosen.names)
        with closing(batches):
            for batch in first_rows(batches, self.options.rows_read if reader.is_json else None):
                if self._closed.is_set():
                    raise ListClosed(reader.label)
                yield from to_tables(batch, reader, chosen, extras, self.schema, self.rules, on_split)


def open_list(
    options: ListOptions,
    *,
    hash_column: str | None = None,
    computed_hash: str | None = None,
    measures: Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
    skip: Callable[[str], bool] | None = None,
    allow_local_files: bool = False,
    history: JobHistory | None = None,
    notify: Callable[[str], None] = lambda text: None,
    make_filter: Callable[[Sequence[ListReader], Callable[[str], None]], RowFilter] | None = None,
) -> UrlList:
    """Detect a list's layout, or raise ListError.

    `skip` tells which files of a folder or glob to leave out. `notify` gets the notices that cannot be in
    `UrlList.notices`: that of a long wait before this returns, and those that arise while the rows are read.
    """
    history = history or JobHistory()
    notices: list[str] = []
    returned = False

    def notice(text: str) -> None:
        if text not in notices:
            notices.append(text)
            if returned:
                notify(text)

    if options.url_list is None or (isinstance(options.url_list, str) and not options.url_list):
        raise ListError("No list was given. Name a file of image URLs with --url_list.")
    if not isinstance(options.url_list, str | os.PathLike):
        found: Sequence[ByteSource] | ListReader = read_table(as_table(options))
    elif isinstance(found := _find(options, storage_options, skip or (lambda name: False), notice), ListReader):
        if not allow_local_files:
            raise ListError(
                f"{found.label} has images but no list. To make shards of them, pass --allow_local_files True."
            )
        options = replace(options, save_additional_columns=options.save_additional_columns or (SUBFOLDER,))
    if isinstance(found, ListReader):
        opened = open_table(found, options, hash_column, history)
    else:
        opened = open_files(found, os.fsdecode(options.url_list), options, hash_column, history, notice)

    chosen, first = opened.chosen, opened.readers[0]
    where, rows = make_filter(opened.readers, notice) if make_filter else None, opened.rows
    rereadable = all(source.rereadable for source in opened.sources)
    if where:
        share = passing_share(first, chosen.url, where) if rereadable else 0
        rows = round((rows or 0) * share) or None
    of_labels = (LABEL, CLASS_INDEX) if chosen.label else ()
    names = output_names(chosen.extras, computed_hash, SERVED_URL if chosen.fallbacks else None, *measures, *of_labels)
    saved_as = dict(zip(chosen.extras, names, strict=True))
    notices += column_notices(first, chosen, options, saved_as)
    schema = output_schema(chosen, names, _extra_types(opened, names, options, history, notify))
    returned = True
    return UrlList(
        files=tuple(opened.files),
        options=chosen.applied_to(options),
        schema=schema,
        description=describe(first, chosen, len(opened.files)),
        notices=tuple(notices),
        column_names=(*first.names, *first.partitions),
        boxes_column=None if chosen.boxes is None else saved_as[chosen.boxes],
        rereadable=rereadable,
        estimated_rows=rows if rows is None or options.limit is None else min(rows, options.limit),
        rules=opened.rules,
        _opened=opened,
        _notify=notice,
        _where=where,
    )


def _find(
    options: ListOptions,
    storage_options: Mapping[str, Any] | None,
    skip: Callable[[str], bool],
    notify: Callable[[str], None],
) -> Sequence[ByteSource] | ListReader:
    """The files of the list, or else the reader of a folder of images."""
    location = os.fsdecode(options.url_list)
    path = None if location == "-" else remote.local_path(location)
    try:
        groups = locate(location, given_format(options), storage_options, skip)
    except NoListFile:
        if path and (images := read_image_folder(path, [], options, skip)):
            return images
        raise
    images = read_image_folder(path, groups, options, skip) if path else None
    return images or choose_files(groups, remote.redact(location), options, notify)


def _extra_types(
    opened: OpenedFiles, names: Sequence[str], options: ListOptions, history: JobHistory, notify: Callable[[str], None]
) -> list[pa.DataType]:
    extras, look_into = opened.chosen.extras, opened.look_into
    if not (extras and look_into and opened.readers[0].is_json) or options.json_as_text:
        return [declared_type(opened.readers, extra) for extra in extras]
    new = [index for index, file in enumerate(opened.files) if file.fingerprint not in history.fingerprints]
    size = sum(opened.files[index].size or 0 for index in new)
    if size > _NOTICEABLE_PASS_BYTES and options.rows_read is None:
        notify("Reading the list once to learn the types of its columns. --json_as_text skips this.")
    readers = (reader for reader in map(look_into, new) if reader.rows != 0)
    return inferred_types(readers, extras, names, history.schema, options.rows_read)
