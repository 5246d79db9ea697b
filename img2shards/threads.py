"""Moved to machine.py."""

from img2shards.machine import ordered_map, reading_threads

__all__ = ["ordered_map", "reading_threads"]
