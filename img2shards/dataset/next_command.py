"""Spell out, ready to paste, a command that goes on with a folder's job. Secrets are never stored, so it has none."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from img2shards.dataset.provenance import Provenance
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.options.declare import Option
from img2shards.options.reshard import ReshardOptions
from img2shards.options.settings import OPTIONS, storable
from img2shards.storage import remote


def _flags(values: Mapping[str, Any], declared: Mapping[str, Option]) -> Iterator[str]:
    for name, value in values.items():
        if name in declared and value != storable(declared[name].default):
            text = json.dumps(value, separators=(",", ":")) if isinstance(value, list) else str(value)
            yield from (f"--{name}", "tab" if text == "\t" else text)


def _line(folder: Folder, *words: str) -> str:
    return shlex.join(("img2shards", *words, *_flags({"work_dir": folder.options.work_dir}, OPTIONS)))


def reshard(inventory: Inventory) -> str:
    folder = inventory.folder
    record = Provenance.decode(inventory.job.resharded or {}, folder.name)
    destination = remote.redact(folder.url.rpartition("/")[0]) if record.side else folder.name
    flags = _flags(record.options, ReshardOptions.declarations())
    return _line(folder, "reshard", *record.locations, destination, *flags)


def on_folder(folder: Folder, *words: str) -> str:
    return _line(folder, *words, folder.name)
