"""A list file as text: its encoding, its line ends and its lines."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice

from img2shards.errors import ListError
from img2shards.lists.files.archives import BLOCK_BYTES, blocks, detect_compression
from img2shards.lists.files.source import ByteSource
from img2shards.options.side_files import decode_blocks

CELL_LIMIT = 8_000_000
"""Characters in a cell, a line or a JSON record."""
TOO_LONG = "\0a line past the limit\0"
"""Stands in for such a line, which is never held in memory."""
TOO_LONG_PROBLEM = f"is longer than {CELL_LIMIT:,} characters"
COMMENT_STARTS = ("# ", "#\t", "##", "#http", "// ", "```")
"""Of a comment, or of the fence that comes along when a list is copied from Markdown."""

_COMMENT = re.compile(rf"(?:{'|'.join(COMMENT_STARTS)})[^\r\n]*".encode())
_SAMPLE_LINES = 2000
_MOST_EMPTY_LINES = 2_000_000
"""A spreadsheet may export all the 1,048,576 rows of a sheet."""


class TextFile:
    """`notify` is told of an encoding that is a guess. That can be at any block, since ASCII needs no guess."""

    def __init__(
        self,
        source: ByteSource,
        compression: str | None = None,
        encoding: str | None = None,
        notify: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.source, self.label, self.notify, self._encoding = source, source.label, notify, encoding
        self._compression = compression or detect_compression(source)
        self.traits = [trait for trait in (self._compression, encoding) if trait not in (None, "none", "utf-8")]
        """What is unusual about the file, for the description."""
        with closing(self.blocks()) as texts:
            self.head = next(texts, "")
            """The first block, to tell the format by."""
        if len(re.findall(r"[\0-\x08\x0e-\x19]", self.head[:4096])) > len(self.head[:4096]) / 50 + 1:
            raise ListError(
                f"{self.label} is neither text nor parquet. If it is a list, give its --encoding or --compression."
            )
        if encoding and len(re.findall("\ufffd.*", self.head)) > max(self.head.count("\n") / 2, 1):
            raise ListError(f"{self.label} is not {encoding} text. Give its true --encoding, or none.")
        unquoted = re.sub(r'"[^"]*"', "", self.head) if "\r" in self.head else ""
        self.newline = "\r" if unquoted.count("\r") - unquoted.count("\r\n") > unquoted.count("\n") else "\n"

    @cached_property
    def sample(self) -> list[str]:
        """The first lines, from which the layout is detected. Those of a block that is blank are not enough."""
        sample: list[str] = []
        with closing(self.lines()) as batches:
            for lines in batches:
                if TOO_LONG in lines[:1]:
                    raise ListError(
                        f"Line {len(sample) + 1} of {self.label} {TOO_LONG_PROBLEM}, the limit. "
                        "A list has one row a line: check the file, and --input_format."
                    )
                sample += lines[: _SAMPLE_LINES - len(sample)]
                if len(sample) == _SAMPLE_LINES or sum(map(len, sample)) > BLOCK_BYTES // 2:
                    break
        return sample

    def extrapolate(self, rows: int, characters: int) -> int | None:
        """The rows of the whole file, from those in its first characters. None if its size is unknown."""
        with self.source.open() as stream, closing(blocks(self.source, self._compression, stream)) as pieces:
            # Decompressors read ahead, so their ratio means little until a good deal has been unpacked.
            sizes = list(map(len, islice(pieces, 1 if self._compression == "none" or not self.source.size else 8)))
            size = self.source.size * sum(sizes) / stream.tell() if sizes[-1] == BLOCK_BYTES else sum(sizes)
        return max(round(rows * len(self.head) / characters * size / sizes[0]), rows) if size else None

    def blocks(self) -> Generator[str, None, None]:
        with self.source.open() as stream, closing(blocks(self.source, self._compression, stream)) as pieces:
            try:
                texts = decode_blocks(self._not_mostly_empty(pieces), self._encoding, self._detected)
                for number, text in enumerate(filter(None, texts)):
                    if "\ufffd" in text:
                        self.notify("The list has damaged characters, which are saved as \ufffd. Check --encoding.")
                    yield text if number else text.lstrip("\ufeff")
            except UnicodeError as error:
                raise ListError(
                    f"{self.label} cannot be read: {error}. Name that, as in --encoding windows-1252, which Excel "
                    "writes in Western Europe and the Americas. If it is damaged UTF-8, pass --encoding utf-8."
                ) from error

    def _not_mostly_empty(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """Empty lines give no row, so nothing else would bound the time that a few kB of zstd can take."""
        lines = filled = 0
        for piece in pieces:
            lines += piece.count(b"\n") or piece.count(b"\r")
            if filled < 2 * lines:
                filled += len(_COMMENT.sub(b"", piece).translate(None, b'\0 \t\r\n,;|"#/`'))
            if lines - filled > _MOST_EMPTY_LINES:
                raise ListError(
                    f"{self.label} has over {_MOST_EMPTY_LINES:,} empty lines and comments, the limit. Remove them."
                )
            yield piece

    def _detected(self, encoding: str) -> None:
        self.traits += [encoding] * (encoding not in ("utf-8", "utf-8-sig", *self.traits))
        if not encoding.startswith("utf"):
            self.notify(f"Text that is not UTF-8 is read as {encoding}. If that is wrong, pass --encoding.")

    def lines(self, skipped: int = 0) -> Generator[list[str], None, None]:
        """A batch of lines for each block. Those of a CRLF file keep their CR, which a quoted field may need."""
        rest = ""
        with closing(self.blocks()) as texts:
            for text in texts:
                lines = text.split(self.newline)
                lines[0] = TOO_LONG if rest is TOO_LONG or len(rest) + len(lines[0]) > CELL_LIMIT else rest + lines[0]
                rest = lines.pop()
                if lines[skipped:]:
                    yield lines[skipped:]
                skipped = max(skipped - len(lines), 0)
        if rest and not skipped:
            yield [rest]

    def filled_lines(self, skipped: int = 0) -> Generator[tuple[Sequence[int], list[str]], None, None]:
        """Batches of line numbers, and of stripped lines that are neither blank nor comments."""
        with closing(self.lines(skipped)) as batches:
            for lines in batches:
                numbers: Sequence[int] = range(skipped + 1, (skipped := skipped + len(lines)) + 1)
                lines = list(map(str.strip, lines))  # noqa: PLW2901
                if not {line[:1] for line in lines}.isdisjoint(("", "#", "/", "`")):
                    kept = [at for at, line in enumerate(lines) if line and not line.startswith(COMMENT_STARTS)]
                    numbers, lines = [numbers[at] for at in kept], [lines[at] for at in kept]  # noqa: PLW2901
                yield numbers, lines
