"""Make a better set from shards: annotate, report and reshard."""
