"""Keep a run's figures in a file of Prometheus text, such as node_exporter's textfile collector reads."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from img2shards.display.progress import Display
from img2shards.downloader.summary import Progress, Summary
from img2shards.errors import BusyError, Img2ShardsError, OptionError, UsageError
from img2shards.options.job import RunOptions
from img2shards.reasons import REASONS
from img2shards.redaction import without_secrets
from img2shards.storage.local import atomic_write

_WRITE_SECONDS = 2.0
_OPENING = "# HELP img2shards_"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

Metric = tuple[str, str, float | tuple[str, Mapping[str, int]] | None]
"""A name, its meaning, and one value or else a label with a value for each of its words."""


def _metrics(progress: Progress) -> Iterator[Metric]:
    # A counter that first appears above zero hides its first rise from rate().
    outcomes = {"saved": progress.fetched_images} | dict.fromkeys(REASONS, 0) | progress.fetched_reasons
    yield "list_rows", "Rows in all. An estimate until the list has been read.", progress.total_rows
    yield "done_rows", "Rows with an outcome, from earlier runs too.", progress.rows
    yield "saved_rows", "Rows with an image, from earlier runs too.", progress.saved
    yield "failed_rows", "Failures in committed shards.", ("reason", progress.reasons)
    yield "shards", "Committed shards.", progress.shards
    yield "stored_bytes", "The size of the committed shards.", progress.stored_bytes
    yield "fetched_rows_total", "Rows of this run: saved, or the reason why not.", ("outcome", outcomes)
    yield "reused_images_total", "Images that this run has taken from an earlier download.", progress.reused
    yield "fetched_bytes_total", "Bytes that this run has downloaded.", progress.fetched_bytes


def _live_metrics(progress: Progress) -> Iterator[Metric]:
    limit = {progress.bottleneck: 1} if progress.bottleneck else {}
    yield "images_per_second", "Over the last half minute.", progress.images_per_second
    yield "bytes_per_second", "Over the last half minute.", progress.megabytes_per_second * 1e6
    yield "remaining_seconds", "At that rate.", progress.seconds_left
    yield "limited_by", "What limits the speed now.", ("limit", limit)


def _lines(metric: Metric, labels: str) -> Iterator[str]:
    name, meaning, value = metric
    yield f"{_OPENING}{name} {meaning}\n"
    yield f"# TYPE img2shards_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    if isinstance(value, tuple):
        yield from (f'img2shards_{name}{{{labels},{value[0]}="{word}"}} {count}\n' for word, count in value[1].items())
    elif value is not None:
        yield f"img2shards_{name}{{{labels}}} {round(value, 3)}\n"


def _is_metrics(path: Path) -> bool:
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(_OPENING)) in (b"", _OPENING.encode())
    return False


def _objection(path: Path, output_folder: str) -> str | None:
    if os.path.exists(path) and not _is_metrics(path):
        return "something else has that name, and would be replaced"
    # The output folder may be yet to be made.
    if str(path.parent) != output_folder and not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        return "its folder is missing or read-only"
    return None


class MetricsFile:
    """Surrounds a run, and does nothing without a path. Set `summary` once the run has finished."""

    def __init__(self, path: str | None, folder: str, run: RunOptions) -> None:
        self.summary: Summary | None = None
        folder = without_secrets(folder) if "://" in folder else os.path.abspath(os.path.expanduser(folder))
        self._labels = f'folder="{folder.rstrip("/").translate(_ESCAPES)}",rank="{run.rank}"'
        self._log_format, self._warned = run.log_format, False
        self._latest: Progress | None = None
        self._due = 0.0
        self._path = None
        if path:
            self._path = Path(os.path.abspath(os.path.expanduser(path.replace("{rank}", str(run.rank)))))
            if objection := "it is a URL" if "://" in path else _objection(self._path, folder):
                raise OptionError(f"Cannot keep --metrics_file {path}: {objection}. Name a file such as job.prom.")

    def __enter__(self) -> "MetricsFile":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A run that was refused changes nothing, and the file may be that of the run that holds the folder.
        if not (isinstance(error, UsageError | BusyError) and self._latest is None):
            otherwise = 130 if isinstance(error, KeyboardInterrupt) else 1
            self._write(getattr(error or self.summary, "exit_code", otherwise))

    def update(self, progress: Progress) -> None:
        self._latest = progress
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _WRITE_SECONDS
            self._write(None)

    def _write(self, exit_code: int | None) -> None:
        if self._path is None:
            return
        metrics: list[Metric] = [
            ("running", "1 until the run ends.", int(exit_code is None)),
            ("exit_code", "Of a run that has ended.", exit_code),
            ("updated_timestamp_seconds", "When this was written. A killed run leaves it behind.", time.time()),
            *(_metrics(self._latest) if self._latest else ()),
            *(_live_metrics(self._latest) if self._latest and exit_code is None else ()),
        ]
        text = "".join(line for metric in metrics for line in _lines(metric, self._labels))
        try:
            with atomic_write(self._path, sync=False) as file:
                file.write(text.encode(errors="replace"))
        except (OSError, Img2ShardsError) as error:
            if not self._warned:
                self._warned = True
                Display(self._log_format).notice(f"--metrics_file is not current, and the run goes on: {error}")
