"""Which options each command takes, and those of estimate, retry, verify and demo."""

from collections.abc import Container
from dataclasses import dataclass

from img2shards.options.dataset import IndexOptions, QueryOptions, ReportOptions, StatusOptions, TakedownOptions
from img2shards.options.declare import Group, option
from img2shards.options.job import DownloadOptions, OutputOptions, RunOptions, StorageOptions
from img2shards.options.measures import AnnotateOptions
from img2shards.options.parsers import BOOLEAN, PATH, TEXTS, Kind, integer
from img2shards.options.reshard import NAMESAKES, ReshardOptions
from img2shards.options.settings import GROUPS, REFETCH, REMEMBERED
from img2shards.reasons import REASONS, TRANSIENT


def _reasons(value: object) -> tuple[str, ...]:
    groups = {"transient": TRANSIENT, "all": REASONS.keys()}
    names = TEXTS.parse(value)
    if not names or not set(names) <= groups.keys() | REASONS.keys():
        raise ValueError("transient, all, or some of " + ", ".join(REASONS))
    return tuple(sorted({reason for name in names for reason in groups.get(name, (name,))}))


@dataclass(frozen=True)
class EstimateOptions(Group):
    title = "The sample"

    sample_size: int | None = option(
        None,
        integer(1, 1_000_000),
        "How many rows to fetch. By default 1,000, and up to about 5% of the list if that is too quick to time.",
    )
    seed: int = option(0, integer(0), "Another seed draws other rows.")
    json: bool = option(False, BOOLEAN, "Print the estimate as one JSON object.")


@dataclass(frozen=True)
class RetryOptions(Group):
    title = "What to retry"

    reasons: tuple[str, ...] = option(
        ("transient",),
        Kind("LIST", _reasons),
        "The reasons whose rows are fetched again: names, transient or all.",
        once=True,
    )
    url_list: str | None = option(
        None, PATH, "The list, if it has moved or is signed anew. Needed only for URLs with a password or a signature."
    )


@dataclass(frozen=True)
class VerifyOptions(Group):
    title = "Checking"

    quick: bool = option(False, BOOLEAN, "Check sizes only.")
    json: bool = option(False, BOOLEAN, "Print the result as one JSON object.")
    repair: bool = option(False, BOOLEAN, "Keep every sound sample of a damaged shard, and fetch or reshard the rest.")
    url_list: str | None = option(
        None, PATH, "For repair: the list, if it has moved. Needed for a lost parquet file, or URLs with secrets."
    )


@dataclass(frozen=True)
class DemoOptions(Group):
    title = "The demo"

    output_folder: str = option("demo-shards", PATH, "Where the shards go. Those of an earlier demo are replaced.")
    images: int = option(300, integer(1, 100_000), "How many images to generate.")
    serve: str | None = option(
        None, PATH, "Download nothing: write the demo's list to this new file, and serve its URLs until Ctrl-C."
    )


@dataclass(frozen=True)
class ConfigOptions(Group):
    title = "Options in a file"

    config: tuple[str, ...] = option(
        (),
        Kind("PATH", lambda paths: tuple(map(PATH.parse, paths if isinstance(paths, list | tuple) else [paths]))),
        "A TOML file of any options, which flags override. May be repeated, and the later file wins.",
        "A TOML file of options. Flags override it.",
        repeatable=True,
    )


def _of(*groups: type[Group], only: Container[str] | None = None) -> dict[str, type[Group]]:
    return {name: group for group in groups for name in group.declarations() if only is None or name in only}


_ENGINE = _of(RunOptions, only=RunOptions.declarations().keys() - {"max_shard_retry"})
_REFETCH = _of(*GROUPS.values(), only=REFETCH)

COMMAND_OPTIONS = {
    "download": _of(*GROUPS.values()),
    "estimate": _of(EstimateOptions, *GROUPS.values()),
    "resume": _of(*GROUPS.values(), only=(*REMEMBERED, "url_list", "rank", "log_format")),
    "retry": _of(RetryOptions) | _REFETCH | _of(DownloadOptions, only={"metrics_file"}),
    "verify": _of(VerifyOptions) | _REFETCH,
    "status": _of(StatusOptions, StorageOptions),
    "report": _of(ReportOptions) | _of(RunOptions, only={"processes_count", "log_format"}) | _of(StorageOptions),
    "query": _of(QueryOptions, StorageOptions),
    "takedown": _of(TakedownOptions) | _of(RunOptions, only={"processes_count", "log_format"}) | _of(StorageOptions),
    "share": _of(RunOptions, only={"log_format"}) | _of(StorageOptions),
    "rebuild": _of(OutputOptions, DownloadOptions, only={"output_format", "reuse"}) | _REFETCH,
    "annotate": _of(AnnotateOptions) | _ENGINE | _of(StorageOptions),
    "reshard": _of(ReshardOptions) | _ENGINE | _of(StorageOptions),
    "index": _of(IndexOptions) | _ENGINE | _of(StorageOptions),
    "demo": _of(DemoOptions),
    "completion": {},
}
"""Each command's options, with the group that declares each. They are its flags and its function's keywords."""


def is_namesake(command: str, name: str) -> bool:
    """Whether an option only shares its name with another command's, which would mean something else to this one."""
    return name in {"reshard": NAMESAKES, "query": ("output", "max_rows"), "report": ("where",)}.get(command, ())
