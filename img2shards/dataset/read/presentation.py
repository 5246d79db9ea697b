"""Turn a stored sample into the dict that the user asked for."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import pyarrow as pa

from img2shards.dataset.read.entries import ENTRY_COLUMNS, entries_of, read_samples, sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import common_schema, from_sidecar
from img2shards.errors import DamageError, UsageError
from img2shards.folder.job.classes import merged_classes
from img2shards.folder.sidecars import MATCHED_BY
from img2shards.formats.parquet import LOCATION_COLUMNS
from img2shards.formats.plain import plain_rows
from img2shards.formats.samples import IMAGE_EXTENSIONS, StoredSample
from img2shards.records import CAPTION, CLASS_INDEX, NO_CLASS
from img2shards.storage.interface import Storage

Transform = Callable[[dict[str, Any]], Any]
Record = tuple[StoredSample, dict[str, Any]]
"""A sample, and its values in the columns that do not come from the sample itself."""


def caption_of(stored: StoredSample) -> str:
    if "txt" in stored.members:
        return stored.members["txt"].decode(errors="replace")
    return str((stored.columns or {}).get(CAPTION) or "")


class Metadata(dict[str, Any]):
    """A dict that torch's default collation takes, even with None or lists of any length among its values."""

    def __init__(self, *values: Any) -> None:
        super().__init__(*values)
        # The map is torch's documented way to add a type. Whoever collates has imported it.
        if (collation := sys.modules.get("torch.utils.data._utils.collate")) is not None:
            collation.default_collate_fn_map.setdefault(Metadata, _collate)


def _collate(batch: Sequence[Metadata], *, collate_fn_map: Any) -> dict[str, Any]:
    """A column is collated as usual if a tensor could hold it, and is otherwise a list of each sample's value."""
    collate = sys.modules["torch.utils.data._utils.collate"].collate

    def column(values: list[Any]) -> Any:
        kinds = set(map(type, values))
        if len(kinds) > 1 or kinds & {type(None), list, dict} or (kinds == {int} and max(values) >= 1 << 63):
            return values
        return collate(values, collate_fn_map=collate_fn_map)

    names = dict.fromkeys(itertools.chain.from_iterable(batch))
    return {name: column([each.get(name) for each in batch]) for name in names}


def _annotated_columns(manifest: Manifest) -> list[str]:
    """Those that `annotate` added. One side-car of each step names them."""
    by_step = {
        each.step: each for shard in manifest.shards for each in manifest.sidecars.of(shard, manifest.stem(shard))
    }
    schemas = (from_sidecar(manifest, each, lambda file: file.schema_arrow) for each in by_step.values())
    return [name for schema in schemas for name in schema.names if name not in MATCHED_BY]


@dataclass
class Presentation:
    """`metadata` is True for all that is known of a sample, or the names of some columns."""

    manifest: Manifest
    decode: bool
    metadata: bool | str | Sequence[str]
    transform: Transform | None
    classes: list[str] | None = None
    """Those of a mix of folders, which labels are numbered by in place of this folder's own."""
    resize_to_bucket: bool = False

    def __post_init__(self) -> None:
        metadata, own = self.metadata, self.manifest.job.classes
        names = [metadata] if isinstance(metadata, str) else list(metadata) if isinstance(metadata, Iterable) else []
        self._all_metadata = not names and bool(metadata)
        self._shown = tuple(dict.fromkeys(_annotated_columns(self.manifest) if self._all_metadata else names))
        self.classes = merged_classes([self.classes, own])
        places = {name: place for place, name in enumerate(self.classes or ())}
        self._labels = {number: places[name] for number, name in enumerate(own or ())}
        self.columns = tuple(dict.fromkeys((*self._shown, *[CLASS_INDEX] * (own is not None))))
        """Those that are read from the shard's tables."""
        if names and self.manifest.shards:
            self._require_columns()

    def rows(self, shard: int, storage: Storage | None = None) -> pa.Table:
        """A row for each sample of a shard, with what it takes to read and present it."""
        rows = sample_rows(self.manifest, shard, self.columns, storage)
        for name in set(self.columns).difference(rows.column_names):
            rows = rows.append_column(name, pa.nulls(rows.num_rows))
        return rows.select(list(dict.fromkeys((*ENTRY_COLUMNS, *self.columns))))

    def records(self, shard: int, rows: pa.Table, storage: Storage | None = None) -> Iterator[Record]:
        """Read the samples of some of those rows."""
        values = plain_rows(rows.select(self.columns)) if self.columns else itertools.repeat({}, rows.num_rows)
        return zip(read_samples(self.manifest, shard, entries_of(rows), storage), values, strict=True)

    def shown(self, record: Record, added: Mapping[str, Any] = MappingProxyType({})) -> Any:
        stored, values = record
        image = self._decoded(stored, added.get("bucket")) if self.decode else stored.image
        sample: dict[str, Any] = {"key": stored.key, "image": image, "caption": caption_of(stored)}
        if self.classes is not None:
            sample["label"] = self._labels.get(values.get(CLASS_INDEX, NO_CLASS), NO_CLASS)
        if self._all_metadata or self._shown:
            fields = (stored.fields() or {}) if self._all_metadata else {}
            fields = {name: value for name, value in fields.items() if name not in LOCATION_COLUMNS}
            fields |= {name: values[name] for name in self._shown}
            # Records may be cached, and the user is free to change what they get.
            sample["metadata"] = Metadata(fields if stored.columns is None else copy.deepcopy(fields))
        sample.update(added)
        return sample if self.transform is None else self.transform(sample)

    def _decoded(self, stored: StoredSample, bucket: tuple[int, int] | None) -> Any:
        from img2shards.images.previews import open_rgb

        try:
            image = open_rgb(stored.image or b"", upright=self.manifest.job.setting("apply_exif_orientation"))
        except DamageError as error:
            raise DamageError(f"Sample {stored.key} of {self.manifest.folder.name}: {error}") from error
        if bucket is None or not self.resize_to_bucket:
            return image
        scale = min(image.width / bucket[0], image.height / bucket[1])
        left, top = (max(0, (side - scale * wanted) / 2) for side, wanted in zip(image.size, bucket, strict=True))
        return image.resize(bucket, box=(left, top, image.width - left, image.height - top))

    def _require_columns(self) -> None:
        """The first shard usually settles it, which saves opening every one."""
        if set(self.columns) <= set(sample_rows(self.manifest, 0, self.columns).column_names):
            return
        names = [name for name in common_schema(self.manifest).names if name not in IMAGE_EXTENSIONS]
        if unknown := [name for name in self.columns if name not in names]:
            raise UsageError(
                f"{self.manifest.folder.name} has no column {unknown[0]!r} for metadata. Its columns are: "
                f"{', '.join(names)}."
            )
