"""Find the input rows of shards that exist already: in their own metadata, or else in the list."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from img2shards.downloader.open_list import open_url_list
from img2shards.errors import DamageError, ListError, MismatchError
from img2shards.lists import UrlList
from img2shards.options.settings import Settings
from img2shards.store.inventory import Inventory
from img2shards.store.job.admit import same_files
from img2shards.store.job.record import Segment
from img2shards.store.job.sharding import split_list
from img2shards.store.shard.marker import Marker
from img2shards.store.shard.open_shard import ShardTask
from img2shards.store.shard.rows import stored_rows


def _task_from_shard(catalog: Inventory, shard: int, marker: Marker | None) -> ShardTask | None:
    try:
        rows = stored_rows(catalog.folder, catalog.job, shard, marker.count if marker else None)
    except (DamageError, FileNotFoundError):
        return None
    return ShardTask.from_metadata(shard, rows)


def _find_list(catalog: Inventory, segment: Segment, settings: Settings, given: str | None) -> UrlList | None:
    for source in filter(None, (given, segment.source)):
        try:
            lists = replace(settings.lists, url_list=source, **segment.settings)
            url_list = open_url_list(replace(settings, lists=lists), catalog.folder)
        except ListError:
            if source == given and len(catalog.job.segments) == 1:
                raise
            continue
        if same_files(segment, url_list):
            return url_list
        if source == given and len(catalog.job.segments) == 1:
            raise MismatchError(f"{given} is not the list that {catalog.folder.name} was made from.")
    return None


def _tasks_from_lists(
    catalog: Inventory, shards: set[int], settings: Settings, given: str | None
) -> Iterable[ShardTask]:
    """Takes from `shards` each one that it finds."""
    for segment in reversed(catalog.job.segments):
        if max(shards, default=-1) < segment.first_shard or not (
            url_list := _find_list(catalog, segment, settings, given)
        ):
            continue
        rows_per_shard = catalog.job.setting("number_sample_per_shard")
        for cut in split_list(url_list, segment, rows_per_shard, lambda numbers: not shards.isdisjoint(numbers)):
            if cut.shard in shards:
                shards.remove(cut.shard)
                yield ShardTask.from_list(cut)
            if max(shards, default=-1) <= cut.shard:
                break


def tasks_for_stored_shards(
    catalog: Inventory,
    markers: Mapping[int, Marker | None],
    rowless: set[int],
    settings: Settings,
    url_list: str | None,
) -> Iterator[ShardTask]:
    """A task for each of the shards. Those whose rows are nowhere to be found end up in `rowless`."""
    for shard in sorted(markers):
        if task := _task_from_shard(catalog, shard, markers[shard]):
            yield task
        else:
            rowless.add(shard)
    yield from _tasks_from_lists(catalog, rowless, settings, url_list)
