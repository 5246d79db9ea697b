"""img2shards reshard"""

import itertools
from typing import Any

import click
from click.core import ParameterSource

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.terminal import counted, err, out
from img2shards.options.job import RunOptions
from img2shards.options.settings import pick


@command(
    "reshard",
    ["source", "destination"],
    examples=(
        "img2shards reshard cc3m cc3m-even --number_sample_per_shard 5000 --multiple_of 32 --shuffle",
        "img2shards reshard cc3m cc3m-clean --drop takedowns.txt --drop_duplicates",
        "img2shards reshard cc3m cc3m-parquet --output_format parquet",
    ),
)
def reshard(source: str, destination: str, **options: Any) -> int:
    """Copy a folder's samples into even shards: shuffled, filtered or in another format.

    Keys are kept and images are not re-encoded. The source is only read, and the same command resumes.
    """
    source_of = click.get_current_context().get_parameter_source
    # Both set the size, and the variable may be there for the download.
    for flag, variable in itertools.permutations(("shard_count", "number_sample_per_shard")):
        if (source_of(flag), source_of(variable)) == (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT):
            del options[variable]
    result = api.reshard(source, destination, **options)
    for flag, count in result.unmatched.items():
        if count:
            err.line(f"{counted(count, 'line')} of the --{flag} file matched no sample.")
    sizes = f"{result.smallest:,}" + (f" or {result.largest:,}" if result.largest > result.smallest else "")
    contents = f"{counted(result.samples, 'sample')} in {counted(result.shards, 'shard')} of {sizes}"
    out.line(f"{result.destination} {'has' if result.complete else 'will have'} {contents}.")
    for why, count in result.left_out.items():
        out.line(f"Left out by --{why}: {counted(count, 'sample')}.")
    if pick(RunOptions, options).world_size > 1:
        others = "" if result.complete else " Those of other ranks are unfinished."
        out.line(f"This rank wrote {counted(result.written, 'shard')}.{others}")
    elif result.written < result.shards:
        out.line(f"An earlier run had committed {counted(result.shards - result.written, 'shard')}.")
    return 0
