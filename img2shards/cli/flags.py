"""Make click's flags from the option declarations, in every spelling that img2dataset's users write."""

import inspect
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import click
from click.core import ParameterSource

from img2shards.machine import keep_arrow_small
from img2shards.options.commands import COMMAND_OPTIONS
from img2shards.options.declare import Group, Option
from img2shards.options.job import DownloadOptions, RunOptions
from img2shards.options.parsers import BOOLEAN, BOOLEAN_WORDS
from img2shards.options.settings import pick

ENVIRONMENT_PREFIX = "IMG2SHARDS_"
_NOTHING = ("None", "null")


def default_text(declared: Option) -> str:
    """The default as a user would write it, or "" where there is nothing to say."""
    default = declared.default
    if default is None or default == ():
        return ""
    if isinstance(default, tuple):
        return json.dumps(list(default), separators=(",", ":"))
    return f"{default:g}" if isinstance(default, float) and math.isfinite(default) else str(default)


class Flag(click.Option):
    def __init__(self, name: str, group: type[Group]) -> None:
        self.declared = declared = group.declarations()[name]
        self.section = group.title
        variable = ENVIRONMENT_PREFIX + name.upper()
        super().__init__([f"--{name}"], multiple=declared.repeatable, envvar=variable, help=declared.help)

    def value_from_envvar(self, ctx: click.Context) -> Any:
        # click would split at spaces, which a header has.
        value = self.resolve_envvar_value(ctx)
        return value.splitlines() if value and self.multiple else value

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        metavar, text, default = self.declared.kind.metavar, self.declared.help, default_text(self.declared)
        if self.declared.kind is BOOLEAN:
            metavar = "[BOOL]"
        elif "|" in metavar:
            metavar, text = "NAME", f"{text} One of: {metavar.replace('|', ', ')}."
        return f"{self.opts[0]} {metavar}", text + (f" [default: {default}]" if default else "")


class Command(click.Command):
    """Its function gets the arguments, and only those options that the user set."""

    examples: tuple[str, ...] = ()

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
            if not equals and name in switches:
                follows = bool(remaining) and (remaining[-1].lower() in BOOLEAN_WORDS or remaining[-1] in _NOTHING)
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
                elif ctx.params[each.name] in _NOTHING:
                    ctx.params[each.name] = None
        # Ray, Spark and Weights & Biases need numpy. Nothing else in a command's process does.
        if pick(RunOptions, ctx.params).is_local and not pick(DownloadOptions, ctx.params).enable_wandb:
            keep_arrow_small()
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.params:
            if isinstance(each, Flag):
                sections.setdefault(each.section, []).append(each.get_help_record(ctx))
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=34)

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_help_text(ctx, formatter)
        write_examples(self.examples, formatter)


def write_examples(examples: Iterable[str], formatter: click.HelpFormatter) -> None:
    with formatter.section("Examples"):
        formatter.write("".join(f"  {line}\n" for line in examples))


def command(
    name: str, arguments: Iterable[str | click.Argument] = (), *, examples: Iterable[str]
) -> Callable[[Callable[..., int]], Command]:
    """Make a command of a function that returns its exit code. Its docstring is the help."""

    def make(function: Callable[..., int]) -> Command:
        parameters: list[click.Parameter] = [
            *(click.Argument([each]) if isinstance(each, str) else each for each in arguments),
            *(Flag(option, group) for option, group in COMMAND_OPTIONS[name].items()),
        ]
        made = Command(name, callback=function, params=parameters, help=inspect.getdoc(function))
        made.examples = tuple(examples)
        return made

    return make
