"""What retry and repair have in common: they fetch again with a folder's own settings and rows."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from img2shards.downloader.fetching import check_files_named_by, close_folder, fetch_shards, unless_empty
from img2shards.downloader.open_list import open_url_list
from img2shards.downloader.overlap import without_existing
from img2shards.downloader.tally import Tally
from img2shards.errors import DamageError, ListError, MismatchError, UsageError
from img2shards.execution.engine import Engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.growth import own_segments, shards_of
from img2shards.folder.job.record import Segment
from img2shards.folder.job.sharding import split_list
from img2shards.folder.shard.open_shard import ShardTask
from img2shards.folder.shard.rows import stored_rows
from img2shards.lists import UrlList
from img2shards.options.settings import REFETCH_DEFAULTS, Settings
from img2shards.records import URL, is_short_form
from img2shards.storage.disk import storage_errors


def stored_settings(folder: Folder, values: Mapping[str, Any], command: str) -> Settings:
    """The settings of the folder's download, with `values` in place of those that they name."""
    with storage_errors(folder.name):
        inventory = Inventory.open(folder)
    if not inventory.has_job:
        raise UsageError(
            f"{folder.name} does not record its settings, which {command} needs. Run the command that made it with "
            "img2shards in place of img2dataset: that takes the folder over, and repairs its damaged shards."
        )
    if inventory.job.resharded is not None:
        raise UsageError(
            f"{folder.name} was written by reshard. Instead, {command} its source, and reshard that into a new folder."
        )
    defaults = {name: value for name, value in inventory.job.remembered.items() if name in REFETCH_DEFAULTS}
    settings = Settings.of(inventory.job.settings | defaults | dict(values))
    check_files_named_by(settings)
    return settings


class Refetch:
    """Fetches shards that exist already. Their rows come from their own metadata, or else from the list."""

    def __init__(self, engine: Engine, inventory: Inventory, settings: Settings, url_list: str | None = None) -> None:
        self._engine, self._folder, self._job = engine, inventory.folder, inventory.job
        self._settings, self._given_list = settings, url_list
        self._open_list: UrlList | None = None
        self._interrupted = False
        self.rowless: set[int] = set()
        """The shards whose rows were nowhere to be found."""

    def run(self, counts: Mapping[int, int | None], tally: Tally, shard_with_samples: int | None, **how: Any) -> bool:
        """`counts` has each shard's rows by its marker, and `how` fields of ShardTask. Says if the folder is whole."""
        if tasks := unless_empty(map(partial(replace, **how), self._tasks(counts, how.get("rebuild", False)))):
            fetch_shards(self._engine, self._job, self._settings, tasks, tally, shard_with_samples, self._interrupt)
        return close_folder(self._engine, tally)

    def _interrupt(self) -> None:
        self._interrupted = True
        if self._open_list:
            self._open_list.close()

    def _tasks(self, counts: Mapping[int, int | None], rebuild: bool) -> Iterator[ShardTask]:
        better_from_list = set()
        for shard in sorted(counts):
            if self._interrupted:
                return
            try:
                rows = stored_rows(self._folder, self._job, shard, counts[shard])
            except (DamageError, FileNotFoundError):
                self.rowless.add(shard)
                continue
            # The metadata has only the hash of a sample's data: URL.
            if rebuild and any(url and is_short_form(url) for url in rows[URL].to_pylist()):
                self.rowless.add(shard)
                better_from_list.add(shard)
            else:
                yield ShardTask.from_metadata(shard, rows)
        for segment in reversed(self._job.segments):
            if shards_of([segment], self.rowless) and (found := self._find_list(segment)):
                self._open_list = found[0]
                yield from self._tasks_from(*found)
        for shard in sorted(better_from_list & self.rowless):
            self.rowless.remove(shard)
            yield ShardTask.from_metadata(shard, stored_rows(self._folder, self._job, shard, counts[shard]))

    def _tasks_from(self, url_list: UrlList, segments: list[Segment]) -> Iterator[ShardTask]:
        wanted, rows_per_shard = self.rowless, self._job.setting("number_sample_per_shard")
        for part in split_list(url_list, segments, rows_per_shard, lambda shards: not wanted.isdisjoint(shards)):
            if part.shard in wanted:
                wanted.remove(part.shard)
                yield ShardTask.from_list(part)
            if self._interrupted or max(wanted, default=-1) <= part.shard:
                return

    def _find_list(self, segment: Segment) -> tuple[UrlList, list[Segment]] | None:
        for source in filter(None, (self._given_list, segment.source)):
            must_match = source == self._given_list and len(self._job.segments) == 1
            try:
                lists = replace(self._settings.lists, url_list=source, **segment.settings)
                url_list = open_url_list(replace(self._settings, lists=lists), self._folder)
            except ListError:
                if must_match:
                    raise
                continue
            if segment in (own := [each for each in own_segments(self._job, url_list) if each.limit == segment.limit]):
                with suppress(DamageError):
                    if segment.skips_existing:
                        url_list, _ = without_existing(self._folder, self._job, segment, url_list)
                    return url_list, own
            if must_match:
                raise MismatchError(f"{source} is not the list that {self._folder.name} was made from.")
        return None
