"""Open the folder that --reuse names, and refuse one that has nothing to give under the new settings."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from img2shards.dataset.read.entries import computed_hash
from img2shards.dataset.read.manifest import require_images
from img2shards.downloader.worker.hashes import Hasher
from img2shards.errors import MismatchError, OptionError, UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.record import Job
from img2shards.formats.samples import StoredSample, ignore_damage
from img2shards.options.fetch import FetchOptions
from img2shards.options.images import ImageOptions
from img2shards.options.settings import Settings, pick, shaping
from img2shards.storage.disk import storage_errors

_CHECKED_BY_SAMPLE = ("min_image_size", "max_image_area", "max_aspect_ratio", "extract_exif", "measure")
_SAMPLES_TO_TRY = 100


@dataclass(frozen=True)
class OldFolder:
    folder: Folder
    job: Job
    hash_name: str | None
    """Of the hashes that it recorded of the downloaded bytes."""
    assumed: bool
    """img2dataset wrote it, so its settings are known only as far as its samples show them."""
    obstacles: tuple[str, ...] = ()
    """Why its images cannot be copied as they are. Its originals can still be processed anew."""

    def is_original(self, image: bytes, fields: dict[str, Any]) -> bool:
        """Whether the stored bytes are those that the server sent."""
        if self.hash_name and (recorded := fields.get(self.hash_name)):
            return bool(hashlib.new(self.hash_name, image, usedforsecurity=False).hexdigest() == recorded)
        # img2dataset records no size for what it has not decoded.
        return fields.get("width") is None or (not self.assumed and self.job.setting("disable_all_reencoding"))


def _first_samples(inventory: Inventory) -> Iterator[tuple[StoredSample, dict[str, Any]]]:
    job = inventory.job
    for shard in inventory.marked:
        with suppress(FileNotFoundError):
            for stored in job.format.read(inventory.folder.storage, job.naming.stem(shard), ignore_damage):
                if stored.image and (fields := stored.fields()):
                    yield stored, fields


def _obstacles(old: OldFolder, settings: Settings, first: dict[str, Any]) -> Iterator[str]:
    hashes = settings.hashes
    for name, value in shaping(settings.images).items():
        if name == "always_reencode" and not value:  # An image that was encoded anew serves as well.
            continue
        known = name == "encode_format" or not old.assumed
        if known and name not in _CHECKED_BY_SAMPLE and old.job.setting(name) != value:
            yield f"--{name} was {old.job.setting(name)}, and is now {value}"
    if old.assumed and settings.images.disable_all_reencoding:
        yield "its images were re-encoded"
    if settings.images.extract_exif and "exif" not in first:
        yield "it has no EXIF, which --extract_exif asks for"
    if settings.images.measure and not old.job.setting("measure"):
        yield "it has no measures, which --measure asks for (annotate adds them afterwards)"
    for name in set(Hasher(hashes).names) - {old.hash_name}:
        yield f"it has no {name} hashes, which --compute_hash, --verify_hash or --placeholder_hashes needs"


def _refuse_looser_consent(old: OldFolder, now: FetchOptions) -> None:
    """Only a request could tell which of its images the stricter rule covers."""
    before = pick(FetchOptions, old.job.remembered)
    ignored = [
        f"the directive {name}"
        for name in now.disallowed_header_directives
        if name not in before.disallowed_header_directives
    ] + ["robots.txt"] * (now.respect_robots_txt and not before.respect_robots_txt)
    if ignored:
        raise MismatchError(
            f"--reuse {old.folder.name} was downloaded without regard to {ignored[0]}, so it may hold images that "
            "this run must not take. Leave out --reuse, or keep the earlier rules of consent."
        )


def _misfit(images: ImageOptions, old: OldFolder, samples: list[tuple[StoredSample, dict[str, Any]]]) -> Iterator[str]:
    from img2shards.downloader.reuse.judge import looks_made_with

    if not any(looks_made_with(images, stored, fields, assumed=old.assumed) for stored, fields in samples):
        stored, fields = samples[0]
        yield (
            f"its sample {stored.key}, of {fields.get('width')} x {fields.get('height')}, is not what --image_size "
            f"{images.image_size} --resize_mode {images.resize_mode} gives"
        )


def open_old_folder(location: str, settings: Settings) -> tuple[OldFolder, Inventory]:
    """It only reads. Raises UsageError."""
    folder = Folder(location, settings.storage)
    output = Folder(settings.output.output_folder, settings.storage)
    if len({each.root.resolve() if each.root else each.url for each in (folder, output)}) == 1:
        raise OptionError(f"--reuse {folder.name} is the output folder too. Give the new shards their own.")
    try:
        with storage_errors(folder.name):
            if folder.root and folder.root.is_file():
                raise UsageError(f"{folder.name} is a file. Give the folder that holds the shards.")
            inventory = Inventory.open(folder)
            require_images(inventory)
            samples = list(itertools.islice(_first_samples(inventory), _SAMPLES_TO_TRY))
        if not samples:
            raise UsageError(f"{folder.name} has no finished shard with an image in it.")
    except UsageError as error:
        raise OptionError(f"--reuse: {error} To do without, pass --reuse None.") from error
    job, first = inventory.job, samples[0][1]
    assumed = bool(job.assumed) or "image_size" not in job.settings
    old = OldFolder(folder, replace(job, segments=[]), computed_hash(list(first)), assumed)
    _refuse_looser_consent(old, settings.fetch)
    obstacles = tuple(_obstacles(old, settings, first)) or tuple(_misfit(settings.images, old, samples))
    if obstacles and not any(old.is_original(stored.image or b"", fields) for stored, fields in samples):
        raise MismatchError(
            f"--reuse {folder.name} kept no originals, and its images do not fit this run: {'; '.join(obstacles)}. "
            "Use its settings, or leave out --reuse."
        )
    return replace(old, obstacles=obstacles), inventory
