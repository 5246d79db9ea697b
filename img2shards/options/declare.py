"""How an option is declared. Its flag, keyword, entry in job.json and line of the manual all come from that."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from img2shards.errors import OptionError
from img2shards.options.parsers import Kind


@dataclass(frozen=True)
class Option:
    default: Any
    kind: Kind
    help: str
    brief: str = ""
    """A few words for the short help. Of a download's options, it shows only those that have them."""
    shapes: bool = False
    """It changes what is stored, so it cannot change between runs of a job."""
    nullable: bool = False
    """None is a value of its own. Otherwise None means the default."""
    secret: bool = False
    """Its value is never logged, stored or repeated in an error."""
    repeatable: bool = False
    """The flag may be given several times; the parser then gets a tuple."""
    once: bool = False
    """A second flag is refused, since the user means both. Of other flags the last counts, as wrapper scripts need."""

    def parse(self, name: str, value: Any) -> Any:
        if value is None:
            return None if self.nullable else self.default
        try:
            return self.kind.parse(value)
        except ValueError as error:
            given = "" if self.secret else f", not {value!r}"
            raise OptionError(f"--{name} must be {error}{given}.") from None


def option(default: Any, kind: Kind, help: str, brief: str = "", **traits: bool) -> Any:
    declared = Option(default, kind, help, brief, **traits)
    return dataclasses.field(default=default, repr=not declared.secret, metadata={"option": declared})


@dataclass(frozen=True)
class Group:
    """The options of one stage. Making one parses and checks its values."""

    title: ClassVar[str]

    def __post_init__(self) -> None:
        for name, declared in self.declarations().items():
            object.__setattr__(self, name, declared.parse(name, getattr(self, name)))
        self.check()

    def check(self) -> None:
        """Raise OptionError for values that cannot go together."""

    @classmethod
    def declarations(cls) -> dict[str, Option]:
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls)}
