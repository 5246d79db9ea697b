"""Open a list: find its files, check that they agree, and stream their rows."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.chunks import rechunk, to_table
from img2shards.lists.columns import Selection, asked_columns, find, output_names, select
from img2shards.lists.detect import format_by_name, given_format, open_reader
from img2shards.lists.json_types import first_rows
from img2shards.lists.locate import locate
from img2shards.lists.reader import Reader, url_columns
from img2shards.lists.schema import Judging, declared_type, judged_types, output_schema
from img2shards.lists.source import ListFile, Source
from img2shards.lists.tables import identify_table, read_table
from img2shards.options.lists import ListOptions
from img2shards.storage import remote
from img2shards.threads import ordered_map, reading_threads

_CHECKED_TEXT_FILES = 12
_CHECKED_JSON_BYTES = 4 << 20
_NOTICEABLE_PASS_BYTES = 100_000_000


@dataclass(frozen=True)
class UrlList:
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
    _selection: Selection = field(repr=False)
    _start: Callable[[int], Reader] = field(repr=False)

    def chunks(self, file_index: int, rows: int) -> Iterator[pa.Table]:
        """The rows of one file, in tables of exactly `rows` rows, except the last."""
        if rows < 1:
            raise ValueError("a chunk needs at least one row")
        reader = self._start(file_index)
        if reader.rows == 0:
            return
        selection, extras = _select_alike(reader, self.options, self._selection)
        with closing(reader.batches(selection.names)) as batches:
            wanted = first_rows(batches, self.options.limit if reader.is_json else None)
            yield from rechunk((to_table(batch, reader, selection, extras, self.schema) for batch in wanted), rows)


@dataclass(frozen=True)
class _Opened:
    """The files of a list, before its schema is known."""

    files: Sequence[ListFile]
    selection: Selection
    readers: Sequence[Reader]
    """Of the files that were looked into and have rows."""
    rows: int | None
    start: Callable[[int], Reader]
    rereadable: bool = True
    look_into: Callable[[int], Reader] | None = None
    """A reader for one more pass before the last. None for a table."""


def open_list(
    options: ListOptions,
    *,
    hash_column: str | None = None,
    computed_hash: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    skip: Callable[[str], bool] | None = None,
    judging: Callable[[], Judging] = Judging,
) -> UrlList:
    """Detect a list's layout, or raise ListError. `skip` tells which files of a folder or glob to leave out."""
    notices: list[str] = []
    if options.url_list is None or (isinstance(options.url_list, str) and not options.url_list):
        raise ListError("No list was given. Name a file of image URLs with --url_list.")
    if isinstance(options.url_list, str | os.PathLike):
        location = os.fsdecode(options.url_list)
        groups = locate(location, given_format(options), storage_options, skip)
        sources = _choose_group(groups, location, options, notices)
        opened = _open_files(sources, location, options, hash_column)
    else:
        opened = _open_table(options, hash_column)

    selection, first = opened.selection, opened.readers[0]
    names = output_names(selection.extras, computed_hash)
    saved_as = dict(zip(selection.extras, names, strict=True))
    notices += [
        f'The list\'s column "{own}" is saved as "{name}", since the output has a field of that name.'
        for own, name in saved_as.items()
        if own != name
    ]
    notices += _guesses(first, selection, options)
    rows = opened.rows
    return UrlList(
        files=tuple(opened.files),
        options=selection.applied_to(options),
        schema=output_schema(selection, names, _extra_types(opened, names, options, judging)),
        description=_describe(opened),
        notices=tuple(notices),
        column_names=tuple(first.names),
        boxes_column=None if selection.boxes is None else saved_as[selection.boxes],
        rereadable=opened.rereadable,
        estimated_rows=rows if rows is None or options.limit is None else min(rows, options.limit),
        _selection=selection,
        _start=opened.start,
    )


def _extra_types(
    opened: _Opened, names: Sequence[str], options: ListOptions, ask: Callable[[], Judging]
) -> list[pa.DataType]:
    extras, look_into = opened.selection.extras, opened.look_into
    if not (extras and look_into and opened.readers[0].is_json) or options.json_as_text:
        return [declared_type(opened.readers, extra) for extra in extras]
    judging = ask()
    new = [index for index, file in enumerate(opened.files) if file.fingerprint not in judging.judged_files]
    size = sum(opened.files[index].size or 0 for index in new)
    if size > _NOTICEABLE_PASS_BYTES and options.limit is None:
        judging.notify("Reading the list once to learn the types of its columns. --json_as_text skips this.")
    readers = (reader for reader in map(look_into, new) if reader.rows != 0)
    return judged_types(readers, extras, names, judging, options.limit)


def _open_table(options: ListOptions, hash_column: str | None) -> _Opened:
    reader = read_table(options.url_list)
    if reader.rows == 0:
        raise ListError("The table has no rows. Check url_list.")
    selection = select(reader, options, hash_column)
    return _Opened([identify_table(reader, selection.url)], selection, [reader], reader.rows, [reader].__getitem__)


def _open_files(sources: Sequence[Source], location: str, options: ListOptions, hash_column: str | None) -> _Opened:
    threads = reading_threads(remote=remote.local_path(location) is None and len(sources) > 1)
    files = list(ordered_map(lambda source: source.identify(), sources, threads))
    readers: dict[int, Reader] = {}
    for start, source in enumerate(sources):
        first = readers[start] = open_reader(source, options, asked_columns(options, hash_column))
        if first.rows != 0:
            break
    else:
        label = sources[0].label if len(sources) == 1 else remote.redact(location)
        raise ListError(f"{label} has no rows. Check --url_list.")
    selection = select(first, options, hash_column)
    resolved = selection.applied_to(options)

    def reader_of(index: int) -> Reader:
        return readers.get(index) or open_reader(sources[index], resolved, selection.names)

    def checked(index: int) -> Reader:
        if (reader := reader_of(index)).rows != 0:
            _select_alike(reader, resolved, selection)
        return reader

    def look_into(index: int) -> Reader:
        if not sources[index].rereadable:
            sources[index].make_seekable()
        return reader_of(index)

    def start_reading(index: int) -> Reader:
        reader = reader_of(index)
        sources[index].start_last_pass()
        return reader

    later = _worth_checking(sources, start, first)
    readers.update(zip(later, ordered_map(checked, later, threads), strict=True))
    filled = [reader for reader in readers.values() if reader.rows != 0]
    rows = _estimate(sources, readers)
    return _Opened(files, selection, filled, rows, start_reading, sources[0].rereadable, look_into)


def _worth_checking(sources: Sequence[Source], start: int, first: Reader) -> list[int]:
    """The later files to look into now: every parquet footer, since the schema needs them, but only some text."""
    later = list(range(start + 1, len(sources)))
    if first.schema is not None:
        return later
    if first.traits[0] == "json":  # Its keys are known only after a whole pass.
        later = [index for index in later if (sources[index].size or 0) < _CHECKED_JSON_BYTES]
    return later[::-1][:: -(-len(later) // _CHECKED_TEXT_FILES) or 1][::-1]


def _select_alike(reader: Reader, resolved: ListOptions, first: Selection) -> tuple[Selection, list[str]]:
    """The first file's columns in another file, which may spell their names differently, and its extra columns."""
    extras = [find(reader, name, "save_additional_columns") for name in first.extras]
    selection = select(reader, replace(resolved, url_list=None), first.hash)
    return replace(selection, caption=first.caption and selection.caption), extras


def _estimate(sources: Sequence[Source], readers: Mapping[int, Reader]) -> int | None:
    counts = [reader.rows for reader in readers.values() if reader.rows is not None]
    if len(counts) < len(readers):
        return None
    if len(readers) == len(sources):
        return sum(counts)
    seen = sum(sources[index].size or 0 for index in readers)
    return sum(counts) * sum(source.size or 0 for source in sources) // seen


def _choose_group(
    groups: Sequence[Sequence[Source]], location: str, options: ListOptions, notices: list[str]
) -> Sequence[Source]:
    """Of a folder's files in several formats, those that hold URLs."""
    if len(groups) == 1:
        return groups[0]
    lists = [group for group in groups if any(_holds_urls(source, options) for source in group[:3])]
    if len(lists) != 1:
        formats = [str(format_by_name(group[0].label)) for group in lists or groups]
        raise ListError(
            f"{remote.redact(location)} has files of several formats: {', '.join(formats)}. "
            f"Choose one, as in --input_format {formats[0]}, or use a glob."
        )
    others = [source.label for group in groups if group is not lists[0] for source in group]
    more = f" and {len(others) - 1} more" if len(others) > 1 else ""
    notices.append(f"Left out {others[0]}{more}: not in the format of the files that hold URLs.")
    return lists[0]


def _holds_urls(source: Source, options: ListOptions) -> bool:
    try:
        source.identify()
        reader = open_reader(source, options, ())
        return reader.rows != 0 and bool(url_columns(reader.sample()))
    except ListError:
        # A damaged parquet file is still the list, and its error is the one to show.
        return format_by_name(source.label) == "parquet"


def _guesses(first: Reader, selection: Selection, options: ListOptions) -> Iterator[str]:
    """Notices for what the user may not expect, and cannot see until the shards are read."""
    if "windows-1252" in first.traits and options.encoding is None:
        yield f"{first.label} is not UTF-8, so it is read as Windows-1252. If that is wrong, pass --encoding."
    if not first.named and not options.columns and len(first.names) > len(selection.names) == 1:
        yield f"{first.label} has no header, so only its URLs are kept. To keep more, name its columns with --columns."


def _describe(opened: _Opened) -> str:
    selection, files = opened.selection, len(opened.files)
    traits = ", ".join([f"{files} files"] * (files > 1) + list(opened.readers[0].traits))
    roles = {"URLs": selection.url, "captions": selection.caption, "boxes": selection.boxes, "hashes": selection.hash}
    columns = ", ".join(f'{role} in "{name}"' for role, name in roles.items() if name is not None)
    return " ".join((traits if "one URL a line" in traits else f"{traits}; {columns}").split())
