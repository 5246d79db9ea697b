"""Open a job's list, with what its output folder already knows."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from img2shards.errors import DamageError, ListError, OptionError
from img2shards.folder.detect import detect_layout
from img2shards.folder.folder import Folder
from img2shards.folder.job.own_files import could_write, name_within
from img2shards.folder.job.record import Job, read_job
from img2shards.lists import JobHistory, UrlList, open_list
from img2shards.options.settings import GROUPS, OPTIONS, Settings, storable
from img2shards.records import MEASURES
from img2shards.storage.disk import storage_errors

QUICKLY_READ_ROWS = 1_000_000
"""So many take a few seconds, which no rank need save."""


def open_url_list(settings: Settings, folder: Folder, notify: Callable[[str], None] = lambda text: None) -> UrlList:
    if settings.lists.url_list is None:
        raise OptionError("There is no list to download. Give one with --url_list, or try: img2shards demo")

    @cache
    def job() -> Job | None:
        with suppress(DamageError):
            return read_job(folder)
        return None

    def is_ours(location: str) -> bool:
        """A list's folder may be the output folder, and then the shards are no part of the list."""
        # The `files` format writes a folder for each shard, named like its parquet file.
        name = name_within(folder, f"{location}.parquet" if os.path.isdir(location) else location)
        return bool(name and (known := job()) and could_write(known, name))

    def history(known: Job | None) -> JobHistory:
        if known is None or not known.input_schema:
            found = None if overwrite else detect_layout(folder, folder.storage.list())
            return JobHistory(found.records[0].keys() if found and found.records else None)
        # A pipe is known by its start alone.
        read = (each for each in known.segments if each.limit >= (lists.limit or math.inf))
        typed = frozenset(file.fingerprint for each in read for file in each.files if file.size is not None)
        return JobHistory(known.schema.names, known.schema, typed)

    overwrite = settings.output.incremental_mode == "overwrite"
    hashes, lists = settings.hashes, settings.lists
    if lists.where or lists.drop_duplicate_urls:
        from img2shards.downloader import list_filters
    with storage_errors(folder.name):
        known = None if overwrite else job()
        if known and lists.split_urls is None:
            lists = replace(lists, split_urls=known.segments[-1].settings.get("split_urls"))
        url_list = open_list(
            lists,
            hash_column=hashes.verify_hash[0] if hashes.verify_hash else None,
            computed_hash=hashes.compute_hash,
            measures=MEASURES if settings.images.measure else (),
            storage_options=settings.storage.storage_options,
            skip=is_ours,
            working_folder=(settings.base_directory or os.getcwd()) if settings.fetch.allow_local_files else None,
            history=history(known),
            notify=notify,
            make_filter=partial(list_filters.Where, lists.where) if lists.where else None,
        )
        if lists.drop_duplicate_urls:
            notify("Reading the list once to find its repeated URLs.")
            return list_filters.without_repeated_urls(url_list, settings.storage.work_dir)
        is_begun_by_ranks = known is None and settings.run.world_size > 1
        return _fit_for_ranks(url_list) if is_begun_by_ranks and lists.split_urls is None else url_list


def _fit_for_ranks(url_list: UrlList) -> UrlList:
    """If any cell may become several rows, a rank can find its own only by reading all that come before them."""
    notice = (
        "The list's first cells have one URL each. So that a rank need read only its own rows, this job takes every "
        "cell for one URL. If later cells hold several, begin the job with --split_urls True."
    )
    whole = replace(url_list, options=replace(url_list.options, split_urls=False), notices=(*url_list.notices, notice))
    is_long = (url_list.estimated_rows or 0) > QUICKLY_READ_ROWS
    return whole if is_long and whole.can_skip and url_list.starts_with_plain_urls() else url_list


def _recorded(job: Job) -> dict[str, Any]:
    """The settings that hold for every list of a folder. Those of one file's layout and of the machine do not."""
    last = {
        name: value for name, value in job.segments[-1].settings.items() if OPTIONS[name].shapes and name != "limit"
    }
    for_rows = {name for group in ("fetch", "images", "hashes") for name in GROUPS[group].declarations()}
    kept = {name: value for name, value in job.remembered.items() if name in for_rows and not OPTIONS[name].secret}
    return job.settings | last | kept


def _filled_in(settings: Settings, recorded: Mapping[str, Any]) -> Settings:
    values = settings.values()
    # None is no value to `given`, but is one to --compute_hash.
    given = settings.given | {name for name, value in values.items() if value is None and OPTIONS[name].nullable}
    return replace(Settings.of(values | dict(recorded) | {name: values[name] for name in given}), given=settings.given)


def open_for_download(settings: Settings, folder: Folder, notify: Callable[[str], None]) -> tuple[Settings, UrlList]:
    """Open the list. To extend a folder, first take from it every setting that was not given."""
    with storage_errors(folder.name):
        job = read_job(folder) if settings.extends else None
    if job is None or job.resharded is not None:
        return settings, open_url_list(settings, folder, notify)
    recorded = _recorded(job)
    try:
        url_list = open_url_list(filled := _filled_in(settings, recorded), folder, notify)
    except ListError as error:
        # This list may have its URLs and captions under other names, which detection can find.
        source = settings.lists.url_list
        if isinstance(source, str | os.PathLike) and (source == "-" or Path(source).is_fifo()):
            raise
        recorded = {name: value for name, value in recorded.items() if name not in ("url_col", "caption_col")}
        try:
            url_list = open_url_list(filled := _filled_in(settings, recorded), folder, notify)
        except ListError:
            raise error from None
        if url_list.schema.names != job.schema.names:
            raise
    usual = {name: storable(OPTIONS[name].default) for name in recorded} | {"url_col": "url"}
    if taken := [
        f"--{name} {value}" for name, value in recorded.items() if name not in settings.given and value != usual[name]
    ]:
        notify(f"Taken from the folder: {', '.join(taken)}.")
    return filled, url_list
