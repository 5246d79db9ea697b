"""Text files as editors and spreadsheets save them."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_EAST_ASIAN = ("gb18030", "big5", "cp932", "euc-jp", "cp949")
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874")
_LEAST_CONFIDENCE = 0.07
"""For a code page other than Windows-1252. chardet gives a lone "à la" 0.05 as Cyrillic."""
_SAMPLE_BYTES = 64 << 10


def decode_blocks(
    blocks: Iterable[bytes], encoding: str | None, detected: Callable[[str], None] = lambda name: None
) -> Iterator[str]:
    """Decode strictly. Without an `encoding`, chardet names it from the first block that is not ASCII."""
    blocks = iter(blocks)
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    for block in blocks:
        if decoder is None and not (block.isascii() and b"\0" not in block[:4]):
            block += next(blocks, b"")  # noqa: PLW2901 (A block may end within its first character that is not ASCII.)
            detected(encoding := _name_encoding(block))
            decoder = codecs.getincrementaldecoder(encoding)()
        yield decoder.decode(block) if decoder else block.decode("ascii")
    yield decoder.decode(b"", True) if decoder else ""


def _name_encoding(data: bytes) -> str:
    import chardet

    start = max(len(re.split(rb"[\0\x80-\xff]", data, maxsplit=1)[0]) - 100, 0)
    sample = data[start : start + _SAMPLE_BYTES]
    lines = [line for line in sample.splitlines(keepends=True) if not line.isascii()]
    # The first line is asked about alone, so that one stray byte in UTF-8 is an error and not a sign of a code page.
    for part in [sample] if b"\0" in sample[:4] else [b"".join(lines[:1]), b"".join(lines)]:
        guess = chardet.detect(part, include_encodings=_UNICODE + _EAST_ASIAN + _CODE_PAGES, compat_names=False)
        if (name := guess["encoding"] or "utf-8") in _UNICODE:
            break
    return "cp1252" if name in _CODE_PAGES and guess["confidence"] < _LEAST_CONFIDENCE else name


def lone_cell(line: str) -> str:
    """The value on a line that holds one, without a spreadsheet's quotes."""
    line = line.strip().lstrip("\ufeff")
    quoted = re.fullmatch(r"""(["'])(.*)\1[,;]*""", line)
    return quoted[2].replace(quoted[1] * 2, quoted[1]).strip() if quoted else line
