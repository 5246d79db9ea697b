"""Send a run's figures elsewhere: to a file of Prometheus text, or to Weights & Biases."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from img2shards.display.progress import Display
from img2shards.downloader.summary import Progress, Summary
from img2shards.errors import BusyError, OptionError, UsageError, import_extra
from img2shards.options.job import RunOptions
from img2shards.options.settings import Settings
from img2shards.reasons import REASONS
from img2shards.redaction import without_secrets

_WRITE_SECONDS = 2.0
_OPENING = b"# HELP img2shards_"
_LOGGED = ("saved", "shards", "images_per_second", "megabytes_per_second", "success_rate", "seconds_left")

Figure = tuple[str, str, float | list[tuple[dict[str, str], float]] | None]
"""A name, its meaning, and one value or else a value for each of some labels."""


def _by(label: str, counts: dict[str, int]) -> list[tuple[dict[str, str], float]]:
    return [({label: word}, count) for word, count in counts.items()]


def _figures(progress: Progress, *, running: bool) -> list[Figure]:
    # A counter that first appears above zero hides its first rise from rate().
    outcomes = {"saved": progress.fetched_images} | dict.fromkeys(REASONS, 0) | progress.fetched_reasons
    live: list[Figure] = [
        ("images_per_second", "Over the last half minute.", progress.images_per_second),
        ("bytes_per_second", "Over the last half minute.", progress.megabytes_per_second * 1e6),
        ("remaining_seconds", "At that rate.", progress.seconds_left),
        (
            "limited_by",
            "What limits the speed now.",
            _by("limit", {progress.bottleneck: 1} if progress.bottleneck else {}),
        ),
    ]
    return [
        ("list_rows", "Rows in all. An estimate until the list has been read.", progress.total_rows),
        ("done_rows", "Rows with an outcome, from earlier runs too.", progress.rows),
        ("saved_rows", "Rows with an image, from earlier runs too.", progress.saved),
        ("failed_rows", "Failures in committed shards.", _by("reason", progress.reasons)),
        ("shards", "Committed shards.", progress.shards),
        ("stored_bytes", "The size of the committed shards.", progress.stored_bytes),
        ("fetched_rows_total", "Rows of this run: saved, or the reason why not.", _by("outcome", outcomes)),
        ("reused_images_total", "Images that this run has taken from an earlier download.", progress.reused),
        ("fetched_bytes_total", "Bytes that this run has downloaded.", progress.fetched_bytes),
        *(live if running else ()),
    ]


def _is_metrics(path: Path) -> bool:
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(_OPENING)) in (b"", _OPENING)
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
        self._labels = {"folder": folder.rstrip("/").encode(errors="replace").decode(), "rank": str(run.rank)}
        self._log_format, self._warned = run.log_format, False
        self._latest: Progress | None = None
        self._due = 0.0
        self._exit_code: int | None = None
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
            self._exit_code = getattr(error or self.summary, "exit_code", otherwise)
            self._write()

    def update(self, progress: Progress) -> None:
        self._latest = progress
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _WRITE_SECONDS
            self._write()

    def collect(self) -> Iterator[Any]:
        """What prometheus_client asks of a collector."""
        from prometheus_client import Metric

        running = self._exit_code is None
        figures: list[Figure] = [
            ("running", "1 until the run ends.", running),
            ("exit_code", "Of a run that has ended.", self._exit_code),
            ("updated_timestamp_seconds", "When this was written. A killed run leaves it behind.", time.time()),
            *(_figures(self._latest, running=running) if self._latest else ()),
        ]
        for name, meaning, value in figures:
            kind = "counter" if name.endswith("_total") else "gauge"
            metric = Metric(f"img2shards_{name.removesuffix('_total')}", meaning, kind)
            for labels, number in value if isinstance(value, list) else [] if value is None else [({}, value)]:
                metric.add_sample(f"img2shards_{name}", self._labels | labels, number)
            yield metric

    def _write(self) -> None:
        if self._path is None:
            return
        from prometheus_client import write_to_textfile

        try:
            write_to_textfile(str(self._path), self)
        except OSError as error:
            if not self._warned:
                self._warned = True
                Display(self._log_format).notice(f"--metrics_file is not current, and the run goes on: {error}")


@contextmanager
def wandb_log(settings: Settings) -> Iterator[Callable[[Progress], None] | None]:
    """Yields the function that logs a point, or None when logging is off."""
    if not settings.download.enable_wandb:
        yield None
        return
    wandb = import_extra("wandb", "wandb", "--enable_wandb")
    # The command line and the console may hold --header or --storage_options.
    private = wandb.Settings(console="off", x_disable_meta=True, x_disable_machine_info=True, disable_git=True)
    try:
        run = wandb.init(
            project=settings.download.wandb_project, config=settings.shaping(), settings=private, reinit="create_new"
        )
    except wandb.Error as error:
        raise UsageError(
            f"Weights & Biases did not start: {error} Run wandb login, or set WANDB_MODE=offline."
        ) from error

    def log(progress: Progress) -> None:
        totals = {"count": progress.rows} | {name: getattr(progress, name) for name in _LOGGED}
        run.log(
            {f"total/{name}": value for name, value in totals.items() if value is not None}
            | {f"failures/{reason}": count for reason, count in progress.reasons.items()}
        )

    exit_code = 1
    try:
        yield log
        exit_code = 0
    finally:
        run.finish(exit_code=exit_code)
