"""img2shards index"""

from typing import Any

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.terminal import out


@command("index", ["folder"], examples=("img2shards index cc3m", "img2shards index --dali cc3m"))
def index(folder: str, **options: Any) -> int:
    """Write the files that open_clip, wids, Hugging Face datasets and DALI look for.

    Those are sizes.json, shardindex.json, a dataset card unless the folder has a README.md, and .idx files.
    """
    for note in api.index(folder, **options).notes:
        out.line(note)
    return 0
