"""Moved to formats.protocol."""

from img2shards.formats.protocol import all_formats, get_format

__all__ = ["all_formats", "get_format"]
