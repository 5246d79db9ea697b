"""Put the page in its place, whole or not at all."""

from pathlib import Path

from img2shards.dataset.saving import output_file
from img2shards.folder.folder import Folder
from img2shards.storage import remote

_NAME = "report.html"
_TITLE_END = " · img2shards report</title>"


def save_page(page: str, folder: Folder, output: str | None) -> str:
    """Gives the page's location, fit to show."""
    location = output or f"{folder.name if folder.root else folder.url}/"
    path = remote.local_path(location)
    if location.endswith("/") or (path is not None and Path(path).is_dir()):
        location = f"{location.rstrip('/')}/{_NAME}"
    with output_file(location, folder.options) as file:
        file.write(page.encode())
    return remote.redact(location)


def remove_page(folder: Folder) -> None:
    """Unless it is somebody else's report."""
    if _TITLE_END.encode() in (folder.storage.read(_NAME) or b""):
        folder.storage.remove([_NAME])
