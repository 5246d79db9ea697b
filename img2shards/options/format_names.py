"""The names that --output_format takes. They are found without importing a format, which keeps --help quick."""

import os
import pkgutil
from functools import cache
from typing import TYPE_CHECKING

from img2shards.options.parsers import Kind, choice

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "formats", "builtin")
BUILT_IN = tuple(module.name for module in pkgutil.iter_modules([_FOLDER]))
IMAGEFOLDER = "imagefolder"
"""Only reshard writes it. It has no shards, so it is no Format."""


@cache
def installed_formats() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="img2shards.formats")}


def format_choice(*, for_reshard: bool = False) -> Kind:
    ours = [IMAGEFOLDER if for_reshard and name == "dummy" else name for name in BUILT_IN]

    def parse(value: object) -> str:
        names = ours if value in ours else [*ours, *installed_formats()]
        return str(choice(*names).parse(value))

    return Kind("|".join(ours), parse)
