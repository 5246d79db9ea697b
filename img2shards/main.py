"""For programs written against img2dataset, where `main` names both this module and the function in it."""

import signal
import sys
from types import ModuleType

from img2shards.api import download
from img2shards.cli.main import STOP_SIGNALS, run_command

__all__ = ["download", "main"]


def main() -> None:
    """Run the command line in `sys.argv`. Unlike the installed command, it returns to its caller on success."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        if exit_code := run_command(sys.argv[1:]):
            raise SystemExit(exit_code)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _CallableModule(ModuleType):
    """So that `img2shards.main()` and `img2shards.main.download()` both work."""

    __call__ = staticmethod(main)


sys.modules[__name__].__class__ = _CallableModule
