"""Options of annotate, and the limits of the search for near-duplicates."""

import re
from dataclasses import dataclass
from typing import Any

from img2shards.errors import OptionError
from img2shards.options.declare import Group, option
from img2shards.options.parsers import BOOLEAN, Kind, integer

BUILT_IN_STEP = "measures"


def distance_option() -> Any:
    # Beyond 12, unrelated pictures match, and the search comes close to comparing all pairs.
    return option(4, integer(0, 12), "The most bits in which the pHashes of near-duplicates differ.")


def _step(value: object) -> str:
    """From Python, the function or class itself will do."""
    if callable(value):
        value = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    name = str(value).replace(".py:", ":")
    if name != BUILT_IN_STEP and not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        raise ValueError(f"{BUILT_IN_STEP}, or a top-level function or class written as my_module:score")
    return name


@dataclass(frozen=True)
class AnnotateOptions(Group):
    title = "The step"

    step: str | None = option(
        None,
        Kind("NAME", _step),
        "measures, or my_module:score for a function or class of your own that turns samples into columns.",
        once=True,
    )
    batch_size: int = option(64, integer(1), "How many samples the step gets at a time.")
    remove: bool = option(False, BOOLEAN, "Delete the step's columns, as is needed after a change to its code.")

    def check(self) -> None:
        if self.step is None:
            raise OptionError(f"Name a step: --step {BUILT_IN_STEP}, or --step my_module:score for your own.")
