"""Find the segments of a job that hold a list's rows, also after the list has grown or its --limit has risen.

Committed shards never change: the rows that a list gains become further entries, which fill further shards.
"""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy

from img2shards.errors import MismatchError
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.record import Job, ListEntry, Segment
from img2shards.folder.job.sharding import find_files, list_entries, list_stamps, read_differently, split_list
from img2shards.folder.shard.marker import needs_upgrade
from img2shards.folder.shard.rows import has_digest
from img2shards.folder.shard.spool import read_header
from img2shards.folder.shard.task import another_list
from img2shards.lists import ListFile, UrlList


def same_files(segment: Segment, url_list: UrlList) -> bool:
    return [entry.fingerprint for entry in segment.files] == [file.fingerprint for file in url_list.files]


def own_segments(job: Job, url_list: UrlList) -> list[Segment]:
    """The segments all of whose files the list has. One that skipped existing URLs fits only the very same list."""
    fitting = [each for each in job.segments if (each.files or each.broken) and find_files(each, url_list) is not None]
    if unknown := [each.list_rules for each in fitting if each.list_rules > url_list.rules]:
        raise needs_upgrade("The output folder", f"its list was read by the unknown rules {unknown[0]}")
    limit, skip = url_list.options.limit or math.inf, url_list.options.skip_existing_urls
    skipping = [each for each in fitting if each.skips_existing and each.limit == limit and same_files(each, url_list)]
    if skip or (skipping and skip is None):
        return skipping[-1:]
    return [each for each in fitting if not each.skips_existing]


def known_rows(segments: Sequence[Segment]) -> int:
    return sum(entry.rows or 0 for segment in segments for entry in segment.files)


def _end_at_its_rows(entry: ListEntry) -> None:
    if entry.rows is not None:
        entry.stop = entry.start + entry.rows


def raise_limit(segments: Sequence[Segment], limit: int | None) -> None:
    """Pin the place where a lower limit cut the list, so that what follows it counts as new."""
    rows = known_rows(segments)
    for segment in (each for each in segments if each.limit < (limit or math.inf)):
        if rows >= segment.limit:
            segment.files = [entry for entry in segment.files if entry.rows is not None]
            for entry in segment.files[-1:]:
                _end_at_its_rows(entry)
        del segment.settings["limit"]
        segment.settings |= {"limit": limit} if limit else {}


def new_entries(segments: Sequence[Segment], url_list: UrlList) -> list[ListEntry]:
    """The parts of the list that these segments do not cover."""
    starts: dict[int, int | None] = {}
    for segment in segments:
        starts |= zip(find_files(segment, url_list) or (), (entry.stop for entry in segment.files), strict=True)
    entries = []
    for position, entry in enumerate(list_entries(url_list)):
        if (start := starts.get(position, 0)) is not None:
            entry.start = start
            entries.append(entry)
    return entries


def _successors(job: Job, url_list: UrlList) -> dict[str, ListFile]:
    """By an old file's fingerprint, the new file that has its location, or that alone could be it under a new name."""
    entries = [entry for segment in job.segments for entry in segment.files]
    known, present = {entry.fingerprint for entry in entries}, {file.fingerprint for file in url_list.files}
    gone = {entry.location: entry.fingerprint for entry in entries if entry.fingerprint not in present}
    new = [file for file in url_list.files if file.fingerprint not in known]
    found = {gone[file.location]: file for file in new if file.location in gone}
    unpaired_old = {entry.fingerprint for entry in job.segments[-1].files} - present - found.keys()
    unpaired_new = [file for file in new if file.location not in gone]
    return found | ({unpaired_old.pop(): unpaired_new[0]} if len(unpaired_old) == len(unpaired_new) == 1 else {})


def with_new_versions(folder: Folder, job: Job, url_list: UrlList) -> Job:
    """The job with the list's files in place of their earlier versions, if the shards show that they only gained rows.

    A list that proved damaged may be replaced by any that has the rows of its shards. Otherwise it is the job as it is.
    """
    if not new_entries(own_segments(job, url_list), url_list) or url_list.options.skip_existing_urls:
        return job
    trial = deepcopy(job)
    if (last := trial.segments[-1]).broken:
        last.files, last.list_rules = [entry for entry in last.files if entry.rows is not None], url_list.rules
    successors = _successors(trial, url_list) if url_list.rereadable else {}
    changed = [last] * last.broken
    for index, segment in enumerate(trial.segments):
        renewed = [(entry, successors[entry.fingerprint]) for entry in segment.files if entry.fingerprint in successors]
        for entry, file in renewed:
            entry.location, entry.size, entry.fingerprint = file.location, file.size, file.fingerprint
            _end_at_its_rows(entry)
        if segment.skips_existing or find_files(segment, url_list) is None:
            trial.segments[index] = deepcopy(job.segments[index])
        elif renewed:
            segment.list_rules = url_list.rules
            changed.append(segment)
    raise_limit(own_segments(trial, url_list), url_list.options.limit)
    if trial.segments[-1] is last and last.broken:
        last.files += new_entries(own_segments(trial, url_list), url_list)
    changed = [segment for segment in trial.segments if any(segment is each for each in changed)]
    with suppress(MismatchError):
        if changed and check_rows(folder, trial, changed, url_list):
            return trial
    return job


def check_rows(folder: Folder, job: Job, segments: Sequence[Segment], url_list: UrlList) -> bool:
    """Raise MismatchError unless the list gives every begun shard its rows. False if no shard can tell."""
    inventory, stamps = Inventory(folder, job), set(list_stamps(url_list)) - {None}
    begun = {*inventory.marked, *job.naming.shards(folder.spooled(), "")}
    doubtful, has_evidence = {}, segments[-1].broken
    for shard in inventory.shards(shards_of(segments, begun)):
        header = read_header(folder.spool_path(shard.stem), job.job_id) if shard.spooled else None
        if digest := (shard.marker.digest if shard.marker else None) or (header.digest if header else None):
            has_evidence = True
            if not (shard.marker and shard.marker.list_stamp in stamps):
                doubtful[shard.number] = digest
    check_digests(folder, job, segments, url_list, doubtful)
    return has_evidence


def shards_of(segments: Sequence[Segment], shards: Iterable[int]) -> list[int]:
    """Those of the shards that lie in these segments, in order."""
    ranges = [range(each.first_shard, sys.maxsize)[: each.shard_count] for each in segments]
    return sorted(shard for shard in shards if any(shard in each for each in ranges))


def check_digests(
    folder: Folder, job: Job, segments: Sequence[Segment], url_list: UrlList, digests: Mapping[int, str]
) -> None:
    """Raise MismatchError unless the list gives these shards the rows that have these digests. A pipe always passes."""
    # Rows that an earlier release counted are counted again, since a difference may lie in a shard that is lost.
    recount = any(each.shard_count and each.list_rules != url_list.rules for each in segments)
    if not (digests or recount) or not url_list.rereadable:
        return
    left, rows_per_shard = set(digests), job.setting("number_sample_per_shard")
    for part in split_list(url_list, deepcopy(segments), rows_per_shard, lambda at: recount or not left.isdisjoint(at)):
        if part.shard in left and not has_digest(part.rows, digests[part.shard]):
            break
        left.discard(part.shard)
        if not (left or recount):
            break
    if not left:
        return
    for segment in (each for each in segments if each.list_rules != url_list.rules and shards_of([each], [min(left)])):
        raise read_differently(segment.source or "its list")
    raise another_list(folder, job.naming.stem(min(left)))
