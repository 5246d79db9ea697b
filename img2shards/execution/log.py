"""The log in the output folder, which keeps a run's story when the terminal does not."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from img2shards.version import __version__


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the writes that matter."""


@contextmanager
def run_log(path: Path, command: str) -> Iterator[logging.Logger]:
    """Yields a logger of the run's own: one from `getLogger` would mix the runs of a process."""
    log, handler = logging.Logger("img2shards"), _LogFile(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.info(f"img2shards {__version__} starts: {command}")
    try:
        yield log
    except BaseException as error:
        log.error(f"Stopped: {str(error) or type(error).__name__}")
        raise
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()
