"""Read options from TOML files."""

import io
import os
import tomllib
from collections.abc import Iterable, Iterator
from typing import Any

from img2shards.errors import OptionError
from img2shards.options.commands import COMMAND_OPTIONS, is_namesake
from img2shards.options.parsers import NOTHING
from img2shards.options.settings import OPTIONS, refuse_unknown
from img2shards.options.side_files import decode_blocks

_MOST_BYTES = 1 << 20


def _load(path: str) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise OptionError("It is over 1 MiB, which no file of options is. A list goes in --url_list.")
        text = "".join(decode_blocks([data], None)).removeprefix("\ufeff")
        return tomllib.loads(io.StringIO(text, newline=None).read())
    except OSError as error:
        raise OptionError(f"Cannot read it: {error.strerror}.") from None
    except UnicodeError:
        raise OptionError("Its encoding cannot be told. Save it as UTF-8.") from None
    except RecursionError:
        raise OptionError("Its values are nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        raise OptionError(
            f'It is not TOML: {error}. Write lines such as resize_mode = "no" and skip_reencode = true.'
        ) from None


def _named_values(document: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    names = [key.lstrip("-").replace("-", "_") for key in document]
    for name, value in zip(names, document.values(), strict=True):
        if names.count(name) > 1:
            raise OptionError(f"{name} is given twice. Remove one.")
        # TOML puts every later line into a table. One word, such as timeout, may also be meant for fsspec.
        for stray in (key for key in value if "_" in key and key in OPTIONS) if isinstance(value, dict) else ():
            raise OptionError(f"{stray} is within [{name}]. Options go before the first line in square brackets.")
        yield name, None if value in NOTHING else value


def read_config(paths: Iterable[str], command: str) -> dict[str, Any]:
    """A later file wins. What only a download takes is left out for other commands, so that one file serves a job."""
    groups, values = COMMAND_OPTIONS[command], {}
    for path in paths:
        try:
            named = dict(_named_values(_load(path)))
            is_downloads = not named.keys() <= groups.keys()
            for name, value in named.items():
                refuse_unknown([name], groups.keys() | OPTIONS.keys())
                (groups[name].declarations() if name in groups else OPTIONS)[name].parse(name, value)
                if name in groups and not (is_downloads and is_namesake(command, name)):
                    values[name] = value
        except OptionError as error:
            raise OptionError(f"--config {path}: {error}") from None
    return values
