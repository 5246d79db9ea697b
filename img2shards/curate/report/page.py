"""Fill the template, page.html, with the findings."""

import base64
import re
from collections.abc import Callable

import jinja2

from img2shards.curate.report.counts import RATIO_LABELS, SIDE_LABELS
from img2shards.curate.report.findings import Findings
from img2shards.reasons import REASONS
from img2shards.version import __version__

_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_TEXT = 1000
_MOST_BARS = 100

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("img2shards.curate.report", ""),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals.update(REASONS=REASONS, SIDE_LABELS=SIDE_LABELS, RATIO_LABELS=RATIO_LABELS, version=__version__)
_TEMPLATES.filters.update(
    number="{:,}".format,
    share=lambda part, whole: f"{part / whole if whole else 0:.1%}",
    base64=lambda data: base64.b64encode(data).decode(),
    clean=lambda text: _UNPRINTABLE.sub("\ufffd", text[:_LONGEST_TEXT]) + "…" * (len(text) > _LONGEST_TEXT),
)


def render(findings: Findings, size_text: Callable[[float], str]) -> str:
    stems, sizes = list(findings.shard_sizes), list(findings.shard_sizes.values())
    step = max(1, -(-len(stems) // _MOST_BARS))
    bars = {stems[at]: sum(group := sizes[at : at + step]) // len(group) for at in range(0, len(stems), step)}
    # The page gets passed around, and the folder's last name says enough.
    name = findings.status.folder.rstrip("/").rpartition("/")[2].strip(".") or "Shards"
    template = _TEMPLATES.get_template("page.html")
    return template.render(
        vars(findings), name=name, size_text=size_text, shard_bars=bars, shards_per_bar=step
    ).lstrip()
