"""img2shards report"""

from typing import Any

import click

from img2shards.cli.flags import command
from img2shards.display.terminal import err, out, size_text
from img2shards.machine import keep_arrow_small
from img2shards.options.dataset import ReportOptions
from img2shards.options.job import StorageOptions
from img2shards.options.settings import pick


@command(
    "report",
    (ReportOptions, StorageOptions),
    arguments=[click.Argument(["folder"])],
    examples=("img2shards report cc3m", "img2shards report s3://bucket/cc3m --output cc3m.html"),
)
def report(folder: str, **options: Any) -> int:
    """Write one HTML page that shows a folder's samples, failures and repeats.

    The page is self-contained, runs no script and requests nothing.
    """
    chosen, storage = pick(ReportOptions, options), pick(StorageOptions, options)
    keep_arrow_small()
    from img2shards.dataset.report.findings import gather
    from img2shards.dataset.report.page import render
    from img2shards.dataset.report.saving import save_page
    from img2shards.display.progress import counting
    from img2shards.storage.disk import storage_errors
    from img2shards.store.folder import Folder
    from img2shards.store.inventory import Inventory

    place = Folder(folder, storage)
    with storage_errors(place.name), counting("Reading") as show:
        findings = gather(Inventory.open(place), chosen, show)
    for problem in findings.problems:
        err.line(problem)
    out.line(f"Wrote {save_page(render(findings, size_text), place, chosen.output)}. Open it in a browser.")
    return 0
