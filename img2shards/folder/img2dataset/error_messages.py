"""Moved to folder.shard.marker."""

from img2shards.folder.shard.marker import reason_for_message

__all__ = ["reason_for_message"]
