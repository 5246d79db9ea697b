"""Walk through a JSON document of any size, holding a block of it at a time.

The json module decodes the values; this only finds where they start. ijson cannot read an ordinary list: it stops at
the NaN that `json.dump(frame.to_dict("records"))` writes for a missing caption, and turns a caption 1e5 into 1E+5.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from img2shards.errors import ListError
from img2shards.lists.files.text import CELL_LIMIT, TOO_LONG_PROBLEM, TextFile
from img2shards.lists.readers.arrays import FloatText

DECODER = json.JSONDecoder(
    parse_float=FloatText, parse_constant={"Infinity": math.inf, "-Infinity": -math.inf}.get, strict=False
)
"""NaN is not JSON, but Python writes it for a missing value, so it is read as null."""

_NO_SPACE = re.compile(r"\S")
_KEY = re.compile(r'\s*,?\s*"((?:[^"\\]|\\.)*+)"\s*:\s*')
_LOOK_AHEAD = 1_000_000
_CLOSERS = {'"': '"', "{": "}", "[": "]"}


class JsonScanner:
    def __init__(self, text: TextFile) -> None:
        self._label, self._blocks = text.label, text.blocks()
        self._buffer = ""
        self._position = self._dropped = self._dropped_lines = self._single_until = 0

    @property
    def offset(self) -> int:
        return self._dropped + self._position

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while not (found := _NO_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._fill():
                return ""
        self._position = found.start()
        return found[0]

    def skip_to(self, offset: int) -> None:
        """Move on to an offset seen in an earlier pass, without decoding what lies between."""
        while self._dropped + len(self._buffer) <= offset:
            self._position = len(self._buffer)
            if not self._fill():
                raise self.error("it ends too early")
        self._position = offset - self._dropped

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut and len(self._buffer) - self._position > CELL_LIMIT:
                    raise self.error(f"a value {TOO_LONG_PROBLEM}, the limit") from None
                if not (cut and self._fill()):
                    self._position = error.pos
                    raise self.error(error.msg.removesuffix(" at").removesuffix(" starting").lower()) from None
            except (RecursionError, ValueError):
                raise self.error("a value is nested too deeply or has too many digits") from None
            else:
                # A number at the block's end may go on in the next.
                if end < len(self._buffer) - 2 or not self._fill():
                    self._position = end
                    return value

    def members(self) -> Iterator[str]:
        """The keys of the object that starts here. The caller consumes each one's value."""
        self._expect("{")
        while not self._closes("}"):
            if self.peek() != '"':
                raise self.error("expecting a name in double quotes")
            key = self.value()
            self._expect(":")
            yield key
            if self.peek() != "}":
                self._expect(",")

    def first_members(self, count: int) -> dict[str, Any]:
        """Look ahead into the object that starts here, without moving. A value that is too long to see ends them."""
        while len(self._buffer) - self._position < _LOOK_AHEAD and self._fill():
            pass
        members: dict[str, Any] = {}
        position = self._position + 1
        while len(members) < count and (key := _KEY.match(self._buffer, position)):
            try:
                members[key[1]], position = DECODER.raw_decode(self._buffer, key.end())
            except (RecursionError, ValueError):
                members[key[1]] = {"{": {}, "[": [{}]}.get(self._buffer[key.end() : key.end() + 1])
                break
        return members

    def items(self) -> Iterator[list[Any]]:
        """The items of the array that starts here, in batches."""
        self._expect("[")
        while not self._closes("]"):
            yield self._many() or [self.value()]
            if self.peek() != "]":
                self._expect(",")

    def finish(self) -> None:
        if self.peek():
            raise self.error("more follows the document's end. For one record a line, pass --input_format jsonl")

    def _many(self) -> list[Any]:
        """Decode the whole items in the buffer with one call, many times faster than one by one."""
        if self.offset < self._single_until:
            return []
        buffer, start, end = self._buffer, self._position, len(self._buffer)
        closer = _CLOSERS.get(buffer[start : start + 1], "")
        # The text up to a comma decodes only if that comma really parts two items.
        for _ in range(3):
            if (end := buffer.rfind(closer + ",", start, end)) <= start:
                break
            with suppress(RecursionError, ValueError):
                items, length = DECODER.raw_decode(f"[{buffer[start : end + len(closer)]}]")
                self._position = start + length - 2
                return list(items)
        self._single_until = self._dropped + len(buffer)
        return []

    def _closes(self, closer: str) -> bool:
        found = self.peek() == closer
        self._position += found
        return found

    def _expect(self, character: str) -> None:
        if not self._closes(character):
            raise self.error(f"expecting '{character}'" if self.peek() else "it ends too early")

    def _fill(self) -> bool:
        if (block := next(self._blocks, None)) is None:
            return False
        self._dropped += self._position
        self._dropped_lines += self._buffer.count("\n", 0, self._position)
        self._buffer, self._position = self._buffer[self._position :] + block, 0
        return True

    def error(self, cause: str) -> ListError:
        line = self._dropped_lines + self._buffer.count("\n", 0, self._position) + 1
        return ListError(
            f"{self._label} is not valid JSON at line {line} (character {self.offset + 1}): {cause}. "
            "Correct the file, or copy it again if it was cut short."
        )
