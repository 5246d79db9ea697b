"""Show a run's progress: one bar on a terminal, and otherwise a line, or a JSON record, every so often."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from img2shards.display.terminal import duration_text, err, printable
from img2shards.downloader.summary import Progress

Listener = Callable[[Progress], None]

_LINE_SECONDS = 10.0


def _bar() -> Any:
    from tqdm import tqdm

    # Its monitor thread and its multiprocessing lock serve several bars, and we have one.
    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    return Bar(file=err, dynamic_ncols=True, miniters=0, bar_format="{desc}")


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
        self._advised: set[str] = set()
        self._printed = time.monotonic()
        self._latest: Progress | None = None

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        if self._latest is not None:
            self._show(self._latest, with_line=True)
        if self._bar is not None:
            self._bar.close()

    def notice(self, text: str) -> None:
        if self._format == "json":
            err.record("notice", message=text)
        elif self._bar is not None:
            self._bar.write(printable(text), file=self._bar.fp)
        elif self._format != "none":
            err.line(text)

    def count(self, stage: str, done: int, total: int) -> None:
        """Show work that is only a count of shards. Its bar goes when the count is full."""
        text = f"{stage}: {done:,}/{total:,} shards"
        if self._format == "bar":
            if done < total:
                self._draw(text, done, total)
            elif self._bar is not None and self._latest is None:
                self._bar.leave = False
                self._bar = self._bar.close()
        elif self._line_is_due():
            self._print(text, "stage", stage=stage, shards=done, total_shards=total)

    def progress(self, progress: Progress) -> None:
        self._latest, with_line = progress, self._line_is_due()
        if self._on_progress:
            self._on_progress(progress)
        self._show(progress, with_line=with_line)
        if with_line and progress.remedy and progress.remedy not in self._advised and self._format != "json":
            self._advised.add(progress.remedy)
            self.notice(f"The speed is limited by {progress.limited_by}. {progress.remedy}")

    def _line_is_due(self) -> bool:
        if due := time.monotonic() - self._printed >= _LINE_SECONDS:
            self._printed = time.monotonic()
        return due

    def _show(self, progress: Progress, *, with_line: bool) -> None:
        if self._format == "bar":
            self._draw(_line(progress), progress.rows, progress.total_rows)
        if with_line:
            self._print(_line(progress), "progress", **dataclasses.asdict(progress))
            if self._on_line:
                self._on_line(progress)

    def _draw(self, text: str, done: int, total: int | None) -> None:
        bar = self._bar = self._bar if self._bar is not None else _bar()
        bar.bar_format, bar.total = "{percentage:3.0f}%|{bar}| {desc}" if total else "{desc}", total
        bar.set_description_str(text, refresh=False)
        bar.update(done - bar.n)  # It draws ten times a second at most.

    def _print(self, text: str, event: str, **fields: Any) -> None:
        if self._format == "json":
            err.record(event, **fields)
        elif self._format == "text":
            err.line(text)
