"""img2shards download"""

from typing import Any

import click

from img2shards import api
from img2shards.cli.flags import command
from img2shards.machine import keep_arrow_small
from img2shards.options.settings import GROUPS, Settings, with_positional

EXAMPLES = (
    "img2shards urls.txt --output_folder images",
    "img2shards cc3m.tsv --output_folder cc3m --image_size 512 --resize_mode keep_ratio",
    "img2shards metadata/ --url_col URL --caption_col TEXT --output_folder s3://bucket/laion",
    "img2shards list.csv --dry_run",
)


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
    settings = Settings.of(values := with_positional(words, options))
    if settings.run.distributor == "multiprocessing" and not settings.download.enable_wandb:
        keep_arrow_small()
    return api.download(**values).exit_code
