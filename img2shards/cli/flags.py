"""Make click's flags and their help from the option declarations, in every spelling that img2dataset's users write."""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click
from click.core import ParameterSource

from img2shards.display.terminal import out
from img2shards.machine import keep_arrow_small
from img2shards.options.commands import COMMAND_OPTIONS, ConfigOptions, VerifyOptions, is_namesake
from img2shards.options.config_file import read_config
from img2shards.options.declare import Group, Option
from img2shards.options.job import DownloadOptions, RunOptions
from img2shards.options.parsers import BOOLEAN, BOOLEAN_WORDS, NOTHING
from img2shards.options.settings import OPTIONS, pick, with_positional

ENVIRONMENT_PREFIX = "IMG2SHARDS_"


def default_text(declared: Option) -> str:
    """The default as a user would write it, or "" where there is nothing to say."""
    default = declared.default
    if default is None or default == ():
        return ""
    if isinstance(default, tuple):
        return json.dumps(list(default), separators=(",", ":"))
    return f"{default:g}" if isinstance(default, float) and math.isfinite(default) else str(default)


def _help_record(name: str, declared: Option, *, brief: bool) -> tuple[str, str]:
    """A flag as it is typed, and what it does."""
    metavar, default = declared.kind.metavar, default_text(declared)
    text = (brief and declared.brief) or declared.help
    if declared.kind is BOOLEAN:
        metavar, default = ("", "") if brief and not declared.default else ("[BOOL]", default)
    elif "|" in metavar:
        choices = metavar.replace("|", ", ")
        metavar, text = "NAME", f"{choices}." if brief and declared.brief else f"{text} One of: {choices}."
    return f"--{name} {metavar}".strip(), text + (f" [default: {default}]" if default else "")


def write_examples(examples: Iterable[str], formatter: click.HelpFormatter) -> None:
    with formatter.section("Examples"):
        formatter.write("".join(f"  {line}\n" for line in examples))


class Flag(click.Option):
    def __init__(self, name: str, group: type[Group], command: str) -> None:
        self.declared = declared = group.declarations()[name]
        self.section = group.title
        variable = ENVIRONMENT_PREFIX + (f"{command}_{name}" if is_namesake(command, name) else name).upper()
        super().__init__([f"--{name}"], multiple=declared.repeatable, envvar=variable, help=declared.help)

    def value_from_envvar(self, ctx: click.Context) -> Any:
        # click would split at spaces, which a header has.
        value = self.resolve_envvar_value(ctx)
        return value.splitlines() if value and self.multiple else value

    @property
    def is_common(self) -> bool:
        """The short help has a command's own flags, and a few of the download's many."""
        return bool(self.declared.brief) or OPTIONS.get(self.name or "") is not self.declared


class Command(click.Command):
    """Its function gets the arguments, and only those options that the user set."""

    examples: tuple[str, ...] = ()
    log_format: str | None = None
    """As it was chosen, once the flags, the variables and the files have been read."""

    @property
    def flags(self) -> list[Flag]:
        return [each for each in self.params if isinstance(each, Flag)]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = {each.name: each for each in self.flags}
        switches = {name for name, flag in flags.items() if flag.declared.kind is BOOLEAN}
        spelled: list[str] = []
        seen: set[str] = set()
        remaining = args[::-1]
        while remaining:
            word = remaining.pop()
            if word == "--":
                spelled += [word, *reversed(remaining)]
                break
            if not word.startswith("--"):
                spelled.append(word)
                continue
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            if name == "help_all":
                formatter = ctx.make_formatter()
                self.format_help(ctx, formatter, whole=True)
                out.write(formatter.getvalue())
                ctx.exit()
            if not equals and name in switches:
                follows = bool(remaining) and (remaining[-1].lower() in BOOLEAN_WORDS or remaining[-1] in NOTHING)
                equals, value = "=", remaining.pop() if follows else "True"
            elif not equals and name.startswith("no") and name[2:].lstrip("_") in switches:
                name, equals, value = name[2:].lstrip("_"), "=", "False"
            elif not equals and name in flags and remaining and remaining[-1].startswith("--"):
                raise click.UsageError(f"--{name} needs a value.", ctx)
            if name in seen and name in flags and flags[name].declared.once:
                raise click.UsageError(f"--{name} is given twice, and only one would count. Join them into one.", ctx)
            seen.add(name)
            spelled.append(f"--{name}{equals}{value}")
        return super().parse_args(ctx, spelled)

    def invoke(self, ctx: click.Context) -> Any:
        for name in (str(flag.name) for flag in self.flags):
            if ctx.get_parameter_source(name) is ParameterSource.DEFAULT:
                del ctx.params[name]
            elif ctx.params[name] in NOTHING:
                ctx.params[name] = None
        files = ConfigOptions(ctx.params.pop("config", ())).config
        ctx.params = read_config(files, self.name or "") | ctx.params
        # resume takes --world_size from the folder, so the rank cannot be checked yet.
        run = pick(RunOptions, ctx.params | {"rank": None})
        Command.log_format = run.log_format
        # Ray, Spark, Weights & Biases and DuckDB may import pandas. resume may come to use them.
        on_metadata = self.name in ("annotate", "query", "report", "reshard", "resume", "share", "takedown")
        uses_pandas = on_metadata or pick(VerifyOptions, ctx.params).repair
        if run.is_local and not (uses_pandas or pick(DownloadOptions, ctx.params).enable_wandb):
            keep_arrow_small()
        return super().invoke(ctx)

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter, *, whole: bool = False) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        write_examples(self.examples, formatter)
        self.format_options(ctx, formatter, whole=whole)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter, *, whole: bool = False) -> None:
        shown = [flag for flag in self.flags if whole or flag.is_common]
        sections: dict[str, list[tuple[str, str]]] = {}
        for flag in shown:
            record = _help_record(flag.name or "", flag.declared, brief=not whole)
            sections.setdefault(flag.section if whole else "Options", []).append(record)
        if more := len(self.flags) - len(shown):
            sections["Options"].append(("--help-all", f"Show {more} more."))
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=34)


def with_words(words: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
    """Add img2dataset's positional arguments, which beat a variable or a file as a flag does."""
    source = click.get_current_context().get_parameter_source
    typed = {name: value for name, value in options.items() if source(name) is ParameterSource.COMMANDLINE}
    return options | with_positional(words, typed)


def command(
    name: str, arguments: Iterable[str | click.Argument] = (), *, examples: Iterable[str]
) -> Callable[[Callable[..., int]], Command]:
    """Make a command of a function that returns its exit code. Its docstring is the help."""

    def make(function: Callable[..., int]) -> Command:
        parameters: list[click.Parameter] = [
            *(click.Argument([each]) if isinstance(each, str) else each for each in arguments),
            *(Flag(option, group, name) for option, group in COMMAND_OPTIONS[name].items()),
        ]
        if COMMAND_OPTIONS[name]:
            parameters.append(Flag("config", ConfigOptions, name))
        made = Command(name, callback=function, params=parameters, help=inspect.getdoc(function))
        made.examples = tuple(examples)
        return made

    return make
