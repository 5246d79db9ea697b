"""img2shards download"""

import dataclasses
from typing import Any

import click

from img2shards.cli.flags import command
from img2shards.cli.output.terminal import counted, err, out
from img2shards.machine import keep_arrow_small
from img2shards.options.settings import GROUPS, Settings, with_positional
from img2shards.records import PROBLEM
from img2shards.run.summary import Summary

EXAMPLES = (
    "img2shards urls.txt --output_folder images",
    "img2shards cc3m.tsv --output_folder cc3m --image_size 512 --resize_mode keep_ratio",
    "img2shards metadata/ --url_col URL --caption_col TEXT --output_folder s3://bucket/laion",
    "img2shards list.csv --dry_run",
)
_VALUE_WIDTH = 100


def _tell_preview(settings: Settings) -> Summary:
    from img2shards.cli.output.progress import Display
    from img2shards.run.preview import preview

    found = preview(settings, Display(settings.run.log_format).notice)
    if settings.run.log_format == "json":
        err.record("dry_run", **dataclasses.asdict(found))
    elif settings.run.log_format == "text":
        for line in (found.description, *found.notices, f"Columns: {', '.join(found.columns)}"):
            out.line(line)
        for number, row in enumerate(found.first_rows, 1):
            out.line(f"Row {number}:")
            for name, value in row.items():
                text = " ".join(str(value).splitlines())
                if name != PROBLEM or value is not None:
                    out.line(f"  {name.lstrip('_')}: {text[:_VALUE_WIDTH]}{'...' * (len(text) > _VALUE_WIDTH)}")
        about = "" if found.exact else "About "
        out.line(
            f"{about}{counted(found.rows, 'row')} would make {counted(found.shards, 'shard')}. Nothing was fetched."
        )
    return Summary(output_folder=settings.output.output_folder, shards=found.shards, rows=found.rows)


def download_and_tell(settings: Settings) -> Summary:
    if settings.download.dry_run:
        return _tell_preview(settings)
    from img2shards.cli.output.progress import Display
    from img2shards.cli.output.summary import tell_summary
    from img2shards.cli.output.wandb_log import wandb_log
    from img2shards.run.download import run_download

    with wandb_log(settings) as log, Display(settings.run.log_format, log) as display:
        summary = run_download(settings, display)
    tell_summary(summary, settings.run.log_format)
    return summary


@command(
    "download", GROUPS.values(), arguments=[click.Argument(["words"], nargs=-1, metavar="[LIST]")], examples=EXAMPLES
)
def download(words: tuple[str, ...], **options: Any) -> int:
    """Download a list of image URLs into shards. The same command resumes.

    Flags take _ or -. Each can also come from a variable, such as IMG2SHARDS_IMAGE_SIZE.
    """
    context = click.get_current_context()
    if words and context.get_parameter_source("url_list") is click.core.ParameterSource.ENVIRONMENT:
        del options["url_list"]
    settings = Settings.of(with_positional(words, options))
    if settings.download.distributor == "multiprocessing" and not settings.download.enable_wandb:
        keep_arrow_small()
    return download_and_tell(settings).exit_code
