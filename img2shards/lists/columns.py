"""Match the columns that the options ask for to those that a file has, and name them for the output."""

import difflib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.readers.arrays import holds_urls
from img2shards.lists.readers.reader import ListReader, fold
from img2shards.lists.urls import url_columns
from img2shards.options.lists import ListOptions
from img2shards.records import CAPTION, LABEL, OUTPUT_COLUMNS, URL

_ALL = "all"
_CAPTION_WORDS = ("caption", "text", "title", "alt", "description")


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
            caption_col=self.caption,
            label_col=self.label,
            bbox_col=self.boxes,
            save_additional_columns=self.additional,
            split_urls=False if options.split_urls is False else None,
            drop_duplicate_urls=options.drop_duplicate_urls or None,
        )


def asked_columns(options: ListOptions, hash_column: str | None) -> list[str]:
    names = [options.url_col, options.caption_col, options.label_col, options.bbox_col, hash_column]
    names += options.save_additional_columns
    return [name for name in (*names, *options.fallback_url_col) if name and name != _ALL]


def select(reader: ListReader, options: ListOptions, hash_column: str | None) -> ChosenColumns:
    def optional(name: str | None, flag: str) -> str | None:
        return None if name is None else find(reader, name, flag)

    fallbacks = tuple(dict.fromkeys(find(reader, name, "fallback_url_col") for name in options.fallback_url_col))
    url = optional(options.url_col, "url_col") or _detect_url(reader, fallbacks)
    if url in fallbacks:
        raise ListError(f'"{url}" is the column of URLs in {reader.label}. Leave it out of --fallback_url_col.')
    for name, flag in {url: "url_col", **dict.fromkeys(fallbacks, "fallback_url_col")}.items():
        kind = pa.string() if reader.schema is None else reader.schema.field(name).type
        if not holds_urls(kind) and not pa.types.is_null(kind):
            raise ListError(f'{reader.label} has {kind} in its column "{name}", not URLs. Name another with --{flag}.')
    caption = optional(options.caption_col, "caption_col") or reader.caption
    label = optional(options.label_col, "label_col")
    if label in reader.names and reader.schema is not None and pa.types.is_nested(reader.schema.field(label).type):
        raise ListError(
            f'{reader.label} has several values a row in its column "{label}", and --label_col takes one. Keep it '
            "with --save_additional_columns."
        )
    additional = options.save_additional_columns
    if list(map(fold, additional)) == [_ALL] and _ALL not in map(fold, reader.names):
        additional = tuple(name for name in [*reader.names, *reader.partitions] if name not in (url, caption, label))
    chosen = ChosenColumns(
        url,
        caption,
        optional(hash_column, "verify_hash"),
        optional(options.bbox_col, "bbox_col"),
        tuple(dict.fromkeys(find(reader, name, "save_additional_columns") for name in additional)),
        fallbacks,
        label,
    )
    reader.check(chosen.names)
    return chosen


def select_alike(reader: ListReader, resolved: ListOptions, first: ChosenColumns) -> tuple[ChosenColumns, list[str]]:
    """The first file's columns in another file, which may spell their names differently, and its extra columns."""
    extras = [find(reader, name, "save_additional_columns") for name in first.extras]
    chosen = select(reader, replace(resolved, url_list=None), first.hash)
    return replace(chosen, caption=first.caption and chosen.caption), extras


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
        holders = columns_of_urls(reader)
        guesses = [each for each in guesses if each in holders] or holders or guesses
    elif flag == "caption_col":
        guesses += [each for word in _CAPTION_WORDS for key, each in folded.items() if word in key]
    if guesses:
        return f'Did you mean "{guesses[0]}"?' if flag == "verify_hash" else f"Try --{flag} {shlex.quote(guesses[0])}."
    return f"Check --{flag}." if reader.named else f"Check --{flag}, or name the columns with --columns."


def columns_of_urls(reader: ListReader) -> list[str]:
    return url_columns(reader.sample()) or url_columns(reader.deep_sample())


def _detect_url(reader: ListReader, fallbacks: Sequence[str]) -> str:
    if len(reader.names) == 1 and not reader.named:
        return reader.names[0]
    if any(fold(name) == URL for name in reader.names):
        return find(reader, URL, "url_col")
    holders = [name for name in columns_of_urls(reader) if name not in fallbacks]
    if len(holders) == 1:
        return find(reader, holders[0], "url_col")
    if holders:
        likely = next((name for name in holders if "im" in name.lower()), holders[0])
        raise ListError(
            f"{reader.label} has several columns of URLs: {_listed(holders)}. "
            f"Choose one, as in --url_col {shlex.quote(likely)}."
        )
    if not reader.names:
        raise ListError(f"{reader.label} does not start with JSON objects or URLs. Check the file, and --input_format.")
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
