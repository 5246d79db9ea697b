"""A list file as text: its encoding, its line ends and its lines."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property

from img2shards.errors import ListError
from img2shards.lists.files.compression import BLOCK_BYTES, blocks, detect_compression
from img2shards.lists.files.source import ByteSource
from img2shards.lists.first_release import CURRENT_RULES, FIRST_RULES, decode_leniently, lenient_encoding
from img2shards.saved_text import decode_blocks

LINE_LIMIT = 8_000_000
TOO_LONG = "\0a line past the limit\0"
"""Stands in for such a line, which is never held in memory."""
TOO_LONG_PROBLEM = f"is longer than {LINE_LIMIT:,} characters"

COMMENT_STARTS = ("# ", "#\t", "##", "#http", "// ", "```")
"""Of a comment, or of the fence that comes along when a list is copied from Markdown."""

_SAMPLE_LINES = 2000


class TextFile:
    """`notify` is told of an encoding that is a guess. That can be at any block, since ASCII needs no guess."""

    def __init__(
        self,
        source: ByteSource,
        compression: str | None = None,
        encoding: str | None = None,
        rules: int = CURRENT_RULES,
        notify: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.source, self.label, self.rules, self._notify = source, source.label, rules, notify
        self._compression = compression or detect_compression(source.start())
        self.encoding = encoding
        """None while all that was read is ASCII."""
        start, ended, self._unpacked_size = self._read_start()
        head, self.whole = start[:BLOCK_BYTES], ended and len(start) <= BLOCK_BYTES
        self._head_size, self.characters_read = len(head), 0
        if encoding is None:
            with suppress(UnicodeError):  # It is reported, with its line, when the lines are read.
                next(decode_blocks([head, start[BLOCK_BYTES:]], None, self._detected))
            if rules == FIRST_RULES:
                self.encoding = lenient_encoding(head, self.encoding)
        self.head = head.decode(self.encoding or "ascii", "ignore").lstrip("\ufeff")
        """The first block, to tell the format by."""
        if len(re.findall(r"[\0-\x08\x0e-\x19]", self.head[:4096])) > len(self.head[:4096]) / 50 + 1:
            raise ListError(
                f"{self.label} is neither text nor parquet. If it is a list, give its --encoding or --compression."
            )
        unquoted = re.sub(r'"[^"]*"', "", self.head) if "\r" in self.head else ""
        self.newline = "\r" if unquoted.count("\r") - unquoted.count("\r\n") > unquoted.count("\n") else "\n"

    @property
    def traits(self) -> list[str]:
        """What is unusual about the file, for the description."""
        usual = ("none", "utf-8", "utf-8-sig")
        return [trait for trait in (self._compression, self.encoding) if trait and trait not in usual]

    @property
    def comment_starts(self) -> tuple[str, ...]:
        return () if self.rules == FIRST_RULES else COMMENT_STARTS

    @cached_property
    def sample(self) -> list[str]:
        """The first lines, from which the layout is detected."""
        lines: list[str] = []
        size = 0
        with closing(self.lines()) as batches:
            for batch in batches:
                lines += batch
                size += sum(map(len, batch))
                if size and (len(lines) > _SAMPLE_LINES or size > BLOCK_BYTES) and not self.whole:
                    break
        # Blocks end where the compression has them end, which must not change what is detected.
        kept = size = 0
        while kept < len(lines) and (not size or (kept < _SAMPLE_LINES and size < BLOCK_BYTES)):
            size += len(lines[kept])
            kept += 1
        return lines[:kept]

    def extrapolate(self, rows: float, characters: int | None = None) -> int | None:
        """The rows of the whole file, from those in its first `characters`, or else in the sample."""
        if self._unpacked_size is None:
            return None
        if characters is None:
            lines = self.head.count(self.newline) + (self.whole and not self.head.endswith(self.newline))
            rows = rows * max(lines, 1) / max(len(self.sample), 1)
        else:
            rows = rows * len(self.head) / max(characters, 1)
        return max(round(rows * self._unpacked_size / max(self._head_size, 1)), 1)

    def blocks(self) -> Generator[str, None, None]:
        with self.source.open() as stream, closing(blocks(self.source, self._compression, stream)) as pieces:
            started = False
            for text in filter(None, self._decode(pieces)):
                yield text if started else text.lstrip("\ufeff")
                started = True
                self.characters_read += len(text)

    def _decode(self, pieces: Iterator[bytes]) -> Iterator[str]:
        if self.rules == FIRST_RULES:
            yield from decode_leniently(pieces, self.encoding or "utf-8")
            return
        line = 1
        try:
            for text in decode_blocks(pieces, self.encoding, self._detected):
                line += text.count("\n")
                yield text
        except UnicodeError as error:
            line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
            raise ListError(
                f"Line {line} of {self.label} is not {self.encoding} text. Give the file's encoding with --encoding. "
                "If it mixes several, correct that line or save the file again as UTF-8."
            ) from error

    def _detected(self, encoding: str) -> None:
        self.encoding = encoding
        if not encoding.startswith("utf") and self.rules != FIRST_RULES:
            self._notify(f"The list is not UTF-8, so it is read as {encoding}. If that is wrong, pass --encoding.")

    def lines(self) -> Generator[list[str], None, None]:
        """Batches of lines. Those of a CRLF file keep their CR, which a quoted field may need."""
        rest, count, size = "", 0, 0
        with closing(self.blocks()) as texts:
            for text in texts:
                lines = text.split(self.newline)
                if rest is not TOO_LONG and len(rest) + len(lines[0]) > LINE_LIMIT:
                    if count < _SAMPLE_LINES and size - len(rest) < BLOCK_BYTES:
                        raise ListError(
                            f"Line {count + 1} of {self.label} {TOO_LONG_PROBLEM}, the limit. "
                            "A list has one row a line: check the file, and --input_format."
                        )
                    rest = TOO_LONG
                lines[0] = rest if rest is TOO_LONG else rest + lines[0]
                rest = lines.pop()
                count, size = count + len(lines), size + len(text)
                yield lines
        if rest:
            yield [rest]

    def filled_lines(self, skipped: int = 0) -> Generator[tuple[Sequence[int], list[str], int], None, None]:
        """Batches of line numbers, of stripped lines that are neither blank nor comments, and of characters read."""
        count, comments = 0, self.comment_starts
        with closing(self.lines()) as batches:
            for lines in batches:
                numbers: Sequence[int] = range(max(count, skipped) + 1, count + len(lines) + 1)
                kept = list(map(str.strip, lines[max(skipped - count, 0) :]))
                count += len(lines)
                if not {line[:1] for line in kept}.isdisjoint(("", "#", "/", "`")):
                    pairs = [
                        pair for pair in zip(numbers, kept, strict=True) if pair[1] and not pair[1].startswith(comments)
                    ]
                    numbers, kept = [number for number, _ in pairs], [line for _, line in pairs]
                yield numbers, kept, sum(map(len, lines)) + len(lines)

    def _read_start(self) -> tuple[bytes, bool, int | None]:
        """More than a block of the first bytes, whether they are all, and an estimate of how many there are."""
        # Decompressors read ahead, so a ratio means little until a good deal has been unpacked.
        enough = BLOCK_BYTES if self._compression == "none" or self.source.size is None else 8 * BLOCK_BYTES
        data = b""
        with self.source.open() as stream, closing(blocks(self.source, self._compression, stream)) as pieces:
            for piece in pieces:
                data += piece
                if len(data) > enough:
                    size = self.source.size
                    return data, False, size and size * len(data) // stream.tell()
        return data, True, len(data)
