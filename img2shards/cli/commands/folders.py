"""The commands that work on a set of shards: status, verify, report, query, index, takedown and share."""

import dataclasses
import json
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.summary import failure_lines
from img2shards.display.terminal import counted, duration_text, err, out, printable, size_text
from img2shards.options.commands import VerifyOptions
from img2shards.options.dataset import StatusOptions, TakedownOptions
from img2shards.options.job import RunOptions
from img2shards.options.settings import pick
from img2shards.redaction import redact

if TYPE_CHECKING:
    from img2shards.dataset.status import Status
    from img2shards.dataset.verify import VerifyResult
    from img2shards.downloader.retry import RepairResult

_MOST_NAMED = 20
_SHOWN_ROWS = 100
_WIDEST = 120


def _tell_status(status: "Status", *, remote: bool, has_storage_options: bool) -> None:
    state = "running" if status.running else "complete" if status.complete else "unfinished"
    total = "an as yet unknown number" if status.shards is None else f"{status.shards:,}"
    damaged = f", {status.shards_damaged:,} damaged" if status.shards_damaged else ""
    share = f" ({status.samples / status.rows:.1%})" if status.rows else ""
    size = "size not recorded" if status.bytes is None else size_text(status.bytes)
    # An object store has no locks, so only the runs that share our work folder can be seen.
    nobody = "none on this machine" if remote else "none"
    out.line(f"{status.folder}: {status.format}, {state}")
    out.line(f"Shards:   {status.shards_done:,} done of {total}, {status.shards_open:,} open{damaged}")
    committed = "" if status.complete else " in committed shards"
    samples = f"{status.samples:,} of {counted(status.rows, 'row')}{share}{committed}, {size}"
    out.line(f"Samples:  {samples if status.shards_done else 'no shard is committed yet'}")
    for name, split in status.splits.items():
        out.line(f"  {name}: {counted(split.samples, 'sample')} in {counted(split.shards_done, 'shard')}")
    if open_rows := status.open_samples + sum(status.open_reasons.values()):
        out.line(f"Open:     {status.open_samples:,} more of {counted(open_rows, 'row')}, which the next run commits")
    for run in status.runs or [nobody]:
        out.line(f"Running:  {run}")
    if live := status.progress:
        of = f" of {live.total_rows:,} ({live.rows / live.total_rows:.0%})" if live.total_rows else ""
        left = "" if live.seconds_left is None else f", {duration_text(live.seconds_left)} left"
        out.line(
            f"Progress: {live.rows:,}{of} rows, {live.saved:,} saved, {live.images_per_second:,.0f} images/s{left}"
        )
        if live.limited_by:
            out.line(f"Limit:    {live.limited_by}. {live.remedy}")
    reasons = Counter(status.reasons) + Counter(status.open_reasons)
    if status.rows or open_rows:
        out.line(f"Failures: {reasons.total():,}")
    for line in (*failure_lines(dict(reasons.most_common())), *status.repeats):
        out.line(line)
    out.line(f"Next: {status.advice}" + " Add your --storage_options." * has_storage_options)
    if status.next_command:
        out.line(f"  {status.next_command}")


@command(
    "status",
    ["folder"],
    examples=("img2shards status cc3m", "img2shards status --json s3://bucket/cc3m"),
)
def status(folder: str, **options: Any) -> int:
    """Show how far a folder has got, and what to type next.

    It reads no samples and changes nothing, so it is safe during a run.
    """
    as_json = StatusOptions(options.pop("json", False)).json
    found = api.status(folder, **options)
    if as_json:
        out.write(json.dumps(dataclasses.asdict(found)) + "\n")
    else:
        from img2shards.storage.remote import local_path

        _tell_status(found, remote=local_path(folder) is None, has_storage_options=bool(options.get("storage_options")))
    return 0


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more (--json lists them)" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _tell_faults(verdict: "VerifyResult") -> None:
    for stem, faults in verdict.damaged.items():
        out.line(f"Shard {stem} is damaged: {'; '.join(faults)}.")
    if verdict.missing:
        out.line(f"Missing: {counted(len(verdict.missing), 'shard')}: {_some(verdict.missing)}.")
    if verdict.unfinished:
        out.line("The download or reshard has not finished, so more shards are to come. Run its command again.")


def _tell_verdict(verdict: "VerifyResult") -> None:
    _tell_faults(verdict)
    sound = verdict.shards - len(verdict.damaged) - len(verdict.missing)
    out.line(f"Sound: {sound:,} of {counted(verdict.shards, 'shard')}, with {counted(verdict.samples, 'sample')}.")
    if verdict.unchecked:
        out.line(
            f"img2dataset records no sizes, so --quick saw only that {verdict.unchecked:,} of them have their files."
        )
    if verdict.advice:
        out.line(f"Next: {verdict.advice}")


def _tell_repair(repair: "RepairResult") -> None:
    _tell_faults(repair.before)
    if repair.before.ok:
        out.line(f"Nothing to repair in {counted(repair.before.shards, 'shard')}.")
    if repair.repaired:
        out.line(f"Repaired {counted(len(repair.repaired), 'shard')}: {_some(repair.repaired)}.")
    if repair.lost:
        named = _some([f"{key} ({reason})" for key, reason in repair.lost])
        out.line(f"Could not restore {counted(len(repair.lost), 'sample')}, now recorded as failed: {named}.")
    if repair.short:
        named = _some([f"{stem} ({count:,})" for stem, count in repair.short.items()])
        out.line(f"Could not restore every sample. These shards have fewer than before: {named}.")
    if repair.altered:
        out.line(
            f"The server now sends another image for {counted(len(repair.altered), 'sample')}: {_some(repair.altered)}."
        )
    if repair.rowless:
        out.line(
            f"Could not restore {counted(len(repair.rowless), 'shard')}, whose rows are lost: {_some(repair.rowless)}. "
            "Pass the list with --url_list."
        )


@command(
    "verify",
    ["folder"],
    examples=("img2shards verify cc3m", "img2shards verify --quick --json cc3m", "img2shards verify --repair cc3m"),
)
def verify(folder: str, **options: Any) -> int:
    """Check every shard against its marker, and find missing ones.

    It exits 1 on damage, and reads img2dataset's folders too. The network flags are for --repair.
    """
    chosen, run = pick(VerifyOptions, options), pick(RunOptions, options)
    options.pop("json", None)
    result: Any = api.verify(folder, **options)
    if chosen.json:
        out.write(json.dumps({"ok": result.ok} | dataclasses.asdict(result)) + "\n")
    else:
        if run.world_size > 1:
            out.line(f"Only the shards of rank {run.rank} of {run.world_size} were checked.")
        (_tell_repair if chosen.repair else _tell_verdict)(result)
    return 0 if result.ok else 1


@command(
    "report",
    ["folder"],
    examples=("img2shards report cc3m", 'img2shards report cc3m --where "original_width < 200" --output small.html'),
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


def _text(cell: object) -> str:
    text = "NULL" if cell is None else printable(str(cell)).replace("\n", "\\n")
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."


@command(
    "query",
    ["folder", "sql"],
    examples=(
        'img2shards query cc3m "SELECT count(*), median(original_width) FROM samples"',
        'img2shards query cc3m "DESCRIBE samples"',
        'img2shards query cc3m "SELECT host, reason, count(*) AS n FROM failures GROUP BY ALL ORDER BY n DESC"',
        'img2shards query cc3m "SELECT key, url FROM samples WHERE sharpness < 10" --output blurred.csv',
    ),
)
def query(folder: str, sql: str, **options: Any) -> int:
    """Run SQL on a folder's metadata, and print a table or write CSV or parquet.

    The tables are samples, failures and, for a resharded set, dropped. The dialect is DuckDB's.
    """
    from img2shards.dataset.query.run import cells_of

    result = api.query(folder, sql, **({} if options.get("output") else {"max_rows": _SHOWN_ROWS}) | options)
    for note in result.notes:
        err.line(note)
    if options.get("output"):
        err.line(f"Wrote {counted(result.rows, 'row')}.")
        return 0
    columns = []
    for name, cells in zip(result.table.column_names, map(cells_of, result.table.columns), strict=True):
        texts = list(map(_text, [name, *cells]))
        align = str.ljust if any(isinstance(cell, str) for cell in cells) else str.rjust
        width = max(map(len, texts))
        columns.append([align(text, width) for text in texts])
    for row in zip(*columns, strict=True):
        out.line("  ".join(row).rstrip())
    if result.rows > len(result.table):
        err.line(f"These are {len(result.table):,} of {result.rows:,} rows. For more, give --max_rows or --output.")
    return 0


@command("index", ["folder"], examples=("img2shards index cc3m", "img2shards index --dali cc3m"))
def index(folder: str, **options: Any) -> int:
    """Write the files that open_clip, wids, Hugging Face datasets and DALI look for.

    Those are sizes.json, shardindex.json, a dataset card unless the folder has a README.md, and .idx files.
    """
    for note in api.index(folder, **options).notes:
        out.line(note)
    return 0


@command(
    "share",
    ["folder", "destination"],
    examples=("img2shards share clean clean-shared", "img2shards share clean hf://datasets/me/birds"),
)
def share(folder: str, destination: str, **options: Any) -> int:
    """Write a set as lists of URLs, without its images, for others to rebuild.

    It writes parquet files, the settings and a dataset card, and no pixels, EXIF, local paths or secrets.
    """
    result = api.share(folder, destination, **options)
    for note in result.notes:
        err.line(note)
    out.line(f"Wrote {counted(result.rows, 'row')} to {result.destination}. Columns: {', '.join(result.columns)}.")
    out.line(f"Next: anyone can make the set again with: img2shards rebuild {shlex.quote(result.destination)} FOLDER")
    return 0


@command(
    "takedown",
    ["folder", "file"],
    examples=("img2shards takedown clean urls.txt --dry_run", "img2shards takedown raw clean/"),
)
def takedown(folder: str, file: str, **options: Any) -> int:
    """Remove the pictures that a file names, and their copies, in place and for good.

    The file has keys, URLs or hashes, as for reshard --drop. In its place, name another set to repeat that set's
    takedowns. If the command is stopped, run it again.
    """
    result, is_dry = api.takedown(folder, file, **options), pick(TakedownOptions, options).dry_run
    count, copies = len(result.samples), result.samples["named"].to_pylist().count(False)
    for row in result.samples.slice(0, _SHOWN_ROWS).to_pylist():
        out.line(f"{row['folder']}  {row['key']}  {'named' if row['named'] else 'copy '}  {_text(row['url'])}")
    if count > _SHOWN_ROWS:
        out.line(f"... and {count - _SHOWN_ROWS:,} more.")
    what = f"{counted(count, 'sample')} ({count - copies:,} named, {copies:,} as copies)"
    done = f"Took down {what}, and rewrote {counted(result.shards_written, 'shard')}."
    out.line(f"Would take down {what}. Nothing was changed." if is_dry else done)
    if result.unmatched:
        err.line(
            f"{counted(result.unmatched, 'line')} of the file matched no sample, or one that was taken down before. "
            "A takedown remembers URLs and hashes all the same, but knows the copies only of pictures that it has seen."
        )
    for source in result.sources:
        out.line(f"The source {source} still holds some of these pictures.")
        if not is_dry:  # The file's keys may name other samples there.
            out.line("Next: " + shlex.join(["img2shards", "takedown", source, redact(folder).rstrip("/") + "/"]))
    for note in result.notes:
        err.line(note)
    return 0
