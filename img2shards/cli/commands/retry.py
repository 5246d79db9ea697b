"""img2shards retry"""

from typing import Any

from img2shards import api
from img2shards.cli.flags import command


@command(
    "retry",
    ["folder"],
    examples=("img2shards retry cc3m", "img2shards retry cc3m --reasons timeout,http_403 --timeout 60"),
)
def retry(folder: str, **options: Any) -> int:
    """Fetch failed rows again, into the same shards under the same keys.

    It needs no list. Settings come from the folder, and the flags here override those of its last download.
    """
    return api.retry(folder, **options).exit_code
