"""--output_format imagefolder: a subfolder of images for each class, and metadata.jsonl. It has no shards.

The work is still dealt out in shards. Each leaves its lines of metadata in a part, which marks it as done.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from img2shards.curate.reshard.writing import SampleReader
from img2shards.curate.selection.samples import Mask, SampleTable
from img2shards.errors import Img2ShardsError, UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.job.classes import with_class_index
from img2shards.folder.job.record import Job
from img2shards.folder.locks import job_lock, shard_lock
from img2shards.folder.names import IMAGE_METADATA, PRIVATE
from img2shards.folder.shard.rows import unpack_rows
from img2shards.formats.plain import plain_rows
from img2shards.records import LABEL
from img2shards.storage import disk
from img2shards.storage.local import StagedFile

_UNLABELLED = "images"
_LONGEST_NAME = 200
# What some file system forbids, what `datasets` takes for a pattern or skips as hidden, and our own two marks.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\[\]%+]|^[._ ]|[. ]\Z|\.(?=jsonl\Z)')
# `datasets` takes a folder with such a word in its name for a split, and then loads only that one.
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![^-._ 0-9])", re.IGNORECASE
)
# `datasets` takes these columns for the image, or for the paths of further ones.
_RESERVED = re.compile(r"image|(.*_)?file_names?", re.DOTALL)


def folder_name(label: str) -> str:
    """One plain name for each label, and never the same for two."""
    name = _SPLIT_WORD.sub(r"\1+", _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", label))
    if len(encoded := name.encode()) <= _LONGEST_NAME:
        return name
    return f"{encoded[:_LONGEST_NAME].decode(errors='ignore')}+{hashlib.sha256(encoded).hexdigest()[:16]}"


def _labels(rows: pa.Table) -> pa.ChunkedArray:
    try:
        return rows[LABEL].cast(pa.string()).fill_null("")
    except pa.ArrowException as error:
        raise UsageError(f"Labels of {rows[LABEL].type} cannot name folders. Choose another --label_col.") from error


def _classes(table: SampleTable, chosen: Mask) -> set[str]:
    """Every sample needs a label, unless there is no such column."""
    classes: set[str] = set()
    for _, rows in table.scan([LABEL], chosen) if LABEL in table.schema.names else ():
        if (place := (labels := _labels(rows)).index("").as_py()) >= 0:
            raise UsageError(
                f"Sample {rows['key'][place]} has no label, and so no folder. Leave such samples out with --where "
                "\"label::VARCHAR != ''\"."
            )
        classes.update(pc.unique(labels).to_pylist())
    return classes


def check_classes(table: SampleTable, sides: Mapping[str | None, Mask], notify: Callable[[str], None]) -> None:
    classes = {side: _classes(table, chosen) for side, chosen in sides.items()}
    for side, own in classes.items():
        if absent := set[str]().union(*classes.values()) - own:
            notify(
                f"{side} gets no sample of {len(absent):,} of the classes, such as {min(absent)!r:.80}, so "
                "torchvision's ImageFolder will number its classes differently. Give it a larger share."
            )


def _part(shard: int) -> str:
    return f"{PRIVATE}/{shard}.lines"


def unwritten(folder: Folder, shards: list[int]) -> list[int]:
    if folder.storage.exists(IMAGE_METADATA):
        return []
    return [shard for shard in shards if not folder.storage.exists(_part(shard))]


def _metadata_lines(rows: pa.Table, file_names: list[str]) -> bytes:
    rows = rows.select([name for name in rows.column_names if name not in ("status", "error_message")])
    rows = rows.rename_columns([name + "_" * bool(_RESERVED.fullmatch(name)) for name in rows.column_names])
    lines = plain_rows(rows.add_column(0, "file_name", pa.array(file_names)))
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


@dataclass(frozen=True)
class ImageWriter:
    reader: SampleReader
    folder: Folder
    job: Job

    def write(self, task: tuple[int, bytearray]) -> None:
        shard, folder, root, extension = task[0], self.folder, Path(self.folder.url), self.job.setting("encode_format")
        with shard_lock(folder, str(shard)), self.reader.read(unpack_rows(task[1]), folder.spools) as (rows, images):
            labels = _labels(rows).to_pylist() if LABEL in rows.column_names else [_UNLABELLED] * len(rows)
            # A key may come from a folder that somebody else made.
            keys = map(folder_name, rows["key"].to_pylist())
            names = [f"{folder_name(label)}/{key}.{extension}" for label, key in zip(labels, keys, strict=True)]
            if len(set(names)) != (planned := len(rows)):
                raise Img2ShardsError(f"Part {shard} has {len(set(names)):,} of its {planned:,} samples. Report this.")
            (staging := folder.temporary(str(shard))).mkdir()
            for number, image in zip(range(planned), images, strict=True):
                (staging / str(number)).write_bytes(image)
            disk.sync_tree(staging)
            for number, name in enumerate(names):
                (root / name).parent.mkdir(exist_ok=True)
                disk.rename(staging / str(number), root / name)
            staging.rmdir()
            disk.sync_tree(root)
            folder.write(
                _part(shard),
                _metadata_lines(rows if self.job.classes is None else with_class_index(rows, self.job.classes), names),
                owner=str(shard),
            )


def finish(folder: Folder, shards: int) -> bool:
    """Join the parts, if every rank has written its own. Gives whether the folder is complete."""
    parts = list(map(_part, range(shards)))
    with job_lock(folder):
        if unwritten(folder, list(range(shards))):
            return False
        if not folder.storage.exists(IMAGE_METADATA):
            with StagedFile(folder.temporary("folder")) as file:
                for part in parts:
                    with folder.storage.open(part) as lines:
                        shutil.copyfileobj(lines, file)
                file.finish()
                folder.storage.publish(file.path, IMAGE_METADATA)
        folder.storage.remove(parts)
    return True
