"""The commands that fetch: download, resume, retry and rebuild."""

from typing import Any

import click

from img2shards import api
from img2shards.cli.flags import command, with_words

EXAMPLES = (
    "img2shards urls.txt --output_folder images",
    "img2shards metadata/ --image_size 512 --output_folder s3://bucket/laion",
)


@command("download", [click.Argument(["words"], nargs=-1, metavar="[LIST]")], examples=EXAMPLES)
def download(words: tuple[str, ...], **options: Any) -> int:
    """Download a list of image URLs into shards. The same command resumes."""
    return api.download(**with_words(words, options)).exit_code


_RESUME_EXAMPLES = (
    "img2shards resume cc3m",
    "img2shards resume cc3m --url_list moved/cc3m.tsv --processes_count 8",
    "img2shards resume s3://bucket/laion --rank 3",
)


@command("resume", ["folder"], examples=_RESUME_EXAMPLES)
def resume(folder: str, **options: Any) -> int:
    """Go on with a folder's download, with nothing retyped.

    The options are those of its last run, and the flags here override them. Secrets are never stored, so it names
    those that it needs.
    """
    return api.resume(folder, **options).exit_code


@command(
    "retry",
    ["folder"],
    examples=("img2shards retry cc3m", "img2shards retry cc3m --reasons timeout,http_403 --timeout 60"),
)
def retry(folder: str, **options: Any) -> int:
    """Fetch failed rows again, into the same shards under the same keys.

    It needs no list. Settings come from the folder, and the flags here override those of its last download.
    """
    return api.retry(folder, **options).exit_code


@command(
    "rebuild",
    ["source", "destination"],
    examples=("img2shards rebuild cc3m-shared cc3m", "img2shards rebuild hf://datasets/me/birds birds"),
)
def rebuild(source: str, destination: str, **options: Any) -> int:
    """Download a shared set again, with its keys, splits and labels.

    A URL that now gives another picture is a failed row. The same command resumes.
    """
    return api.rebuild(source, destination, **options).exit_code
