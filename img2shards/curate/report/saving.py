"""Moved."""

from img2shards.dataset.saving import remove_page

__all__ = ["remove_page"]
