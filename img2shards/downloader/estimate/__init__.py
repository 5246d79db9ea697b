"""Foretell a download from a random sample of its list."""
