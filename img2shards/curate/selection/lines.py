"""A --keep or --drop file of plain text: keys, URLs and hashes, one a line, however it was saved."""

import itertools
import re
from collections.abc import Iterator

from img2shards.errors import OptionError
from img2shards.hash_text import HASH_BY_SIZE
from img2shards.lists.files.text import TextFile
from img2shards.records import EXPECTED_HASH, HASH_NAMES, URL
from img2shards.saved_text import lone_cell

_HASH_LINE = re.compile(r"([0-9a-fA-F]{128}|[0-9a-fA-F]{64}|[0-9a-fA-F]{32})(?:[,;]*|\s.*)")
"""What follows may be a spreadsheet's empty cells, a comment, or the file name that sha256sum prints."""
_KEY_LINE = re.compile(r"([0-9]+)(?:\.0)?(?:[,;\s]*|\s+#.*)")
_URL_LINE = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*://[^\t]+?)(?:\s+#.*)?")
_PATH_LINE = re.compile(r"(?!.*://)([^\s,;]*/[^\t,;]*|[^\t,;]+\.[a-zA-Z]{3,4})")
_MEMBER_NAME = re.compile(r"([0-9]+)\.[a-z]+")
_HEADERS = {"key", "keys", URL, "urls", "hash", "hashes", EXPECTED_HASH, *HASH_NAMES}


def is_header(line: str) -> bool:
    """Whether a line only says that entries follow. They may then still be of any mix."""
    return lone_cell(line).lower().rstrip(",;") in _HEADERS


def values(text: TextFile) -> Iterator[tuple[int, str]]:
    """Each line that says something, with its number."""
    text.source.start_last_pass()
    for number, line in enumerate(map(lone_cell, itertools.chain.from_iterable(text.lines())), 1):
        if line.strip(",;") and not line.startswith("#") and not is_header(line):
            yield number, line


def entries(text: TextFile, flag: str, hash_names: set[str]) -> Iterator[tuple[str, bool]]:
    """Each entry, and whether it is only a guess at what a line may have meant. It notes the kinds of hash."""
    for number, line in values(text):
        if match := _HASH_LINE.fullmatch(line):
            hash_names.add(HASH_BY_SIZE[len(match[1]) // 2])
            yield match[1].lower(), False
        elif match := _KEY_LINE.fullmatch(line) or _URL_LINE.fullmatch(line) or _PATH_LINE.fullmatch(line):
            yield (entry := match[1].rstrip(",;")), False
            yield from ((reading, True) for reading in _other_readings(entry))
        else:
            raise OptionError(
                f"Line {number} of {text.label} is not a key, a URL, or an md5, sha256 or sha512 hash in hex: "
                f"{line[:80]!r}. --{flag} takes one of those a line, and no other columns. For a table, start the "
                "file with the names of its columns. For values of another column, name that with --on."
            )


def _other_readings(url: str) -> list[str]:
    """What the line names if it is no URL after all, but has further columns or is a tar member's name."""
    member = _MEMBER_NAME.fullmatch(url)
    return [member[1]] if member else [url[: mark.start()] for mark in re.finditer("[,; ]", url)]
