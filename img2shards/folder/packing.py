"""Keep `_img2shards/` as one file while a finished folder of images is at rest.

torchvision's ImageFolder takes every subfolder for a class, hidden or not, and fails on one that has no image.
"""

import re
import zipfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from img2shards.errors import DamageError
from img2shards.folder.folder import Folder
from img2shards.folder.names import ADOPTED, IMAGE_METADATA, JOB, PACKED, PRIVATE, SIZES
from img2shards.storage import disk
from img2shards.storage.local import StagedFile


@lru_cache(maxsize=1)
def _members(path: Path, version: tuple[int, int]) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise DamageError(
            f"{path} is damaged. Restore it, or delete it and run the download command again, which takes the shards "
            "over."
        ) from error


def _packed_files(folder: Folder) -> dict[str, bytes]:
    if folder.root is not None:
        with suppress(FileNotFoundError):
            status = (folder.root / PACKED).stat()
            return _members(folder.root / PACKED, (status.st_ino, status.st_ctime_ns))
    return {}


def read_private(folder: Folder, name: str) -> bytes | None:
    """Read a file of `_img2shards/`, packed or not."""
    data = folder.storage.read(name)
    if data is None and folder.root is not None:
        # A run may unpack it between the two looks.
        return _packed_files(folder).get(name) or folder.storage.read(name)
    return data


def unpack(folder: Folder) -> None:
    """The caller holds a run's lock and the job's."""
    if files := _packed_files(folder):
        for name, data in files.items():
            if _is_packed_name(name) and not folder.storage.exists(name):
                folder.write(name, data)
        folder.storage.remove([PACKED])


def _is_packed_name(name: str) -> bool:
    return bool(re.fullmatch(rf"{PRIVATE}/([\w-]+\.(log|json)|rests)|{ADOPTED}/\w+\.json", name))


def should_pack(folder: Folder) -> bool:
    """sizes.json is there only while every shard is committed, and in the files format it names folders."""
    if folder.root is not None and not folder.spooled():
        if folder.storage.exists(IMAGE_METADATA) and b'"imagefolder"' in (folder.storage.read(JOB) or b""):
            return True
        with suppress(FileNotFoundError), (folder.root / SIZES).open("rb") as file:
            return bool(re.match(rb'\{\s*"\d+"', file.read(64)))
    return False


def pack(folder: Folder) -> None:
    """The caller has the folder alone. Anything unknown stays where it is, and so does the subfolder around it."""
    assert folder.root is not None
    names = [f"{parent}/{name}" for parent in (PRIVATE, ADOPTED) for name in sorted(folder.storage.list(parent))]
    if JOB not in names or folder.storage.exists(PACKED):
        return
    names = list(filter(_is_packed_name, names))
    with StagedFile(folder.temporary("folder")) as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name in names:
                archive.writestr(zipfile.ZipInfo(name), (folder.root / name).read_bytes())
        file.finish()
        folder.storage.publish(file.path, PACKED)
    folder.storage.remove(names)
    folder.sweep()
    for path in folder.work.iterdir():
        if path != folder.locks:
            with suppress(OSError):
                path.rmdir()
    # Last, since a run that is starting gets in once the folder's lock file is gone. Then these folders stay.
    for path in sorted(folder.locks.iterdir(), key=lambda path: path.name == "folder.lock"):
        disk.remove(path)
    folder.locks.rmdir()
    folder.work.rmdir()
