"""img2shards report"""

from typing import Any

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.terminal import err, out


@command(
    "report", ["folder"], examples=("img2shards report cc3m", "img2shards report s3://bucket/cc3m --output cc3m.html")
)
def report(folder: str, **options: Any) -> int:
    """Write one HTML page that shows a folder's samples, failures and repeats.

    The page is self-contained, runs no script and requests nothing.
    """
    result = api.report(folder, **options)
    for problem in result.problems:
        err.line(problem)
    out.line(f"Wrote {result.location}. Open it in a browser.")
    return 0
