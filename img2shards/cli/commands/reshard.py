"""img2shards reshard"""

import itertools
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.terminal import counted, err, out
from img2shards.options.format_names import IMAGEFOLDER
from img2shards.options.job import RunOptions
from img2shards.options.reshard import ReshardOptions
from img2shards.options.settings import pick

if TYPE_CHECKING:
    from img2shards.curate.reshard.run import ReshardResult


def _tell_rules(result: "ReshardResult") -> None:
    for flag, matched in result.matched.items():
        unmatched, noun = result.unmatched[flag], "row" if flag == "join" else "line"
        joined = f", and {counted(result.joined, 'sample')} got its columns" if flag == "join" else ""
        out.line(f"Matched {matched:,} of {counted(matched + unmatched, noun)} of the --{flag} file{joined}.")
        if unmatched and flag != "join":
            err.line(f"{counted(unmatched, noun)} of the --{flag} file matched no sample.")
    kinds = ", ".join(f"{number:,} {rule}" for rule, number in result.junk.items())
    notes = {"drop_junk": f" ({kinds})", "split": " (with copies on two sides)"}
    for rule, count in result.left_out.items():
        cause = "a takedown" if rule == "takedown" else f"--{rule}"
        out.line(f"Left out by {cause}: {counted(count, 'sample')}{notes.get(rule, '')}.")


@command(
    "reshard",
    [click.Argument(["sources"], nargs=-1, required=True), "destination"],
    examples=(
        "img2shards reshard cc3m cc3m-even --number_sample_per_shard 5000 --multiple_of 32 --shuffle",
        'img2shards reshard cc3m cc3m-clean --where "original_width >= 256" --drop takedowns.txt --dry_run',
        "img2shards reshard cc3m cc12m both --drop_junk --drop_near_duplicates --split train=0.98,val=0.02",
    ),
)
def reshard(sources: tuple[str, ...], destination: str, **options: Any) -> int:
    """Write a new set of even shards: filtered, merged, split, shuffled, resized or in another format.

    The sources are only read, and the same command resumes.
    """
    source_of = click.get_current_context().get_parameter_source
    # Both set the size, and the variable may be there for the download.
    for flag, variable in itertools.permutations(("shard_count", "number_sample_per_shard")):
        if (source_of(flag), source_of(variable)) == (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT):
            del options[variable]
    result, chosen = api.reshard(sources, destination, **options), pick(ReshardOptions, options)
    for each in result.splits.values() or [result]:
        sizes = f"{each.smallest:,}" + (f" or {each.largest:,}" if each.largest > each.smallest else "")
        verb = "would have" if chosen.dry_run else "has" if each.complete else "will have"
        shards = "" if chosen.output_format == IMAGEFOLDER else f" in {counted(each.shards, 'shard')} of {sizes}"
        out.line(f"{each.destination} {verb} {counted(each.samples, 'sample')}{shards}.")
    _tell_rules(result)
    if chosen.dry_run:
        out.line("Nothing was written.")
    elif pick(RunOptions, options).world_size > 1:
        others = "" if result.complete else " Those of other ranks are unfinished."
        out.line(f"This rank wrote {counted(result.written, 'shard')}.{others}")
    elif result.written < result.shards:
        out.line(f"An earlier run had committed {counted(result.shards - result.written, 'shard')}.")
    return 0
