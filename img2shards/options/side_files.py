"""Read a file of values, one a line, that an option names."""

import os
import stat
from collections.abc import Collection, Iterator

from img2shards.errors import OptionError
from img2shards.saved_text import decode_blocks, lone_cell


def read_values(flag: str, path: str, headers: Collection[str]) -> Iterator[tuple[int, str]]:
    """Each value with its line number. Comments, empty cells, and a first value among `headers` are left out."""
    place = os.path.expanduser(path)
    try:
        # Behind /dev/stdin there may be a regular file, but not in a worker.
        if not stat.S_ISREG(os.stat(place).st_mode) or place.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/")):
            raise OptionError(
                f"--{flag} {path} is not a regular file, and every worker must read it, as must retry. "
                "Save the values to a file."
            )
        with open(place, "rb") as file:
            lines = "".join(decode_blocks([file.read()], None)).splitlines()
    except OSError as error:
        raise OptionError(f"Cannot read --{flag} {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise OptionError(f"Cannot read --{flag} {path}: {error}. Save it as UTF-8.") from error
    for number, line in enumerate(lines, 1):
        if value := lone_cell(line).partition("#")[0].rstrip(" \t,;"):
            if value.lower() not in headers:
                yield number, lone_cell(value)
            headers = ()
