"""Say how a list is read, and what its user may not expect and could not see until the shards are opened."""

import re
import shlex
from collections.abc import Iterator, Mapping

from img2shards.lists.columns import ChosenColumns
from img2shards.lists.readers.reader import ListReader, fold
from img2shards.lists.urls import holds_address, names_an_image
from img2shards.options.lists import ListOptions
from img2shards.records import CAPTION

SPLIT_NOTICE = (
    "Some cells hold several URLs, and each becomes a row. To keep such a cell whole, pass --split_urls False."
)

_CAPTION_NAMES = (CAPTION, "captions", "text", "alt_text", "alt")
_IMAGE_WORDS = re.compile(r"image|img|photo|picture|thumb|src|media|file", re.IGNORECASE)


def describe(first: ListReader, chosen: ChosenColumns, files: int) -> str:
    traits = ", ".join([f"{files} files"] * (files > 1) + list(first.traits))
    roles = {"URLs": chosen.url, "captions": chosen.caption, "boxes": chosen.boxes, "hashes": chosen.hash}
    roles["labels"] = chosen.label
    roles["mirrors"] = '", "'.join(chosen.fallbacks) or None
    columns = ", ".join(f'{role} in "{name}"' for role, name in roles.items() if name is not None)
    return " ".join((traits if "one URL a line" in traits else f"{traits}; {columns}").split())


def column_notices(
    first: ListReader, chosen: ChosenColumns, options: ListOptions, saved_as: Mapping[str, str]
) -> Iterator[str]:
    for own, name in saved_as.items():
        if own != name:
            yield f'The list\'s column "{own}" is saved as "{name}", since the output has a field of that name.'
    if not first.named and not options.columns and len(first.names) > len(chosen.names) == 1:
        yield f"{first.label} has no header, so only its URLs are kept. To keep more, name its columns with --columns."
    unused = {fold(name): name for name in first.names if name not in chosen.names}
    if like := next((unused[name] for name in _CAPTION_NAMES[: 1 if chosen.caption else None] if name in unused), None):
        flag = "--save_additional_columns" if chosen.caption else "--caption_col"
        yield f'The list\'s column "{like}" is not saved. To keep it, pass {flag} {shlex.quote(like)}.'


def other_image_columns(first: ListReader, url_column: str) -> list[str]:
    """A column counts if it mostly holds URLs, and these mostly end like images or its name speaks of images."""
    scores = {}
    for name, sample in {**first.sample(), **first.deep_sample()}.items():
        cells = [cell for cell in sample if cell][:200]
        if name != url_column and sum(map(holds_address, cells)) > len(cells) / 2:
            images = sum(names_an_image(str(cell).strip("[]'\"")) for cell in cells) > len(cells) / 2
            scores[name] = images, _IMAGE_WORDS.search(name) is not None, "thumb" not in name.lower()
    return sorted((name for name in scores if any(scores[name][:2])), key=scores.__getitem__, reverse=True)
