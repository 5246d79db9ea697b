"""img2shards download"""

from typing import Any

import click

from img2shards import api
from img2shards.cli.flags import command, with_words

EXAMPLES = (
    "img2shards urls.txt --output_folder images",
    "img2shards cc3m.tsv --image_size 512 --resize_mode keep_ratio",
    "img2shards metadata/ --caption_col TEXT --output_folder s3://bucket/laion",
)


@command("download", [click.Argument(["words"], nargs=-1, metavar="[LIST]")], examples=EXAMPLES)
def download(words: tuple[str, ...], **options: Any) -> int:
    """Download a list of image URLs into shards. The same command resumes."""
    return api.download(**with_words(words, options)).exit_code
