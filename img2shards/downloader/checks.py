"""Every check that a download makes before it writes anything. A dry run makes the same."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from img2shards.downloader.fetching import check_files_named_by, run_options
from img2shards.downloader.open_list import open_for_download
from img2shards.downloader.overlap import check_overlap
from img2shards.errors import AccessError, OptionError, import_extra
from img2shards.execution.engine import Engine, Observer, open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.job.admit import Admission, admit
from img2shards.folder.job.classes import add_classes
from img2shards.formats.registry import get_format
from img2shards.lists import UrlList
from img2shards.options.settings import Settings


def _require_writable(folder: Folder) -> None:
    for path in (folder.work, folder.spools):
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            cause = "Permission denied" if nearest.is_dir() else "Not a directory"
            raise AccessError(f"Cannot use {nearest}: {cause}. Check the path and its permissions.")


@contextmanager
def open_download(settings: Settings, observer: Observer) -> Iterator[tuple[Engine, Settings, UrlList]]:
    """Open the list and the engine. The settings that it gives include those that `extend` takes from the folder."""
    folder = Folder(settings.output.output_folder, settings.storage)
    if settings.download.enable_wandb:
        import_extra("wandb", "wandb", "--enable_wandb")
    if folder.root is None and settings.output.output_format == "files":
        raise OptionError("--output_format files needs a folder rename, which an object store lacks. Use webdataset.")
    _require_writable(folder)
    settings, url_list = open_for_download(settings, folder, observer.notice)
    with closing(url_list):
        get_format(settings.output.output_format).require()
        check_files_named_by(settings)
        writes = not settings.download.dry_run
        with open_engine(folder, "download", run_options(settings), observer, writes=writes) as engine:
            yield engine, settings, url_list


def check_download(engine: Engine, settings: Settings, url_list: UrlList) -> tuple[Admission, UrlList]:
    """Fit the list into the folder's job. The list that it gives is without the rows that are skipped."""
    admission = admit(engine.folder, settings, url_list)
    url_list, job, stored = check_overlap(engine, admission, url_list), admission.job, admission.stored
    if job.classes is not None and (stored is None or (job.job_id, job.segments) != (stored.job_id, stored.segments)):
        engine.notice("Reading the list once to number its classes.")
        add_classes(job, url_list)
    return admission, url_list
