"""Make a list of the images in a local folder or glob, with the captions, splits and classes that lie beside them."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.columns import default_caption
from img2shards.lists.files.source import ByteSource, LocalFile, reading
from img2shards.lists.files.text import CELL_LIMIT
from img2shards.lists.inference import infer_types, typed_array
from img2shards.lists.readers.arrays import string_array, texts_of
from img2shards.lists.readers.detect import open_reader
from img2shards.lists.readers.reader import ListReader, fold
from img2shards.lists.urls import is_image_path
from img2shards.options.lists import ListOptions
from img2shards.options.side_files import decode_blocks
from img2shards.records import CAPTION, URL

SUBFOLDER, SPLIT = "subfolder", "split"

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
_METADATA = re.compile(r"(.*/)?metadata\.(jsonl|csv|parquet)")
"""Hugging Face's image folders describe their images in metadata.jsonl, metadata.csv or metadata.parquet."""
_FILE_NAME = "file_name"
"""As Hugging Face's imagefolder has them."""


def side_file_test() -> Callable[[ByteSource], bool]:
    """A test of whether a file has the name of an image beside it, as a caption has."""

    @cache
    def stems(folder: str) -> set[str]:
        with reading(folder):
            images = list(filter(is_image_path, os.listdir(folder)))
        return {*images, *(os.path.splitext(name)[0] for name in images)}

    return lambda file: Path(file.location).stem in stems(os.path.dirname(file.location) or ".")


def metadata_reader(path: str, options: ListOptions) -> ListReader | None:
    """None unless the file describes the images around it."""
    reader = open_reader(LocalFile(path), ListOptions(encoding=options.encoding)) if _METADATA.fullmatch(path) else None
    return reader if reader and _FILE_NAME in map(fold, reader.names) else None


def read_image_set(path: str, options: ListOptions, skip: Callable[[str], bool]) -> pa.Table | None:
    """A row for each image, and for each row of a metadata file, by path. None if there is no image."""
    if os.path.isdir(path := os.path.abspath(path)):
        top, found = path, sorted(_walk(path, skip, frozenset()))
    else:
        top = os.path.dirname(re.split(r"[*?[]", path)[0])
        found = sorted(name for name in glob.glob(path, recursive=True) if not skip(os.path.dirname(name)))
    if not (images := list(filter(is_image_path, found))):
        return None
    readers = filter(None, (metadata_reader(name, options) for name in found))
    records = [record for reader in readers for record in _metadata(reader)]
    described = {record[URL] for record in records}
    records = sorted([*records, *({URL: name} for name in images if name not in described)], key=lambda each: each[URL])
    columns: dict[str, list[Any]] = {name: [record.get(name) for record in records] for name in _keys(records)}
    paths, caption = columns[URL], default_caption(list(columns)) or CAPTION
    listed = columns.get(caption, [None] * len(paths))
    if any(captions := [each or _caption(name, options.encoding) for each, name in zip(listed, paths, strict=True)]):
        columns[caption] = captions
    # A name that is not UTF-8 can be stored only as a file: URL.
    columns[URL] = [Path(name).as_uri() if re.search("[\udc80-\udcff]", name) else name for name in paths]
    columns = _folder_columns([os.path.dirname(name).removeprefix(top).lstrip("/") for name in paths]) | columns
    kinds = infer_types([list(columns.values())], [pa.null()] * len(columns))
    pairs = zip(columns.values(), kinds, strict=True)
    return pa.table(
        [string_array(texts_of(c)) if k == pa.string() else typed_array(c, k) for c, k in pairs], [*columns]
    )


def _keys(records: Sequence[Mapping[str, Any]]) -> dict[str, None]:
    return dict.fromkeys(key for record in records for key in record)


def _folder_columns(folders: Sequence[str]) -> dict[str, list[Any]]:
    """If the top folder holds nothing but splits, an image's subfolder is its place within its split."""
    splits, _, classes = zip(*(folder.partition("/") for folder in folders), strict=True)
    if any(splits) and {split.lower() for split in splits if split} <= _SPLITS:
        return {SUBFOLDER: list(classes), SPLIT: [split or None for split in splits]}
    return {SUBFOLDER: list(folders)}


def _metadata(reader: ListReader) -> Iterator[dict[str, Any]]:
    names = [
        URL if fold(name) == _FILE_NAME else f"input_{name}" if fold(name) == URL else name for name in reader.names
    ]
    for batch in reader.batches(reader.names):
        cells = (column if isinstance(column, list) else column.to_pylist() for column in batch.columns)
        for index, row in enumerate(zip(*cells, strict=True)):
            if not isinstance(file := (record := dict(zip(names, row, strict=True)))[URL], str) or not file.strip():
                problem = batch.problems.get(index, f"has no {_FILE_NAME}")
                raise ListError(
                    f"{reader.unit.title()} {batch.numbers[index]} of {reader.label} {problem}. Correct it."
                )
            path = os.path.join(os.path.dirname(reader.label), file.strip().replace("\\", "/"))
            yield record | {URL: os.path.normpath(path)}


def _caption(image: str, encoding: str | None) -> str | None:
    stem = os.path.splitext(image)[0]
    for name in filter(os.path.isfile, (f"{stem}.txt", f"{stem}.caption", f"{image}.txt")):
        with reading(name), open(name, "rb") as file:
            try:
                return "".join(decode_blocks([file.read(CELL_LIMIT + 1)], encoding)).lstrip("\ufeff").strip()
            except UnicodeError as error:
                raise ListError(f"{name} cannot be read: {error}. Name that with --encoding.") from error
    return None


def _walk(folder: str, skip: Callable[[str], bool], above: frozenset[str]) -> Iterator[str]:
    """Links are followed, since subsets are often made of them, but never in a circle."""
    with reading(folder), os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith((".", "__MACOSX", "_img2shards"))]
    above |= {os.path.realpath(folder)}
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
        elif not skip(entry.path) and os.path.realpath(entry.path) not in above:
            yield from _walk(entry.path, skip, above)
