"""img2shards resume"""

from typing import Any

from img2shards import api
from img2shards.cli.flags import command

EXAMPLES = (
    "img2shards resume cc3m",
    "img2shards resume cc3m --url_list moved/cc3m.tsv --processes_count 8",
    "img2shards resume s3://bucket/laion --rank 3",
)


@command("resume", ["folder"], examples=EXAMPLES)
def resume(folder: str, **options: Any) -> int:
    """Go on with a folder's download, with nothing retyped.

    The options are those of its last run, and the flags here override them. Secrets are never stored, so it names
    those that it needs.
    """
    return api.resume(folder, **options).exit_code
