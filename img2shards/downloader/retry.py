"""Moved to downloader.refetch."""

from img2shards.downloader.refetch import run_retry

__all__ = ["run_retry"]
