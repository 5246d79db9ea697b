"""Moved to images/resizer.py."""

from img2shards.images.resizer import plan_resize

__all__ = ["plan_resize"]
