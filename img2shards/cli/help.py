"""Lay out a command's help: a short one with the flags that most people need, or all of it."""

import json
import math
from collections.abc import Iterable

import click

from img2shards.options.declare import Option
from img2shards.options.parsers import BOOLEAN


def default_text(declared: Option) -> str:
    """The default as a user would write it, or "" where there is nothing to say."""
    default = declared.default
    if default is None or default == ():
        return ""
    if isinstance(default, tuple):
        return json.dumps(list(default), separators=(",", ":"))
    return f"{default:g}" if isinstance(default, float) and math.isfinite(default) else str(default)


def help_record(name: str, declared: Option, *, brief: bool) -> tuple[str, str]:
    """A flag as it is typed, and what it does."""
    metavar, default = declared.kind.metavar, default_text(declared)
    text = (brief and declared.brief) or declared.help
    if declared.kind is BOOLEAN:
        metavar, default = ("", "") if brief and not declared.default else ("[BOOL]", default)
    elif "|" in metavar:
        metavar, text = "NAME", f"{text} One of: {metavar.replace('|', ', ')}."
    return f"--{name} {metavar}".strip(), text + (f" [default: {default}]" if default else "")


def write_examples(examples: Iterable[str], formatter: click.HelpFormatter) -> None:
    with formatter.section("Examples"):
        formatter.write("".join(f"  {line}\n" for line in examples))
