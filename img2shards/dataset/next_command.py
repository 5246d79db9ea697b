"""Spell out, ready to paste, a command that goes on with a folder's job. Secrets are never stored, so it has none."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from img2shards.dataset.provenance import Provenance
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


def _line(inventory: Inventory, *words: str) -> str:
    work_dir = _flags({"work_dir": inventory.folder.options.work_dir}, OPTIONS)
    return shlex.join(("img2shards", *words, *work_dir))


def on_folder(inventory: Inventory, *words: str) -> str:
    return _line(inventory, *words, inventory.folder.name)


def reshard(inventory: Inventory) -> str:
    record, name = Provenance.decode(inventory.job.resharded or {}, inventory.folder.name), inventory.folder.name
    destination = inventory.folder.url.rpartition("/")[0] if record.side else name
    sources, flags = (
        (source.location for source in record.sources),
        _flags(record.options, ReshardOptions.declarations()),
    )
    return _line(inventory, "reshard", *sources, remote.redact(destination), *flags)
