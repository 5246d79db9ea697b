"""Decide when a row goes on to its next fallback URL, and what is recorded if none serves it."""

from dataclasses import dataclass, replace

from img2shards.records import Failure, Outcome, Row, Sample

_FINAL = frozenset(
    {"opted_out", "robots_txt", "blocked_domain", "blocked_address", "blocked_by_host"}
    | {"filtered", "invalid_boxes", "decoder_crash", "decoder_hang"}
)
"""Somebody has refused the image, or it is there and we have no use for it. No mirror is asked after these."""


@dataclass(frozen=True, slots=True)
class _MirroredRow(Row):
    """A row whose own URL has been tried. `url` is the one to try now."""

    failure: Failure | None = None
    """The one to record, of those so far."""
    mismatched_url: str | None = None
    """The first that gave an image with another hash, under `keep_hash_mismatches`."""


def next_step(row: Row, outcome: Outcome) -> Row | Outcome:
    """The row with another URL to fetch, or else the outcome to record."""
    if isinstance(row, _MirroredRow):
        failure, mismatched = row.failure, row.mismatched_url
    elif row.fallback_urls:
        failure, mismatched = None, None
    else:
        return outcome
    rest = row.fallback_urls
    if isinstance(outcome, Sample):
        if not outcome.hash_mismatch or not (rest or mismatched):
            return replace(outcome, served_url=row.url) if isinstance(row, _MirroredRow) else outcome
        mismatched = mismatched or row.url
    else:
        failure = max(failure or outcome, outcome, key=_precedence)
        rest = () if outcome.reason in _FINAL else rest
    if not rest and mismatched:
        # Its image is fetched a second time, since holding every such image meanwhile would take unbounded memory.
        rest, mismatched = (mismatched,), None
    if rest:
        return _MirroredRow(row.index, rest[0], row.boxes, row.expected_hash, rest[1:], failure, mismatched)
    return failure or outcome


def _precedence(failure: Failure) -> tuple[bool, ...]:
    """A failure that may pass comes first, so that the row is tried again. Among equals the earliest stays."""
    return failure.unconfirmed, failure.transient, failure.reason in _FINAL
