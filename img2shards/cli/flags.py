"""Make click's flags from the option declarations, in every spelling that img2dataset's users write."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click
from click.core import ParameterSource

from img2shards.cli.help import help_record, write_examples
from img2shards.display.terminal import out
from img2shards.machine import keep_arrow_small
from img2shards.options.commands import COMMAND_OPTIONS, ConfigOptions, VerifyOptions, is_namesake
from img2shards.options.config_file import read_config
from img2shards.options.declare import Group
from img2shards.options.job import DownloadOptions, RunOptions
from img2shards.options.parsers import BOOLEAN, BOOLEAN_WORDS, NOTHING
from img2shards.options.settings import OPTIONS, pick, with_positional

ENVIRONMENT_PREFIX = "IMG2SHARDS_"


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

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = {each.name: each for each in self.params if isinstance(each, Flag)}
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
        for each in self.params:
            if isinstance(each, Flag) and each.name:
                if ctx.get_parameter_source(each.name) is ParameterSource.DEFAULT:
                    del ctx.params[each.name]
                elif ctx.params[each.name] in NOTHING:
                    ctx.params[each.name] = None
        files = ConfigOptions(ctx.params.pop("config", ())).config
        ctx.params = read_config(files, self.name or "") | ctx.params
        # resume takes --world_size from the folder, so the rank cannot be checked yet.
        run = pick(RunOptions, ctx.params | {"rank": None})
        Command.log_format = run.log_format
        # Ray, Spark and Weights & Biases need numpy, and so does the work on metadata. resume may come to use them.
        on_metadata = self.name in ("annotate", "query", "report", "reshard", "resume")
        uses_numpy = on_metadata or pick(VerifyOptions, ctx.params).repair
        if run.is_local and not (uses_numpy or pick(DownloadOptions, ctx.params).enable_wandb):
            keep_arrow_small()
        return super().invoke(ctx)

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter, *, whole: bool = False) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        write_examples(self.examples, formatter)
        self.format_options(ctx, formatter, whole=whole)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter, *, whole: bool = False) -> None:
        flags = [each for each in self.params if isinstance(each, Flag)]
        shown = [flag for flag in flags if whole or flag.is_common]
        sections: dict[str, list[tuple[str, str]]] = {}
        for flag in shown:
            record = help_record(flag.name or "", flag.declared, brief=not whole)
            sections.setdefault(flag.section if whole else "Options", []).append(record)
        if more := len(flags) - len(shown):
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
