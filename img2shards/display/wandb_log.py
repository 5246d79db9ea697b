"""Log a download to Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from img2shards.downloader.summary import Progress
from img2shards.errors import UsageError, import_extra
from img2shards.options.settings import Settings

_LOGGED = ("saved", "shards", "images_per_second", "megabytes_per_second", "success_rate", "seconds_left")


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
