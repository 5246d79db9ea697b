"""Rebuild the settings of a folder's last download from its job.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from img2shards.dataset import next_command
from img2shards.errors import UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.record import Job, read_job
from img2shards.options.settings import OPTIONS, Settings
from img2shards.storage.disk import storage_errors


def _download_job(folder: Folder) -> Job:
    with storage_errors(folder.name):
        job = read_job(folder)
        if job and job.resharded is None:
            return job
        inventory = Inventory.open(folder)
    if job:
        raise UsageError(f"{folder.name} was written by reshard. Resume it with: {next_command.reshard(inventory)}")
    raise UsageError(
        f"{folder.name} does not record its settings. Run the command that made it with img2shards in place of "
        "img2dataset: that takes the folder over, and goes on."
    )


def _unstored(job: Job, given: Mapping[str, Any]) -> list[str]:
    """What the last run had and the folder does not keep, as flags to add."""
    needs = [
        f"--{name} ({', '.join(each.rstrip(':') for each in names)}), or --{name} None to do without"
        for name, names in job.remembered.items()
        if OPTIONS[name].secret and name not in given
    ]
    if job.segments[-1].source is None and given.get("url_list") is None:
        needs.append("--url_list, since the list came from a pipe or from Python")
    return needs


def resumed_settings(folder: Folder, given: Mapping[str, Any]) -> Settings:
    """What is given beats what is stored. With no rank, this run takes the shards of all ranks."""
    job = _download_job(folder)
    if needs := _unstored(job, given):
        raise UsageError(f"To resume {folder.name}, add what is never stored: {'; and '.join(needs)}.")
    segment, values = job.segments[-1], dict(given)
    stored = segment.settings | job.settings | job.remembered
    if values.get("rank") is None:
        stored.pop("world_size", None)
    if values.get("url_list") is None:
        values["url_list"] = segment.source
    return replace(Settings.of(stored | values), base_directory=job.base_directory)
