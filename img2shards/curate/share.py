"""A set without its images: lists of URLs in parquet, the settings that turn them into the set again, and a card."""

import glob
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from img2shards.dataset.card import CARD, default_config, put_card
from img2shards.dataset.provenance import Provenance
from img2shards.dataset.query.samples import sample_schema, with_split
from img2shards.dataset.read.entries import computed_hash, sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.saving import output_file
from img2shards.dataset.schema import conform, merged_schema, reading_set
from img2shards.dataset.splits import SPLIT, split_folders
from img2shards.errors import MismatchError, UsageError
from img2shards.execution.engine import Observer
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, read_job
from img2shards.folder.names import split_name
from img2shards.folder.shard.marker import FORMAT_VERSION, require_known, require_known_version
from img2shards.folder.takedowns import Takedowns, read_takedowns
from img2shards.options.images import ImageOptions
from img2shards.options.job import OutputOptions
from img2shards.records import CAPTION, CLASS_INDEX, EXPECTED_HASH, GIVEN_KEY, LABEL, MEASURES, SERVED_URL, URL
from img2shards.redaction import MAY_HOLD_SECRET, is_redacted, redact, redact_value
from img2shards.storage.disk import storage_errors

SETTINGS = "img2shards.json"
_LIST_FILE = re.compile(r"[\w-]+-[0-9]{5}\.parquet")
_FILE_ROWS = 1_000_000
_WITHHELD = {"status", "error_message", "reason", "format", "width", "height", "hash_mismatch"}
_WITHHELD |= {CLASS_INDEX, EXPECTED_HASH, SERVED_URL}
"""These describe our own download, and a rebuild has its own."""
_SHAPING = [
    name
    for group in (OutputOptions, ImageOptions)
    for name, declared in group.declarations().items()
    if declared.shapes and name != "keep_private_exif"
]
_OF_COLUMNS = ("caption_col", "label_col", "bbox_col", "save_additional_columns", "verify_hash", "compute_hash")
"""With those above, these are all the options that a shared set may choose, since it comes from a stranger."""


@dataclass(frozen=True)
class ShareResult:
    """What `share` wrote."""

    destination: str
    rows: int
    columns: list[str]
    notes: list[str]
    """A sentence for each thing that was left out, or that a rebuild cannot check."""


@dataclass(frozen=True)
class SharedList:
    """One split of a shared set, as a download takes it."""

    options: dict[str, Any]
    classes: tuple[str, ...]


def _columns(manifest: Manifest) -> pa.Schema:
    """Bytes may be pixels, so no column of them is shared."""
    job, schema = manifest.job, sample_schema(manifest)
    withheld = _WITHHELD.union(MEASURES if job.setting("measure") else (), [GIVEN_KEY] * job.keeps_keys)
    private = (field.name for field in schema if "exif" in field.name.lower() or "binary" in str(field.type))
    withheld.update(private)
    return pa.schema([(field.name, field.type) for field in schema if field.name not in withheld])


def _public(cells: pa.ChunkedArray, local: re.Pattern[str]) -> pa.ChunkedArray | pa.Array:
    """Without the secrets of URLs, and with null for a text that is an embedded image or a path on this machine."""
    is_plain = pa.types.is_string(cells.type)
    if "string" not in str(cells.type) or (
        is_plain and not pc.any(pc.match_substring_regex(cells, f"{local.pattern}|{MAY_HOLD_SECRET}")).as_py()
    ):
        return cells
    return pa.array(
        redact_value(cells.to_pylist(), lambda text: None if local.search(text) else redact(text)), cells.type
    )


def _shared_rows(
    manifest: Manifest, shard: int, schema: pa.Schema, takedowns: Takedowns
) -> tuple[pa.Table, Counter[str]]:
    rows = sample_rows(manifest, shard, None)
    rows = rows.filter(pa.array([not is_gone for is_gone in takedowns.among(rows)], pa.bool_()))
    if SERVED_URL in rows.column_names:
        rows = rows.set_column(rows.column_names.index(URL), URL, pc.coalesce(rows[SERVED_URL], rows[URL]))
    on_the_web = rows.filter(pc.match_substring_regex(rows[URL], r"(?i)^\s*(https?:|//|www\.)"))
    # A label such as /m/01g317 looks like a path, so only the top folders of this machine count.
    roots = "|".join(re.escape(name) for name in os.listdir("/"))
    local = re.compile(rf"^\s*(/({roots})/|~/|file:/|[A-Z]:\\)|data:image/")
    table = conform(on_the_web, schema)
    columns = [
        cells if name == LABEL else _public(cells, local)
        for name, cells in zip(schema.names, table.columns, strict=True)
    ]
    table, hash_name = pa.table(columns, schema=schema), computed_hash(schema.names)
    return table, Counter(
        local=rows.num_rows - table.num_rows,
        secret=sum(is_redacted(url or "") for url in table[URL].to_pylist()),
        unhashed=table[hash_name].null_count if hash_name else table.num_rows,
    )


_NOTES = {
    "local": "Samples left out, since they came from a local file, a bucket or a data: URL: {:,}.",
    "secret": "Rows whose URL has lost its password or signature, so that they cannot be fetched: {:,}.",
    "unhashed": "Rows without a hash, so that a rebuild cannot tell whether their picture has changed: {:,}.",
}


def _boxes_column(folder: Folder, job: Job) -> str | None:
    """A rebuild must blur what the download did. The first release's reshard left that to its sources to record."""
    if job.boxes_column or job.resharded is None:
        return job.boxes_column
    sources = (Folder(each.location, folder.options) for each in Provenance.decode(job.resharded, folder.name).sources)
    return next(filter(None, (_boxes_column(each, found) for each in sources if (found := read_job(each)))), None)


def _settings(manifest: Manifest, schema: pa.Schema, is_split: bool) -> dict[str, Any]:
    job, hash_name = manifest.job, computed_hash(schema.names)
    roles = {
        "caption_col": CAPTION,
        "label_col": job.classes is not None and LABEL,
        "bbox_col": _boxes_column(manifest.folder, job),
    }
    roles = {option: name for option, name in roles.items() if name in schema.names}
    made_anew = {URL, hash_name, "original_width", "original_height", is_split and SPLIT, *roles.values()}
    return (
        {name: job.setting(name) for name in _SHAPING}
        | roles
        | {
            "save_additional_columns": [_shared_name(name) for name in schema.names if name not in made_anew],
            "compute_hash": hash_name or "sha256",
            "verify_hash": hash_name and [hash_name, hash_name],
        }
    )


def _shared_name(name: str) -> str:
    """A rebuild saves the keys as input_key, which is also the name of a first list's own keys."""
    return "list_key" if name == GIVEN_KEY else name


def _by_file(manifest: Manifest) -> list[list[int]]:
    groups = itertools.groupby(manifest.shards, lambda shard: manifest.starts[shard] // _FILE_ROWS)
    return [list(shards) for _, shards in groups]


def _write_settings(destination: Folder, document: dict[str, Any]) -> None:
    with output_file(f"{destination.url}/{SETTINGS}", destination.options) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION} | document, indent=2).encode())


def _claim(destination: Folder) -> list[str]:
    """Mark the folder as holding an unfinished share, and give the lists of an earlier one."""
    names = destination.storage.list()
    taken = any(split_name(name) or name.endswith(".parquet") for name in names) and SETTINGS not in names
    if taken or None not in split_folders(destination):
        raise MismatchError(f"{destination.name} already holds shards or parquet files. Give a new folder.")
    _write_settings(destination, {"splits": {}})
    return list(filter(_LIST_FILE.fullmatch, names))


def _card_text(splits: Mapping[str, Any], columns: list[str]) -> str:
    counts = "".join(f"| {name} | {split['rows']:,} |\n" for name, split in splits.items())
    return (
        "# Image dataset, as a list of URLs\n\nThe parquet files have a row for each sample, and no images. "
        f"The images belong to their owners.\n\n| Split | Rows |\n|---|---|\n{counts}\n"
        f"The columns are:\n\n    {json.dumps(columns, ensure_ascii=False)}\n\n"
        f"To download the set with its keys, splits and labels, and the settings in `{SETTINGS}`:\n\n"
        "    img2shards rebuild path/to/this/folder images\n"
    )


def run_share(folder: Folder, destination: Folder, observer: Observer) -> ShareResult:
    with storage_errors(destination.name), reading_set(folder, remedy="finish it first") as manifests:
        schema = merged_schema(
            with_split(_columns(each).empty_table(), name).schema for name, each in manifests.items()
        )
        names, takedowns = list(map(_shared_name, schema.names)), Takedowns()
        for manifest in manifests.values():
            takedowns |= read_takedowns(manifest.folder)
        earlier, counts, splits = _claim(destination), Counter[str](), dict[str, Any]()
        for split, manifest in manifests.items():
            files, rows = list[str](), 0
            for shards in _by_file(manifest):
                files.append(f"{split or 'train'}-{len(files):05d}.parquet")
                with (
                    output_file(f"{destination.url}/{files[-1]}", destination.options) as file,
                    pq.ParquetWriter(
                        file, schema.empty_table().rename_columns(names).schema, compression="zstd"
                    ) as writer,
                ):
                    for shard in shards:
                        table, found = _shared_rows(manifest, shard, schema, takedowns)
                        if table.num_rows:
                            writer.write_table(with_split(table, split).select(schema.names).rename_columns(names))
                        rows, counts = rows + table.num_rows, counts + found
                        observer.count("Sharing", shard + 1, len(manifest.shards))
            settings = _settings(manifest, schema, split is not None)
            splits[split or "train"] = {
                "rows": rows,
                "files": files,
                "settings": settings,
                "classes": manifest.job.classes,
            }
        destination.storage.remove(set(earlier).difference(*(split["files"] for split in splits.values())))
        if not (total := sum(split["rows"] for split in splits.values())):
            raise UsageError(f"No sample of {folder.name} has a URL on the web, so there is nothing to share.")
        notes = [note.format(counts[kind]) for kind, note in _NOTES.items() if counts[kind]]
        config = default_config({name: split["files"] for name, split in splits.items() if split["rows"]})
        if not put_card(destination, {"configs": [config]}, _card_text(splits, names)):
            notes.append(f"{CARD} is yours, and was left as it is.")
        _write_settings(destination, {"is_split": None not in manifests, "splits": splits})
    return ShareResult(destination.name, total, names, notes)


def shared_lists(source: Folder) -> Iterator[tuple[str | None, SharedList]]:
    """Read what `share` wrote. It gives each split's name, or None for a set that is not split."""
    name = f"{source.name}/{SETTINGS}"
    with storage_errors(source.name):
        data, listing = source.storage.read(SETTINGS), source.storage.list()
    if data is None:
        raise UsageError(
            f"There is no {name}. Give a folder that img2shards share wrote. For a plain list, use download."
        )
    try:
        document = json.loads(data)
        require_known_version(document["format_version"], name)
        is_split = document["is_split"]
        for split, found in (pair for pair in document["splits"].items() if pair[1]["rows"]):
            if not _LIST_FILE.fullmatch(f"{split}-00000.parquet"):
                raise ValueError(split)
            for missing in (file for file in found["files"] if file not in listing):
                raise UsageError(f"{source.name} lacks {missing}. Copy the whole folder.")
            require_known(found["settings"], (*_SHAPING, *_OF_COLUMNS), "option", name)
            files = f"{glob.escape(source.url) if source.root else source.url}/{split}-{'[0-9]' * 5}.parquet"
            fixed = {"url_list": files, "input_format": "parquet", "url_col": URL, "split_urls": False}
            classes = tuple(map(str, found["classes"] or ()))
            yield split if is_split else None, SharedList({"caption_col": ""} | found["settings"] | fixed, classes)
    except UsageError:  # It is a ValueError too.
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{name} is damaged, or its share was interrupted. Run img2shards share again.") from error
