"""Copy a folder's samples into even shards: choose them, order them, and write them in parallel."""
