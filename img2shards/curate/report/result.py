"""A report from start to result."""

from collections.abc import Callable
from dataclasses import dataclass

from img2shards.curate.report.findings import gather
from img2shards.curate.report.page import render
from img2shards.curate.report.saving import save_page
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.options.dataset import ReportOptions
from img2shards.storage.disk import storage_errors


@dataclass(frozen=True)
class ReportResult:
    """Where the page is, and what it could not show."""

    location: str
    problems: list[str]
    """A sentence for each shard or sample that could not be read."""


def run_report(
    folder: Folder, options: ReportOptions, size_text: Callable[[float], str], on_progress: Callable[[int, int], None]
) -> ReportResult:
    with storage_errors(folder.name):
        findings = gather(Inventory.open(folder), options, on_progress)
    return ReportResult(save_page(render(findings, size_text), folder, options.output), list(findings.problems))
