"""Open a job's list, with what its output folder already knows."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

from img2shards.errors import DamageError, OptionError
from img2shards.lists import Judging, UrlList, open_list
from img2shards.options.settings import Settings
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
        name = name_within(folder, location)
        return bool(name and (known := job()) and could_write(known, name))

    def judging() -> Judging:
        known = None if settings.output.incremental_mode == "overwrite" else job()
        if known is None or not known.input_schema:
            return Judging(notify=notify)
        # A pipe is known by its start alone.
        files = frozenset(file.fingerprint for each in known.segments for file in each.files if file.size is not None)
        return Judging(known.schema, files, notify)

    hashes = settings.hashes
    with storage_errors(folder.name):
        return open_list(
            settings.lists,
            hash_column=hashes.verify_hash[0] if hashes.verify_hash else None,
            computed_hash=hashes.compute_hash,
            storage_options=settings.storage.storage_options,
            skip=is_ours,
            judging=judging,
        )
