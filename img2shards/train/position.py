"""How far a training run has come. It is the same on every rank, and holds for any number of ranks and workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from img2shards.errors import UsageError
from img2shards.train.epoch import Layout, Phase

MOST_PHASES = 500
ANY_LAYOUT = Layout(0, 0, 0)
"""Of a position that was given as a step, which means a step of whatever layout goes on from there."""


@dataclass(frozen=True)
class Position:
    """An epoch, and the phases that have been read of it."""

    epoch: int = 0
    phases: tuple[Phase, ...] = ()
    finished: bool = False
    """The ranks have had all that the epoch held for them."""

    def split(self, layout: Layout) -> tuple[tuple[Phase, ...], Phase]:
        """The phases that are over, and the one in which this layout goes on."""
        if self.phases and self.phases[-1].layout in (layout, ANY_LAYOUT):
            return self.phases[:-1], Phase(layout, self.phases[-1].taken)
        if len(self.phases) == MOST_PHASES:
            raise UsageError(
                f"The ranks, workers or batch size have changed {MOST_PHASES} times in this epoch. Keep the last ones "
                "until it ends."
            )
        return self.phases, Phase(layout, 0)

    def to_numbers(self) -> list[int]:
        phases = [number for layout, taken in self.phases for number in (*layout, taken)]
        return [self.epoch, self.finished, len(self.phases), *phases]

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> "Position":
        """Numbers after its own are ignored."""
        epoch, finished, count, *rest = numbers
        phases = (Phase(Layout(*rest[at : at + 3]), rest[at + 3]) for at in range(0, 4 * count, 4))
        return cls(epoch, tuple(phases), bool(finished))

    def to_state(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        """Plain data, which JSON and `torch.load(weights_only=True)` both keep."""
        phases = [layout._asdict() | {"taken": taken} for layout, taken in self.phases]
        return {"epoch": self.epoch, "phases": phases, "finished": self.finished, "stream": dict(identity)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], identity: Mapping[str, Any]) -> "Position":
        """Between epochs the stream may have changed. Within one, that would repeat some samples and miss others."""
        try:
            phases = (
                Phase(Layout(*(each[name] for name in Layout._fields)), each["taken"]) for each in state["phases"]
            )
            position = cls(int(state["epoch"]), tuple(phases), bool(state["finished"]))
            changed = [name for name, value in identity.items() if state["stream"][name] != value]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError("This is not a state_dict() of a ShardStream or a ShardLoader.") from error
        if not changed:
            return position
        if position.finished or not position.phases:
            return cls(position.epoch + position.finished)
        name = changed[0]
        difference = "other samples" if name == "samples" else f"{name}={state['stream'][name]}, not {identity[name]}"
        raise UsageError(
            f"The checkpoint is from the middle of epoch {position.epoch} of a stream with {difference}. Resume with "
            f"the same folders and arguments, or call set_epoch({position.epoch + 1}) in place of loading it."
        )
