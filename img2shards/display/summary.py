"""The closing summary: what was saved and where, why rows failed, and what to do next."""

import dataclasses
import shlex
from collections.abc import Iterator, Mapping

from img2shards.display.terminal import counted, duration_text, err, out, size_text
from img2shards.downloader.summary import Summary
from img2shards.reasons import REASONS, TRANSIENT

_DOMINANT_SHARE = 0.4


def failure_lines(reasons: Mapping[str, int]) -> Iterator[str]:
    width, name_width = len(f"{max(reasons.values(), default=0):,}"), max(map(len, reasons), default=0)
    for name, count in reasons.items():
        yield f"  {count:>{width},}  {name:<{name_width}}  {REASONS[name].meaning}"


def _advice(summary: Summary) -> Iterator[str]:
    folder = shlex.quote(summary.output_folder)
    if summary.exit_code == 3:
        yield "No image was saved." if summary.saved == 0 else "That is below --min_success_rate."
    for name, count in summary.reasons.items():
        if count >= _DOMINANT_SHARE * summary.failed and REASONS[name].remedy:
            yield f"For {name}: {REASONS[name].remedy}"
    if summary.rows and not summary.saved and all(REASONS[name].unanswered for name in summary.reasons):
        yield "No server replied. Check the network, then run the same command again: it fetches these rows anew."
    elif transient := sum(count for name, count in summary.reasons.items() if name in TRANSIENT):
        yield f"Next: {counted(transient, 'row')} may work later. To ask again: img2shards retry {folder}"
    if not summary.complete:
        yield f"Next: other shards of the folder are unfinished. See: img2shards status {folder}"
    elif summary.saved and summary.bytes:
        yield f"Next: look at the result with: img2shards report {folder}"


def tell_summary(summary: Summary, log_format: str, opening: str = "") -> None:
    if log_format == "json":
        err.record("summary", **dataclasses.asdict(summary))
    if log_format != "text":
        return
    if opening:
        out.line(opening)
    out.line(
        f"Saved {summary.saved:,} of {counted(summary.rows, 'row')} ({summary.success_rate:.1%}) in "
        f"{summary.output_folder}: {counted(summary.shards, 'shard')}, {size_text(summary.bytes)}."
    )
    if summary.reused or summary.not_reused:
        unfit = f" {summary.not_reused:,} more are there, but blocked, filtered, damaged or made with other settings."
        out.line(f"This run reused {counted(summary.reused, 'image')}.{unfit * bool(summary.not_reused)}")
    if summary.fetched_rows:
        out.line(
            f"This run fetched {counted(summary.fetched_rows, 'row')} in {duration_text(summary.seconds)}, "
            f"{summary.fetched_images / summary.seconds:,.0f} images/s."
        )
        if summary.limited_by:
            out.line(f"It was limited by {summary.limited_by}. {summary.remedy}")
    elif not summary.shards_written:
        out.line("There was nothing to fetch.")
    if summary.reasons:
        out.line(f"{counted(summary.failed, 'row')} failed:")
    for line in (*failure_lines(summary.reasons), *summary.repeats, *_advice(summary)):
        out.line(line)
