"""Run any work over shards: in supervised processes here, by rank, on Ray or on Spark. Start at `engine.py`."""
