"""Write a single file, such as the report, here or in an object store, whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from img2shards.errors import OptionError
from img2shards.folder.folder import Folder
from img2shards.folder.names import FOLDER_INDEXES, split_name
from img2shards.options.job import StorageOptions
from img2shards.storage import remote
from img2shards.storage.local import StagedFile, atomic_write

REPORT = "report.html"


@contextmanager
def output_file(location: str, options: StorageOptions) -> Iterator[Any]:
    (parent, _, name), local = location.rpartition("/"), remote.local_path(location)
    if name in FOLDER_INDEXES or (split_name(name) and not name.isdigit()):
        raise OptionError(f"--output {name} has the name of a shard's file or an index. Give another name.")
    try:
        if local is None:
            target = Folder(parent, options)
            target.prepare()
            with StagedFile(target.temporary("output")) as file:
                yield file
                file.finish()
                target.storage.publish(file.path, name)
            target.storage.flush()
        elif (path := Path(local)).exists() and not path.is_file():  # A pipe or a device must not be renamed over.
            with path.open("wb") as device:
                yield device
        else:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path.resolve()) as file:
                yield file
    except OSError as error:
        cause = error.strerror or error
        raise OptionError(f"Cannot write {remote.redact(location)}: {cause}. Choose a place with --output.") from error


def remove_page(folder: Folder) -> None:
    """Remove the report, unless the file is somebody else's."""
    if " · img2shards report</title>".encode() in (folder.storage.read(REPORT) or b""):
        folder.storage.remove([REPORT])
