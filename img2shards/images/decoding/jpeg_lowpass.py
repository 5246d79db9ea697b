"""Keep fine patterns from aliasing in a reduced-size JPEG decode.

libjpeg-turbo shrinks by averaging pixels, which folds detail that the smaller image cannot hold into moire. A zero
in a quantization table removes that frequency from every block beforehand, and costs no time.
"""

import functools
from collections.abc import Iterable


def without_fine_detail(body: bytes, frame: bytes, segments: Iterable[tuple[int, int]], factor: int) -> bytearray:
    """A copy of the file for decoding at 1/`factor` size. `segments` are the spans of its quantization tables."""
    kept = _kept_frequencies(frame, factor)
    copy = bytearray(body)
    for start, end in segments:
        at = start
        while at < end:
            table, width = copy[at] & 15, 2 if copy[at] >> 4 else 1
            values = slice(at + 1, at + 1 + 64 * width)
            if values.stop <= end and 1 < kept.get(table, 8) < 8:
                copy[values] = (int.from_bytes(copy[values]) & _mask(kept[table], width)).to_bytes(64 * width)
            at = values.stop
    return copy


def _kept_frequencies(frame: bytes, factor: int) -> dict[int, int]:
    """For each table, how many of a block's 8 frequencies per axis fit. Subsampled colour is shrunk less."""
    channels = [
        (sampling >> 4 or 1, sampling & 15 or 1, table)
        for sampling, table in zip(frame[7::3], frame[8::3], strict=True)
    ]
    widest, tallest = max(channel[0] for channel in channels), max(channel[1] for channel in channels)
    kept: dict[int, int] = {}
    for across, down, table in channels:
        kept[table] = max(kept.get(table, 0), 8 // factor * max(widest // across, tallest // down))
    return kept


@functools.cache
def _mask(kept: int, width: int) -> int:
    # Tables run in zigzag order. The mask is symmetric, so the direction along each diagonal does not matter.
    cells = sorted(((u, v) for u in range(8) for v in range(8)), key=lambda cell: (sum(cell), cell))
    return int.from_bytes(b"".join((b"\xff" if max(cell) < kept else b"\0") * width for cell in cells))
