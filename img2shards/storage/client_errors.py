"""Moved to storage.retry."""

from img2shards.storage.retry import describe, http_status, is_denied, s3_code

__all__ = ["describe", "http_status", "is_denied", "s3_code"]
