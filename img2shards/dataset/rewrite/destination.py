"""Decide whether a folder may take the new shards: it is free, or this very reshard began it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.rewrite.layout import Layout
from img2shards.dataset.rewrite.listed import Listed
from img2shards.errors import MismatchError, OptionError
from img2shards.formats.registry import get_format
from img2shards.options.dataset import ReshardOptions
from img2shards.storage import remote
from img2shards.store.folder import Folder
from img2shards.store.job.record import Job, Segment, read_job
from img2shards.store.names import split_name

_FILE_FLAGS = ("keep", "drop")


def _lasting(location: str) -> str:
    path = remote.local_path(location)
    return remote.redact(location) if path is None else os.path.abspath(path)


def describe(source: Manifest, options: ReshardOptions, files: Sequence[Listed]) -> dict[str, Any]:
    """What job.json records. The source and the files may move, so they are known by their contents."""
    values = vars(options) | {"output_format": options.output_format or source.job.format.name}
    return {
        "source": _lasting(source.folder.name),
        "source_identity": source.identity,
        "options": {name: value for name, value in values.items() if name not in _FILE_FLAGS},
        "files": {listed.flag: _lasting(values[listed.flag]) for listed in files},
        "fingerprints": {listed.flag: listed.fingerprint for listed in files},
    }


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = [
        f"--{name} was {before['options'].get(name)}, and is now {value}"
        for name, value in now["options"].items()
        if before["options"].get(name) != value and name != "allow_partial"
    ]
    for flag in _FILE_FLAGS:
        if before["fingerprints"].get(flag) != now["fingerprints"].get(flag):
            earlier = before["files"].get(flag)
            changes.append(f"--{flag} was {earlier}, with other contents" if earlier else f"there was no --{flag}")
    if before["source_identity"] != now["source_identity"]:
        changes.append(f"its source was {before['source']}, with other shards than this one has now")
    return changes


def earlier_job(folder: Folder, source: Manifest, record: dict[str, Any]) -> Job | None:
    """The job to resume, if there is one. It only reads."""
    format = get_format(record["options"]["output_format"])
    format.require()
    origin = source.folder
    if folder.identity == origin.identity or (
        folder.root and origin.root and folder.root.resolve() == origin.root.resolve()
    ):
        raise OptionError("The destination is the source, and reshard never works in place. Give a new folder.")
    if folder.root is None and format.suffix == "":
        raise OptionError("The files format needs a folder rename, which an object store lacks. Set --output_format.")
    job = read_job(folder)
    if job is not None and job.resharded is not None:
        if changes := _differences(job.resharded, record):
            raise MismatchError(
                f"{folder.name} was written by another reshard: {'; '.join(changes)}. Delete the folder or give a new "
                "one. Only the first command, on the same source, resumes there."
            )
        return job
    if job is not None or any(map(split_name, folder.storage.list())):
        raise MismatchError(f"{folder.name} already holds a download, or files named like shards. Give a new folder.")
    return None


def new_job(source: Manifest, record: dict[str, Any], layout: Layout) -> Job:
    settings = source.job.settings | {
        "output_format": record["options"]["output_format"],
        "oom_shard_count": max(source.job.setting("oom_shard_count"), len(str(layout.shards - 1))),
        "number_sample_per_shard": len(layout.positions(0)),
    }
    job = Job(settings, [Segment(0, [], {}, shard_count=layout.shards)], source.job.input_schema)
    return replace(job, resharded=record)
