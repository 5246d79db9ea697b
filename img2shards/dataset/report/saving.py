"""Put the page in its place, whole or not at all."""

from pathlib import Path

from img2shards.errors import OptionError
from img2shards.storage import remote
from img2shards.storage.atomic import atomic_write
from img2shards.store.folder import Folder
from img2shards.store.names import FOLDER_INDEXES, split_name

_NAME = "report.html"
_TITLE_END = " · img2shards report</title>"


def _save_locally(data: bytes, path: Path) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device must not be renamed over.
        path.write_bytes(data)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(data)


def save_page(page: str, folder: Folder, output: str | None) -> str:
    """Gives the page's location, fit to show."""
    location = output or f"{folder.name if folder.root else folder.url}/"
    path = remote.local_path(location)
    if location.endswith("/") or (path is not None and Path(path).is_dir()):
        location = f"{location.rstrip('/')}/{_NAME}"
    parent, _, name = location.rpartition("/")
    if name in FOLDER_INDEXES or (split_name(name) and not name.isdigit()):
        raise OptionError(f"--output {name} has the name of a shard's file or an index. Give one that ends in .html.")
    shown, path = remote.redact(location), remote.local_path(location)
    try:
        if path is not None:
            _save_locally(page.encode(), Path(path))
        else:
            target = Folder(parent, folder.options)
            target.prepare()
            target.write(name, page.encode(), owner="report")
    except OSError as error:
        raise OptionError(f"Cannot write {shown}: {error.strerror or error}. Choose a place with --output.") from error
    return shown


def remove_page(folder: Folder) -> None:
    """Unless it is somebody else's report."""
    if _TITLE_END.encode() in (folder.storage.read(_NAME) or b""):
        folder.storage.remove([_NAME])
