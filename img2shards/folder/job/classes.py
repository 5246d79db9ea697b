"""A job's classes. They are numbered before a shard is written and only added to, so all ranks and runs agree."""

import re
from collections.abc import Iterable, Sequence

import pyarrow as pa

from img2shards.errors import ListError, MismatchError, UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, Segment
from img2shards.folder.job.sharding import list_entries, split_list
from img2shards.folder.names import CLASSES
from img2shards.lists import UrlList
from img2shards.records import CLASS_INDEX, IS_CLASS, LABEL, NO_CLASS

MOST_CLASSES = 1_000_000
_INDEX = re.compile(r"0|[1-9][0-9]{0,4}")
"""A larger number is taken for an id."""


def extended(classes: Sequence[str], labels: Iterable[str]) -> list[str]:
    """New labels follow in sorted order, as in torchvision. Labels that are class numbers already keep them."""
    new = set(labels).difference(classes)
    if new and all(map(_INDEX.fullmatch, new)) and all(name == str(index) for index, name in enumerate(classes)):
        return list(map(str, range(max(map(int, new)) + 1)))
    return [*classes, *sorted(new)]


def merged_classes(lists: Iterable[Sequence[str] | None]) -> list[str] | None:
    """The classes of several folders. The first that has any keeps its numbers."""
    merged = None
    for classes in (each for each in lists if each is not None):
        merged = list(classes) if merged is None else extended(merged, classes)
    return merged


def add_classes(job: Job, url_list: UrlList) -> None:
    """Read the list for its labels."""
    if not url_list.rereadable:
        raise UsageError("--label_col reads the list twice, which a pipe does not allow. Save it to a file.")
    labels: set[str] = set()
    for part in split_list(url_list, [Segment(0, list_entries(url_list), {})], job.setting("number_sample_per_shard")):
        labels.update(filter(None, part.rows[LABEL].to_pylist()))
        if len(labels) > MOST_CLASSES:
            raise ListError(
                f'The column "{url_list.options.label_col}" has over {MOST_CLASSES:,} different values, too many for '
                "classes. Keep it with --save_additional_columns in place of --label_col."
            )
    job.classes = extended(job.classes or [], labels)


def with_class_index(metadata: pa.Table, classes: Sequence[str]) -> pa.Table:
    """Number the rows' labels, in place of any numbers that they had in another folder."""
    index: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    index[None] = NO_CLASS
    try:
        numbers = pa.array([index[label] for label in metadata[LABEL].to_pylist()], pa.int32())
    except KeyError as error:
        raise MismatchError(
            f"The label {error} is not among the folder's classes, so the labels have changed since they were "
            "numbered. Use the first ones, or another folder."
        ) from None
    others = metadata.select([name for name in metadata.column_names if name != CLASS_INDEX])
    return others.append_column(pa.field(CLASS_INDEX, pa.int32(), metadata={IS_CLASS: b"1"}), numbers)


def write_classes(folder: Folder, classes: Sequence[str]) -> None:
    text = "".join(f"{name}\n" for name in classes).encode()
    if folder.storage.read(CLASSES) != text:
        folder.write(CLASSES, text)


def read_classes(folder: Folder) -> list[str]:
    return (folder.storage.read(CLASSES) or b"").decode(errors="replace").splitlines()
