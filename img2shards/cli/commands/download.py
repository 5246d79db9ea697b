"""img2shards download"""

from typing import Any

import click

from img2shards import api
from img2shards.cli.flags import command

EXAMPLES = (
    "img2shards urls.txt --output_folder images",
    "img2shards cc3m.tsv --output_folder cc3m --image_size 512 --resize_mode keep_ratio",
    "img2shards metadata/ --url_col URL --caption_col TEXT --output_folder s3://bucket/laion",
    "img2shards list.csv --dry_run",
)


@command("download", [click.Argument(["words"], nargs=-1, metavar="[LIST]")], examples=EXAMPLES)
def download(words: tuple[str, ...], **options: Any) -> int:
    """Download a list of image URLs into shards. The same command resumes.

    Flags take _ or -. Each can also come from a variable, such as IMG2SHARDS_IMAGE_SIZE.
    """
    context = click.get_current_context()
    if words and context.get_parameter_source("url_list") is click.core.ParameterSource.ENVIRONMENT:
        del options["url_list"]
    return api.download(*words, **options).exit_code
