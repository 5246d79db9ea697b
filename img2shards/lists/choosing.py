"""Decide what the list is. In a folder, a glob or an archive, it is the files that have the column of URLs."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.columns import columns_of_urls, default_caption
from img2shards.lists.files.archives import unpack
from img2shards.lists.files.locate import ARCHIVE, LAST_CHOICES, format_by_name, locate, no_list_in, possible_lists
from img2shards.lists.files.source import ByteSource, LocalFile
from img2shards.lists.image_sets import SPLIT, SUBFOLDER, metadata_reader, read_image_set, side_file_test
from img2shards.lists.readers.columnar import read_table
from img2shards.lists.readers.detect import open_reader
from img2shards.lists.readers.reader import ListReader, fold
from img2shards.lists.urls import holds_address, is_address, mostly_images
from img2shards.machine import ordered_map, reading_threads
from img2shards.options.lists import ListOptions
from img2shards.records import LABEL, URL
from img2shards.storage import remote

_NUMBERING = re.compile(r"[0-9a-f-]{8,}|[0-9]+")


@dataclass(frozen=True)
class JobHistory:
    """What an output folder remembers that decides how a list is read. A new job has none."""

    columns: Collection[str] | None = None
    """Those that its shards have. A column that is saved by default is added to no job that lacks it."""
    schema: pa.Schema | None = None
    """Their types, which a JSON list keeps if its values fit."""
    fingerprints: frozenset[str] = frozenset()
    """Of the files that are known to fit `schema`."""

    def allows(self, column: str) -> bool:
        return self.columns is None or column in self.columns or f"input_{column}" in self.columns


def find_list(
    options: ListOptions,
    storage_options: Mapping[str, Any] | None,
    skip: Callable[[str], bool],
    history: JobHistory,
    notify: Callable[[str], None],
    *,
    local_files: bool,
) -> tuple[Sequence[ByteSource] | ListReader, ListOptions]:
    """The files of the list, or else the reader of a folder of images with the options that it implies."""
    if not (location := os.fsdecode(options.url_list)):
        raise ListError("No list was given. Name a file of image URLs with --url_list.")
    path, label = remote.local_path(location), remote.redact(location)
    sources = locate(location, options.given_format, storage_options, skip)
    is_folder = path and location != "-" and (os.path.isdir(path) or not os.path.lexists(path))
    # Files that are named like an image are captions, of which there may be a million, unless the folder has lists.
    captions = set(filter(side_file_test(), sources) if is_folder else ())
    others = [each for at, each in enumerate(sources) if each not in captions or (at < 3 and not local_files)]
    lists = _choose_lists(others, label, options, notify) if is_folder or len(sources) > 1 else sources

    def describes_images(source: ByteSource) -> bool:
        is_begun = source.identity.fingerprint in history.fingerprints
        return not is_begun and options.url_col in (None, URL) and bool(metadata_reader(source.location, options))

    if path and is_folder and all(map(describes_images, lists)) and (images := read_image_set(path, options, skip)):
        if not local_files:
            raise ListError(f"{label} has images but no list. To make shards of them, pass --allow_local_files True.")
        names = images.column_names
        extras = [name for name in names if name not in (URL, default_caption(names)) and history.allows(name)]
        has_classes = SPLIT in names and any(images[SUBFOLDER].to_pylist()) and history.allows(LABEL)
        if not (has_classes or options.label_col) and len(images[SUBFOLDER].unique()) > 1:
            notify(f"The images have no labels. If their subfolders are classes, pass --label_col {SUBFOLDER}.")
        return read_table(images, label, f"a folder of {len(images):,} images"), replace(
            options,
            save_additional_columns=options.save_additional_columns or tuple(extras),
            label_col=options.label_col or (SUBFOLDER if has_classes else None),
        )
    if not sources:
        raise no_list_in(label)
    lists = _choose_lists(sources, label, options, notify) if lists and captions else lists
    return _with_archives_unpacked(lists or sources, options, notify), options


def _with_archives_unpacked(
    sources: Sequence[ByteSource], options: ListOptions, notify: Callable[[str], None]
) -> Sequence[ByteSource]:
    def lists_in(source: ByteSource) -> Sequence[ByteSource]:
        members = unpack(source, lambda names: possible_lists(filter(is_no_archive, names), options.given_format))
        if members == []:
            raise no_list_in(source.label)
        return _choose_lists(members, source.label, options, notify) or members if members else [source]

    def is_no_archive(name: str) -> bool:
        return format_by_name(name) != ARCHIVE

    may_be_archives = len(sources) == 1 or not is_no_archive(sources[0].label)
    return [file for source in sources for file in lists_in(source)] if may_be_archives else sources


def _choose_lists(
    sources: Sequence[ByteSource], label: str, options: ListOptions, notify: Callable[[str], None]
) -> list[ByteSource]:
    """Empty if no file has URLs. Files whose names differ only in their numbers are judged together."""
    series: dict[str, list[ByteSource]] = {}
    for source in sources:
        series.setdefault(_NUMBERING.sub("0", source.label), []).append(source)
    threads = reading_threads(remote=len(series) > 1 and not all(isinstance(each, LocalFile) for each in sources))
    readers = dict(zip(series, ordered_map(partial(_look_into, options), series.values(), threads), strict=True))
    found = _with_url_column({key: each for key, each in readers.items() if each and each.rows != 0}, options)
    # An archive is not looked into yet. A damaged file is still a list, and its error is the one to show.
    unread = [key for key, reader in readers.items() if reader is None and format_by_name(key)]
    formats = list(dict.fromkeys(map(format_by_name, found or unread)))
    formats = [format for format in formats if format not in LAST_CHOICES] or formats
    if len(formats) > 1:
        raise ListError(
            f"{label} has files of several formats: {', '.join(map(str, formats))}. "
            f"Choose one, as in --input_format {min(formats, key=ARCHIVE.__eq__)}, or use a glob."
        )
    kept = {
        source
        for key, reader in readers.items()
        if format_by_name(key) in formats and (key in found or reader is None or reader.rows == 0)
        for source in series[key]
    }
    if kept and (others := [source.label for source in sources if source not in kept]):
        more = f" and {len(others) - 3:,} more" * (len(others) > 3)
        notify(f"Left out {', '.join(others[:3])}{more}: not in the list's format, or without its column of URLs.")
    return [source for source in sources if source in kept]


def _look_into(options: ListOptions, series: Sequence[ByteSource]) -> ListReader | None:
    """The reader of the first file that has URLs, or else of the third. None if they cannot be read."""
    try:
        for source in series[:3]:
            reader = None if format_by_name(source.label) == ARCHIVE else open_reader(source, options)
            if reader is None or (reader.rows != 0 and columns_of_urls(reader)):
                break
    except ListError:
        return None
    return reader


def _with_url_column(readers: dict[str, ListReader], options: ListOptions) -> list[str]:
    """Unless --url_col names it, the column is the one whose URLs look most like those of images."""
    holders = [(reader, name) for reader in readers.values() for name in columns_of_urls(reader)]
    asked = [(each, name) for each, name in holders if fold(name) == fold(options.url_col or "")]
    if not holders:
        return []
    model, url = max(asked or holders, key=lambda each: (mostly_images(each[0].sample[each[1]]), each[0].named))

    def is_list(reader: ListReader) -> bool:
        own = [cell for name in reader.all_names if fold(name) == fold(url) for cell in reader.sample.get(name, ())]
        # Prose has no header either, and may quote a URL.
        if not reader.named and model.named:
            is_table = len(reader.names) in (1, len(model.names)) and 2 * sum(map(is_address, own)) > len(own)
            return is_table or any(map(mostly_images, reader.sample.values()))
        # One that has images under another name is a list too, and its lack of the column is an error.
        return any(map(holds_address, own)) or (not asked and any(map(mostly_images, reader.sample.values())))

    return [key for key, reader in readers.items() if reader is model or is_list(reader)]
