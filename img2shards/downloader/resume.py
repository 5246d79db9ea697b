"""Moved to downloader.download."""

from img2shards.downloader.download import resumed_settings

__all__ = ["resumed_settings"]
