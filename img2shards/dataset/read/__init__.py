"""Read the samples of a finished folder."""
