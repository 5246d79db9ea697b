"""A --keep or --drop file: keys, URLs and hashes, one a line, however it was saved."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from img2shards.dataset.digests import DigestSet
from img2shards.errors import ListError, OptionError
from img2shards.hash_text import HASH_BY_SIZE
from img2shards.lists.files.locate import locate
from img2shards.lists.files.source import ByteSource
from img2shards.lists.files.text import TextFile
from img2shards.records import EXPECTED_HASH, HASH_NAMES, URL
from img2shards.saved_text import lone_cell

MATCHED_COLUMNS = ("key", URL, *HASH_NAMES, EXPECTED_HASH)

_HEX = "[0-9a-fA-F]{128}|[0-9a-fA-F]{64}|[0-9a-fA-F]{32}"
# What follows may be a spreadsheet's empty cells, a comment, or the file name that sha256sum prints.
_HASH_LINE = re.compile(rf"({_HEX})(?:[,;]*|\s.*)")
_KEY_LINE = re.compile(r"([0-9]+)(?:\.0)?(?:[,;\s]*|\s+#.*)")
_URL_LINE = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*://[^\t]+?)(?:\s+#.*)?")
_PATH_LINE = re.compile(r"(?!.*://)([^\s,;]*/[^\t,;]*|[^\t,;]+\.[a-zA-Z]{3,4})")
_MEMBER_NAME = re.compile(r"([0-9]+)\.[a-z]+")
_HEADERS = {"key", "keys", "url", "urls", "hash", "hashes", *MATCHED_COLUMNS}


def _canonical(text: str) -> str:
    """A spreadsheet strips a key's leading zeros and adds empty cells, and hex comes in either case."""
    text = text.strip().rstrip(",;")
    if len(text) // 2 in HASH_BY_SIZE and re.fullmatch(_HEX, text):
        return text.lower()
    return (text.lstrip("0") or "0") if text.isdecimal() else text


def _other_readings(url: str) -> list[str]:
    """What the line names if it is no URL after all, but has further columns or is a tar member's name."""
    member = _MEMBER_NAME.fullmatch(url)
    return [member[1]] if member else [url[: mark.start()] for mark in re.finditer("[,; ]", url)]


def _lines(source: ByteSource) -> Iterator[str]:
    text = TextFile(source)
    source.start_last_pass()
    return itertools.chain.from_iterable(text.lines())


class Listed:
    def __init__(self, flag: str, location: str, storage_options: Mapping[str, Any] | None) -> None:
        self.flag = flag
        self.hash_names: set[str] = set()
        self._values, self._matched = DigestSet(), DigestSet()
        self._hinted = DigestSet()
        self._missed: str | None = None
        try:
            for source in itertools.chain.from_iterable(locate(location, None, storage_options, None)):
                self._read(source)
        except ListError as error:
            # The remedies are for --url_list, and name flags that reshard does not have.
            cause = re.split(r"\. (?=[A-Z])", str(error))[0].rstrip(".")
            raise OptionError(f"{cause}. --{flag} takes a text file with one key, URL or hash a line.") from error

    @property
    def fingerprint(self) -> str:
        return self._values.fingerprint

    @property
    def unmatched(self) -> int:
        return len(self._values) - len(self._matched)

    def names(self, cells: Iterable[object]) -> bool:
        """Whether the file names a sample with these cells in its MATCHED_COLUMNS."""
        texts = {_canonical(cell): cell for cell in cells if isinstance(cell, str)}
        found = [text for text in texts if text in self._values]
        for text in found:
            self._matched.add(text)
        if not found and self._hinted and not self._missed:
            self._missed = next((cell for text, cell in texts.items() if text in self._hinted), None)
        return bool(found)

    def refuse_near_miss(self) -> None:
        """Once every sample has been seen. A URL may hold commas, so only then does a second column show."""
        if self._missed and self.unmatched:
            raise OptionError(
                f"A line of the --{self.flag} file seems to mean {self._missed!r}, but has more after it. "
                f"--{self.flag} takes one key, URL or hash a line, with no other columns and no file extension."
            )

    def _read(self, source: ByteSource) -> None:
        for number, line in enumerate(map(lone_cell, _lines(source)), 1):
            if not line or line.startswith("#") or line.lower().rstrip(",;") in _HEADERS or not line.strip(",;"):
                continue
            if match := _HASH_LINE.fullmatch(line):
                self.hash_names.add(HASH_BY_SIZE[len(match[1]) // 2])
            elif match := _KEY_LINE.fullmatch(line) or _URL_LINE.fullmatch(line) or _PATH_LINE.fullmatch(line):
                for reading in _other_readings(match[1]):
                    self._hinted.add(_canonical(reading))
            else:
                raise OptionError(
                    f"Line {number} of {source.label} is not a key, a URL, or an md5, sha256 or sha512 hash in hex: "
                    f"{line[:80]!r}. --{self.flag} takes one of those a line, and no other columns."
                )
            self._values.add(_canonical(match[1]))
