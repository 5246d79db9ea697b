"""Recognise a picture of which no pixel may be kept, such as one that was taken down.

Each cell of a grid gives a few sums of its pixels with random signs, a twenty-fourth of the numbers that would show it.
Yet a copy has nearly the same sums in every cell, whereas even one other digit changes those of its own cell.
"""

import base64
import functools
import hashlib

import numpy as np

from img2shards.images.likeness import Levels, Shown, levels_at

_GRID, _CELL, _SUMS = 12, 8, 8
_BITS = np.unpackbits(np.frombuffer(hashlib.shake_128(b"img2shards").digest(_CELL * _CELL * 3), np.uint8))
_SIGNS = ((_BITS.reshape(-1, _SUMS) - 0.5) * 2 / np.sqrt(_CELL * _CELL * 3)).astype(np.float32)
"""Folders store signatures, so these must never change."""
_MOST_DIFFERENCE, _LEAST_NOISE, _MOST_UNEVENNESS = 0.3, 0.04, 4
"""As in `likeness`: the largest difference may be this noise, plus so many times the usual one."""
_MOST_CONTRAST_CHANGE = 0.2
"""In any channel. Beyond it lies the same product in another colour."""
_NEAREST = 16


def _sums(picture: Shown) -> Levels:
    """After the contrast of each channel."""
    levels = levels_at(picture.image, (_GRID * _CELL, _GRID * _CELL))
    cells = ((levels - levels.mean()) / max(levels.std(), 1)).reshape(_GRID, _CELL, _GRID, -1).swapaxes(1, 2)
    return np.append(levels.std(axis=(0, 1)), cells.reshape(_GRID * _GRID, -1) @ _SIGNS)


def signatures_of(picture: Shown) -> set[str]:
    """Those of the picture, and of what --resize_mode center_crop leaves of it."""
    return {base64.b64encode(_sums(each).astype("<f2").tobytes()).decode() for each in (picture, picture.middle())}


@functools.lru_cache(maxsize=2)
def _decoded(signatures: frozenset[str]) -> tuple[Levels, Levels]:
    known = np.stack([np.frombuffer(base64.b64decode(each), "<f2") for each in sorted(signatures)], dtype=np.float32)
    return known, (known[:, 3:] ** 2).sum(axis=1)


def has_signature(signatures: frozenset[str], picture: Shown) -> bool:
    """Whether the picture is a copy of one that has one of these."""

    def by_cell(sums: Levels) -> Levels:
        return np.sqrt((sums[:, 3:].reshape(len(sums), -1, _SUMS) ** 2).mean(axis=2))

    own, (known, squares) = _sums(picture), _decoded(signatures)
    near = known[np.argsort(squares - 2 * (known[:, 3:] @ own[3:]))[:_NEAREST]]
    differences, strength = by_cell(near - own) / (by_cell(near + own) / 2 + 1), by_cell(own[None])[0]
    usual = np.median(differences[:, strength >= strength.max() / 4], axis=1)
    alike = differences.max(axis=1) <= np.minimum(_MOST_DIFFERENCE, _LEAST_NOISE + _MOST_UNEVENNESS * usual)
    return bool((np.abs(near[alike, :3] - own[:3]) <= _MOST_CONTRAST_CHANGE * own[:3].max() + 1).all(axis=1).any())
