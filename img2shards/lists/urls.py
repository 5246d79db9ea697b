"""Recognise the cells and columns that hold URLs. A cell's URLs are the URLs that it holds, however it wraps them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_URL = r"[a-z][a-z0-9+.-]*://|https?:[/\\]|//\w|www\.|data:(?:image/|[\w/.+-]*;base64)"
_EXTENSION = r"\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf])"
_IS_URL = re.compile(rf"\s*(?:{_URL})[^\t\r\n]*\s*", re.IGNORECASE)
_IS_IMAGE_PATH = re.compile(rf"[^\t\r\n]*{_EXTENSION}\s*", re.IGNORECASE)
_LACKS_ONLY_A_SCHEME = re.compile(r"\s*(?:[a-z0-9-]+\.)+[a-z]{2,}(?::\d+)?/\S+\s*")
_IMAGE_URL = re.compile(rf"{_EXTENSION}(?:$|[?#])|^data:", re.IGNORECASE)

_START = r"(?:(?:https?|s3|gs|file)://|data:image/)"
_GAP = r"(?<![\s,;|])([\s,;|]++)"
_BEFORE_URL = re.compile(rf"{_GAP}(?={_START})", re.IGNORECASE)
_BEFORE_ITS_LIKE = {"//": re.compile(rf"{_GAP}(?=(?:https?:)?//)"), "da": re.compile(rf"{_GAP}(?=data:image/)")}
"""By how a cell starts. Base64 can start with //, and an SVG in a data: URL has URLs of its own."""
_SRCSET_SIZE = re.compile(r" [\d.]+[wx]$")
_URL_IN_QUERY = re.compile(r"\?.*://")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_ENCLOSED = re.compile(
    "|".join(
        f"{opener}({_START}{inner})"
        for opener, inner in {
            '["“]': '[^"”]*',
            "'": "[^']*",
            r"\(": r"(?:[^()]|\([^()]*\))*+",
            r"[<\[{]": r"[^<>\]}]*",
        }.items()
    ),
    re.IGNORECASE,
)
"""As in Airtable's `a.jpg (URL)`, a formula, HTML or Markdown."""
_AMONG_WORDS = re.compile(rf"(?<=\s){_START}\S*", re.IGNORECASE)


def is_url(cell: object) -> bool:
    return isinstance(cell, str) and _IS_URL.fullmatch(cell) is not None


def is_image_path(cell: object) -> bool:
    return isinstance(cell, str) and _IS_IMAGE_PATH.fullmatch(cell) is not None


def is_address(cell: object) -> bool:
    """Whether a cell could say where an image is: a URL, with or without its scheme, or the path of an image."""
    return is_url(cell) or is_image_path(cell) or (isinstance(cell, str) and bool(_LACKS_ONLY_A_SCHEME.fullmatch(cell)))


def names_an_image(cell: str) -> bool:
    """Whether a URL ends in an image's extension, before any query. Many URLs of images do not."""
    return _IMAGE_URL.search(cell.strip()) is not None


def _addresses(cell: object) -> list[str]:
    """Prose that mentions a URL has none, or a caption could be taken for the column of URLs."""
    if isinstance(cell, list):
        return [address for item in cell[:10] for address in _addresses(item)]
    return list(filter(is_address, split_urls(cell.strip(), among_words=False))) if isinstance(cell, str) else []


def holds_address(cell: object) -> bool:
    return is_url(cell) or bool(_addresses(cell))


def _filled(cells: Sequence[object]) -> list[object]:
    return [cell for cell in cells if cell][:200]


def mostly_images(cells: Sequence[object]) -> bool:
    filled = _filled(cells)
    return 2 * sum(any(map(names_an_image, _addresses(cell))) for cell in filled) > len(filled)


def url_columns(sample: Mapping[Any, Sequence[object]]) -> list[Any]:
    """The columns that mostly are URLs; failing that, other addresses; then those that hold some; then a few URLs."""
    filled = {name: _filled(cells) for name, cells in sample.items()}
    for test, share in ((is_url, 0.5), (is_address, 0.5), (holds_address, 0.5), (is_url, 0)):
        if found := [name for name, cells in filled.items() if sum(map(test, cells)) > share * len(cells)]:
            return found
    return []


def split_cells(cells: Sequence[str | None]) -> dict[int, list[str]]:
    """By position, the URLs in each cell that is not just one URL. A quick test leaves out nearly all others."""
    return {
        index: urls
        for index, cell in enumerate(cells)
        if cell and (cell.count(":") > 1 or not cell.startswith(("https://", "http://")))
        if (urls := split_urls(cell)) != [cell]
    }


def split_urls(cell: str, *, among_words: bool = True) -> list[str]:
    """The URLs in a stripped cell. A separator counts only before a scheme, so a comma inside a URL stays."""
    if (items := _list_items(cell)) is not None:
        return [url for item in items if (url := item.strip())]
    if not _IS_URL.match(cell):
        enclosed = [url for found in _ENCLOSED.findall(cell) for url in split_urls("".join(found).strip())]
        return enclosed or (among_words and [url.rstrip(".,;|") for url in _AMONG_WORDS.findall(cell)]) or [cell]
    first, *rest = _BEFORE_ITS_LIKE.get(cell[:2], _BEFORE_URL).split(cell)
    urls = [first]
    for gap, url in zip(rest[::2], rest[1::2], strict=True):
        # A resizing service may be given several images in its query.
        if len(gap.split()) == 1 == len(gap) and _URL_IN_QUERY.search(urls[-1]):
            urls[-1] += gap + url
        else:
            urls.append(url)
    return [_SRCSET_SIZE.sub("", url.rstrip(" ,;|")) for url in urls] if len(urls) > 1 else urls


def _list_items(cell: str) -> list[str] | None:
    """Of a list as JSON, Python or NumPy prints it. Its items may be paths too."""
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}"):
        return None
    try:
        return list(_flatten(value)) if isinstance(value := json.loads(cell), list) else None
    except (ValueError, RecursionError):
        is_list = not _QUOTED.sub("", cell[1:-1]).replace(",", "").strip()
        return [single or double for single, double in _QUOTED.findall(cell)] if is_list else None


def _flatten(items: list[Any]) -> Iterator[str]:
    for item in items:
        if isinstance(item, list):
            yield from _flatten(item)
        elif item is not None:
            # Half a surrogate pair, which JSON can spell, could not be stored.
            yield item.encode(errors="replace").decode() if isinstance(item, str) else json.dumps(item)
