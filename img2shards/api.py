"""One function for each command. Each takes the command's options as keywords, and returns a result object.

They show progress as the commands do, unless `log_format="none"`. They need no `__main__` guard, and work inside a
running event loop. They raise UsageError for a request that cannot work, and TemporaryError when they stop for now (a
full disk, no network, a folder in use). After that, or a KeyboardInterrupt, the same call resumes.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

from img2shards.display.metrics import MetricsFile, wandb_log
from img2shards.display.preview import tell_preview
from img2shards.display.progress import Display
from img2shards.display.summary import tell_summary
from img2shards.display.terminal import counted, size_text
from img2shards.downloader.summary import Summary
from img2shards.errors import ListError
from img2shards.options.commands import COMMAND_OPTIONS, ConfigOptions, EstimateOptions, RetryOptions, VerifyOptions
from img2shards.options.config_file import read_config
from img2shards.options.dataset import IndexOptions, QueryOptions, ReportOptions, TakedownOptions
from img2shards.options.job import DownloadOptions, RunOptions, StorageOptions
from img2shards.options.measures import AnnotateOptions
from img2shards.options.reshard import ReshardOptions
from img2shards.options.settings import OPTIONS, POSITIONAL, REFETCH, Settings, pick, refuse_unknown, with_positional

# Each function imports its own machinery, so that --help and the other commands do not wait for it.
if TYPE_CHECKING:
    from img2shards.curate.annotate.run import AnnotateResult
    from img2shards.curate.report.page import ReportResult
    from img2shards.curate.reshard.run import ReshardResult
    from img2shards.curate.share import ShareResult
    from img2shards.curate.takedown import TakedownResult
    from img2shards.dataset.index import IndexResult
    from img2shards.dataset.query.run import QueryResult
    from img2shards.dataset.status import Status
    from img2shards.dataset.verify import VerifyResult
    from img2shards.downloader.estimate.result import Estimate
    from img2shards.downloader.retry import RepairResult
    from img2shards.folder.folder import Folder

F = TypeVar("F", bound=Callable[..., Any])
Location = str | os.PathLike[str]


def _keywords(command: str) -> list[str]:
    """--json says only how the command line prints the result."""
    return [name for name in COMMAND_OPTIONS[command] if name != "json"]


def _with_options(function: F, positional: Sequence[str] = ()) -> F:
    """Add `config=`, and put the command's options in the signature, where help() and notebooks look for them."""

    @wraps(function)
    def configured(*args: Any, config: Any = (), **options: Any) -> Any:
        stored = read_config(ConfigOptions(config).config, function.__name__)
        wanted = stored.keys() & (set(_keywords(function.__name__)) - set(positional[: len(args)]))
        return function(*args, **{name: stored[name] for name in wanted} | options)

    signature, groups, kind = inspect.signature(function), COMMAND_OPTIONS[function.__name__], inspect.Parameter
    parameters = [each for each in signature.parameters.values() if each.kind is kind.POSITIONAL_OR_KEYWORD]
    for name in dict.fromkeys((*positional, *_keywords(function.__name__))):
        how = kind.POSITIONAL_OR_KEYWORD if name in positional else kind.KEYWORD_ONLY
        parameters.append(kind(name, how, default=groups[name].declarations()[name].default))
    parameters.append(kind("config", kind.KEYWORD_ONLY, default=()))
    configured.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return cast(F, configured)


def _open(command: str, location: Location, options: Mapping[str, Any]) -> tuple["Folder", RunOptions]:
    refuse_unknown(options, _keywords(command))
    from img2shards.folder.folder import Folder

    run = pick(RunOptions, options)
    return Folder(location, pick(StorageOptions, options)), run


def _refetch_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in REFETCH}


def _summary_of(folder: "Folder", splits: Mapping[str | None, Summary]) -> Summary:
    from img2shards.dataset.splits import combined

    return combined(splits, output_folder=folder.name, exit_code=min(each.exit_code for each in splits.values()))


@partial(_with_options, positional=POSITIONAL)
def download(*args: Any, **options: Any) -> Summary:
    """Download a list of image URLs into shards, print a summary, and return it.

    It takes every option of `img2shards download` as a keyword, and img2dataset's also by position. It needs no
    `__main__` guard and works inside a running event loop. `log_format="none"` keeps it quiet.

    Dead links are no error. It raises UsageError for bad options, a bad list or a folder made from another list, and
    TemporaryError when it stops for now (a full disk, no network, a folder in use). After that, or a
    KeyboardInterrupt, the same call resumes.
    """
    return _download(Settings.of(with_positional(args, options)))


def _download(settings: Settings) -> Summary:
    log_format = settings.run.log_format
    from img2shards.downloader.download import run_download
    from img2shards.downloader.preview import preview

    if settings.download.dry_run:
        found = preview(settings, Display(log_format))
        tell_preview(found, log_format)
        return Summary(output_folder=settings.output.output_folder, shards=found.shards, rows=found.rows)
    metrics = MetricsFile(settings.download.metrics_file, settings.output.output_folder, settings.run)
    with metrics, wandb_log(settings) as log, Display(log_format, log, metrics.update) as display:
        summary = metrics.summary = run_download(settings, display)
    tell_summary(summary, log_format)
    return summary


@partial(_with_options, positional=POSITIONAL)
def estimate(*args: Any, **options: Any) -> "Estimate":
    """Fetch a random sample of a list, and say what `download` would bring with the same options. Nothing is kept."""
    refuse_unknown(options, _keywords("estimate"))
    chosen, values = pick(EstimateOptions, options), with_positional(args, options)
    settings = Settings.of({name: value for name, value in values.items() if name in OPTIONS})
    from img2shards.downloader.estimate.run import run_estimate

    with Display(settings.run.log_format) as display:
        return run_estimate(settings, chosen, display)


@_with_options
def resume(folder: Location, **options: Any) -> Summary:
    """Go on with a folder's download, with the options of its last run apart from those given here."""
    opened, _ = _open("resume", folder, options | {"rank": None})
    from img2shards.downloader.download import resumed_settings

    settings = resumed_settings(opened, {"output_folder": folder} | options)
    try:
        return _download(settings)
    except ListError as error:
        if options.get("url_list") is not None:
            raise
        raise ListError(f"{error} If the list has moved, or its URL has a secret, give it with --url_list.") from error


@_with_options
def retry(folder: Location, **options: Any) -> Summary:
    """Fetch a folder's failed rows again, into the same shards and under the same keys.

    By default it asks only for the rows that may work later, and `reasons` names others. It needs no list, and takes
    its settings from the folder. It prints a summary, and returns it.
    """
    reasons = frozenset(RetryOptions(options.get("reasons") or ("transient",)).reasons)
    opened, run = _open("retry", folder, options)
    from img2shards.dataset.splits import for_each_split
    from img2shards.downloader.retry import run_retry

    metrics = MetricsFile(pick(DownloadOptions, options).metrics_file, os.fspath(folder), run)
    with metrics, Display(run.log_format, on_progress=metrics.update) as display:
        values, url_list = _refetch_values(options), pick(RetryOptions, options).url_list
        parts, _ = for_each_split(opened, lambda part: run_retry(part, reasons, values, display, url_list))
        summary = metrics.summary = _summary_of(opened, parts)
    recovered, rewritten = counted(summary.recovered, "image"), counted(summary.shards_written, "shard")
    tell_summary(summary, run.log_format, f"Recovered {recovered}, and rewrote {rewritten}.")
    return summary


@overload
def verify(folder: Location, *, repair: Literal[False] = False, **options: Any) -> "VerifyResult": ...
@overload
def verify(folder: Location, *, repair: Literal[True], **options: Any) -> "RepairResult": ...
@_with_options
def verify(folder: Location, **options: Any) -> "VerifyResult | RepairResult":
    """Check every shard of a folder or a split set against its recorded sizes and hashes.

    With `repair=True` it also restores the damaged shards. Damage raises no error: look at the result's `ok`.
    """
    chosen, (opened, run) = pick(VerifyOptions, options), _open("verify", folder, options)
    from img2shards.dataset.splits import combined, for_each_split
    from img2shards.dataset.verify import run_verify

    with Display(run.log_format) as display:
        if not chosen.repair:
            return run_verify(opened, run, display, quick=chosen.quick)
        from img2shards.downloader.retry import run_repair

        parts, unbegun = for_each_split(
            opened, lambda part: run_repair(part, chosen, _refetch_values(options), display)
        )
    result = combined(parts)
    return replace(result, before=replace(result.before, unfinished=True)) if unbegun else result


@_with_options
def status(folder: Location, **options: Any) -> "Status":
    """Say how far a folder or a split set has got, and which command to run next.

    It reads no image and changes nothing, so it is safe during a run.
    """
    opened, _ = _open("status", folder, options)
    from img2shards.dataset.status import read_status

    return read_status(opened)


@_with_options
def report(folder: Location, **options: Any) -> "ReportResult":
    """Write one HTML page about a folder or a split set: its samples, classes, captions, failures and copies.

    The page is `report.html` in the folder, unless `output` names another place. `where` is a condition in SQL that
    narrows it to some of the samples.
    """
    chosen, (opened, run) = pick(ReportOptions, options), _open("report", folder, options)
    from img2shards.curate.report.page import run_report

    with Display(run.log_format) as display:
        return run_report(opened, chosen, run, size_text, display)


@_with_options
def query(folder: Location, sql: str, **options: Any) -> "QueryResult":
    """Run one SELECT, in DuckDB's dialect, on the metadata of a folder or a split set.

    The tables are `samples`, `failures` and, for a resharded set, `dropped`. The rows come back as an Arrow table,
    unless `output` names a CSV or parquet file for them.
    """
    (opened, _), chosen = _open("query", folder, options), pick(QueryOptions, options)
    from img2shards.dataset.query.run import answer

    return answer(opened, sql, chosen)


@_with_options
def annotate(folder: Location, **options: Any) -> "AnnotateResult":
    """Add columns to the samples of a folder or a split set, in one small file beside each shard.

    `step` is "measures", or a function or class of your own that turns samples into columns. The same call resumes.
    """
    (opened, run), chosen = _open("annotate", folder, options), pick(AnnotateOptions, options)
    from img2shards.curate.annotate.run import run_annotate
    from img2shards.dataset.splits import combined, split_folders

    with Display(run.log_format) as display:
        return combined(
            {name: run_annotate(each, chosen, run, display) for name, each in split_folders(opened).items()}
        )


@_with_options
def reshard(source: Location | Sequence[Location], destination: Location, **options: Any) -> "ReshardResult":
    """Write a new set of even shards: filtered, merged, split, shuffled, resized or in another format.

    `source` is one folder or a list of them, and is only read. The same call resumes.
    """
    chosen, (opened, run) = pick(ReshardOptions, options), _open("reshard", destination, options)
    from img2shards.curate.reshard.run import run_reshard

    sources = [source] if isinstance(source, str | os.PathLike) else source
    with Display(run.log_format) as display:
        return run_reshard([os.fspath(each) for each in sources], opened, chosen, run, display)


@_with_options
def index(folder: Location, **options: Any) -> "IndexResult":
    """Write the files that open_clip, wids, Hugging Face datasets and DALI look for, in a folder or a split set."""
    chosen, (opened, run) = pick(IndexOptions, options), _open("index", folder, options)
    from img2shards.dataset.index import run_index

    with Display(run.log_format) as display:
        return run_index(opened, chosen, run, display)


@_with_options
def takedown(folder: Location, file: Location, **options: Any) -> "TakedownResult":
    """Remove the pictures that a file names, and their copies, from a folder or a split set, in place.

    The file has keys, URLs or hashes, as for the `drop` of `reshard`. It may also be another set, whose takedowns are
    then repeated. The folder remembers the pictures, so that no later run stores them again. `dry_run=True` only says
    what would go. After an interruption, call it again.
    """
    (opened, run), chosen = _open("takedown", folder, options), pick(TakedownOptions, options)
    from img2shards.curate.takedown import run_takedown

    with Display(run.log_format) as display:
        return run_takedown(opened, os.fspath(file), chosen, run, display)


@_with_options
def share(folder: Location, destination: Location, **options: Any) -> "ShareResult":
    """Write a folder or a split set as lists of URLs, from which `rebuild` makes it again elsewhere.

    `destination` gets parquet files, the settings and a dataset card. It gets no pixels, EXIF, local paths, secrets of
    URLs, or rows that were taken down. An earlier share there is replaced.
    """
    (opened, run), (target, _) = _open("share", folder, options), _open("share", destination, options)
    from img2shards.curate.share import run_share

    with Display(run.log_format) as display:
        return run_share(opened, target, display)


@_with_options
def rebuild(source: Location, destination: Location, **options: Any) -> Summary:
    """Download a set that `share` wrote, with its keys, splits and labels. Print how much came back, and return that.

    A URL that now gives another picture is a failed row, with the reason `hash_mismatch`. Each split is an ordinary
    download, so the same call resumes, and `retry` asks again for the rows that may work later.
    """
    (shared, run), (target, _) = _open("rebuild", source, options), _open("rebuild", destination, options)
    from img2shards.downloader.rebuild import run_rebuild

    with Display(run.log_format) as display:
        summary = _summary_of(target, splits := run_rebuild(shared, target, options, display))
    counts = ", ".join(f"{name} has {each.saved:,} of {each.rows:,}" for name, each in splits.items() if name)
    opening = f"{summary.success_rate:.1%} of the set came back" + (f": {counts}." if counts else ".")
    tell_summary(summary, run.log_format, opening)
    return summary
