"""Open a job's list, with what its output folder already knows."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from img2shards.errors import DamageError, OptionError
from img2shards.lists import JobHistory, UrlList, open_list
from img2shards.options.settings import Settings
from img2shards.records import MEASURES
from img2shards.storage.disk import storage_errors
from img2shards.store.folder import Folder
from img2shards.store.job.name_clashes import could_write, name_within
from img2shards.store.job.record import Job, read_job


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

    def history() -> JobHistory:
        known = job()
        # An overwrite starts afresh, unless it is one that was interrupted, whose shards are there to be kept.
        if known is None or not known.input_schema or (overwrite and not known.overwriting):
            return JobHistory()
        files = [(file, segment.list_rules) for segment in known.segments for file in segment.files]
        old = frozenset(name for file, rules in files if rules == 1 for name in (file.fingerprint, file.location))
        if overwrite:
            return JobHistory(first_release_files=old)
        # A pipe is known by its start alone.
        return JobHistory(known.schema, frozenset(file.fingerprint for file, _ in files if file.size is not None), old)

    overwrite = settings.output.incremental_mode == "overwrite"
    hashes = settings.hashes
    with storage_errors(folder.name):
        return open_list(
            settings.lists,
            hash_column=hashes.verify_hash[0] if hashes.verify_hash else None,
            computed_hash=hashes.compute_hash,
            measures=MEASURES if settings.images.measure else (),
            storage_options=settings.storage.storage_options,
            skip=is_ours,
            allow_local_files=settings.fetch.allow_local_files,
            history=history(),
            notify=notify,
        )
