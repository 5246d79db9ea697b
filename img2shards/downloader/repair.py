"""Moved to downloader.refetch."""

from img2shards.downloader.refetch import RepairResult, run_repair

__all__ = ["RepairResult", "run_repair"]
