"""A download from start to summary, and the settings with which `resume` goes on with one."""

import math
import shlex
import shutil
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from img2shards.dataset import next_command
from img2shards.downloader.checks import check_download, open_download
from img2shards.downloader.fetching import FIRST_ROWS, fetch_shards, unless_empty
from img2shards.downloader.finish import finish
from img2shards.downloader.host_sample import HostSampler
from img2shards.downloader.open_list import open_url_list
from img2shards.downloader.plan import DownloadPlan
from img2shards.downloader.summary import Summary
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.errors import AccessError, Img2ShardsError, ListError, MismatchError, UsageError
from img2shards.execution.engine import Engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.admit import Admission, record
from img2shards.folder.job.record import Job, Segment, read_job, update_job
from img2shards.folder.locks import rewriting
from img2shards.lists import UrlList
from img2shards.machine import usable_cores
from img2shards.options.settings import OPTIONS, Settings
from img2shards.storage.disk import storage_errors

_ORIGINAL_BYTES = 150_000
_BYTES_PER_PIXEL = 0.5


def _warn_of_limits(engine: Engine, job: Job, segment: Segment, settings: Settings, rows: int) -> None:
    folder = engine.folder
    rows_per_shard, digits = job.setting("number_sample_per_shard"), job.setting("oom_shard_count")
    last = segment.first_shard + math.ceil(rows / rows_per_shard) - 1
    if len(str(last)) > digits:
        engine.notice(
            f"About {last + 1:,} shards will outgrow --oom_shard_count {digits}: their names will differ in length "
            f"and sort out of order. {len(str(last))} would fit."
        )
    images = settings.images
    as_is = images.resize_mode == "no" or images.disable_all_reencoding
    sample_bytes = _ORIGINAL_BYTES if as_is else _BYTES_PER_PIXEL * images.image_size**2
    # Each worker holds about two spools, and the sealed copy of one.
    spooled = min(2 * rows, 3 * rows_per_shard * (settings.run.processes_count or usable_cores()))
    needed, free = spooled * sample_bytes, shutil.disk_usage(folder.spools).free
    if needed > free:
        engine.notice(
            f"{folder.spools} has {free / 1e9:.2g} GB free, and the spools may need {needed / 1e9:.2g} GB. Make room, "
            "lower --number_sample_per_shard, or move them with --work_dir."
        )


def _other_column_advice(url_list: UrlList) -> str | None:
    with suppress(ListError):  # Damage in a column that the job does not use is no reason to stop it.
        for other in url_list.other_image_columns():
            return (
                f'No URL in the column "{url_list.options.url_col}" has given an image, and "{other}" looks right. To '
                f"use it, pass --url_col {shlex.quote(other)}, with another --output_folder or --incremental_mode "
                "overwrite."
            )
    return None


def _fetch(engine: Engine, admission: Admission, settings: Settings, url_list: UrlList, tally: Tally) -> None:
    job = admission.job
    plan = DownloadPlan(engine, job, admission.segments, url_list, tally)
    tally.if_none_saved = _other_column_advice(url_list)
    tally.total_rows = url_list.estimated_rows and math.ceil(url_list.estimated_rows / settings.run.world_size)
    if (tasks := unless_empty(plan.tasks())) is None:
        return
    if tally.shards:
        engine.notice(f"Resuming, with {tally.rows:,} rows committed already.")
    _warn_of_limits(engine, job, admission.segments[0], settings, url_list.estimated_rows or 0)
    # Repeats add no host, and finding them would take another pass.
    whole = replace(settings, lists=replace(settings.lists, drop_duplicate_urls=None))
    sampler = HostSampler(engine.folder, partial(open_url_list, whole, engine.folder)) if url_list.rereadable else None
    # Every rank must judge the list by the same rows.
    is_judged = admission.segments[0].public_only is not None and not settings.fetch.header
    first_rows = next(url_list.chunks(0, FIRST_ROWS), None) if url_list.rereadable and not is_judged else None
    fetch_shards(engine, job, settings, tasks, tally, plan.shard_with_samples, plan.interrupt, sampler, first_rows)
    if tally.lost or tally.altered:
        keys = sorted([*(key for key, _ in tally.lost), *tally.altered])
        engine.log.info(f"Samples that are gone or changed: {' '.join(keys)}")
        engine.notice(
            f"Of the samples that damage had taken, {len(tally.lost):,} could not be had again and "
            f"{len(tally.altered):,} came back different. {engine.log_path} lists their keys."
        )


def _remove_what_shows_old_shards(folder: Folder) -> None:
    # The card's module loads pyarrow.compute, which other downloads need not wait for.
    from img2shards.dataset.card import remove_card
    from img2shards.dataset.saving import remove_page

    remove_card(folder)
    remove_page(folder)


def run_download(settings: Settings, observer: DownloadObserver) -> Summary:
    overwrite = settings.output.incremental_mode == "overwrite"
    with open_download(settings, observer) as (engine, filled, whole_list):
        folder, tally = engine.folder, Tally(observer, engine)
        for aside in folder.work.glob("*.old") if overwrite else ():
            folder.storage.recover(aside.stem)
        while True:
            admission, url_list = check_download(engine, filled, whole_list)
            deletes_shards = bool(admission.job.clearing)
            with rewriting(folder) if deletes_shards else nullcontext():
                if record(folder, admission, overwrite=overwrite):
                    break
        if admission.job.overwriting:
            _remove_what_shows_old_shards(folder)
        # A shared set's list is our own, and nobody can change how it is read.
        of_list = () if filled.keeps_keys else (url_list.description, *url_list.notices)
        for text in (*of_list, *admission.notices):
            engine.notice(text)
        try:
            _fetch(engine, admission, filled, url_list, tally)
        except UsageError as error:
            if isinstance(error, MismatchError) and overwrite:
                # It is not the overwrite that was interrupted, so the next one must start again.
                update_job(folder, lambda job: setattr(job, "overwriting", False))
            if deletes_shards and not isinstance(error, AccessError):
                raise Img2ShardsError(f"{error} The overwrite had deleted the old shards by then.") from error
            raise
        complete = finish(engine, filled, tally, admission.segments)
    return tally.summary(folder.name, complete=complete, min_success_rate=settings.download.min_success_rate)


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
