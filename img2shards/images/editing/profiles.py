"""Moved to images/colors.py."""

from img2shards.images.colors import to_srgb

__all__ = ["to_srgb"]
