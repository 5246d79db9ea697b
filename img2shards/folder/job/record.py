"""job.json: what a folder was made from, so that nothing else is ever mixed into it."""

import base64
import dataclasses
import json
import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from img2shards.errors import DamageError, OptionError, UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.locks import job_lock
from img2shards.folder.names import JOB, Naming
from img2shards.folder.packing import read_private
from img2shards.folder.shard.marker import FORMAT_VERSION, needs_upgrade, require_known, require_known_version
from img2shards.formats.protocol import Format, get_format
from img2shards.options.format_names import BUILT_IN, IMAGEFOLDER, installed_formats
from img2shards.options.settings import OPTIONS, Settings, storable
from img2shards.records import GIVEN_KEY
from img2shards.version import __version__

_OTHER_FILES = 10
"""Room for the indexes, the card and the report."""
_BEFORE_IT_EXISTED = {"always_reencode": True}
"""The options whose default is not what was done before there was a choice."""


@dataclass
class ListEntry:
    """One file of a list or, if the file or --limit has grown, the rows that it had or gained at one time."""

    location: str
    size: int | None
    fingerprint: str
    rows: int | None = None
    """Known once a run has read them all."""
    start: int = 0
    stop: int | None = None
    """Where the entry's rows start and stop in the file. With no stop, they go on to its end or to --limit."""


@dataclass
class Segment:
    """One list, and the shards that it fills."""

    first_shard: int
    files: list[ListEntry]
    settings: dict[str, Any]
    """The list options, with detected columns filled in."""
    source: str | None = None
    """Where the list was last seen. Repair looks there for rows that a damaged shard has lost."""
    shard_count: int | None = None
    broken: bool = False
    """The list proved damaged part-way, so a whole copy may take its place."""
    list_rules: int = 1
    """The version of the rules by which its files become rows. The first release recorded none."""

    public_only: bool | None = None
    """What its first hosts made of --public_only, once a run without that flag has judged them."""

    @property
    def limit(self) -> float:
        return self.settings.get("limit") or math.inf

    @property
    def skips_existing(self) -> bool:
        """It has only those of its list's rows whose URL no earlier shard has."""
        return bool(self.settings.get("skip_existing_urls"))


@dataclass
class Job:
    """The contents of job.json."""

    settings: dict[str, Any]
    """The options that shape the output."""
    segments: list[Segment]
    input_schema: str = ""
    """The Arrow schema of the input rows, in base64. Parquet alone does not keep every type."""
    boxes_column: str | None = None
    classes: list[str] | None = None
    """The names of the classes, in the order of their numbers. None for a job with no labels."""
    remembered: dict[str, Any] = field(default_factory=dict)
    """The other options of the last download, for resume, retry and repair. Of secrets it has only the names."""
    base_directory: str | None = None
    """What the list's relative paths are relative to."""
    assumed: list[str] = field(default_factory=list)
    """Settings that a folder we took over could not confirm."""
    resizer: str | None = None
    libraries: dict[str, str] = field(default_factory=dict)
    """The versions of Pillow and libjpeg with which the job began. The first release recorded none."""
    overwriting: bool = False
    """An overwrite began this job and has not finished it."""
    clearing: list[str] | None = None
    """The names that an overwrite has yet to delete."""
    resharded: dict[str, Any] | None = None
    """How `reshard` made this folder. Its keys are then the source's, and it has no list."""
    keeps_keys: bool = False
    """Each row has the key that its list gives it, in the column GIVEN_KEY."""
    job_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    written_by: str = f"img2shards {__version__}"
    format_version: int = FORMAT_VERSION

    def setting(self, name: str) -> Any:
        """Of an option that did not exist when the job began, the value that does what was done then."""
        if name in self.settings:
            return self.settings[name]
        return _BEFORE_IT_EXISTED.get(name, storable(OPTIONS[name].default))

    def segment_of(self, shard: int) -> Segment:
        return [segment for segment in self.segments if segment.first_shard <= shard][-1]

    def keys(self, shard: int, rows: pa.Table) -> list[str]:
        """The keys of a shard's rows."""
        return list(rows[GIVEN_KEY].to_pylist()) if self.keeps_keys else self.naming.keys(shard, rows.num_rows)

    @property
    def format(self) -> Format:
        return get_format(self.setting("output_format"))

    @property
    def is_imagefolder(self) -> bool:
        return self.resharded is not None and self.resharded["options"].get("output_format") == IMAGEFOLDER

    @property
    def naming(self) -> Naming:
        return Naming.of(self.setting("oom_shard_count"), self.setting("number_sample_per_shard"))

    @property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.input_schema)))

    @property
    def shard_count(self) -> int | None:
        """None until a run has read the last list to its end."""
        last = self.segments[-1]
        return None if last.shard_count is None else last.first_shard + last.shard_count


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize().to_pybytes()).decode()


def _decode_job(document: dict[str, Any], name: str) -> Job:
    """What is well-formed but unknown comes from a newer release, and is no damage."""

    def build(kind: Any, fields: dict[str, Any]) -> Any:
        require_known(fields.keys(), kind.__dataclass_fields__, "field", name)
        return kind(**fields)

    require_known_version(document["format_version"], name)
    for segment in document["segments"]:
        segment["files"] = [build(ListEntry, entry) for entry in segment["files"]]
    job: Job = build(Job, document | {"segments": [build(Segment, segment) for segment in document["segments"]]})
    if not job.segments or (job.input_schema and not job.schema.names):
        raise ValueError("it has no list or no columns")
    if (format_name := job.setting("output_format")) not in BUILT_IN and format_name not in installed_formats():
        raise needs_upgrade(name, f'it has the format "{format_name}", unless another package provides that')
    for values in (job.settings | job.remembered, *(segment.settings for segment in job.segments)):
        require_known(values, OPTIONS, "option", name)
        try:
            Settings.of(values)
        except OptionError as error:
            raise needs_upgrade(name, f"here, {str(error).rstrip('.')}") from error
    return job


def read_job(folder: Folder) -> Job | None:
    data = read_private(folder, JOB)
    if data is None:
        return None
    name = f"{folder.name}/{JOB}"
    try:
        return _decode_job(json.loads(data), name)
    except UsageError:  # It is a ValueError too.
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OSError) as error:  # Arrow raises OSError for bad bytes.
        raise DamageError(
            f"{name} is damaged. Restore it, or delete it and run the download command again, which takes the shards "
            "over."
        ) from error


def require_room(folder: Folder, job: Job, shards: int) -> None:
    """Refuse a job of more files than the store allows in a folder, before any of them is made."""
    per_shard, most = len(job.format.file_names("0")) + 1, folder.storage.most_entries
    if most is not None and shards > (fitting := (most - _OTHER_FILES) // per_shard):
        raise UsageError(
            f"A folder such as {folder.name} holds at most {most:,} files, or {fitting:,} shards, and this job has "
            f"about {shards:,}. Use a larger --number_sample_per_shard, or split the job among several folders."
        )


def write_job(folder: Folder, job: Job, *, exclusive: bool = False) -> None:
    if exclusive:
        require_room(folder, job, job.shard_count or 0)
    folder.write(JOB, json.dumps(dataclasses.asdict(job), indent=2).encode(), exclusive=exclusive)


def update_job(folder: Folder, change: Callable[[Job], None]) -> Job:
    """Apply a change to job.json as it stands now, since another rank may have changed it too."""
    with job_lock(folder):
        job = read_job(folder)
        if job is None:
            raise DamageError(f"{folder.name}/{JOB} was deleted during the run. Run the same command again.")
        before = dataclasses.asdict(job)
        change(job)
        if dataclasses.asdict(job) != before:
            write_job(folder, job)
        return job
