"""All the option groups of a download, built from one flat set of names."""

import difflib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from img2shards.errors import OptionError
from img2shards.options.declare import Group, Option
from img2shards.options.fetch import FetchOptions, split_header
from img2shards.options.images import ImageOptions
from img2shards.options.job import DownloadOptions, HashOptions, OutputOptions, RunOptions, StorageOptions
from img2shards.options.lists import ListOptions
from img2shards.options.parsers import PATH
from img2shards.redaction import without_secrets

G = TypeVar("G", bound=Group)

GROUPS: dict[str, type[Group]] = {
    "lists": ListOptions,
    "output": OutputOptions,
    "images": ImageOptions,
    "hashes": HashOptions,
    "fetch": FetchOptions,
    "run": RunOptions,
    "download": DownloadOptions,
    "storage": StorageOptions,
}
OPTIONS: dict[str, Option] = {name: spec for group in GROUPS.values() for name, spec in group.declarations().items()}

POSITIONAL = (
    *("url_list", "image_size", "output_folder", "processes_count", "resize_mode", "resize_only_if_bigger"),
    *("upscale_interpolation", "downscale_interpolation", "encode_quality", "encode_format", "skip_reencode"),
    *("output_format", "input_format", "url_col", "caption_col", "bbox_col", "thread_count"),
    *("number_sample_per_shard", "extract_exif", "save_additional_columns", "timeout", "enable_wandb"),
    *("wandb_project", "oom_shard_count", "compute_hash", "verify_hash", "distributor", "subjob_size", "retries"),
    *("disable_all_reencoding", "min_image_size", "max_image_area", "max_aspect_ratio", "incremental_mode"),
    *("max_shard_retry", "user_agent_token", "disallowed_header_directives", "ignore_ssl_certificate"),
)
"""The order of img2dataset's positional arguments."""

_ROW_LIMITS = ("max_pixels", "placeholder_hashes")

REFETCH_DEFAULTS = (*(name for name, spec in FetchOptions.declarations().items() if not spec.secret), *_ROW_LIMITS)
"""What retry and repair take from the folder's last download."""

_OF_ONE_RUN = ("output_folder", "incremental_mode", "dry_run", "rank", "log_format", *ListOptions.declarations())

REMEMBERED = tuple(name for name, spec in OPTIONS.items() if not spec.shapes and name not in _OF_ONE_RUN)
"""Free to change between runs, but noted in job.json for resume. How a list is read is noted with that list."""

REFETCH = (*FetchOptions.declarations(), *_ROW_LIMITS, *RunOptions.declarations(), *StorageOptions.declarations())
"""What retry and repair accept. The rest comes from the folder."""


CONSENT = (
    *("blocked_domains", "disallowed_header_directives", "respect_robots_txt", "user_agent_token"),
    *("public_only", "placeholder_hashes"),
)
"""They say what must not be taken, so they stay with a job until a run names them again."""


def pick(group: type[G], values: Mapping[str, Any]) -> G:
    """One group, from those of the values that belong to it."""
    return group(**{name: values[name] for name in group.declarations() if name in values})


def with_absolute_paths(group: G, *names: str) -> G:
    """The same options for a cluster's node, which does not start in our working directory."""
    paths = {name: getattr(group, name) for name in names}
    return replace(group, **{name: os.path.abspath(path) for name, path in paths.items() if path and path[0] != "~"})


def refuse_unknown(values: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for name in values:
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            raise OptionError(f"There is no option {name} here." + (f" Did you mean {close[0]}?" if close else ""))


def with_positional(positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    if len(positional) > len(POSITIONAL):
        raise OptionError(f"At most {len(POSITIONAL)} options can be given by position. Name the rest.")
    values = dict(zip(POSITIONAL, positional, strict=False))
    for name in values.keys() & named.keys():
        raise OptionError(f"{name} is given twice: by name, and by position as {values[name]!r}. Remove one.")
    return values | dict(named)


def storable(value: Any) -> Any:
    """A value as job.json holds it. An infinite limit is null, which reads back as the default."""
    if isinstance(value, tuple):
        return list(value)
    return None if value == math.inf else value


def _noted(name: str, value: Any) -> Any:
    """A value that means the same from any directory, and holds no secret: of those, only the names stay."""
    if name == "header":
        return [f"{host}={field}:".lstrip("=") for host, field, _ in map(split_header, value)]
    if OPTIONS[name].secret:
        return dict.fromkeys(value)
    if OPTIONS[name].kind is PATH:
        return without_secrets(value) if "://" in value else os.path.abspath(os.path.expanduser(value))
    return storable(value)


def shaping(*groups: Group) -> dict[str, Any]:
    """The values that shape the output."""
    return {
        name: storable(getattr(group, name))
        for group in groups
        for name, spec in group.declarations().items()
        if spec.shapes
    }


@dataclass(frozen=True)
class Settings:
    lists: ListOptions
    output: OutputOptions
    images: ImageOptions
    hashes: HashOptions
    fetch: FetchOptions
    run: RunOptions
    download: DownloadOptions
    storage: StorageOptions
    given: frozenset[str]
    """The names that the user set, as opposed to defaults."""
    cleared: frozenset[str] = frozenset()
    """The names that the user set to None."""
    base_directory: str | None = None
    """What relative paths in the list are relative to, if not to the working directory."""
    classes: tuple[str, ...] = ()
    """The classes with which a new job begins, when it rebuilds a shared set."""
    keeps_keys: bool = False
    """The list gives each row its key, as that of a shared set does."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Settings":
        refuse_unknown(values, OPTIONS)
        groups: dict[str, Any] = {field: pick(group, values) for field, group in GROUPS.items()}
        cleared = frozenset(name for name, value in values.items() if value is None)
        return cls(**groups, given=frozenset(values) - cleared, cleared=cleared)

    def values(self) -> dict[str, Any]:
        return {name: value for field in GROUPS for name, value in vars(getattr(self, field)).items()}

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        """The same settings with some other values, which do not count as given."""
        groups: dict[str, Any] = {field: pick(group, self.values() | dict(values)) for field, group in GROUPS.items()}
        return replace(self, **groups)

    def __post_init__(self) -> None:
        if self.lists.bbox_col and self.images.disable_all_reencoding:
            raise OptionError(
                "--bbox_col blurs images, which --disable_all_reencoding forbids. Use --skip_reencode True "
                "--resize_mode no: it re-encodes only what must change."
            )
        if self.output.incremental_mode == "overwrite" and self.run.world_size > 1:
            raise OptionError(
                "--incremental_mode overwrite cannot go with --world_size, since ranks would delete each other's "
                "shards. Give the ranks a new --output_folder."
            )

    @property
    def extends(self) -> bool:
        mode = self.output.incremental_mode
        return mode == "extend" or (mode != "overwrite" and bool(self.lists.skip_existing_urls))

    def shaping(self) -> dict[str, Any]:
        return shaping(self.output, self.images, self.hashes)

    def remembered(self) -> dict[str, Any]:
        values = self.values()
        changed = (name for name in REMEMBERED if values[name] not in (OPTIONS[name].default, {}))
        return {name: _noted(name, values[name]) for name in changed}
