"""Moved to dataset.read.entries."""

from img2shards.dataset.read.entries import images_of, read_samples

__all__ = ["images_of", "read_samples"]
