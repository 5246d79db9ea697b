"""Moved to images/exif.py."""

from img2shards.images.exif import turn_upright

__all__ = ["turn_upright"]
