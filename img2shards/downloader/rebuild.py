"""Make a shared set again, with one download for each split."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from img2shards.curate.share import shared_lists
from img2shards.dataset.card import write_set_card
from img2shards.dataset.splits import split_folders, subfolder
from img2shards.downloader.download import run_download
from img2shards.downloader.summary import Summary
from img2shards.downloader.tally import DownloadObserver
from img2shards.errors import MismatchError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import read_job
from img2shards.options.settings import Settings
from img2shards.storage.disk import storage_errors


def run_rebuild(
    source: Folder, destination: Folder, values: Mapping[str, Any], observer: DownloadObserver
) -> dict[str | None, Summary]:
    lists, jobs = dict(shared_lists(source)), {}
    with storage_errors(destination.name):
        if set(found := split_folders(destination)) - {None, *lists} or (
            None in found.keys() - lists and read_job(destination)
        ):
            raise MismatchError(f"{destination.name} already holds another set. Give a new folder.")
        for name, shared in lists.items():
            folder = subfolder(destination, name)
            settings = Settings.of(
                shared.options | dict(values) | {"output_folder": folder.name if folder.root else folder.url}
            )
            jobs[name] = replace(settings, classes=shared.classes, keeps_keys=True)
            folder.prepare()  # So that a split which has not begun is seen to be missing.
    try:
        summaries = {name: run_download(settings, observer) for name, settings in jobs.items()}
    except MismatchError as error:
        if "--incremental_mode" not in str(error):  # Only download has that flag, so that remedy alone is replaced.
            raise
        raise MismatchError(
            f"{destination.name} was made from another version of {source.name}, or with other settings. Rebuild into "
            f"a new folder, and delete {destination.name}: it may hold pictures that have since been taken down."
        ) from error
    if None not in summaries and all(each.complete for each in summaries.values()):
        write_set_card(destination)
    return summaries
