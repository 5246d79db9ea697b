"""img2shards index"""

from typing import Any

import click

from img2shards.cli.flags import command
from img2shards.display.terminal import out
from img2shards.machine import keep_arrow_small
from img2shards.options.dataset import IndexOptions
from img2shards.options.job import StorageOptions
from img2shards.options.settings import pick


@command(
    "index",
    (IndexOptions, StorageOptions),
    arguments=[click.Argument(["folder"])],
    examples=("img2shards index cc3m", "img2shards index --dali cc3m"),
)
def index(folder: str, **options: Any) -> int:
    """Write the files that open_clip, wids, Hugging Face datasets and DALI look for.

    Those are sizes.json, shardindex.json, a dataset card unless the folder has a README.md, and .idx files.
    """
    chosen, storage = pick(IndexOptions, options), pick(StorageOptions, options)
    keep_arrow_small()
    from img2shards.dataset.index import write_indexes
    from img2shards.display.progress import counting
    from img2shards.storage.disk import storage_errors
    from img2shards.store.folder import Folder

    place = Folder(folder, storage)
    with storage_errors(place.name), counting("Indexing") as show:
        for outcome in write_indexes(place, chosen, show):
            out.line(outcome)
    return 0
