"""Identify a body, read its header, and decode it into opaque 8-bit pixels."""
