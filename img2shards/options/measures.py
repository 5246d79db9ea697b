"""Options of annotate, and the limits of the search for near-duplicates."""

import re
from dataclasses import dataclass
from typing import Any

from img2shards.errors import OptionError
from img2shards.options.declare import Group, option
from img2shards.options.parsers import BOOLEAN, Kind, integer

BUILT_IN_STEP = "measures"


def distance_option() -> Any:
    # Beyond 12, the search comes close to comparing all pairs.
    return option(
        4, integer(0, 12), "Pictures whose pHashes differ in at most so many bits are compared by their pixels."
    )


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
    remove: bool = option(False, BOOLEAN, "Delete the step's columns, so that the next run scores every sample again.")
    keep_old_values: bool = option(False, BOOLEAN, "Keep the step's columns although its code has changed since.")

    def check(self) -> None:
        if self.step is None:
            raise OptionError(f"Name a step: --step {BUILT_IN_STEP}, or --step my_module:score for your own.")
