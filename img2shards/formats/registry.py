"""Find an output format by its name: one of ours, or one that another package declares as an entry point."""

import importlib
from contextlib import suppress
from functools import cache
from typing import cast

from img2shards.errors import UsageError
from img2shards.formats.protocol import Format
from img2shards.options.format_names import BUILT_IN, installed_formats


@cache
def get_format(name: str) -> Format:
    if name in BUILT_IN:
        return cast(Format, importlib.import_module(f"img2shards.formats.builtin.{name}").FORMAT)
    entry_point = installed_formats()[name]
    try:
        found = entry_point.load()
    except Exception as error:  # Importing another package can raise anything.
        raise UsageError(f"The {name} format, from {entry_point.value}, does not load: {error!r}.") from error
    if Format not in type(found).__mro__ or found.name != name:
        raise UsageError(f'{entry_point.value} must be an instance of img2shards.formats.Format named "{name}".')
    return cast(Format, found)


@cache
def all_formats() -> list[Format]:
    """A broken format is left out, since it should trouble only those who ask for it."""
    formats = []
    for name in dict.fromkeys((*BUILT_IN, *installed_formats())):
        with suppress(UsageError):
            formats.append(get_format(name))
    return formats
