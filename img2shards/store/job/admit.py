"""Decide which job a download belongs to, and refuse one that would mix lists or settings in a folder."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from img2shards.errors import DamageError, MismatchError, UsageError
from img2shards.images.resizer import resizer_name
from img2shards.images.versions import library_versions
from img2shards.lists import UrlList
from img2shards.lists.first_release import CURRENT_RULES
from img2shards.options.lists import ListOptions
from img2shards.options.settings import Settings, shaping
from img2shards.records import PROBLEM
from img2shards.storage import remote
from img2shards.storage.interface import Listing
from img2shards.store.folder import Folder
from img2shards.store.img2dataset.detect import detect_layout, unrelated_files
from img2shards.store.img2dataset.takeover import LAYOUT, take_over
from img2shards.store.inventory import Inventory
from img2shards.store.job.name_clashes import name_within, refuse_lists_in_the_way, refuse_unrelated_files
from img2shards.store.job.overwrite import clear, own_names
from img2shards.store.job.record import Job, ListEntry, Segment, encode_schema, read_job, require_room, write_job
from img2shards.store.job.sharding import list_settings
from img2shards.store.locks import job_lock
from img2shards.store.names import FOLDER_INDEXES
from img2shards.store.shard.marker import needs_upgrade

_REMEDY = "another --output_folder, or --incremental_mode overwrite"


@dataclass(frozen=True)
class Admission:
    """The job that a download joins, and the segment of it that the download's list fills."""

    job: Job
    segment: Segment
    notices: list[str]
    cleared: bool
    """An overwrite has deleted shards."""


def same_files(segment: Segment, url_list: UrlList) -> bool:
    if segment.list_rules > CURRENT_RULES:
        raise needs_upgrade("The output folder", f"its list was read by the unknown rules {segment.list_rules}")
    return [entry.fingerprint for entry in segment.files] == [file.fingerprint for file in url_list.files]


def _new_job(settings: Settings, url_list: UrlList) -> Job:
    given, source = settings.lists.url_list, None
    if url_list.rereadable and isinstance(given, str | os.PathLike):
        path = remote.local_path(os.fspath(given))
        source = remote.redact(os.fspath(given)) if path is None else os.path.abspath(path)
    files = [ListEntry(file.location, file.size, file.fingerprint) for file in url_list.files]
    remembered = settings.remembered()
    for name in remembered.keys() & {"blocked_domains", "placeholder_hashes"}:
        remembered[name] = os.path.abspath(os.path.expanduser(remembered[name]))
    segment = Segment(0, files, list_settings(url_list), source, list_rules=url_list.rules)
    schema = encode_schema(url_list.schema)
    job = Job(settings.shaping(), [segment], schema, url_list.boxes_column, remembered, resizer=resizer_name())
    job.libraries = library_versions()
    job.base_directory = os.getcwd() if settings.fetch.allow_local_files else None
    return job


def _estimated_shards(job: Job, url_list: UrlList) -> int:
    by_rows = math.ceil((url_list.estimated_rows or 0) / job.setting("number_sample_per_shard"))
    return int(by_rows if url_list.options.limit else max(by_rows, len(url_list.files)))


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
    return ", ".join(f"{field.name} ({field.type})" for field in job.schema if field.name != PROBLEM)


def _differences(job: Job, wanted: Job, segment: Segment | None) -> list[str]:
    changes = _changes({name: job.setting(name) for name in wanted.settings}, wanted.settings)
    if segment is not None:
        changes += _changes(*(shaping(ListOptions(**each.settings)) for each in (segment, wanted.segments[0])))
    if not changes and (not job.schema.equals(wanted.schema) or job.boxes_column != wanted.boxes_column):
        changes.append(f"the saved columns were {_columns(job)}, and are now {_columns(wanted)}")
    return changes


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


def _refuse_unless_new(folder: Folder, job: Job, new: Segment, *, extend: bool) -> None:
    known = {entry.fingerprint for segment in job.segments for entry in segment.files}
    if repeated := [entry.location for entry in new.files if entry.fingerprint in known]:
        raise MismatchError(
            f"{folder.name} was made from another list, which had {repeated[0]} too. To add files, give only the new "
            f"ones, with --incremental_mode extend. Otherwise use {_REMEDY}."
        )
    if not extend:
        raise MismatchError(
            f"{folder.name} was made from another list: {_describe(job.segments[-1])}. This one, {_describe(new)}, "
            f"has other contents. To add it, pass --incremental_mode extend. Otherwise use {_REMEDY}."
        )


def _join(folder: Folder, job: Job, wanted: Job, settings: Settings, url_list: UrlList) -> Segment:
    """Find or add the list's segment in an existing job."""
    if job.resharded is not None:
        raise MismatchError(f"{folder.name} was written by reshard, and takes no downloads. Use {_REMEDY}.")
    if job.assumed:
        wanted.settings |= {name: job.setting(name) for name in LAYOUT if name not in settings.given}
    new = wanted.segments[0]
    segment = next((each for each in job.segments if same_files(each, url_list)), None)
    if segment is None and job.segments[-1].broken:
        # The plan compares every committed shard's rows with the new copy before it records the change.
        segment = job.segments[-1]
        segment.files = new.files
    if segment is None:
        _refuse_unless_new(folder, job, new, extend=settings.output.incremental_mode == "extend")
    if differences := _differences(job, wanted, segment):
        raise MismatchError(
            f"{folder.name} was made with other settings: {'; '.join(differences)}. Use the first settings, {_REMEDY}."
        )
    if segment is None:
        new.first_shard = _require_complete(folder, job, job.shard_count, folder.storage.list())
        require_room(folder, job, new.first_shard + _estimated_shards(job, url_list))
        folder.storage.remove(FOLDER_INDEXES)
        job.segments.append(new)
        write_job(folder, job)
    return segment or new


def _begin(folder: Folder, job: Job, settings: Settings, url_list: UrlList, listing: Listing) -> list[str]:
    notices = []
    found = detect_layout(folder, listing)
    refuse_unrelated_files(folder, job, unrelated_files(folder, listing) if found else listing)
    if found:
        extend = settings.output.incremental_mode == "extend"
        notices = take_over(folder, job, found, url_list, listing, given=settings.given, extend=extend)
        if len(job.segments) > 1:
            _require_complete(folder, job, job.segments[0].shard_count, listing)
    write_job(folder, job, exclusive=True)
    return notices


def _overwrite(folder: Folder, job: Job | None, wanted: Job, url_list: UrlList, listing: Listing) -> Job:
    if job and job.overwriting and len(job.segments) == 1 and same_files(segment := job.segments[0], url_list):
        same_reading = segment.settings == wanted.segments[0].settings
        if same_reading and not _differences(job, wanted, segment):
            return job
    unrelated = unrelated_files(folder, listing) if job is None else {}
    to_delete = own_names(folder, job, {name: size for name, size in listing.items() if name not in unrelated})
    refuse_unrelated_files(folder, wanted, {name: listing[name] for name in listing.keys() - set(to_delete)})
    if to_delete and url_list.rereadable:
        # A list that fails at once should not cost the old shards.
        next(url_list.chunks(0, wanted.setting("number_sample_per_shard")), None)
    wanted.overwriting, wanted.clearing = True, to_delete
    write_job(folder, wanted)
    return wanted


def admit(folder: Folder, settings: Settings, url_list: UrlList) -> Admission:
    """Write or check job.json. The caller holds the run's lock."""
    wanted, overwrite = _new_job(settings, url_list), settings.output.incremental_mode == "overwrite"
    inside = {name for file in url_list.files if (name := name_within(folder, file.location))}
    refuse_lists_in_the_way(folder, wanted, inside)

    def listing() -> Listing:
        return {name: size for name, size in folder.storage.list().items() if name not in inside}

    notices = []
    with job_lock(folder):
        try:
            job = read_job(folder)
        except DamageError:
            if not overwrite:
                raise
            job = None
        if overwrite or job is None:
            require_room(folder, wanted, _estimated_shards(wanted, url_list))
        if overwrite:
            for aside in folder.work.glob("*.old"):
                folder.storage.recover(aside.stem)
            job = _overwrite(folder, job, wanted, url_list, listing())
        elif job is None:
            try:
                notices = _begin(folder, wanted, settings, url_list, listing())
            except (FileExistsError, UsageError):
                # A rank on another machine may have begun the job since we looked.
                if (job := read_job(folder)) is None:
                    raise
            else:
                job = wanted
        segment = job.segments[-1] if job is wanted else _join(folder, job, wanted, settings, url_list)
        cleared = bool(job.clearing)
        if job.clearing is not None:
            clear(folder, job)
    notices += _library_notices(job, wanted)
    job.remembered, segment.source = wanted.remembered, wanted.segments[-1].source or segment.source
    job.base_directory = wanted.base_directory
    return Admission(job, segment, notices, cleared)
