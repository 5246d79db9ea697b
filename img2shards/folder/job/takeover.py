"""Begin a job in a folder that has shards but no job.json, after checking all that the shards can show."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import pyarrow as pa

from img2shards.errors import MismatchError, UsageError
from img2shards.folder.detect import DetectedLayout
from img2shards.folder.folder import Folder
from img2shards.folder.job.classes import read_classes
from img2shards.folder.job.record import Job, Segment
from img2shards.folder.job.sharding import ShardRows, split_list
from img2shards.folder.names import MARKER_SUFFIX
from img2shards.folder.shard.marker import read_marker
from img2shards.folder.shard.soundness import read_recorded, sound_samples
from img2shards.folder.shard.task import another_list
from img2shards.formats.parquet import read_metadata
from img2shards.lists import UrlList
from img2shards.records import CAPTION, CLASS_INDEX, EXPECTED_HASH, HASH_NAMES, MEASURES, OUTPUT_COLUMNS, PROBLEM, URL
from img2shards.storage.interface import Listing

LAYOUT = ("output_format", "oom_shard_count", "number_sample_per_shard")
"""Taken from the folder unless given: img2dataset's default format is not ours."""


def _refuse(folder: Folder, finding: str) -> MismatchError:
    return MismatchError(
        f"{folder.name} holds shards made with other settings: {finding}. Use the flags that made them, another "
        "--output_folder, or --incremental_mode overwrite."
    )


def _fit_layout(folder: Folder, job: Job, found: DetectedLayout, given: frozenset[str]) -> None:
    for name, value in found.settings.items():
        if name in LAYOUT and name not in given:
            job.settings[name] = value
        elif job.settings[name] != value:
            raise _refuse(folder, f"--{name} was {value}, and is now {job.settings[name]}")
    if found.row_digits is None:
        return
    if "number_sample_per_shard" not in given and job.naming.row_digits != found.row_digits:
        fits = found.largest_count > 10 ** (found.row_digits - 1)
        job.settings["number_sample_per_shard"] = found.largest_count if fits else 10**found.row_digits
    if job.naming.row_digits != found.row_digits:
        raise _refuse(
            folder,
            f"their keys have {found.row_digits} digits for the row, which --number_sample_per_shard "
            f"{job.settings['number_sample_per_shard']} does not give",
        )


def _size_fits(job: Job, record: Mapping[str, Any]) -> bool:
    size = (record.get("width"), record.get("height"))
    if job.setting("disable_all_reencoding") or size[0] is None or size[1] is None:
        return bool(job.setting("disable_all_reencoding")) and (size[0] is None or "format" in record)
    unchanged = set(size) == {record.get("original_width"), record.get("original_height")}
    target, mode = job.setting("image_size"), job.setting("resize_mode")
    side = (min if mode in ("keep_ratio", "center_crop") else max)(size[0], size[1])
    if mode == "no" or (job.setting("resize_only_if_bigger") and unchanged and side <= target):
        return unchanged
    return bool(side == target and (mode.startswith("keep_ratio") or size[0] == size[1]))


def _check_metadata(folder: Folder, job: Job, records: list[dict[str, Any]]) -> None:
    there, here = set(records[0]), set(job.schema.names) - {PROBLEM, EXPECTED_HASH}
    # img2dataset keeps a colliding column under its own name, or overwrites it.
    renamed = {name for name in here if name.startswith("input_")} - there
    if (CAPTION in there) != (CAPTION in here):
        raise _refuse(
            folder,
            "they have captions, and this run saves none"
            if CAPTION in there
            else "they have no captions, and there is a --caption_col",
        )
    if (measured := set(MEASURES) <= there - here) != job.setting("measure"):
        raise _refuse(folder, f"--measure was {measured}")
    if (labelled := CLASS_INDEX in there - here) != (job.classes is not None):
        raise _refuse(folder, f"they were made {'with' if labelled else 'without'} --label_col")
    if labelled:
        job.classes = read_classes(folder)
    extra_there = there - OUTPUT_COLUMNS - {*HASH_NAMES, *(MEASURES if measured else ()), *[CLASS_INDEX] * labelled}
    extra_here = here - renamed - {CAPTION, URL} - set(HASH_NAMES)
    if extra_there != extra_here:
        raise _refuse(folder, f"--save_additional_columns was {sorted(extra_there)}, and is now {sorted(extra_here)}")
    if ("exif" in there) != job.setting("extract_exif"):
        raise _refuse(folder, f"--extract_exif was {'exif' in there}")
    hashes, wanted = there & set(HASH_NAMES) - here, job.setting("compute_hash")
    if hashes != ({wanted} if wanted else set()):
        raise _refuse(folder, f"--compute_hash was {min(hashes, default=None)}, and is now {wanted}")
    for record in records:
        if record.get("status") == "success" and not _size_fits(job, record):
            flags = ", ".join(
                f"--{name} {job.setting(name)}"
                for name in ("image_size", "resize_mode", "resize_only_if_bigger", "disable_all_reencoding")
                if job.setting(name)
            )
            raise _refuse(
                folder, f"sample {record['key']} is {record['width']} x {record['height']}, which {flags} does not give"
            )


def _type_notices(job: Job, records: list[dict[str, Any]]) -> Iterator[str]:
    for field in job.schema:
        if field.type == pa.string() and any(not isinstance(row.get(field.name), str | None) for row in records):
            yield (
                f'img2dataset converted the text of the column "{field.name}", and new shards keep it as text, so '
                "its type will differ between shards."
            )


def _check_captions(folder: Folder, job: Job, part: ShardRows) -> None:
    """img2dataset's parser alters a caption now and then. Another column alters most."""
    if CAPTION not in part.rows.column_names:
        return
    listed = dict(zip(job.keys(part.shard, part.rows), part.rows[CAPTION].to_pylist(), strict=True))
    stored = read_metadata(folder.storage, job.naming.stem(part.shard), ("key", CAPTION)).to_pylist()
    pairs = [(row.get(CAPTION), listed[row["key"]] or "") for row in stored]
    texts = [(theirs, ours) for theirs, ours in pairs if isinstance(theirs, str)]
    differing = [(theirs, ours) for theirs, ours in texts if theirs.strip('" ') != ours.strip('" ')]
    if 2 * len(differing) > len(texts):
        raise _refuse(folder, "a caption is {!r}, where --caption_col gives {!r}".format(*differing[0]))


def _check_rows(folder: Folder, job: Job, url_list: UrlList, shards: set[int]) -> None:
    last = max(shards)
    for part in split_list(url_list, deepcopy(job.segments), job.setting("number_sample_per_shard")):
        if part.shard in shards:
            stem = job.naming.stem(part.shard)
            recorded = read_recorded(folder, job, part.shard, part.rows)
            if (marker := read_marker(folder, stem)) and marker.count != part.rows.num_rows:
                raise another_list(folder, stem)
            if recorded.samples or recorded.failures:
                _check_captions(folder, job, part)
            else:
                next(sound_samples(folder, job, part.shard, part.rows, recorded), None)
        if part.shard == last:
            return
    raise another_list(folder, job.naming.stem(last))


def take_over(
    folder: Folder,
    job: Job,
    found: DetectedLayout,
    url_list: UrlList,
    listing: Listing,
    *,
    given: frozenset[str],
    extend: bool,
) -> list[str]:
    """Fit a new job to the shards that are there, or raise MismatchError. It writes nothing, and gives notices."""
    _fit_layout(folder, job, found, given)
    if found.records:
        _check_metadata(folder, job, found.records)
    job.assumed = sorted(job.settings.keys() - found.settings.keys() - {"extract_exif", "compute_hash"})
    shards = job.naming.shards(listing, MARKER_SUFFIX, ".parquet", job.format.suffix or ".parquet")
    if not url_list.rereadable:
        raise UsageError(
            f"{folder.name} has shards that must be checked against the list first, and a pipe can be read only "
            "once. Save the list to a file."
        )
    try:
        _check_rows(folder, job, url_list, shards)
    except MismatchError:
        if not extend:
            raise
        job.segments[0].first_shard = max(shards) + 1
        job.segments.insert(0, Segment(0, [], {}, shard_count=max(shards) + 1))
    opening = (
        f"Taking over the {job.format.name} shards in {folder.name}. They record no settings, so what their metadata "
        "cannot show is assumed to match these flags."
    )
    return [opening, *_type_notices(job, found.records)]
