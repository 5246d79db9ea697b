"""Plan and read the epochs of a training stream. Nothing here imports torch."""
