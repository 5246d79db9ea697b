"""Every check that a download makes before it writes anything. A dry run makes the same."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from img2shards.downloader.fetching import check_files_named_by, run_options
from img2shards.downloader.open_list import open_for_download
from img2shards.downloader.overlap import check_overlap
from img2shards.errors import AccessError, DamageError, OptionError, import_extra
from img2shards.execution.engine import Engine, Observer, open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.job.admit import Admission, Intent, admit
from img2shards.folder.job.classes import add_classes
from img2shards.folder.job.record import Job, Segment, encode_schema, read_job
from img2shards.folder.job.sharding import list_entries, list_settings
from img2shards.formats.protocol import get_format
from img2shards.images.resizer import resizer_name
from img2shards.images.versions import library_versions
from img2shards.lists import UrlList
from img2shards.options.settings import CONSENT, Settings
from img2shards.storage import remote
from img2shards.storage.disk import storage_errors


def _require_writable(folder: Folder) -> None:
    for path in (folder.work, folder.spools):
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            cause = "Permission denied" if nearest.is_dir() else "Not a directory"
            raise AccessError(f"Cannot use {nearest}: {cause}. Check the path and its permissions.")


def _kept_consent(folder: Folder, settings: Settings) -> dict[str, Any]:
    """The consent options of the folder's job that this run does not name."""
    with storage_errors(folder.name), suppress(DamageError):
        recorded = job.remembered if (job := read_job(folder)) else {}
        return {name: recorded[name] for name in CONSENT if name in recorded.keys() - settings.given - settings.cleared}
    return {}


@contextmanager
def open_download(settings: Settings, observer: Observer) -> Iterator[tuple[Engine, Settings, UrlList]]:
    """Open the list and the engine. The settings that it gives include those that `extend` takes from the folder."""
    folder = Folder(settings.output.output_folder, settings.storage)
    if settings.download.enable_wandb:
        import_extra("wandb", "wandb", "--enable_wandb")
    if folder.root is None and settings.output.output_format == "files":
        raise OptionError("--output_format files needs a folder rename, which an object store lacks. Use webdataset.")
    _require_writable(folder)
    kept, cleared = _kept_consent(folder, settings), dict.fromkeys(settings.cleared.intersection(CONSENT))
    if kept and not settings.extends:
        flags = ", ".join(f"--{name} {value}" for name, value in kept.items())
        observer.notice(f"Kept from the folder's last run: {flags}. To drop one, give it as None.")
    settings, url_list = open_for_download(settings, folder, observer.notice)
    with closing(url_list):
        settings = settings.changed(kept | cleared)
        get_format(settings.output.output_format).require()
        check_files_named_by(settings)
        writes = not settings.download.dry_run
        with open_engine(folder, "download", run_options(settings), observer, writes=writes) as engine:
            yield engine, settings, url_list


def _new_job(settings: Settings, url_list: UrlList) -> Job:
    """The job as this run's flags alone describe it."""
    given, source = settings.lists.url_list, None
    if url_list.rereadable and isinstance(given, str | os.PathLike):
        path = remote.local_path(os.fspath(given))
        source = remote.redact(os.fspath(given)) if path is None else os.path.abspath(path)
    remembered = settings.remembered()
    segment = Segment(0, list_entries(url_list), list_settings(url_list), source, list_rules=url_list.rules)
    schema = encode_schema(url_list.schema)
    job = Job(settings.shaping(), [segment], schema, url_list.boxes_column, remembered=remembered)
    job.resizer, job.classes = resizer_name(), list(settings.classes) if url_list.options.label_col else None
    job.libraries, job.keeps_keys = library_versions(), settings.keeps_keys
    job.base_directory = (settings.base_directory or os.getcwd()) if settings.fetch.allow_local_files else None
    return job


def check_download(engine: Engine, settings: Settings, url_list: UrlList) -> tuple[Admission, UrlList]:
    """Fit the list into the folder's job. The list that it gives is without the rows that are skipped."""
    intent = Intent(settings.given, settings.extends, settings.output.incremental_mode == "overwrite")
    admission = admit(engine.folder, _new_job(settings, url_list), intent, url_list)
    url_list, job, stored = check_overlap(engine, admission, url_list), admission.job, admission.stored
    if job.classes is not None and (stored is None or (job.job_id, job.segments) != (stored.job_id, stored.segments)):
        engine.notice("Reading the list once to number its classes.")
        add_classes(job, url_list)
    return admission, url_list
