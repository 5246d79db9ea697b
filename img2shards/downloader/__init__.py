"""Make shards from a list of URLs: download, retry and repair."""
