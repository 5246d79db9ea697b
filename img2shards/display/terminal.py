"""Write to streams that may be gone, without letting a list's or a server's text control the terminal."""

import json
import os
import re
import select
import sys
import time
from contextlib import suppress
from typing import Any, TextIO

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class StandardStream:
    """A standard stream whose closing is no error: the run matters more than its audience."""

    def __init__(self, name: str, *, droppable: bool = False) -> None:
        self._name, self._droppable = name, droppable
        self._clogged = False

    @property
    def _file(self) -> TextIO | None:
        file: TextIO | None = getattr(sys, self._name)
        return file

    def __getattr__(self, name: str) -> Any:
        """tqdm finds the width and the character set through the stream's other attributes."""
        return getattr(self._file, name)

    def write(self, text: str) -> None:
        if (file := self._file) is None or (self._droppable and not self._has_room(file)):
            return
        try:
            encoding = getattr(file, "encoding", None) or "utf-8"
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()
        except (OSError, ValueError):
            # Otherwise the unwritten text fails every later flush, the one at exit too.
            with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), file.fileno())

    def _has_room(self, file: TextIO) -> bool:
        """A reader that has stopped reading, such as a stuck log shipper, must not stop the run."""
        with suppress(OSError, ValueError, AttributeError):
            self._clogged = not select.select([], [file.fileno()], [], 0 if self._clogged else 1)[1]
        return not self._clogged

    def flush(self) -> None:
        self.write("")

    def isatty(self) -> bool:
        with suppress(OSError, ValueError):
            return self._file is not None and self._file.isatty()
        return False

    def line(self, text: str = "") -> None:
        self.write(printable(text) + "\n")

    def record(self, event: str, **fields: Any) -> None:
        self.write(json.dumps({"event": event, "time": round(time.time(), 3), **fields}) + "\n")


out = StandardStream("stdout")
err = StandardStream("stderr", droppable=True)


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def duration_text(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    return f"{hours} h {minutes % 60:02d} min" if hours else f"{minutes} min {int(seconds % 60):02d} s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
