"""Moved to folder.detect."""

from img2shards.folder.detect import detect_layout

__all__ = ["detect_layout"]
