"""Match the columns that the options ask for to those that a file has, name them for the output, and say so."""

import difflib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.readers.arrays import holds_urls
from img2shards.lists.readers.reader import ListReader, fold
from img2shards.lists.urls import holds_address, mostly_images, url_columns
from img2shards.options.lists import ListOptions
from img2shards.records import CAPTION, LABEL, OUTPUT_COLUMNS, URL

_ALL = "all"
_CAPTION_WORDS = ("caption", "text", "title", "alt", "description", "prompt")
_IMAGE_WORDS = re.compile(r"image|img|photo|picture|thumb|src|media|file", re.IGNORECASE)


@dataclass(frozen=True)
class ChosenColumns:
    """The columns of one file that a job uses, under that file's names."""

    url: str
    caption: str | None
    hash: str | None
    boxes: str | None
    additional: tuple[str, ...]
    fallbacks: tuple[str, ...] = ()
    label: str | None = None

    @property
    def extras(self) -> tuple[str, ...]:
        """The columns to save beside the URL, the caption and the label. Those are not saved twice under one name."""
        saved = {URL} & {self.url} | {CAPTION} & {self.caption} | {LABEL} & {self.label}
        names = [*(name for name in self.additional if name not in saved), *filter(None, [self.boxes]), *self.fallbacks]
        return tuple(dict.fromkeys(names))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.url, self.caption, self.label, self.hash, *self.extras])))

    def applied_to(self, options: ListOptions) -> ListOptions:
        return replace(
            options,
            url_col=self.url,
            fallback_url_col=self.fallbacks,
            caption_col=self.caption or "",
            label_col=self.label,
            bbox_col=self.boxes,
            save_additional_columns=self.additional,
            split_urls=False if options.split_urls is False else None,
            drop_duplicate_urls=options.drop_duplicate_urls or None,
        )


def default_caption(names: Sequence[str]) -> str | None:
    return next(
        (name for word in (CAPTION, "text") for name in sorted(names, reverse=True) if fold(name) == word), None
    )


def select(reader: ListReader, options: ListOptions, hash_column: str | None) -> ChosenColumns:
    def optional(name: str | None, flag: str) -> str | None:
        return find(reader, name, flag) if name else None

    fallbacks = tuple(dict.fromkeys(find(reader, name, "fallback_url_col") for name in options.fallback_url_col))
    url = optional(options.url_col, "url_col") or _detect_url(reader, fallbacks)
    if url in fallbacks:
        raise ListError(f'"{url}" is the column of URLs in {reader.label}. Leave it out of --fallback_url_col.')
    for name, flag in {url: "url_col", **dict.fromkeys(fallbacks, "fallback_url_col")}.items():
        if not holds_urls(kind := reader.type_of(name)) and not pa.types.is_null(kind):
            raise ListError(f'{reader.label} has {kind} in its column "{name}", not URLs. Name another with --{flag}.')
    usual = default_caption([name for name in reader.names if name != url])
    caption = optional(usual if options.caption_col is None else options.caption_col, "caption_col")
    label = optional(options.label_col, "label_col")
    if label and pa.types.is_nested(reader.type_of(label)):
        raise ListError(
            f'{reader.label} has several values a row in its column "{label}", and --label_col takes one. Keep it '
            "with --save_additional_columns."
        )
    additional = options.save_additional_columns
    if list(map(fold, additional)) == [_ALL] and _ALL not in map(fold, reader.names):
        additional = tuple(name for name in [*reader.names, *reader.partitions] if name not in (url, caption, label))
    return ChosenColumns(
        url,
        caption,
        optional(hash_column, "verify_hash"),
        optional(options.bbox_col, "bbox_col"),
        tuple(dict.fromkeys(find(reader, name, "save_additional_columns") for name in additional)),
        fallbacks,
        label,
    )


def find(reader: ListReader, name: str, flag: str) -> str:
    """The file's own spelling of a column's name."""
    names = reader.all_names
    matches = [each for each in names if each == name] or [each for each in names if fold(each) == fold(name)]
    if len(matches) == 1:
        return matches[0]
    if len(set(matches)) > 1:
        raise ListError(
            f'{reader.label} has several columns like "{name}": {_listed(matches)}. Spell --{flag} exactly.'
        )
    if matches:
        remedy = "Rename one" if reader.schema is not None else "Give every column a name of its own with --columns"
        raise ListError(f'{reader.label} has {len(matches)} columns named "{name}". {remedy}.')
    raise ListError(f'{reader.label} has no column "{name}". {_its_columns(reader)} {_advice(reader, name, flag)}')


def _advice(reader: ListReader, name: str, flag: str) -> str:
    folded = {fold(each): each for each in reader.all_names}
    guesses = [folded[each] for each in difflib.get_close_matches(fold(name), folded, cutoff=0.6)]
    if flag == "url_col":
        holders = _likeliest_first(reader, columns_of_urls(reader))
        guesses = [each for each in guesses if each in holders] or holders or guesses
    elif flag == "caption_col":
        guesses += [each for word in _CAPTION_WORDS for key, each in folded.items() if word in key]
    if guesses:
        return f'Did you mean "{guesses[0]}"?' if flag == "verify_hash" else f"Try --{flag} {shlex.quote(guesses[0])}."
    return f"Check --{flag}." if reader.named else f"Check --{flag}, or name the columns with --columns."


def columns_of_urls(reader: ListReader) -> list[str]:
    """Nested fields count only if no column has URLs."""
    own = {name: cells for name, cells in reader.sample.items() if name in reader.names}
    return url_columns(own) or url_columns(reader.sample)


def _image_signs(reader: ListReader, name: str) -> tuple[bool, bool, bool]:
    return mostly_images(reader.sample[name]), bool(_IMAGE_WORDS.search(name)), "thumb" not in name.lower()


def _likeliest_first(reader: ListReader, names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: _image_signs(reader, name), reverse=True)


def other_image_columns(reader: ListReader, url_column: str) -> list[str]:
    """A column counts if it mostly holds URLs, and these mostly end like images or its name speaks of images."""
    filled = {name: [cell for cell in cells if cell][:200] for name, cells in reader.sample.items()}
    holders = [name for name, cells in filled.items() if 2 * sum(map(holds_address, cells)) > len(cells)]
    return _likeliest_first(reader, [n for n in holders if n != url_column and any(_image_signs(reader, n)[:2])])


def _detect_url(reader: ListReader, fallbacks: Sequence[str]) -> str:
    if len(reader.names) == 1 and not reader.named:
        return reader.names[0]
    if any(fold(name) == URL for name in reader.names):
        return find(reader, URL, "url_col")
    holders = [name for name in columns_of_urls(reader) if name not in fallbacks]
    if len(holders) == 1:
        return find(reader, holders[0], "url_col")
    if holders:
        raise ListError(
            f"{reader.label} has several columns of URLs: {_listed(holders)}. "
            f"Choose one, as in --url_col {shlex.quote(_likeliest_first(reader, holders)[0])}."
        )
    if not reader.names:
        raise ListError(
            f"Found no URLs in {reader.label}. A JSON list is an array of JSON objects or of URLs, such an array under "
            "a key, an object with an array for each column, or an object that maps ids to URLs or to records."
        )
    raise ListError(f"Found no column of URLs in {reader.label}. {_its_columns(reader)} Name one with --url_col.")


def _its_columns(reader: ListReader) -> str:
    return f"{'Its' if reader.named else 'It has no header, and its'} columns are: {_listed(reader.all_names)}."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(" ".join(name.split())[:60] for name in names[:40]) + ", ..." * (len(names) > 40)


def output_names(extras: Sequence[str], *also_taken: str | None) -> list[str]:
    """The names to save extra columns under, clear of ours and of each other."""
    reserved = {*OUTPUT_COLUMNS, *also_taken}
    names: list[str] = []
    for extra in extras:
        name = extra
        while name in reserved or name in names or (name != extra and name in extras):
            name = f"input_{name}"
        names.append(name)
    return names


def describe(first: ListReader, chosen: ChosenColumns, files: int) -> str:
    traits = ", ".join([f"{files} files"] * (files > 1) + list(first.traits))
    roles = {"URLs": chosen.url, "captions": chosen.caption, "boxes": chosen.boxes, "hashes": chosen.hash}
    roles |= {"labels": chosen.label, "mirrors": '", "'.join(chosen.fallbacks)}
    columns = ", ".join(f'{role} in "{name}"' for role, name in roles.items() if name)
    return " ".join((traits if len(first.names) == 1 and not first.named else f"{traits}; {columns}").split())


def column_notices(first: ListReader, chosen: ChosenColumns, saved_as: Mapping[str, str]) -> Iterator[str]:
    """What the user may not expect, and could not see until the shards are opened."""
    for own, name in saved_as.items():
        if own != name:
            yield f'The list\'s column "{own}" is saved as "{name}", since the output has a field of that name.'
    if unused := [name for name in (*first.names, *first.partitions) if name not in chosen.names]:
        likely = [name for word in _CAPTION_WORDS for name in unused if word in fold(name) and not chosen.caption]
        yield (
            f"Not saved: {', '.join(' '.join(name.split()) for name in unused)}. To keep columns, name them in "
            "--save_additional_columns, or pass all there."
            + (f" For captions, pass --caption_col {shlex.quote(likely[0])}." if likely else "")
            + ("" if first.named else " The list has no header: --columns gives them names.")
        )
