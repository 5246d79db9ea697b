"""The entry point: choose the command, turn signals into a clean stop, and make the exit code true."""

import difflib
import importlib
import mmap
import os
import pkgutil
import re
import signal
import sys
import traceback
from typing import NoReturn

import click

from img2shards.cli import commands, completion
from img2shards.cli.flags import ENVIRONMENT_PREFIX, Command, write_examples
from img2shards.display.terminal import err, out
from img2shards.errors import Img2ShardsError, TemporaryError
from img2shards.machine import die_with_parent, has_memory_ulimit, lacks_memory, save_address_space
from img2shards.options.commands import COMMAND_OPTIONS
from img2shards.redaction import redact
from img2shards.version import __version__

COMMANDS = tuple(COMMAND_OPTIONS)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RESUME = "Run the same command again to resume."
_NO_MEMORY = f"Stopped: Memory ran out. Free some, raise ulimit -v and -d, or lower --processes_count. {_RESUME}"


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


def load_command(name: str) -> Command:
    """Find a command in the modules of `commands/`, none of which imports anything heavy."""
    names = (f"{commands.__name__}.{module.name}" for module in pkgutil.iter_modules(commands.__path__))
    found = (getattr(importlib.import_module(module), name, None) for module in names)
    return next(command for command in found if isinstance(command, Command))


def _overview(*, whole: bool = False) -> str:
    formatter = click.HelpFormatter(max_width=120)
    formatter.write_usage("img2shards", "[COMMAND] [OPTIONS]")
    formatter.write_paragraph()
    formatter.write_text("Turn lists of image URLs into training shards. With no command, it downloads.")
    with formatter.section("Commands"):
        formatter.write_dl([(name, load_command(name).get_short_help_str(100)) for name in COMMANDS])
    download = load_command("download")
    write_examples(("img2shards demo", *download.examples, "img2shards download --help"), formatter)
    if whole:
        download.format_options(click.Context(download), formatter, whole=True)
    return formatter.getvalue()


def _dispatch(words: list[str]) -> int:
    if instruction := os.environ.get(completion.VARIABLE):
        out.write(completion.answer(instruction, load_command))
        return 0
    if words[-2:] in (["--", "--help"], ["--", "-h"]):  # As img2dataset's own messages spell it.
        words = [*words[:-2], "--help"]
    from_environment = any(ENVIRONMENT_PREFIX + name in os.environ for name in ("URL_LIST", "CONFIG"))
    whole = words[:1] in (["--help-all"], ["--help_all"])
    if whole or words[:1] in (["--help"], ["-h"], ["help"]) or not (words or from_environment):
        out.write(_overview(whole=whole))
        return 0 if words else 2
    if words[:1] == ["--version"]:
        out.line(f"img2shards {__version__}")
        return 0
    first = words[0] if words else ""
    name, words = (first, words[1:]) if first in COMMANDS else ("download", words)
    if first not in COMMANDS and re.fullmatch(r"\w[\w-]*", first) and not os.path.exists(first):
        close = difflib.get_close_matches(first, COMMANDS, n=1)
        guess = f" Did you mean img2shards {close[0]}?" if close else ""
        raise click.UsageError(f"There is no command or file {first}.{guess}")
    command = load_command(name)
    settings = {"help_option_names": ["--help", "-h"], "max_content_width": 120}
    with command.make_context(f"img2shards {name}", words, **settings) as context:  # type: ignore[arg-type]
        return int(command.invoke(context))


def _stop(number: int, frame: object) -> None:
    # A second signal must not cut the clean-up short, which takes a moment at most.
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise Interrupted(number)


def _fail(text: str, exit_code: int) -> int:
    flags = " ".join(sys.argv).replace("-", "_").replace("=", " ").lower()
    in_environment = os.environ.get(f"{ENVIRONMENT_PREFIX}LOG_FORMAT") == "json" and "__log_format" not in flags
    if Command.log_format == "json" or "__log_format json" in flags or in_environment:
        err.record("error", message=text, exit_code=exit_code)
    else:
        err.line(text)
    return exit_code


def run_command(words: list[str]) -> int:
    try:
        signal.signal(signal.SIGINT, _stop)
        signal.signal(signal.SIGTERM, _stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, _stop)
        return _dispatch(words)
    except click.exceptions.Exit as finished:
        return finished.exit_code
    except click.ClickException as error:
        return _fail(f"Error: {error.format_message()} See img2shards --help.", 2)
    except TemporaryError as error:
        return _fail(f"Stopped: {error} {_RESUME}", error.exit_code)
    except Img2ShardsError as error:
        return _fail(f"Error: {error}", error.exit_code)
    except Interrupted as signalled:
        return _fail(f"Stopped by {signalled}. Every visible shard is whole. {_RESUME}", signalled.exit_code)
    except Exception as error:  # Also a bug must end with a true exit code, in the chosen log format.
        if lacks_memory(error):
            return _fail(_NO_MEMORY, 75)
        return _fail(f"{redact(traceback.format_exc())}This is a bug in img2shards; please report it.", 1)


def _fill_closed_streams() -> None:
    """Otherwise the first files that we open would take their numbers, and be written to as if they were."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _run_watched(words: list[str]) -> int:
    """Run in a child, since Arrow, DuckDB, OpenBLAS and glibc all end a process that gets no memory."""
    ended_by_itself = mmap.mmap(-1, 1)
    if not (child := os.fork()):
        die_with_parent()
        save_address_space()
        exit_code = run_command(words)
        ended_by_itself[0] = True
        return exit_code
    for number in STOP_SIGNALS:
        signal.signal(number, lambda caught, frame: os.kill(child, caught))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if ended_by_itself[0]:
        return status
    return 128 - status if -status in (signal.SIGKILL, *STOP_SIGNALS) else _fail(_NO_MEMORY, 75)


def main() -> NoReturn:
    _fill_closed_streams()
    exit_code = (_run_watched if has_memory_ulimit() else run_command)(sys.argv[1:])
    # All that matters is on disk, and a thread may still be waiting for an object store that does not answer.
    os._exit(exit_code)
