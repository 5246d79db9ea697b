"""Moved to images/boxes.py."""

from img2shards.images.boxes import parse_boxes

__all__ = ["parse_boxes"]
