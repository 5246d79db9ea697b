"""Show a run's progress: one bar on a terminal, and otherwise a line, or a JSON record, every so often."""

import dataclasses
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from img2shards.display.terminal import duration_text, err, printable
from img2shards.downloader.summary import Progress

Listener = Callable[[Progress], None]

_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.2


def _bar(**settings: Any) -> Any:
    from tqdm import tqdm

    # Its monitor thread and its multiprocessing lock serve several bars, and we have one.
    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    return Bar(file=_BarStream(), dynamic_ncols=True, **settings)


class _BarStream:
    """tqdm finds the width and the character set through these."""

    write, flush = staticmethod(err.write), staticmethod(err.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def _line(progress: Progress) -> str:
    total = "" if progress.total_rows is None else f"/{progress.total_rows:,}"
    left = "" if progress.seconds_left is None else f", {duration_text(progress.seconds_left)} left"
    limit = f", limited by {progress.limited_by}" if progress.limited_by else ""
    return (
        f"{progress.rows:,}{total} rows, {progress.images_per_second:,.0f} images/s, "
        f"{progress.success_rate:.1%} saved, {progress.megabytes_per_second:.1f} MB/s{left}{limit}"
    )


class Display:
    """The run's observer. `on_line` gets the figures as often as a line is printed, and `on_progress` always."""

    def __init__(self, log_format: str, on_line: Listener | None = None, on_progress: Listener | None = None) -> None:
        self._format = "bar" if log_format == "text" and err.isatty() else log_format
        self._on_line, self._on_progress = on_line, on_progress
        self._bar: Any = None
        self._stage_bar: Any = None
        self._advised: set[str] = set()
        self._sampled = self._printed = time.monotonic()
        self._latest: Progress | None = None

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self._close_stage()
        if self._latest is not None:
            self._show(self._latest, with_line=True)
        if self._bar is not None:
            self._bar.close()

    def notice(self, text: str) -> None:
        if self._format == "json":
            err.record("notice", message=text)
        elif (bar := self._bar if self._stage_bar is None else self._stage_bar) is not None:
            bar.write(printable(text), file=bar.fp)
        elif self._format != "none":
            err.line(text)

    def count(self, stage: str, done: int, total: int) -> None:
        """Show work that is only a count of shards. Its bar goes when the count is full."""
        if self._format == "bar":
            if self._stage_bar is None and done < total:
                self._stage_bar = _bar(desc=stage, total=total, unit=" shards", leave=False)
            if self._stage_bar is not None:
                self._stage_bar.update(done - self._stage_bar.n)
            if done == total:
                self._close_stage()
        elif time.monotonic() - self._printed >= _LINE_SECONDS:
            self._printed = time.monotonic()
            if self._format == "json":
                err.record("stage", stage=stage, shards=done, total_shards=total)
            elif self._format == "text":
                err.line(f"{stage}: {done:,}/{total:,} shards")

    def _close_stage(self) -> None:
        if self._stage_bar is not None:
            self._stage_bar.close()
            self._stage_bar = None

    def progress(self, progress: Progress) -> None:
        self._latest, now = progress, time.monotonic()
        if self._on_progress:
            self._on_progress(progress)
        if now - self._sampled < _BAR_SECONDS:
            return
        self._sampled, with_line = now, now - self._printed >= _LINE_SECONDS
        if with_line:
            self._printed = now
        self._show(progress, with_line=with_line)
        if with_line and progress.remedy and progress.remedy not in self._advised and self._format != "json":
            self._advised.add(progress.remedy)
            self.notice(f"The speed is limited by {progress.limited_by}. {progress.remedy}")

    def _show(self, progress: Progress, *, with_line: bool) -> None:
        text = _line(progress)
        if self._format == "bar":
            self._bar = self._bar if self._bar is not None else _bar(bar_format="{desc}")
            self._bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}" if progress.total_rows else "{desc}"
            self._bar.total, self._bar.n = progress.total_rows, progress.rows
            self._bar.set_description_str(text)
        elif with_line and self._format == "text":
            err.line(text)
        elif with_line and self._format == "json":
            err.record("progress", **dataclasses.asdict(progress))
        if with_line and self._on_line:
            self._on_line(progress)
