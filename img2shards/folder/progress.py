"""Moved to folder.locks."""

from img2shards.folder.locks import LiveProgress, read_progress

__all__ = ["LiveProgress", "read_progress"]
