"""Recognise the cells and columns that hold URLs, and split a cell that holds several."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_URL = re.compile(
    r"\s*(?:[a-z][a-z0-9+.-]*://|//\w|www\.|data:(?:image/|[\w/.+-]*;base64))[^\t\r\n]*\s*", re.IGNORECASE
)
_EXTENSION = r"\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf])"
_IMAGE_PATH = re.compile(rf"[^\t\r\n]*{_EXTENSION}\s*", re.IGNORECASE)
_IMAGE_URL = re.compile(rf"{_EXTENSION}(?:$|[?#])|^data:", re.IGNORECASE)

_GAP = r"(?<![\s,;|])([\s,;|]++)"
_BEFORE_URL = re.compile(rf"{_GAP}(?=(?:https?|s3|gs|file)://|data:image/)", re.IGNORECASE)
_BEFORE_ITS_LIKE = {"//": re.compile(rf"{_GAP}(?=(?:https?:)?//)"), "da": re.compile(rf"{_GAP}(?=data:image/)")}
"""By how a cell starts. Base64 can start with //, and an SVG in a data: URL has URLs of its own."""
_URL_IN_QUERY = re.compile(r"\?.*://")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")


def is_url(cell: object) -> bool:
    return isinstance(cell, str) and _URL.fullmatch(cell) is not None


def is_image_path(cell: object) -> bool:
    return isinstance(cell, str) and _IMAGE_PATH.fullmatch(cell) is not None


def is_address(cell: object) -> bool:
    """Whether a cell could say where an image is: a URL, or the path of an image file."""
    return is_url(cell) or is_image_path(cell)


def names_an_image(cell: object) -> bool:
    """Whether a URL ends in an image's extension, before any query. Many URLs of images do not."""
    return isinstance(cell, str) and _IMAGE_URL.search(cell.strip()) is not None


def holds_address(cell: object) -> bool:
    """Whether a cell is an address, or a list of them in any spelling."""
    if isinstance(cell, list):
        return any(map(holds_address, cell[:10]))
    if not isinstance(cell, str):
        return False
    return is_address(cell) or any(is_address(url) for urls in split_cells([cell.strip()]).values() for url in urls)


def url_columns(sample: Mapping[Any, Sequence[object]]) -> list[Any]:
    """The columns that mostly hold URLs; failing that, paths of images; then lists of either; then a few URLs."""
    filled = {name: [cell for cell in cells if cell][:200] for name, cells in sample.items()}
    for test, share in ((is_url, 0.5), (is_address, 0.5), (holds_address, 0.5), (is_url, 0)):
        if found := [name for name, cells in filled.items() if sum(map(test, cells)) > share * len(cells)]:
            return found
    return []


def split_cells(cells: Sequence[str | None]) -> dict[int, list[str]]:
    """By position, the URLs in each cell that may be more than one URL. A quick test leaves out nearly all others."""
    return {
        index: split_urls(cell)
        for index, cell in enumerate(cells)
        if cell and (cell.count(":") > 1 or cell[0] in "[({/")
    }


def split_urls(cell: str) -> list[str]:
    """The URLs in a stripped cell. A separator counts only before a scheme, so a comma inside a URL stays."""
    if cell[:1] + cell[-1:] in ("[]", "()", "{}") and (items := _list_items(cell)) is not None:
        return [url for item in items if (url := item.strip())]
    first, *rest = _BEFORE_ITS_LIKE.get(cell[:2], _BEFORE_URL).split(cell)
    if not rest or not is_url(first):
        return [cell]
    urls = [first]
    for gap, url in zip(rest[::2], rest[1::2], strict=True):
        # A resizing service may be given several images in its query.
        if len(gap.split()) == 1 == len(gap) and _URL_IN_QUERY.search(urls[-1]):
            urls[-1] += gap + url
        else:
            urls.append(url)
    return [*urls[:-1], urls[-1].rstrip(" ,;|")] if len(urls) > 1 else urls


def _list_items(cell: str) -> list[str] | None:
    """Of a list as JSON, Python, NumPy or PostgreSQL prints it."""
    try:
        value = json.loads(cell)
        return list(_flatten(value)) if isinstance(value, list) else None
    except (ValueError, RecursionError):
        inner = cell[1:-1].strip()
    if not _QUOTED.sub("", inner).replace(",", "").strip():
        return [single or double for single, double in _QUOTED.findall(inner)]
    return split_urls(inner) if is_url(inner) else None


def _flatten(items: list[Any]) -> Iterator[str]:
    for item in items:
        if isinstance(item, list):
            yield from _flatten(item)
        elif item is not None:
            # Half a surrogate pair, which JSON can spell, could not be stored.
            yield item.encode(errors="replace").decode() if isinstance(item, str) else json.dumps(item)
