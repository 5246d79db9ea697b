"""Decide which job a download belongs to, and refuse one that would mix lists or settings in a folder."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from img2shards.errors import DamageError, MismatchError, UsageError
from img2shards.folder.detect import detect_layout, unrelated_files
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.growth import (
    known_rows,
    new_entries,
    own_segments,
    raise_limit,
    same_files,
    shards_of,
    with_new_versions,
)
from img2shards.folder.job.own_files import (
    clear,
    name_within,
    own_names,
    refuse_lists_in_the_way,
    refuse_unrelated_files,
)
from img2shards.folder.job.record import Job, ListEntry, Segment, read_job, require_room, write_job
from img2shards.folder.job.takeover import LAYOUT, take_over
from img2shards.folder.locks import job_lock
from img2shards.folder.names import FOLDER_INDEXES, MARKER_SUFFIX
from img2shards.lists import UrlList
from img2shards.options.lists import ListOptions
from img2shards.options.settings import shaping
from img2shards.records import PROBLEM
from img2shards.storage import disk
from img2shards.storage.interface import Listing

_REMEDY = "another --output_folder, or --incremental_mode overwrite"
_FORMAT_NOTICE = (
    "Writing webdataset tars. For img2dataset's default, a file for each image, pass --output_format files."
)


class Intent(NamedTuple):
    """What a run asks of a folder that holds shards already."""

    given: frozenset[str]
    """The options that the user set."""
    extend: bool
    overwrite: bool


@dataclass
class Admission:
    """The job that a download would join or begin, and the segments of it that the download's list fills."""

    job: Job
    segments: list[Segment]
    stored: Job | None
    """What job.json holds so far."""
    added: list[ListEntry] = field(default_factory=list)
    """The parts of the list that are new to a folder that has shards."""
    notices: list[str] = field(default_factory=list)
    stale_spools: list[str] = field(default_factory=list)
    run: Job = field(init=False)
    """The job as this run's flags alone describe it."""


def _estimated_shards(job: Job, url_list: UrlList, rows_before: int = 0) -> int:
    by_rows = math.ceil(max((url_list.estimated_rows or 0) - rows_before, 0) / job.setting("number_sample_per_shard"))
    return int(by_rows if url_list.options.limit or rows_before else max(by_rows, len(url_list.files)))


def _library_notices(job: Job, now: Job) -> list[str]:
    changes = [(f"the {job.resizer} resizer", now.resizer)] * (job.resizer != now.resizer)
    changes += [
        (f"{name} {version}", now.libraries.get(name))
        for name, version in job.libraries.items()
        if version != now.libraries.get(name)
    ]
    return [f"This job began with {old} and now has {new}; pixels may differ slightly." for old, new in changes]


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def show(value: object) -> str:
        return json.dumps(value) if isinstance(value, list) else str(value)

    return [
        f"--{name} was {show(before[name])}, and is now {show(now[name])}" for name in now if before[name] != now[name]
    ]


def _columns(job: Job) -> str:
    return ", ".join(f"{each.name} ({each.type})" for each in job.schema if each.name != PROBLEM)


def _differences(job: Job, wanted: Job, segments: Sequence[Segment], given: frozenset[str]) -> list[str]:
    # An option that is newer than the job stays as the job has it, unless the user names it.
    asked = {name: value for name, value in wanted.settings.items() if name in job.settings or name in given}
    changes = _changes({name: job.setting(name) for name in asked}, asked)
    for segment in segments:
        changes += _changes(*(shaping(ListOptions(**each.settings)) for each in (segment, wanted.segments[0])))
    if not changes and (rows := known_rows(segments)) > wanted.segments[0].limit:
        changes.append(f"it has {rows:,} of the list's rows, which is more than --limit")
    if not changes and (not job.schema.equals(wanted.schema) or job.boxes_column != wanted.boxes_column):
        changes.append(f"the saved columns were {_columns(job)}, and are now {_columns(wanted)}")
    return list(dict.fromkeys(changes))


def _describe(segment: Segment) -> str:
    if not segment.files:
        return "a list that img2dataset downloaded"
    first = segment.files[0]
    size = "" if first.size is None else f" ({first.size:,} {'rows' if first.location == '<table>' else 'bytes'})"
    more = f" and {len(segment.files) - 1:,} more" if len(segment.files) > 1 else ""
    return f"{first.location}{size}{more}"


def _require_complete(folder: Folder, job: Job, end: int | None, listing: Listing) -> int:
    if end is None or not all(shard.marker for shard in Inventory(folder, job, listing).shards(range(end))):
        raise MismatchError(
            f"{folder.name} cannot be extended before it is complete. First finish the download of "
            f"{_describe(job.segments[-1] if end is None else job.segments[0])}."
        )
    return end


def _drop_unbegun_extension(folder: Folder, job: Job, url_list: UrlList) -> list[str]:
    """Let a user who was told of an overlap stop and add --skip_existing_urls. Gives the spools that go with it."""
    last, spooled = job.segments[-1], job.naming.shards(folder.spooled(), "")
    if not (url_list.options.skip_existing_urls and last.first_shard and same_files(last, url_list)):
        return []
    if shards_of([last], job.naming.shards(folder.storage.list(), MARKER_SUFFIX, ".parquet", job.format.suffix or "")):
        return []
    job.segments.pop()
    return list(map(job.naming.stem, shards_of([last], spooled)))


def _join(folder: Folder, stored: Job, wanted: Job, intent: Intent, url_list: UrlList) -> Admission:
    """Find the list's segments in an existing job, and add what the list has beyond them."""
    if stored.resharded is not None:
        raise MismatchError(f"{folder.name} was written by reshard, and takes no downloads. Use {_REMEDY}.")
    if stored.assumed:
        wanted.settings |= {name: stored.setting(name) for name in LAYOUT if name not in intent.given}
    job, new = with_new_versions(folder, deepcopy(stored), url_list), wanted.segments[0]
    segments = own_segments(job, url_list)
    if not segments and not intent.extend:
        raise MismatchError(
            f"{folder.name} was made from another list: {_describe(job.segments[-1])}. This one, {_describe(new)}, "
            f"has other contents. To add it, pass --incremental_mode extend. Otherwise use {_REMEDY}."
        )
    stale_spools = [] if segments else _drop_unbegun_extension(folder, job, url_list)
    raise_limit(segments, url_list.options.limit)
    if differences := _differences(job, wanted, segments, intent.given):
        raise MismatchError(
            f"{folder.name} was made with other settings: {'; '.join(differences)}. `img2shards resume` goes on with "
            f"the first settings. For these, use {_REMEDY}."
        )
    added, notices, rows_before = new_entries(segments, url_list), [], known_rows(segments)
    if added:
        require_room(folder, job, (job.shard_count or 0) + _estimated_shards(job, url_list, rows_before))
        if segments:
            notices.append(f"The folder has {rows_before:,} rows of this list. Any further ones go into new shards.")
        if segments and segments[-1] is job.segments[-1]:
            segments[-1].files += added
            segments[-1].shard_count = None
        else:
            new.files, new.first_shard = added, _require_complete(folder, job, job.shard_count, folder.storage.list())
            job.segments.append(new)
            segments.append(new)
    return Admission(job, segments, stored, added, notices, stale_spools)


def _begin(folder: Folder, job: Job, intent: Intent, url_list: UrlList, listing: Listing) -> Admission:
    found = detect_layout(folder, listing)
    refuse_unrelated_files(folder, job, unrelated_files(folder, listing) if found else listing)
    if not found:
        return Admission(job, job.segments, None, notices=[_FORMAT_NOTICE] * ("output_format" not in intent.given))
    notices = take_over(folder, job, found, url_list, listing, given=intent.given, extend=intent.extend)
    if len(job.segments) == 1:
        return Admission(job, job.segments, None, notices=notices)
    _require_complete(folder, job, job.segments[0].shard_count, listing)
    return Admission(job, job.segments[1:], None, job.segments[1].files, notices)


def _overwrite(
    folder: Folder, job: Job | None, wanted: Job, intent: Intent, url_list: UrlList, listing: Listing
) -> Job:
    if job and job.overwriting and len(job.segments) == 1 and same_files(segment := job.segments[0], url_list):
        same_reading = segment.settings == wanted.segments[0].settings
        if same_reading and not _differences(job, wanted, [segment], intent.given):
            return deepcopy(job)
    unrelated = unrelated_files(folder, listing) if job is None else {}
    to_delete = own_names(folder, job, {name: size for name, size in listing.items() if name not in unrelated})
    refuse_unrelated_files(folder, wanted, {name: listing[name] for name in listing.keys() - set(to_delete)})
    if to_delete and url_list.rereadable:
        # A list that fails at once should not cost the old shards.
        next(url_list.chunks(0, wanted.setting("number_sample_per_shard")), None)
    wanted.overwriting, wanted.clearing = True, to_delete
    return wanted


def _stored_job(folder: Folder, *, overwrite: bool) -> Job | None:
    with suppress(*[DamageError] * overwrite):
        return read_job(folder)
    return None


def admit(folder: Folder, run: Job, intent: Intent, url_list: UrlList) -> Admission:
    """Decide what a download would do to job.json, or raise UsageError. It only reads, so a dry run can ask too."""
    wanted, overwrite = deepcopy(run), intent.overwrite
    inside = {name for file in url_list.files if (name := name_within(folder, file.location))}
    refuse_lists_in_the_way(folder, wanted, inside)
    stored = _stored_job(folder, overwrite=overwrite)
    if stored and not overwrite:
        admission = _join(folder, stored, wanted, intent, url_list)
    else:
        require_room(folder, wanted, _estimated_shards(wanted, url_list))
        listing = {name: size for name, size in folder.storage.list().items() if name not in inside}
        if overwrite:
            job = _overwrite(folder, stored, wanted, intent, url_list, listing)
            admission = Admission(job, job.segments, stored)
        else:
            try:
                admission = _begin(folder, wanted, intent, url_list, listing)
            except UsageError:
                # Another rank may have begun the job since we looked.
                if read_job(folder) is None:
                    raise
                return admit(folder, run, intent, url_list)
    admission.notices += _library_notices(admission.job, wanted)
    admission.run = wanted
    return admission


def record(folder: Folder, admission: Admission, *, overwrite: bool) -> bool:
    """Write job.json as admitted. False, with nothing written, if another rank has changed it since."""
    job = admission.job
    with job_lock(folder):
        if job != admission.stored:
            if _stored_job(folder, overwrite=overwrite) != admission.stored:
                return False
            for stem in admission.stale_spools:
                disk.remove(folder.spool_path(stem))
            if admission.added:
                folder.storage.remove(FOLDER_INDEXES)
            try:
                write_job(folder, job, exclusive=admission.stored is None and not overwrite)
            except FileExistsError:
                return False
        if job.clearing is not None:
            clear(folder, job)
    # The plan saves these once it has checked the list's rows against the shards.
    job.remembered, job.base_directory = admission.run.remembered, admission.run.base_directory
    for segment in admission.segments:
        segment.source = admission.run.segments[-1].source or segment.source
    return True
