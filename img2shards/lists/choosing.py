"""Decide what the list is, among all that a folder, a glob or an archive holds."""

import os
from collections.abc import Callable, Sequence

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.columns import columns_of_urls
from img2shards.lists.files.archives import unpack
from img2shards.lists.files.image_folder import SUBFOLDER, list_images
from img2shards.lists.files.names import ARCHIVE, LAST_CHOICES, format_by_name, group_by_format, may_be_list
from img2shards.lists.files.source import ByteSource
from img2shards.lists.readers.arrays import string_array
from img2shards.lists.readers.detect import given_format, open_reader
from img2shards.lists.readers.reader import ListReader, ReadRequest
from img2shards.lists.readers.tables import read_table
from img2shards.options.lists import ListOptions
from img2shards.records import URL

Groups = Sequence[Sequence[ByteSource]]
"""Files, in one group for each format."""


def choose_files(
    groups: Groups, label: str, options: ListOptions, notify: Callable[[str], None]
) -> Sequence[ByteSource]:
    """The files of the format that holds URLs, with archives replaced by the lists in them."""
    sources = _choose_format(groups, label, options, notify)
    if len(sources) > 1 and _format(sources) != ARCHIVE:
        return sources
    return [file for source in sources for file in _lists_in(source, options, notify)]


def _lists_in(source: ByteSource, options: ListOptions, notify: Callable[[str], None]) -> Sequence[ByteSource]:
    members = unpack(source, lambda name: may_be_list(name) and format_by_name(name) != ARCHIVE)
    if members is None:
        return [source]
    by_name = {member.label: member for member in members}
    groups = [[by_name[name] for name in group] for group in group_by_format(by_name, given_format(options))]
    if not groups:
        raise ListError(f"There is no list file in {source.label}. If it holds images, unpack it and name the folder.")
    return _choose_format(groups, source.label, options, notify)


def _choose_format(
    groups: Groups, label: str, options: ListOptions, notify: Callable[[str], None]
) -> Sequence[ByteSource]:
    if len(groups) == 1:
        return groups[0]
    first = [group for group in groups if _format(group) not in LAST_CHOICES]
    lists = [group for group in first if has_urls(group, options)]
    lists = (
        lists or [group for group in groups if group not in first and has_urls(group, options)] or first or [*groups]
    )
    if len(lists) != 1:
        formats = [str(_format(group)) for group in lists]
        raise ListError(
            f"{label} has files of several formats: {', '.join(formats)}. "
            f"Choose one, as in --input_format {min(formats, key=ARCHIVE.__eq__)}, or use a glob."
        )
    others = [source.label for group in groups if group is not lists[0] for source in group]
    more = f" and {len(others) - 1} more" if len(others) > 1 else ""
    notify(f"Left out {others[0]}{more}: not in the format of the files that hold URLs.")
    return lists[0]


def _format(group: Sequence[ByteSource]) -> str | None:
    return format_by_name(group[0].label)


def has_urls(group: Sequence[ByteSource], options: ListOptions) -> bool:
    return _format(group) == ARCHIVE or any(_file_has_urls(source, options) for source in group[:3])


def _file_has_urls(source: ByteSource, options: ListOptions) -> bool:
    try:
        reader = open_reader(source, ReadRequest(options))
        return reader.rows != 0 and bool(columns_of_urls(reader))
    except ListError as error:
        # A damaged parquet file, or text in a wrong encoding, is still the list, and its error is the one to show.
        return format_by_name(source.label) in ("parquet", "xlsx") or isinstance(error.__cause__, UnicodeError)


def read_image_folder(
    path: str, groups: Groups, options: ListOptions, skip: Callable[[str], bool]
) -> ListReader | None:
    """The images under a folder or glob, if it has some and has no list. Files of captions or labels are no list."""
    if os.path.lexists(path) and not os.path.isdir(path):
        return None
    if groups and (options.url_col or options.input_format or any(has_urls(group, options) for group in groups)):
        return None
    paths, folders = list_images(path, skip)
    table = pa.table({URL: string_array(paths), SUBFOLDER: string_array(folders)})
    return read_table(table, path, f"a folder of {len(paths):,} images") if paths else None
