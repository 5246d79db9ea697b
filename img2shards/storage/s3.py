"""Moved to storage.objects."""

from img2shards.storage.objects import S3Storage

__all__ = ["S3Storage"]
