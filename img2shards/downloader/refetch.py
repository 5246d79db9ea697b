"""Fetch shards again that exist already, with rows from their own metadata, or else from the list."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from img2shards.downloader.fetching import fetch_shards, unless_empty
from img2shards.downloader.open_list import open_url_list
from img2shards.downloader.overlap import without_existing
from img2shards.downloader.tally import Tally
from img2shards.errors import DamageError, ListError, MismatchError
from img2shards.execution.engine import Engine
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.growth import check_rows, own_segments, shards_of, with_new_versions
from img2shards.folder.job.record import Segment
from img2shards.folder.job.sharding import split_list
from img2shards.folder.shard.rows import rows_to_fetch, stored_rows
from img2shards.folder.shard.task import ShardTask
from img2shards.formats.parquet import read_metadata
from img2shards.lists import UrlList
from img2shards.options.settings import Settings
from img2shards.records import URL, is_short_form
from img2shards.redaction import is_redacted, without_secrets


class Refetch:
    def __init__(self, engine: Engine, inventory: Inventory, settings: Settings, url_list: str | None = None) -> None:
        self._engine, self._folder, self._job = engine, inventory.folder, inventory.job
        self._settings, self._given_list = settings, url_list
        self._open_list: UrlList | None = None
        self._interrupted = False
        self.rowless: set[int] = set()
        """The shards whose rows were nowhere to be found."""

    def run(self, counts: Mapping[int, int | None], tally: Tally, shard_with_samples: int | None, **how: Any) -> None:
        """`counts` has each shard's rows by its marker, and `how` fields of ShardTask."""
        job, settings = self._job, self._settings
        # One folder may hold a list of the user's own network and a public one.
        for _, shards in itertools.groupby(sorted(counts), lambda shard: job.segment_of(shard).public_only):
            found = self._tasks({shard: counts[shard] for shard in shards}, how.get("rebuild", False))
            if tasks := unless_empty(map(partial(replace, **how), found)):
                first = self._first_rows() if settings.fetch.header else None
                fetch_shards(
                    self._engine, job, settings, tasks, tally, shard_with_samples, self._interrupt, None, first
                )

    def _first_rows(self) -> pa.Table | None:
        """A header that names no host is for the list's first host, and not for the first that has failed."""
        with suppress(DamageError, FileNotFoundError):
            return read_metadata(self._folder.storage, self._job.naming.stem(0), [URL])
        return None

    def _interrupt(self) -> None:
        self._interrupted = True
        if self._open_list:
            self._open_list.close()

    def _tasks(self, counts: Mapping[int, int | None], rebuild: bool) -> Iterator[ShardTask]:
        wanted, can_do_without = set(), set()
        for shard, count in counts.items():
            if self._interrupted:
                return
            try:
                rows = stored_rows(self._folder, self._job, shard, count)
            except (DamageError, FileNotFoundError):
                wanted.add(shard)
                continue
            # The metadata lacks a URL's secrets and a sample's data: URL. Without a marker, it cannot give the digest.
            urls = [url for row in rows_to_fetch(rows, range(len(rows)), None) for url in (row.url, *row.fallback_urls)]
            has_secrets = any(map(is_redacted, filter(None, urls)))
            if has_secrets or count is None or (rebuild and any(map(is_short_form, filter(None, urls)))):
                wanted.add(shard)
                can_do_without |= set() if has_secrets and rebuild else {shard}
            else:
                yield ShardTask.from_metadata(shard, rows)
        for segment in reversed(self._job.segments):
            if shards_of([segment], wanted) and (found_list := self._find_list(segment)):
                self._open_list = found_list[0]
                yield from self._tasks_from(*found_list, wanted)
        self.rowless |= wanted - can_do_without
        for shard in sorted(wanted & can_do_without):
            yield ShardTask.from_metadata(shard, stored_rows(self._folder, self._job, shard, counts[shard]))

    def _tasks_from(self, url_list: UrlList, segments: list[Segment], wanted: set[int]) -> Iterator[ShardTask]:
        """The shards that it gives are taken out of `wanted`."""
        rows_per_shard = self._job.setting("number_sample_per_shard")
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
            # The list may have grown, or have been signed anew.
            job = with_new_versions(self._folder, self._job, url_list)
            own = [each for each in own_segments(job, url_list) if each.limit == segment.limit]
            if segment.first_shard in (each.first_shard for each in own):
                with suppress(DamageError):
                    if segment.skips_existing:
                        url_list, _ = without_existing(self._folder, self._job, segment, url_list)
                    return (url_list, own) if self._reads_as_before(own, url_list) else None
            if must_match:
                raise MismatchError(
                    f"{without_secrets(source)} is not the list that {self._folder.name} was made from."
                )
        return None

    def _reads_as_before(self, segments: list[Segment], url_list: UrlList) -> bool:
        """A shard that has lost its marker would otherwise be filled with rows of its neighbours."""
        try:
            if any(segment.list_rules != url_list.rules for segment in segments):
                check_rows(self._folder, self._job, segments, url_list)
        except MismatchError as error:
            self._engine.notice(str(error))
            return False
        return True
