"""A report from start to result: fill the template, page.html, with the findings, and save the page."""

import base64
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import jinja2

from img2shards.curate.report.contents import Contents
from img2shards.curate.report.findings import Findings
from img2shards.dataset.query.database import connect
from img2shards.dataset.saving import REPORT, output_file
from img2shards.dataset.splits import for_each_split
from img2shards.dataset.status import read_status
from img2shards.execution.engine import Observer
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.locks import reading
from img2shards.options.dataset import ReportOptions
from img2shards.options.job import RunOptions
from img2shards.reasons import REASONS
from img2shards.redaction import redact
from img2shards.storage import remote
from img2shards.storage.disk import storage_errors
from img2shards.version import __version__

_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_TEXT = 1000
_MOST_BARS = 100


@dataclass(frozen=True)
class ReportResult:
    """Where the page is, and what it could not show."""

    location: str
    problems: list[str]
    """A sentence for each shard or sample that could not be read."""


def _clean(text: str) -> str:
    """Every text from the set passes here, since older folders store the secrets of URLs."""
    return _UNPRINTABLE.sub("\ufffd", redact(text)[:_LONGEST_TEXT]) + "…" * (len(text) > _LONGEST_TEXT)


def _short(count: float) -> str:
    """A number that fits over a narrow bar."""
    for unit in ("", "k", "M"):
        if count < 999.5:
            return f"{count:.2g}{unit}" if count < 10 else f"{count:.0f}{unit}"
        count /= 1000
    return f"{count:.1f}G"


def _means(sizes: Mapping[str, int]) -> dict[str, int]:
    """The same, with so many shards to a bar that the bars fit."""
    names, counts, step = list(sizes), list(sizes.values()), max(1, -(-len(sizes) // _MOST_BARS))
    return {names[at]: sum(group := counts[at : at + step]) // len(group) for at in range(0, len(names), step)}


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("img2shards.curate.report", ""),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals.update(REASONS=REASONS, version=__version__)
_TEMPLATES.filters.update(
    number="{:,}".format,
    counted=lambda count, noun: f"{count:,} {noun}" + "s" * (count != 1),
    share=lambda part, whole: f"{part / whole if whole else 0:.1%}",
    base64=lambda data: base64.b64encode(data).decode(),
    clean=_clean,
    short=_short,
    means=_means,
)


def _location(folder: Folder, output: str | None) -> str:
    location = output or f"{folder.name if folder.root else folder.url}/"
    path = remote.local_path(location)
    is_folder = location.endswith("/") or (path is not None and Path(path).is_dir())
    return f"{location.rstrip('/')}/{REPORT}" if is_folder else location


def run_report(
    folder: Folder, options: ReportOptions, run: RunOptions, size_text: Callable[[float], str], observer: Observer
) -> ReportResult:
    with storage_errors(folder.name), ExitStack() as locks, connect(folder.options.work_dir) as database:
        # They are held until the page is saved, so that it cannot show what a takedown removes meanwhile.
        for_each_split(folder, lambda part: locks.enter_context(reading(part)))
        contents = Contents(database, for_each_split(folder, Inventory.open)[0], options, observer)
        found = Findings(contents)
        pictured: dict[str, object] = {
            "samples": found.samples(),
            "repeats": found.repeats(),
            "dropped": found.dropped(),
        }
        if found.measured:
            pictured |= {"measures": list(found.measures())} | found.judged(run)
        contents.read_pictures()
        # The page gets passed around, and the folder's last name says enough.
        name = folder.name.rstrip("/").rpartition("/")[2].strip(".") or "Shards"
        page = _TEMPLATES.get_template("page.html").render(
            pictured,
            found=found,
            contents=contents,
            status=read_status(folder),
            options=options,
            name=name,
            size_text=size_text,
        )
        with output_file(location := _location(folder, options.output), folder.options) as file:
            file.write(page.lstrip().encode())
    return ReportResult(remote.redact(location), sorted(set(contents.problems)))
