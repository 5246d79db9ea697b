"""Divide the machine's memory among a worker's needs."""

from dataclasses import dataclass

from img2shards.machine import usable_memory

_BYTES_PER_PROCESS = 100_000_000
"""What a worker takes before it holds anything: Python, pyarrow, Pillow and aiohttp."""

MOST_PIXELS = 100_000_000

_BYTES_PER_CONNECTION = 64_000
_BYTES_PER_PIXEL = 8


def affordable_workers(max_memory: int | None) -> int:
    return max(1, _machine_budget(max_memory) // (_BYTES_PER_PROCESS * 3 // 2))


def _machine_budget(max_memory: int | None) -> int:
    return max_memory or usable_memory() * 3 // 4


@dataclass(frozen=True)
class MemoryBudget:
    """One worker's. Each part has a ceiling past which more memory brings no more speed."""

    bodies: int
    """Bytes of bodies that are arriving or wait for the CPU. The rest go to disk."""
    connections: int
    rows: int
    """Bytes of the open shards' rows."""
    pixels: int
    """Being decoded at once."""

    @classmethod
    def of(cls, max_memory: int | None, workers: int) -> "MemoryBudget":
        spare = max(16_000_000, _machine_budget(max_memory) // workers - _BYTES_PER_PROCESS)
        return cls(
            bodies=min(24_000_000, spare // 8),
            connections=spare // 4 // _BYTES_PER_CONNECTION,
            rows=min(96_000_000, spare // 4),
            pixels=min(MOST_PIXELS, spare // 2 // _BYTES_PER_PIXEL),
        )
