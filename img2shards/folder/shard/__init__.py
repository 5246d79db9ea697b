"""One shard's way from spool to marker, and back from damage."""
