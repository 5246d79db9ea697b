"""img2shards reshard"""

import itertools
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from img2shards.cli.flags import command
from img2shards.display.terminal import counted, err, out
from img2shards.machine import keep_arrow_small, usable_cores
from img2shards.options.dataset import ReshardOptions
from img2shards.options.job import RunOptions, StorageOptions
from img2shards.options.settings import pick

if TYPE_CHECKING:
    from img2shards.dataset.rewrite.run import Result


def _tell(result: "Result") -> None:
    for flag, count in result.unmatched.items():
        if count:
            err.line(f"{counted(count, 'line')} of the --{flag} file matched no sample.")
    sizes = f"{result.smallest:,}" + (f" or {result.largest:,}" if result.largest > result.smallest else "")
    out.line(
        f"{result.destination} has {counted(result.samples, 'sample')} in {counted(result.shards, 'shard')} of {sizes}."
    )
    for why, count in result.left_out.items():
        out.line(f"Left out by --{why}: {counted(count, 'sample')}.")
    if result.written < result.shards:
        out.line(f"An earlier run had committed {counted(result.shards - result.written, 'shard')}.")


@command(
    "reshard",
    (ReshardOptions, RunOptions, StorageOptions),
    arguments=[click.Argument(["source"]), click.Argument(["destination"])],
    only=(*ReshardOptions.declarations(), "processes_count", *StorageOptions.declarations()),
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
    chosen, storage = pick(ReshardOptions, options), pick(StorageOptions, options)
    processes = pick(RunOptions, options).processes_count or usable_cores()
    keep_arrow_small()
    from img2shards.dataset.rewrite.run import run_reshard
    from img2shards.display.progress import counting

    _tell(run_reshard(source, destination, chosen, storage, processes, counting))
    return 0
