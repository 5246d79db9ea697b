"""Moved to folder.job.own_files."""

from img2shards.folder.job.own_files import could_write, name_within

__all__ = ["could_write", "name_within"]
