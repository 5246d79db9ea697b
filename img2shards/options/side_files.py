"""Text files as editors and spreadsheets save them: their encoding, and those that hold one value a line."""

import codecs
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator

from img2shards.errors import OptionError

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
)
_LEAST_CONFIDENCE = 0.07
"""chardet gives "un café à Paris" 0.06 as Cyrillic. It never has much for Windows-1252, which is mostly ASCII."""
_STRAY_SHARE = 0.01
"""If no encoding explains so few of the lines, they may be damaged, and the job goes on."""
_SURELY_UTF_8 = 10
"""A word in a code page of two bytes a letter can be valid UTF-8 by chance, but so many letters cannot."""


def decode_blocks(
    blocks: Iterable[bytes], encoding: str | None, detected: Callable[[str], None] = lambda name: None
) -> Iterator[str]:
    """A bad byte becomes U+FFFD. Without an `encoding`, the first block that is not ASCII shows it.

    Raises UnicodeError if that block leaves the encoding in doubt.
    """
    decoder, usual = codecs.getincrementaldecoder(encoding or "utf-8")("replace"), None
    for block in blocks:
        data = block if encoding else decoder.getstate()[0] + block
        if not encoding:
            name, usual = _name_encoding(data, usual)
            # A code page may have been guessed from a few damaged characters, so later UTF-8 still counts.
            encoding = usual if usual and usual.startswith("utf") else None
            decoder = codecs.getincrementaldecoder(name)("replace")
            detected(name)
        yield decoder.decode(data)
    yield decoder.decode(b"", True)


def _name_encoding(data: bytes, usual: str | None) -> tuple[str, str | None]:
    """The encoding of this block, and that of the file if any block has shown it."""
    text = codecs.utf_8_decode(data, "replace", False)[0]
    bad = text.count("\ufffd") - data.count("\ufffd".encode())
    wide, sound = b"\0" in data[:4], len(text) - len(text.encode("ascii", "ignore")) - bad
    # chardet takes UTF-8 with one stray byte for Windows-1252, and can tell nothing from a single byte.
    if not wide and sound >= max(bad, 1 if usual in (None, "cp1252") else _SURELY_UTF_8):
        return "utf-8", usual or "utf-8"
    if usual or (not wide and bad < 2):
        return usual or ("cp1252" if bad else "utf-8"), usual
    import chardet

    lines = [data] if wide else [line for line in data.splitlines(keepends=True) if not line.isascii()]
    guess = chardet.detect(b"".join(lines), include_encodings=_ENCODINGS, compat_names=False, no_match_encoding=None)
    if (name := guess["encoding"]) and (name == "cp1252" or guess["confidence"] >= _LEAST_CONFIDENCE):
        return name, name
    if wide or len(lines) > _STRAY_SHARE * data.count(b"\n"):
        raise UnicodeError("it is not UTF-8, and has too little text to show its encoding")
    return "cp1252", None


def values(lines: Iterable[str], headers: Collection[str]) -> Iterator[tuple[int, str]]:
    """Each line's value with its number. Quotes, comments, empty cells and a first value among `headers` go."""
    for number, line in enumerate(lines, 1):
        value = re.sub(r"(^|\s)#.*", "", line.strip().lstrip("\ufeff")).rstrip(" \t,;")
        if quoted := re.fullmatch(r"""(["'])(.*)\1""", value):
            value = quoted[2].replace(quoted[1] * 2, quoted[1]).strip()
        if value and not value.startswith("#"):
            if value.lower() not in headers:
                yield number, value
            headers = ()


def read_values(flag: str, path: str, headers: Collection[str]) -> Iterator[tuple[int, str]]:
    """The values in a local file that an option names."""
    place = os.path.expanduser(path)
    try:
        # Behind /dev/stdin there may be a regular file, but not in a worker.
        if not stat.S_ISREG(os.stat(place).st_mode) or place.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/")):
            raise OptionError(
                f"--{flag} {path} is not a regular file, and every worker must read it, as must retry. "
                "Save the values to a file."
            )
        with open(place, "rb") as file:
            lines = "".join(decode_blocks([file.read()], None)).splitlines()
    except OSError as error:
        raise OptionError(f"Cannot read --{flag} {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise OptionError(f"Cannot read --{flag} {path}: {error}. Save it as UTF-8.") from error
    # No domain or hash has a #, so one starts a comment wherever it stands.
    return values((line if '"#' in line else line.partition("#")[0] for line in lines), headers)
