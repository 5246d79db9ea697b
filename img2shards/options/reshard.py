"""Options of reshard."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from img2shards.errors import OptionError
from img2shards.options.dataset import SEED
from img2shards.options.declare import Group, option
from img2shards.options.format_names import format_choice
from img2shards.options.images import ImageOptions
from img2shards.options.measures import distance_option
from img2shards.options.parsers import BOOLEAN, PATH, TEXT, TEXTS, Kind, integer

FILE_OPTIONS = ("keep", "drop", "join", "drop_similar_to")
"""Each names a file or a folder, which may move between runs."""
IMAGE_OPTIONS = (
    *("image_size", "resize_mode", "resize_only_if_bigger", "border_color"),
    *("upscale_interpolation", "downscale_interpolation", "encode_format", "encode_quality"),
)
NAMESAKES = ("where", "caption_col", "label_col", *IMAGE_OPTIONS)
"""A download has options of these names too. Reshard does not take them from a download's variables or file."""

_SIDE = re.compile(r"([a-zA-Z][\w-]{0,63})\s*=\s*([0-9]*\.?[0-9]+(?:e-[0-9]+)?)", re.ASCII)
_MOST_SIDES = 100


def _shares(text: str) -> dict[str, float]:
    return {name: float(share) for name, share in (side.split("=") for side in text.split(","))}


def _split(value: object) -> str:
    """One spelling, so that a run resumes however it is written. The names become those of folders."""
    parts = [f"{name}={share}" for name, share in value.items()] if isinstance(value, Mapping) else TEXTS.parse(value)
    sides = [(match[1], float(match[2])) for match in map(_SIDE.fullmatch, parts) if match and float(match[2])]
    distinct = len({name.lower() for name, _ in sides})
    if not 2 <= distinct == len(parts) <= _MOST_SIDES or not math.isclose(sum(share for _, share in sides), 1):
        raise ValueError(f"2 to {_MOST_SIDES} plain names with shares that add up to 1, such as train=0.98,val=0.02")
    return ",".join(f"{name}={share}" for name, share in sides)


def _image_option(name: str, help: str = "As in download. The source's by default.") -> Any:
    return option(None, ImageOptions.declarations()[name].kind, help)


@dataclass(frozen=True)
class ReshardOptions(Group):
    title = "The new shards"

    shard_count: int | None = option(None, integer(1), "How many shards. As many as the sources have by default.")
    number_sample_per_shard: int | None = option(None, integer(1), "The most samples in a shard.")
    multiple_of: int = option(1, integer(1), "Round the shard count up to a multiple of this: loader workers x ranks.")
    drop_remainder: bool = option(False, BOOLEAN, "Leave out the last few samples, so that all shards are equal.")
    shuffle: bool = option(False, BOOLEAN, "Shuffle across the whole dataset.")
    split: str | None = option(
        None, Kind("NAME=SHARE,...", _split), "Write a subfolder for each name: train=0.98,val=0.02.", once=True
    )
    seed: int = option(0, SEED, "The same seed gives the same shuffle and split.")
    where: str | None = option(
        None,
        Kind("SQL", TEXT.parse),
        "Keep the samples that meet this condition. It may use window functions, and subqueries on the table samples.",
        once=True,
    )
    keep: str | None = option(
        None, PATH, "Keep only the samples that a file names: text, CSV, parquet or .npy.", once=True
    )
    drop: str | None = option(None, PATH, "Leave out the pictures that such a file names, under every URL.", once=True)
    join: str | None = option(None, PATH, "Add the columns of a parquet or CSV file to the samples.", once=True)
    on: str | None = option(
        None, Kind("COLUMN", TEXT.parse), "The column by which those files name samples, or THEIRS=OURS.", once=True
    )
    caption_col: str | None = option(
        None, Kind("COLUMN", TEXT.parse), "A column, joined or not, to use as the caption."
    )
    label_col: str | None = option(None, Kind("COLUMN", TEXT.parse), "A column, joined or not, to use as the label.")
    drop_junk: bool = option(False, BOOLEAN, "Leave out tiny images, and those that show nothing.")
    drop_similar_to: str | None = option(
        None, PATH, "Leave out copies of the images in this folder of shards.", once=True
    )
    drop_duplicates: bool = option(False, BOOLEAN, "Keep one of the samples that have the same bytes.")
    drop_near_duplicates: bool = option(
        False, BOOLEAN, "Keep one of the copies of a picture: resized, recompressed or brightened."
    )
    distance: int = distance_option()
    image_size: int | None = _image_option("image_size", "Resize the stored images, without their padding.")
    resize_mode: str | None = _image_option("resize_mode")
    resize_only_if_bigger: bool | None = _image_option("resize_only_if_bigger")
    border_color: str | None = _image_option("border_color")
    upscale_interpolation: str | None = _image_option("upscale_interpolation")
    downscale_interpolation: str | None = _image_option("downscale_interpolation")
    encode_format: str | None = _image_option("encode_format", "Convert the stored images.")
    encode_quality: int | None = _image_option("encode_quality")
    output_format: str | None = option(None, format_choice(for_reshard=True), "The first source's format by default.")
    allow_partial: bool = option(False, BOOLEAN, "Take the finished shards of a source that lacks some.")
    dry_run: bool = option(False, BOOLEAN, "Print how many samples each rule removes, and write nothing.")

    def check(self) -> None:
        if self.shard_count and self.number_sample_per_shard:
            raise OptionError("--shard_count and --number_sample_per_shard each set the shards' size. Give only one.")
        for name, users in _DEPENDENT.items():
            if getattr(self, name) != self.declarations()[name].default and not any(getattr(self, u) for u in users):
                raise OptionError(f"--{name} does nothing without --{' or --'.join(users)}. Add one, or leave it out.")

    @property
    def shares(self) -> dict[str, float]:
        return _shares(self.split) if self.split else {}


_DEPENDENT = {
    "seed": ("shuffle", "split"),
    "on": ("keep", "drop", "join"),
    "distance": ("drop_near_duplicates", "drop_similar_to", "split", "drop"),
    **dict.fromkeys(IMAGE_OPTIONS[2:6], ("image_size", "resize_mode")),
}
