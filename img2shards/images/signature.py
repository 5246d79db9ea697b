"""Recognise a picture of which no pixel may be kept, such as one that was taken down.

Each cell of a grid gives a few sums of its pixels with random signs, an eighteenth of the numbers that would show it.
Yet a copy has nearly the same sums in every cell, whereas even one other digit changes those of its own cell.
"""

import base64
import functools
import hashlib

import numpy as np

from img2shards.images.likeness import Levels, Shown, levels_at

_GRID, _CELL, _SUMS = 12, 12, 24
_BITS = np.unpackbits(np.frombuffer(hashlib.shake_128(b"img2shards").digest(_CELL * _CELL * 3 * _SUMS // 8), np.uint8))
_SIGNS = ((_BITS.reshape(-1, _SUMS) - 0.5) * 2 / np.sqrt(_CELL * _CELL * 3)).astype(np.float32)
"""Folders store signatures, so these must never change."""
_MOST_DIFFERENCE = 0.3
_NOISE_OF_PHOTOS, _NOISE_OF_PLAIN_PICTURES = (0.04, 4), (0.022, 2.4)
"""The largest difference may be this much, plus so many times the usual one. Cards differ in one spot, if at all."""
_PLAIN_CELL, _PLAIN_SHARE = 2, 0.7
"""A picture is plain if this share of its cells varies by fewer levels than that."""
_MOST_CONTRAST_CHANGE, _MOST_SHADE_CHANGE, _SHADE_NOISE = 0.2, 0.22, 8
"""In any channel. Beyond these lies the same product in another colour."""
_BRIGHTER = 1.12
"""Brightening turns a product's pale parts into the white around it, which changes their sums."""
_TONES = 6
"""A signature starts with each channel's contrast, and the shade of its darkest cells."""
_NEAREST, _ROUGH = 16, slice(_TONES, None, 6)
"""So many signatures are looked at closely. A part of the sums is enough to find them."""


def _cells(picture: Shown) -> Levels:
    levels = levels_at(picture.image, (_GRID * _CELL, _GRID * _CELL))
    return levels.reshape(_GRID, _CELL, _GRID, _CELL, 3).swapaxes(1, 2).reshape(_GRID * _GRID, -1, 3)


def _is_plain(cells: Levels) -> bool:
    return bool((cells.std(axis=1).max(axis=1) < _PLAIN_CELL).mean() > _PLAIN_SHARE)


def _sums(cells: Levels) -> Levels:
    sums = ((cells - cells.mean()) / max(cells.std(), 1)).reshape(len(cells), -1) @ _SIGNS
    tones = cells.reshape(-1, 3).std(axis=0), np.quantile(cells.mean(axis=1), 0.05, axis=0)
    return np.concatenate([*tones, sums.ravel()], dtype=np.float32)


def signatures_of(picture: Shown) -> set[str]:
    """Those of the picture and of a brighter one, each whole and as --resize_mode center_crop leaves it."""
    brighter = picture._replace(image=picture.image.point(lambda level: round(level * _BRIGHTER)))
    # On a card, a signature of another tone would blur the one digit that tells it from the next.
    tones = [picture] if _is_plain(_cells(picture)) else [picture, brighter]
    sums = (_sums(_cells(each)) for whole in tones for each in (whole, whole.middle()))
    return {base64.b64encode(each.astype("<f2").tobytes()).decode() for each in sums}


@functools.lru_cache(maxsize=2)
def _decoded(signatures: frozenset[str]) -> tuple[Levels, Levels, Levels]:
    known = np.stack([np.frombuffer(base64.b64decode(each), "<f2") for each in sorted(signatures)])
    return known, (rough := known[:, _ROUGH].astype(np.float32)), (rough**2).sum(axis=1)


def has_signature(signatures: frozenset[str], picture: Shown) -> bool:
    """Whether the picture is a copy of one that has one of these."""

    def by_cell(sums: Levels) -> Levels:
        return np.sqrt((sums[:, _TONES:].reshape(len(sums), -1, _SUMS) ** 2).mean(axis=2))

    own, (known, rough, squares) = _sums(cells := _cells(picture)), _decoded(signatures)
    near = known[np.argsort(squares - 2 * (rough @ own[_ROUGH]))[:_NEAREST]]
    differences, strength = by_cell(near - own) / (by_cell(near + own) / 2 + 1), by_cell(own[None])[0]
    usual = np.median(differences[:, strength >= strength.max() / 4], axis=1)
    least, unevenness = _NOISE_OF_PLAIN_PICTURES if _is_plain(cells) else _NOISE_OF_PHOTOS
    alike = near[differences.max(axis=1) <= np.minimum(_MOST_DIFFERENCE, least + unevenness * usual), :_TONES]
    allowed = _MOST_SHADE_CHANGE * np.maximum(alike, own[:_TONES]) + _SHADE_NOISE
    allowed[:, :3] = _MOST_CONTRAST_CHANGE * own[:3].max() + 1
    return bool((np.abs(alike - own[:_TONES]) <= allowed).all(axis=1).any())
