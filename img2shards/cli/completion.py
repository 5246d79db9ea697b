"""Tell a shell what may be typed next. click has the shells' scripts, but its parser does not know our spellings."""

from collections.abc import Callable

import click
from click.shell_completion import CompletionItem, get_completion_class

from img2shards.cli.flags import Command, Flag
from img2shards.options.commands import COMMAND_OPTIONS
from img2shards.options.parsers import BOOLEAN

VARIABLE = "_IMG2SHARDS_COMPLETE"
"""The scripts set it, to such as zsh_complete, when they run us."""
SHELLS = ("bash", "zsh", "fish")


def _matching(typed: str, words: dict[str, str], prefix: str = "") -> list[CompletionItem]:
    # The script for fish would cut a description at its first comma.
    return [
        CompletionItem(prefix + word, help=text.partition(". ")[0].rstrip(".").replace(",", ""))
        for word, text in words.items()
        if word.replace("-", "_").startswith(typed.replace("-", "_"))
    ]


def _values(flag: click.Parameter, typed: str, prefix: str = "") -> list[CompletionItem]:
    metavar = flag.declared.kind.metavar if isinstance(flag, Flag) else flag.metavar or "PATH"
    choices = "True|False" if metavar == BOOLEAN.metavar else metavar
    if "|" in choices:
        return _matching(typed, {name: "" for name in choices.split("|") if name != "N"}, prefix)
    return [CompletionItem(prefix + typed, type="file")] if metavar in ("PATH", "[LIST]") else []


def _candidates(load: Callable[[str], Command], words: list[str], typed: str) -> list[CompletionItem]:
    if not words and not typed.startswith("-"):
        names = [name for name in COMMAND_OPTIONS if name.startswith(typed)]
        return [CompletionItem(typed, type="file"), *_matching(typed, {n: load(n).help or "" for n in names})]
    command = load(words[0] if words and words[0] in COMMAND_OPTIONS else "download")
    flags = {each.opts[0]: each for each in command.params if isinstance(each, click.Option)}

    def flag(word: str) -> click.Option | None:
        return flags.get("--" + word[2:].replace("-", "_")) if word.startswith("--") else None

    name, equals, value = typed.partition("=")
    if equals and (joined := flag(name)):
        return _values(joined, value, name + equals)
    if typed.startswith("-"):
        own = {word: each.help or "" for word, each in flags.items() if not each.hidden}
        return _matching(typed, own | {"--help": "Show the usual flags.", "--help-all": "Show every flag."})
    # bash makes = a word of its own.
    joining = typed == "=" or words[-1] == "="
    last = flag(next(word for word in reversed(["", *words]) if word != "="))
    if last and (joining or not (isinstance(last, Flag) and last.declared.kind is BOOLEAN)):
        return _values(last, typed.lstrip("="))
    return _values(command.params[0], typed) if isinstance(command.params[0], click.Argument) else []


def script(shell: str) -> str:
    kind = get_completion_class(shell)
    assert kind is not None
    return kind(click.Command("img2shards"), {}, "img2shards", VARIABLE).source()


def answer(instruction: str, load: Callable[[str], Command]) -> str:
    """What the script of the shell that `instruction` names expects to read."""
    kind = get_completion_class(instruction.partition("_")[0])
    if kind is None or not instruction.endswith("_complete"):
        raise click.UsageError(f"{VARIABLE} is for the script that img2shards completion prints. Unset it.")
    shell = kind(click.Command("img2shards"), {}, "img2shards", VARIABLE)
    return "".join(f"{shell.format_completion(item)}\n" for item in _candidates(load, *shell.get_completion_args()))
