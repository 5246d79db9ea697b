"""Moved to storage.local."""

from img2shards.storage.local import StagedFile, atomic_write, discard

__all__ = ["StagedFile", "atomic_write", "discard"]
