"""How the first release read lists. A job that it began keeps these rules, so that its rows stay what they were.

Rules 1 decode text leniently, as below. They also take a cell for one URL, refuse a row with an odd number of
fields, and never split at spaces. docs/lists.md describes both sets.
"""

import codecs
from collections.abc import Iterable, Iterator

FIRST_RULES, CURRENT_RULES = 1, 2

_WINDOWS_1252 = [bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256)]


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "".join(_WINDOWS_1252[byte] for byte in error.object[error.start : error.end]), error.end


codecs.register_error(__name__, _as_windows_1252)


def lenient_encoding(head: bytes, detected: str | None) -> str:
    """It knew UTF-16 and UTF-32, and took any other text for UTF-8 if one character of its start was."""
    if detected and detected.startswith(("utf-16", "utf-32")):
        return detected
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    beyond_ascii = {each for each in set(text) if not each.isascii()}
    return "windows-1252" if beyond_ascii and all("\udc80" <= each <= "\udcff" for each in beyond_ascii) else "utf-8"


def decode_leniently(blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    return codecs.iterdecode(blocks, encoding, __name__ if encoding in ("utf-8", "windows-1252") else "replace")
