"""Reshard's image options: what the new folder's images are like, and the conversion of those that are not so yet."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from img2shards.curate.selection.samples import Sources
from img2shards.dataset.schema import conform
from img2shards.errors import DamageError, UsageError
from img2shards.folder.job.record import Job
from img2shards.options.images import ImageOptions
from img2shards.options.reshard import IMAGE_OPTIONS, ReshardOptions
from img2shards.options.settings import pick
from img2shards.records import Failure

if TYPE_CHECKING:
    from img2shards.images.pipeline import Pipeline

_ORIGINAL = pa.schema({"key": pa.string(), "original_width": pa.int64(), "original_height": pa.int64()})
_CHANGED = pa.schema({"width": pa.int32(), "height": pa.int32(), "format": pa.string()})
_GEOMETRY = ("image_size", "resize_mode", "resize_only_if_bigger", "border_color")


def shared_settings(sources: Sources) -> dict[str, Any]:
    """The first source's settings, without those of images that are assumed or on which the others differ."""
    first, *others = (manifest.job for manifest in sources.manifests)
    unsure = {
        name
        for name, job in itertools.product(IMAGE_OPTIONS, (first, *others))
        if job.setting(name) != first.setting(name) or name in job.assumed
    }
    settings = {name: value for name, value in first.settings.items() if name not in unsure}
    raw = any(job.setting("disable_all_reencoding") for job in (first, *others))
    settings["keep_private_exif"] = all(job.setting("keep_private_exif") for job in (first, *others))
    return settings | {"encode_format": first.setting("encode_format"), "disable_all_reencoding": raw}


@dataclass(frozen=True)
class Resizing:
    settings: dict[str, Any]
    """What the new folder records."""
    asked: frozenset[str]
    """The settings in which a source must agree to be copied as it is."""
    options: ImageOptions

    @classmethod
    def of(cls, sources: Sources, options: ReshardOptions) -> "Resizing | None":
        """What is not given is as in the sources. The size changes only if it or the mode is given."""
        given = {name: value for name in IMAGE_OPTIONS if (value := getattr(options, name)) is not None}
        formats = {manifest.job.setting("encode_format") for manifest in sources.manifests}
        if len(formats) > 1 and "encode_format" not in given:
            raise UsageError(f"{sources.name} would mix {' and '.join(sorted(formats))}. Choose an --encode_format.")
        if not given:
            return None
        settings, resizes = shared_settings(sources), bool(options.image_size or options.resize_mode)
        if settings["disable_all_reencoding"] or settings.get("resize_mode") == "no":
            settings["resize_mode"] = ImageOptions.resize_mode if resizes else "no"
        if formats != {given.get("encode_format", settings["encode_format"])}:
            settings.pop("encode_quality", None)
        settings |= given | {"disable_all_reencoding": False}
        # Limits such as min_image_size were for the originals.
        applied = {name: settings[name] for name in (*IMAGE_OPTIONS, "apply_exif_orientation") if name in settings}
        applied |= {"extract_exif": False, "skip_reencode": "encode_quality" not in given}
        image_options = pick(ImageOptions, applied if resizes else applied | {"resize_mode": "no"})
        settings |= {name: getattr(image_options, name) for name in _GEOMETRY if resizes}
        return cls(settings, frozenset({*given, *(_GEOMETRY if resizes else ())}), image_options)

    def changes(self, source: Job) -> bool:
        known: Mapping[str, Any] = {name: source.settings[name] for name in source.settings.keys() - source.assumed}
        raw = source.setting("disable_all_reencoding")
        return raw or any(known.get(name) != self.settings[name] for name in self.asked)

    def enlarges(self, source: Job) -> bool:
        resized = source.settings.get("resize_mode", "no") != "no" and not source.setting("disable_all_reencoding")
        return resized and self.options.resize_mode != "no" and self.options.image_size > source.setting("image_size")

    @cached_property
    def _pipeline(self) -> "Pipeline":
        from img2shards.images.pipeline import Pipeline

        return Pipeline(self.options)

    @contextmanager
    def apply(
        self, rows: pa.Table, images: Iterable[bytes], sources: Sequence[Job], work_dir: Path
    ) -> Iterator[tuple[pa.Table, Iterator[bytes]]]:
        """A writer needs all the new sizes before the first image, so the images wait in a file."""
        described, lengths = conform(rows, _CHANGED).to_pylist(), []
        originals = zip(*conform(rows, _ORIGINAL).to_pydict().values(), strict=True)
        with tempfile.TemporaryFile(dir=work_dir) as file:
            for image, source, row, (key, width, height) in zip(images, sources, described, originals, strict=True):
                data = image
                if self.changes(source):
                    unpads = "resize_mode" in self.asked and source.setting("resize_mode") != "center_crop"
                    picture = self._pipeline.convert(image, (width, height) if unpads and width and height else None)
                    if isinstance(picture, Failure):
                        raise DamageError(
                            f"Sample {key} cannot be converted: {picture.message}. Leave it out with --drop or "
                            "--where, and give a new destination."
                        )
                    data = picture.data
                    row.update(width=picture.width, height=picture.height, format=picture.format)
                lengths.append(file.write(data))
            file.seek(0)
            changed = pa.Table.from_pylist(described, _CHANGED)
            for name in set(_CHANGED.names) & set(rows.column_names):
                rows = rows.set_column(rows.column_names.index(name), name, changed[name])
            yield rows, map(file.read, lengths)
