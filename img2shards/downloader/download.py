"""A download from start to summary."""

import math
import shlex
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial

from img2shards.downloader.checks import check_download, open_download
from img2shards.downloader.fetching import close_folder, fetch_shards, unless_empty
from img2shards.downloader.host_sample import HostSampler
from img2shards.downloader.open_list import open_url_list
from img2shards.downloader.plan import DownloadPlan
from img2shards.downloader.summary import Summary
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.errors import AccessError, Img2ShardsError, ListError, MismatchError, UsageError
from img2shards.execution.engine import Engine
from img2shards.folder.folder import Folder
from img2shards.folder.job.admit import Admission, record
from img2shards.folder.job.record import Job, Segment, update_job
from img2shards.lists import UrlList
from img2shards.machine import usable_cores
from img2shards.options.settings import Settings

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
    fetch_shards(engine, job, settings, tasks, tally, plan.shard_with_samples, plan.interrupt, sampler)
    if tally.lost or tally.altered:
        keys = sorted([*(key for key, _ in tally.lost), *tally.altered])
        engine.log.info(f"Samples that are gone or changed: {' '.join(keys)}")
        engine.notice(
            f"Of the samples that damage had taken, {len(tally.lost):,} could not be had again and "
            f"{len(tally.altered):,} came back different. {engine.log_path} lists their keys."
        )


def _remove_what_shows_old_shards(folder: Folder) -> None:
    # The card's module loads pyarrow.compute, which other downloads need not wait for.
    from img2shards.curate.report.saving import remove_page
    from img2shards.dataset.card import remove_card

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
            if record(folder, admission, overwrite=overwrite):
                break
        if admission.job.overwriting:
            _remove_what_shows_old_shards(folder)
        for text in (url_list.description, *url_list.notices, *admission.notices):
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
        complete = close_folder(engine, tally)
    return tally.summary(folder.name, complete=complete, min_success_rate=settings.download.min_success_rate)
