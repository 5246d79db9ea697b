"""The files format: a folder of <key>.<extension> files."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from img2shards.formats.protocol import Format, Found, write_with_metadata
from img2shards.formats.samples import (
    IMAGE_EXTENSIONS,
    Destination,
    Entry,
    Location,
    NewSample,
    OnDamage,
    StoredSample,
    checksum,
)
from img2shards.records import CAPTION
from img2shards.storage.interface import Storage

_MEMBER = re.compile(rf"\d+\.(json|txt|{'|'.join(IMAGE_EXTENSIONS)})")


def _read_sample(storage: Storage, folder: str, key: str, extensions: Iterable[str]) -> StoredSample:
    members = {extension: storage.read(f"{folder}/{key}.{extension}") for extension in extensions}
    return StoredSample(key, {extension: data for extension, data in members.items() if data is not None})


def _first_metadata(storage: Storage, folder: str, names: Iterable[str]) -> dict[str, Any]:
    for key in (name.removesuffix(".json") for name in names if name.endswith(".json")):
        fields = _read_sample(storage, folder, key, ["json"]).fields()
        if fields and fields.get("key") == key:
            return fields
    return {}


def member_names(storage: Storage, folder: str) -> list[str]:
    """A shard's sample files, without what a person added: notes, embeddings, or captions where it had none."""
    names = sorted(filter(_MEMBER.fullmatch, storage.list(folder)))
    if not (model := _first_metadata(storage, folder, names)):
        stem = folder.rpartition("/")[2].partition(".")[0]
        return [name for name in names if name.startswith(stem) and not name.endswith(".txt")]
    width, has_text = len(model["key"]), CAPTION in model
    # A key grows a digit where the shard numbers outgrow theirs, and reshard may mix the two.
    return [name for name in names if name.index(".") >= width and (has_text or not name.endswith(".txt"))]


class FilesFormat(Format):
    name = "files"
    suffix = ""

    def write(self, metadata: pa.Table, images: Iterable[bytes | None], extension: str, to: Destination) -> None:
        def write_samples(samples: Iterable[NewSample]) -> Iterator[Location]:
            for sample in samples:
                members = sample.members()
                for member, data in members.items():
                    to.add_to_folder(f"{sample.key}.{member}", data)
                yield Location(checksum(members))

        write_with_metadata(write_samples, metadata, images, extension, to, has_ranges=False)

    def read(self, storage: Storage, stem: str, on_damage: OnDamage) -> Iterator[StoredSample]:
        for key, names in itertools.groupby(member_names(storage, stem), lambda name: name.partition(".")[0]):
            yield _read_sample(storage, stem, key, (name.partition(".")[2] for name in names))

    def find(self, storage: Storage, stem: str, entries: Sequence[Entry], extension: str) -> Found:
        for entry in entries:
            stored = _read_sample(storage, stem, entry.key, (extension, "json", "txt"))
            if CAPTION not in (stored.fields() or {}):
                stored.members.pop("txt", None)  # A person put it there.
            yield stored


FORMAT = FilesFormat()
