"""Make a list of the images in a folder, or of those that a glob matches."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from img2shards.lists.files.source import reading
from img2shards.lists.urls import is_image_path

SUBFOLDER = "subfolder"


def list_images(path: str, skip: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """Each image's absolute path, in sorted order, and its folder relative to the top one."""
    path = os.path.abspath(path)
    if os.path.isdir(path):
        top, found = path, list(_walk(path, skip, frozenset()))
    else:
        top = os.path.dirname(re.split(r"[*?[]", path)[0])
        found = [name for name in glob.glob(path, recursive=True) if not skip(os.path.dirname(name))]
    names = sorted(filter(is_image_path, found))
    folders = [os.path.dirname(name)[len(top) :].lstrip("/") for name in names]
    return list(map(_storable, names)), [os.fsencode(folder).decode(errors="replace") for folder in folders]


def _walk(folder: str, skip: Callable[[str], bool], above: frozenset[str]) -> Iterator[str]:
    """Links are followed, since subsets are often made of them, but never in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    with reading(folder), os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith((".", "__MACOSX", "_img2shards"))]
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
        elif not skip(entry.path):
            yield from _walk(entry.path, skip, above | {real})


def _storable(name: str) -> str:
    """A name that is not UTF-8 can be stored only as a file: URL."""
    return Path(name).as_uri() if re.search("[\udc80-\udcff]", name) else name
